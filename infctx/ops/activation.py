"""The channel mix's activation, on the widest tensor of a block."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from infctx.ops import cpu_library


def squared_relu(x: Tensor, backend: str) -> Tensor:
    if cpu_library.can_fuse(backend, x):
        return _NativeSquaredRelu.apply(x)
    # A product rather than `square`, which autocast would widen to fp32 on a GPU.
    positive = x.relu()
    return positive * positive


def _call(x: Tensor, d_output: Tensor | None) -> Tensor:
    result = torch.empty_like(x)
    addresses = (ctypes.c_void_p(None if tensor is None else tensor.data_ptr()) for tensor in (x, d_output, result))
    sizes = ctypes.c_int64(x.numel()), x.dtype == torch.float64, torch.get_num_threads()
    cpu_library.load().squared_relu(*addresses, *sizes)
    return result


class _NativeSquaredRelu(torch.autograd.Function):
    """It keeps only its output, which the next layer keeps anyway."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(squared := _call(x.contiguous(), None))
        return squared

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _call(ctx.saved_tensors[0], gradient.contiguous())
