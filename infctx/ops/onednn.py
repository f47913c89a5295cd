"""Large fp32 matmuls through oneDNN, on the CPUs where that beats torch's default.

torch hands fp32 matmuls to MKL, which is slower on AMD's processors with AVX-512. torch also ships oneDNN.
"""

import functools
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# oneDNN compiles code for each new shape, which is not worth it for a small matmul.
_MIN_ROWS = 256
# From this width on, oneDNN computes the weight's gradient faster even though it needs a transposed copy.
_MIN_WIDTH_FOR_TRANSPOSING = 512
_CACHED_SHAPES = 48


@functools.cache
def prefers_onednn() -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"):
        return False
    try:
        with Path("/proc/cpuinfo").open() as file:
            return "AuthenticAMD" in file.read(200) and _operator_works()
    except OSError:
        return False


def _operator_works() -> bool:
    """Try torch's private oneDNN operator once, since a later torch may remove or change it."""
    x = torch.arange(6, dtype=torch.float32, device="cpu").view(2, 3)
    try:
        return _onednn_linear(x, x).tolist() == [[5, 14], [14, 50]]
    except (AttributeError, RuntimeError, TypeError):
        return False


def suits(x: Tensor, weight: Tensor) -> bool:
    return (
        x.dtype == weight.dtype == torch.float32
        and x.is_cpu
        and {type(x), type(weight)} <= {Tensor, nn.Parameter}
        and not torch.compiler.is_compiling()
        and x.numel() >= _MIN_ROWS * x.shape[-1]
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
        and prefers_onednn()
    )


@functools.cache
def _limit_caches() -> None:
    """Limit oneDNN's two caches before their first use. At the default of 1,024 shapes, they can take 800 MB."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(_CACHED_SHAPES))


def _onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    _limit_caches()
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T`, for tensors that `suits` accepts."""
    return _OneDnnLinear.apply(x, weight)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _onednn_linear(x, weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        d_x = _onednn_linear(gradient, weight.T) if ctx.needs_input_grad[0] else None
        if x is None:
            return d_x, None
        gradient, x = gradient.flatten(0, -2), x.flatten(0, -2).contiguous()
        if len(weight) <= 4 * weight.shape[1] and min(weight.shape) >= _MIN_WIDTH_FOR_TRANSPOSING:
            return d_x, _onednn_linear(gradient.T, x.T)
        return d_x, gradient.T @ x
