"""Calls into the C++ WKV library. The structures mirror csrc/wkv.h."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

_OK, _OUT_OF_MEMORY = 0, 2
_ELEMENTS = (torch.float32, torch.float64, torch.bfloat16)
_NUMBERS = ("version", "batch", "length", "heads", "head_size", "element", "constant_decay", "threads")
_ARRAYS = ("resets", "y", "final_state", "checkpoints", "feedback")


class _Tensors(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in ("r", "k", "v", "w", "u", "a", "b", "state", "reset_state"))


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in _NUMBERS),
        ("inputs", _Tensors),
        ("gradients", _Tensors),
        *((name, ctypes.c_void_p) for name in _ARRAYS),
    )


def call(
    library: ctypes.CDLL,
    inputs: Sequence[Tensor | None],
    gradients: Sequence[Tensor | None],
    resets: Tensor | None,
    results: Sequence[Tensor | None],
) -> None:
    """Forward, or backward if there are `gradients`.

    Those and `inputs` follow `_Tensors`, and `results` runs from `y` to `feedback`. All of them are dense.
    """
    r, k, _, w, u, *_ = inputs
    assert k is not None
    assert w is not None
    resets = None if resets is None else resets.contiguous()
    arguments = _Call(
        4 if r is None else 7 if u is None else 6,
        *(*k.shape, 1)[:4],
        _ELEMENTS.index(k.dtype),
        w.ndim <= 2,
        torch.get_num_threads(),
        _Tensors(*map(_address, inputs)),
        _Tensors(*map(_address, gradients)),
        _address(resets),
        *map(_address, results),
    )
    function = "wkv_backward" if gradients else "wkv_forward"
    status = getattr(library, function)(ctypes.byref(arguments))
    if status == _OUT_OF_MEMORY:
        raise MemoryError(f"{function} ran out of memory on sequences of {list(k.shape)}")
    if status != _OK:
        raise RuntimeError(f"{function} refused its arguments (status {status})")


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None or tensor.numel() == 0 else tensor.data_ptr()
