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

from infctx.ops.backends import Backend, Operator, Request, choose_backend
from infctx.ops.selfcheck import Wkv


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
    is `decay.EMPTY_LOG_WEIGHT` at the start and after a reset.
    """
    _check_inputs(("v", v), "BTC", {"k": k}, {"w": w, "u": u}, state, resets)
    return _function(backend, "wkv4", (v, k), None)(k, v, w, u, state, resets)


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
    per_head = {"u": u, "w": w} if w.ndim == 2 else {"u": u}
    per_token = {"k": k, "v": v} if w.ndim == 2 else {"k": k, "v": v, "w": w}
    _check_inputs(("r", r), "BTHN", per_token, per_head, state, resets, reset_state)
    return _function(backend, "wkv6", (r, k, v), reset_state)(r, k, v, w, u, state, resets, reset_state)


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
    _check_inputs(("r", r), "BTHN", {"w": w, "k": k, "v": v, "a": a, "b": b}, {}, state, resets, reset_state)
    return _function(backend, "wkv7", (r, k, v, a, b), reset_state)(r, w, k, v, a, b, state, resets, reset_state)


def _function(backend: str | Backend, operator: Operator, sequences: tuple[Tensor, ...], trained: Tensor | None) -> Wkv:
    if isinstance(backend, str):
        first = sequences[0]
        dtype = first.dtype if all(x.dtype == first.dtype for x in sequences) else torch.float32
        head_size = 1 if operator == "wkv4" else first.shape[-1]
        backend = choose_backend(Request(operator, first.device, head_size, dtype, backend, (), trained is not None))
    return backend.wkv.function(operator)


def _check_inputs(
    leading: tuple[str, Tensor],
    axes: str,
    per_token: dict[str, Tensor],
    per_channel: dict[str, Tensor],
    state: Tensor,
    resets: Tensor | None,
    reset_state: Tensor | None = None,
) -> None:
    """Check all shapes, dtypes and devices against those of the `leading` sequence."""
    name, first = leading
    if first.ndim != len(axes) or first.numel() == 0:
        raise ValueError(f"{name} must be [{', '.join(axes)}] and not empty, but is {list(first.shape)}")
    batch, length, *channels = first.shape
    dtypes = (torch.float64,) if first.dtype == torch.float64 else (torch.float32, torch.bfloat16, torch.float16)
    for tensors, shape in (({name: first, **per_token}, tuple(first.shape)), (per_channel, tuple(channels))):
        for key, tensor in tensors.items():
            _check_tensor(key, tensor, shape, dtypes, first.device)
    state_shape = (batch, *channels, channels[-1]) if len(channels) == 2 else (batch, 2, *channels)
    _check_tensor("state", state, state_shape, dtypes[:1], first.device)
    if resets is not None:
        _check_tensor("resets", resets, (batch, length), (torch.bool,), first.device)
    if reset_state is not None:
        _check_tensor("reset_state", reset_state, state_shape[1:], dtypes[:1], first.device)


def _check_tensor(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    if tensor.shape != shape or tensor.dtype not in dtypes or tensor.device != device:
        raise ValueError(
            f"{name} must be {list(shape)} of {' or '.join(map(str, dtypes))} on {device}, "
            f"but is {list(tensor.shape)} of {tensor.dtype} on {tensor.device}"
        )
