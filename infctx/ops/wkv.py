"""The WKV operators: the contract, its checks and the choice of backend.

B is the batch, T the length, H the number of heads and N the head size. Sequences are [B, T, H, N], in any layout and
any mix of bf16, fp16 and fp32, or all in float64. The state is [B, H, value, key], in float32 (float64 for float64
sequences), and is never changed in place. Where `resets` [B, T] is true, the state is zeroed before that token.
Both operators return the output, in the dtype of `r`, and the final state.
"""

import functools
import logging
from types import ModuleType
from typing import Literal

import torch
from torch import Tensor

from infctx.errors import UserError, did_you_mean
from infctx.ops import chunked, cpu_library, native, reference
from infctx.ops.build import BuildError

logger = logging.getLogger(__name__)

Operator = Literal["wkv6", "wkv7"]

_IMPLEMENTATIONS: dict[str, ModuleType] = {"cpp": native, "torch": chunked, "reference": reference}
BACKENDS = ("auto", *_IMPLEMENTATIONS)


def wkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    state: Tensor,
    resets: Tensor | None = None,
    *,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """RWKV-6, or RWKV-5.2 when `w` is a constant [H, N]. `u` is [H, N].

    y = (S + v (u * k)^T) r, then S <- S * exp(-exp(w)) + v k^T
    """
    per_head = {"u": u, "w": w} if w.ndim == 2 else {"u": u}
    per_token = {"k": k, "v": v} if w.ndim == 2 else {"k": k, "v": v, "w": w}
    _check_inputs(r, per_token, per_head, state, resets)
    implementation = _IMPLEMENTATIONS[choose_backend(backend, "wkv6", r.device, r.shape[-1])]
    return implementation.wkv6(r, k, v, w, u, state, resets)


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
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """RWKV-7.

    S <- S * exp(-exp(-0.5) * sigmoid(w)) + (S a) b^T + v k^T, then y = S r
    """
    _check_inputs(r, {"w": w, "k": k, "v": v, "a": a, "b": b}, {}, state, resets)
    implementation = _IMPLEMENTATIONS[choose_backend(backend, "wkv7", r.device, r.shape[-1])]
    return implementation.wkv7(r, w, k, v, a, b, state, resets)


@functools.cache
def choose_backend(requested: str, operator: Operator, device: torch.device, head_size: int) -> str:
    """The name of the backend that will run. Native kernels are built here, on first use."""
    if requested not in BACKENDS:
        raise UserError(
            f"Unknown WKV backend {requested!r}.{did_you_mean(requested, BACKENDS)} Choose from {', '.join(BACKENDS)}."
        )
    if requested in ("torch", "reference"):
        return requested
    if device.type != "cpu":
        if requested == "auto":
            return "torch"
        raise UserError(f"The WKV backend 'cpp' runs on a CPU only, not on {device.type!r}. Choose 'auto' or 'torch'.")
    try:
        cpu_library.load()
    except BuildError as error:
        if requested == "cpp":
            raise UserError(f"The WKV backend 'cpp' is unavailable: {error}. Mend that, or choose 'torch'.") from error
        _warn_once(f"Using the slower PyTorch form of WKV in place of the C++ kernels: {error}.")
        return "torch"
    return "cpp"


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def _check_inputs(
    r: Tensor, per_token: dict[str, Tensor], per_head: dict[str, Tensor], state: Tensor, resets: Tensor | None
) -> None:
    if r.ndim != 4 or r.numel() == 0:
        raise ValueError(f"r must be [B, T, H, N] and not empty, but is {list(r.shape)}")
    batch, length, heads, head_size = shape = r.shape
    double = r.dtype == torch.float64
    dtypes = (torch.float64,) if double else (torch.float32, torch.bfloat16, torch.float16)
    for name, tensor in {"r": r, **per_token}.items():
        _check_tensor(name, tensor, shape, dtypes, r.device)
    for name, tensor in per_head.items():
        _check_tensor(name, tensor, (heads, head_size), dtypes, r.device)
    _check_tensor("state", state, (batch, heads, head_size, head_size), dtypes[:1], r.device)
    if resets is not None:
        _check_tensor("resets", resets, (batch, length), (torch.bool,), r.device)


def _check_tensor(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    if tensor.shape != shape or tensor.dtype not in dtypes or tensor.device != device:
        raise ValueError(
            f"{name} must be {list(shape)} of {' or '.join(map(str, dtypes))} on {device}, "
            f"but is {list(tensor.shape)} of {tensor.dtype} on {tensor.device}"
        )
