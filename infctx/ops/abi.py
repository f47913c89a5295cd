"""Calls into a native WKV library. The structures mirror csrc/wkv.h."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

CHECKPOINT_INTERVAL = 64

_OK, _OUT_OF_MEMORY = 0, 2
_SIZES = ("version", "batch", "length", "heads", "head_size", "element_size", "constant_decay", "threads")


class _Tensors(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in ("r", "k", "v", "w", "u", "a", "b", "state"))


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in _SIZES),
        ("inputs", _Tensors),
        ("gradients", _Tensors),
        *((name, ctypes.c_void_p) for name in ("resets", "y", "final_state", "checkpoints", "feedback")),
    )


def call(
    library: ctypes.CDLL,
    function: str,
    inputs: Sequence[Tensor | None],
    gradients: Sequence[Tensor | None],
    resets: Tensor | None,
    results: Sequence[Tensor | None],
) -> None:
    """`inputs` and `gradients` follow `_Tensors`, and `results` the last fields of `_Call`. All three are dense."""
    r, _, _, w, u, *_ = inputs
    assert r is not None
    assert w is not None
    resets = None if resets is None else resets.contiguous()
    arguments = _Call(
        7 if u is None else 6,
        *r.shape,
        r.element_size(),
        w.ndim == 2,
        torch.get_num_threads(),
        _Tensors(*map(_address, inputs)),
        _Tensors(*map(_address, gradients)),
        _address(resets),
        *map(_address, results),
    )
    status = getattr(library, function)(ctypes.byref(arguments))
    if status == _OUT_OF_MEMORY:
        raise MemoryError(f"{function} ran out of memory on sequences of {list(r.shape)}")
    if status != _OK:
        raise RuntimeError(f"{function} refused its arguments (status {status})")


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None or tensor.numel() == 0 else tensor.data_ptr()
