"""The WKV recurrences on fla-core's chunked Triton kernels, for GPUs that our own kernels do not support.

We pass it float32 only: given 16-bit inputs, it rounds the state and the state's gradient to 16 bits before each
matmul. Its state is [key, value], the transpose of ours. It has no resets, so the batch rows are concatenated, and
cut at each reset into sequences with their own states.
"""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from infctx.ops.wkv_base import WkvInputs, log_decay

SMALLEST_HEAD_SIZE = 16

# fla finds the decay between two tokens as a difference of running sums over a chunk, so a strong decay takes digits
# from the weak ones after it. Short chunks keep the sums small, and so does a floor: exp(-17) is below float32's
# rounding error.
_CHUNK = 16
_LOG_DECAY_FLOOR = -17.0


def unavailable() -> str | None:
    """Return why fla cannot be used and what to do about it, or None if it can."""
    try:
        _kernels()
    except Exception as error:  # Importing fla probes Triton and the driver, which fail in many ways.
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        return f"fla cannot be imported ({reason}); run `pip install fla-core`, which also needs Triton"
    return None


@functools.cache
def _kernels() -> dict[str, Callable[..., tuple[Tensor, Tensor]]]:
    from fla.ops.rwkv6 import chunk_rwkv6
    from fla.ops.rwkv7 import chunk_rwkv7

    # fla advises 16-bit inputs, but a user cannot choose those here.
    warnings.filterwarnings("ignore", "ChunkDeltaRuleFunction does not support float32")
    return {"wkv6": chunk_rwkv6, "wkv7": chunk_rwkv7}


def wkv(x: WkvInputs) -> tuple[Tensor, Tensor]:
    state, resets, reset_state = x.state, x.resets, x.reset_state
    if state.dtype != torch.float32:
        raise ValueError(f"The WKV backend 'fla' computes in float32, and cannot carry a state of {state.dtype}")
    inputs = {name: getattr(x, name).float() for name in ("rkvab" if x.u is None else "rkv")}
    inputs["w"] = log_decay(x.operator, x.w.float()).clamp(min=_LOG_DECAY_FLOOR).expand(x.k.shape)
    # WKV7's decays would allow safe_gate, but it inverts a matrix by squaring in fp16, which fails on repeated tokens.
    own = {"safe_gate": False} if x.u is None else {"u": x.u.float()}
    kernel = functools.partial(_kernels()[x.operator], **own, scale=1.0, output_final_state=True, chunk_size=_CHUNK)
    fresh = state.new_zeros(()) if reset_state is None else reset_state
    if resets is not None or reset_state is not None:  # Even without resets, reset_state gets a gradient: zero.
        first = state.new_zeros((), dtype=torch.bool) if resets is None else resets[:, 0, None, None, None]
        state = torch.where(first, fresh, state)

    if resets is None or (cuts := _cached_cuts(resets)) is None:
        y, final = kernel(**inputs, initial_state=state.mT)
    else:
        blank = fresh.expand(len(cuts.bounds) - 1, *state.shape[1:]).mT.contiguous()
        y, final_of_each = kernel(
            **{name: sequence.flatten(0, 1).unsqueeze(0) for name, sequence in inputs.items()},
            initial_state=blank.index_copy(0, cuts.first_of_row, state.mT),
            cu_seqlens=cuts.bounds,
            cu_seqlens_cpu=cuts.bounds_on_host,
        )
        final = final_of_each.index_select(0, cuts.last_of_row)
    return y.reshape(x.k.shape).to(x.output_dtype), final.mT.contiguous()


class _Cuts(NamedTuple):
    """Where the concatenated batch rows are cut: at each row's start and at each reset."""

    bounds: Tensor  # where each sequence starts, and where the last one ends
    bounds_on_host: Tensor
    first_of_row: Tensor  # [B]: the sequence that takes the row's initial state
    last_of_row: Tensor  # [B]: the sequence that leaves the row's final state


_cuts_by_resets = WeakIdKeyDictionary()


def _cached_cuts(resets: Tensor) -> _Cuts | None:
    """Cache the cuts by tensor identity, as fla does. All layers pass one tensor, so only the first waits for it."""
    # A tensor made in inference mode has no version counter, and cannot be saved for a later backward pass.
    stamp = (None if resets.is_inference() else resets._version, torch.is_inference_mode_enabled())
    cached_stamp, cuts = _cuts_by_resets.get(resets, (None, None))
    if cached_stamp != stamp:
        cuts = _find_cuts(resets)
        _cuts_by_resets[resets] = stamp, cuts
    return cuts


def _find_cuts(resets: Tensor) -> _Cuts | None:
    """Return the cuts, or None if no row has a reset after its first token."""
    starts = resets.to("cpu", copy=True)
    if not starts[:, 1:].any():
        return None
    starts[:, 0] = True
    bounds = torch.cat([starts.flatten().nonzero()[:, 0], torch.tensor([starts.numel()])])
    per_row = starts.sum(1)
    ends = per_row.cumsum(0)
    device = resets.device
    return _Cuts(bounds.to(device), bounds, (ends - per_row).to(device), (ends - 1).to(device))
