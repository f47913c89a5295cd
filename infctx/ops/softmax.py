"""The softmax over the vocabulary, in place."""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from infctx.ops import cpu_library


class RowSummary(NamedTuple):
    """Each is [M, 1]."""

    largest: Tensor
    largest_at: Tensor
    total: Tensor
    """The sum of exp(logit - largest)."""


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("rows", "width", "is_double", "threads")),
        *((name, ctypes.c_void_p) for name in ("logits", "scales", *RowSummary._fields)),
    )


def scaled_softmax_(logits: Tensor, scales: Tensor, backend: str) -> RowSummary:
    """Replace each row of `logits` [M, V] with its softmax times that row of `scales` [M, 1]. No gradient."""
    if cpu_library.can_fuse(backend, logits, scales) and logits.is_contiguous():
        scales = scales.expand(len(logits), 1).contiguous()
        summary = RowSummary(*(torch.empty_like(scales, dtype=dtype) for dtype in (None, torch.int64, None)))
        addresses = (tensor.data_ptr() for tensor in (logits, scales, *summary))
        call = _Call(*logits.shape, logits.dtype == torch.float64, torch.get_num_threads(), *addresses)
        cpu_library.load().softmax_rows(ctypes.byref(call))
        return summary
    largest, largest_at = logits.max(dim=1, keepdim=True)
    total = logits.sub_(largest).exp_().sum(dim=1, keepdim=True)
    logits.mul_(scales / total)
    return RowSummary(largest, largest_at, total)
