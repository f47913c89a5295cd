"""The token shift: blends of each token with the one before it. The C++ form reads its input once for all of them."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from infctx.ops import cpu_library


def previous_tokens(x: Tensor, last: Tensor, resets: Tensor | None) -> Tensor:
    """For `x` [B, T, C], which follows `last` [B, C]. Zeros precede a token at which `resets` [B, T] is true."""
    previous = torch.cat([last.to(x.dtype).unsqueeze(1), x[:, :-1]], dim=1)
    return previous if resets is None else previous.masked_fill_(resets.unsqueeze(-1), 0)


def blend_with_previous(
    x: Tensor, last: Tensor, resets: Tensor | None, mixes: Sequence[Tensor], backend: str
) -> Sequence[Tensor]:
    """`x + (previous - x) * mix` for each of `mixes` [1, 1, C]."""
    if cpu_library.can_fuse(backend, x, last, *mixes):
        return _NativeBlends.apply(x, last, resets, torch.cat(list(mixes)))
    previous = previous_tokens(x, last, resets)
    return [x.lerp(previous, mix) for mix in mixes]


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("batch", "length", "width", "count", "is_double", "threads")),
        *((name, ctypes.c_void_p) for name in ("x", "last", "resets", "mixes", "blends", "d_x", "d_last", "d_mixes")),
    )


def _call(function: Any, inputs: Sequence[Any], blends: Sequence[Tensor], gradients: Sequence[Tensor] = ()) -> None:
    x = inputs[0]
    addresses = (ctypes.c_void_p * len(blends))(*(blend.data_ptr() for blend in blends))
    call = _Call(
        *x.shape,
        len(blends),
        x.dtype == torch.float64,
        torch.get_num_threads(),
        *(None if tensor is None else tensor.data_ptr() for tensor in inputs),
        ctypes.addressof(addresses),
        *(tensor.data_ptr() for tensor in gradients),
    )
    function(ctypes.byref(call))


class _NativeBlends(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        x, last, resets, mixes = dense = [None if tensor is None else tensor.contiguous() for tensor in inputs]
        assert x is not None and last is not None and mixes is not None  # noqa: PT018
        sizes = (last.shape, mixes.shape[1:], x.shape[:2] if resets is None else resets.shape)
        if sizes != ((len(x), x.shape[2]), (1, x.shape[2]), x.shape[:2]):
            raise ValueError(f"The state or the resets do not fit a batch of the shape {list(x.shape)}")
        ctx.save_for_backward(*dense)
        blends = tuple(torch.empty_like(x) for _ in mixes)
        _call(cpu_library.load().shift_forward, dense, blends)
        return blends

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *d_blends: Tensor) -> tuple[Tensor | None, ...]:
        x, last, _, mixes = inputs = ctx.saved_tensors
        shares = mixes.new_zeros(len(x) * -(-x.shape[1] // cpu_library.TASK_ROWS), *mixes.shape)
        d_x, d_last = torch.empty_like(x), torch.empty_like(last)
        dense = [gradient.contiguous() for gradient in d_blends]
        _call(cpu_library.load().shift_backward, inputs, dense, (d_x, d_last, shares))
        return d_x, d_last, None, shares.sum(dim=0)
