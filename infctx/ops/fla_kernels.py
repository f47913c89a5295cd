"""The WKV recurrences on fla-core's chunked Triton kernels, for GPUs that our own kernels do not serve.

We pass it float32 only: given 16-bit inputs, it rounds the state and the state's gradient to 16 bits before each
product with them. Its state is [key, value], the transpose of ours. It knows no resets, so the lanes are laid end to
end, and cut into sequences that each have a state of their own.
"""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from infctx.ops.decay import wkv6_log_decay, wkv7_log_decay

SMALLEST_HEAD_SIZE = 16

# fla finds the decay between two tokens as a difference of running sums over a chunk, so a strong decay takes digits
# from the weak ones after it. Short chunks keep the sums small, and so does a floor: exp(-17) is below float32's
# rounding error.
_CHUNK = 16
_LOG_DECAY_FLOOR = -17.0

_Kernel = Callable[..., tuple[Tensor, Tensor]]


def unavailable() -> str | None:
    """Why fla cannot be used and what to do about it, or None if it can."""
    try:
        _kernels()
    except Exception as error:  # Importing fla probes Triton and the driver, which fail in many ways.
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        return f"fla cannot be imported ({reason}); run `pip install fla-core`, which also needs Triton"
    return None


def wkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    state: Tensor,
    resets: Tensor | None,
    reset_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    log_decay = wkv6_log_decay(w.float()).clamp(min=_LOG_DECAY_FLOOR).expand(r.shape)
    kernel = functools.partial(_kernels().wkv6, u=u.float())
    return _run(kernel, {"r": r, "k": k, "v": v, "w": log_decay}, state, resets, reset_state)


def wkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor,
    resets: Tensor | None,
    reset_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    # Our decays would allow safe_gate, but it inverts a matrix by squaring in float16, which fails on repeated tokens.
    kernel = functools.partial(_kernels().wkv7, safe_gate=False)
    inputs = {"r": r, "w": wkv7_log_decay(w.float()), "k": k, "v": v, "a": a, "b": b}
    return _run(kernel, inputs, state, resets, reset_state)


class _Kernels(NamedTuple):
    wkv6: _Kernel
    wkv7: _Kernel


@functools.cache
def _kernels() -> _Kernels:
    from fla.ops.rwkv6 import chunk_rwkv6
    from fla.ops.rwkv7 import chunk_rwkv7

    # fla's advice to use 16 bits is not one that a user can follow here.
    warnings.filterwarnings("ignore", "ChunkDeltaRuleFunction does not support float32")
    return _Kernels(chunk_rwkv6, chunk_rwkv7)


def _run(
    kernel: _Kernel, inputs: dict[str, Tensor], state: Tensor, resets: Tensor | None, reset_state: Tensor | None
) -> tuple[Tensor, Tensor]:
    if state.dtype != torch.float32:
        raise ValueError(f"The WKV backend 'fla' computes in float32, and cannot carry a state of {state.dtype}")
    r = inputs["r"]
    inputs = {name: x.float() for name, x in inputs.items()}
    kernel = functools.partial(kernel, scale=1.0, output_final_state=True, chunk_size=_CHUNK)
    fresh = state.new_zeros(()) if reset_state is None else reset_state
    if resets is not None or reset_state is not None:  # Even without resets, reset_state gets a gradient: zero.
        first = r.new_zeros((), dtype=torch.bool) if resets is None else resets[:, 0, None, None, None]
        state = torch.where(first, fresh, state)

    if resets is None or (cuts := _cached_cuts(resets)) is None:
        y, final = kernel(**inputs, initial_state=state.mT)
    else:
        blank = fresh.expand(len(cuts.bounds) - 1, *state.shape[1:]).mT.contiguous()
        y, final_of_each = kernel(
            **{name: x.flatten(0, 1).unsqueeze(0) for name, x in inputs.items()},
            initial_state=blank.index_copy(0, cuts.first_of_lane, state.mT),
            cu_seqlens=cuts.bounds,
            cu_seqlens_cpu=cuts.bounds_on_host,
        )
        final = final_of_each.index_select(0, cuts.last_of_lane)
    return y.reshape(r.shape).to(r.dtype), final.mT.contiguous()


class _Cuts(NamedTuple):
    """The lanes, laid end to end and cut at each lane's start and at each reset."""

    bounds: Tensor  # where each sequence starts, and where the last one ends
    bounds_on_host: Tensor
    first_of_lane: Tensor  # [B]: the sequence that takes the lane's initial state
    last_of_lane: Tensor  # [B]: the sequence that leaves the lane's final state


_cuts_by_resets = WeakIdKeyDictionary()


def _cached_cuts(resets: Tensor) -> _Cuts | None:
    """Every layer passes the same tensor, so only the first waits for the device. fla's caches go by identity too."""
    # A tensor made in inference mode counts no changes, and cannot be saved for a later backward pass.
    stamp = (None if resets.is_inference() else resets._version, torch.is_inference_mode_enabled())
    cached_stamp, cuts = _cuts_by_resets.get(resets, (None, None))
    if cached_stamp != stamp:
        cuts = _find_cuts(resets)
        _cuts_by_resets[resets] = stamp, cuts
    return cuts


def _find_cuts(resets: Tensor) -> _Cuts | None:
    """None if every lane stays whole."""
    starts = resets.to("cpu", copy=True)
    if not starts[:, 1:].any():
        return None
    starts[:, 0] = True
    bounds = torch.cat([starts.flatten().nonzero()[:, 0], torch.tensor([starts.numel()])])
    per_lane = starts.sum(1)
    ends = per_lane.cumsum(0)
    device = resets.device
    return _Cuts(bounds.to(device), bounds, (ends - per_lane).to(device), (ends - 1).to(device))
