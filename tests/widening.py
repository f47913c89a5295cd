"""Gives a CPU the matmuls with an fp32 result that torch has only on NVIDIA cards."""

import contextlib

import torch

from infctx.ops import matmul


def _addmm(total, left, right, out_dtype, *, beta=1, alpha=1, out):
    assert total.dtype == out.dtype == out_dtype == torch.float32
    return out.copy_(beta * total + alpha * _mm(left, right, out_dtype))


def _mm(left, right, out_dtype):
    assert left.dtype == right.dtype != out_dtype
    with torch.autocast("cpu", enabled=False):
        return left.to(out_dtype) @ right.to(out_dtype)


@contextlib.contextmanager
def widening_matmuls():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("addmm.dtype_out", _addmm, "CPU")
        library.impl("mm.dtype", _mm, "CPU")
        matmul.can_accumulate_in_fp32.cache_clear()
        try:
            yield
        finally:
            matmul.can_accumulate_in_fp32.cache_clear()
