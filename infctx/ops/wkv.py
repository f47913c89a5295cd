"""The WKV operators, which check their inputs and call the chosen backend.

B is the batch, T the length, H the number of heads and N the head size. Sequences are [B, T, H, N], in any layout and
any mix of bf16, fp16 and fp32, or all in float64. The state is [B, H, value, key], in float32 (float64 for float64
sequences), and is never changed in place. Where `resets` [B, T] is true, the state is zeroed before that token.
WKV6 and WKV7 can reset it to a trained `reset_state` [H, value, key] instead, which has the state's dtype and gets its
gradient, summed over rows and resets.
The operators return the output, in the dtype of `r`, and the final state.
"""

import torch
from torch import Tensor

from infctx.ops.backends import Backend, Request, choose_backend
from infctx.ops.wkv_base import WkvInputs


def wkv4(
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    state: Tensor,
    resets: Tensor | None = None,
    *,
    backend: str | Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Run RWKV-4's WKV. `k` and `v` are [B, T, C], `w` and `u` are [C], and the output has the dtype of `v`.

    y is the mean of the values so far, each weighted by exp(k) and decayed by exp(-exp(w)) at every token, and of the
    token's own at the weight exp(u + k). The state [B, 2, C] is that mean and the logarithm of its total weight, which
    is `wkv_base.EMPTY_LOG_WEIGHT` at the start and after a reset.
    """
    return run_wkv(WkvInputs(k, v, w, state, resets, u=u), backend)


def wkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    state: Tensor,
    resets: Tensor | None = None,
    *,
    reset_state: Tensor | None = None,
    backend: str | Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Run RWKV-6's WKV, or RWKV-5.2's when `w` is a constant [H, N]. `u` is [H, N].

    y = (S + v (u * k)^T) r, then S <- S * exp(-exp(w)) + v k^T
    """
    return run_wkv(WkvInputs(k, v, w, state, resets, r, u, reset_state=reset_state), backend)


def wkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor,
    resets: Tensor | None = None,
    *,
    reset_state: Tensor | None = None,
    backend: str | Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Run RWKV-7's WKV.

    S <- S * exp(-exp(-0.5) * sigmoid(w)) + (S a) b^T + v k^T, then y = S r
    """
    return run_wkv(WkvInputs(k, v, w, state, resets, r, a=a, b=b, reset_state=reset_state), backend)


def run_wkv(x: WkvInputs, backend: str | Backend = "auto") -> tuple[Tensor, Tensor]:
    """Run the operator that these are the inputs of."""
    _check_inputs(x)
    if isinstance(backend, str):
        head_size, has_trained_state = 1 if x.operator == "wkv4" else x.k.shape[-1], x.reset_state is not None
        request = Request(x.operator, x.k.device, head_size, x.sequence_dtype, backend, (), has_trained_state)
        backend = choose_backend(request)
    return backend.wkv.implementation.wkv(x)


def _check_inputs(x: WkvInputs) -> None:
    """Check all shapes, dtypes and devices against those of `r`, or in WKV4 of `v`."""
    name, first, axes = ("v", x.v, "BTC") if x.r is None else ("r", x.r, "BTHN")
    if first.ndim != len(axes) or first.numel() == 0:
        raise ValueError(f"{name} must be [{', '.join(axes)}] and not empty, but is {list(first.shape)}")
    batch, length, *channels = first.shape
    floats = (torch.float64,) if first.dtype == torch.float64 else (torch.float32, torch.bfloat16, torch.float16)
    state = (2, *channels) if x.r is None else (*channels, channels[-1])
    has_constant_decay = x.r is None or (x.u is not None and x.w.ndim == 2)
    expected = {
        "w": (tuple(channels) if has_constant_decay else first.shape, floats),
        "u": (tuple(channels), floats),
        "state": ((batch, *state), floats[:1]),
        "reset_state": (state, floats[:1]),
        "resets": ((batch, length), (torch.bool,)),
    }
    for name, tensor in zip(x._fields, x, strict=True):
        shape, dtypes = expected.get(name, (first.shape, floats))
        if tensor is not None and (
            tensor.shape != shape or tensor.dtype not in dtypes or tensor.device != first.device
        ):
            raise ValueError(
                f"{name} must be {list(shape)} of {' or '.join(map(str, dtypes))} on {first.device}, "
                f"but is {list(tensor.shape)} of {tensor.dtype} on {tensor.device}"
            )
