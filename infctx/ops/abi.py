"""Calls into a native WKV library. The structures mirror csrc/wkv.h."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_OK, _OUT_OF_MEMORY, _CUDA_ERROR = 0, 2, 1000
_ELEMENTS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_NUMBERS = ("version", "batch", "length", "heads", "head_size", "element", "constant_decay", "parts", "device")
_ARRAYS = ("resets", "y", "final_state", "checkpoints", "feedback", "workspace")


class _Tensors(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in ("r", "k", "v", "w", "u", "a", "b", "state"))


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in _NUMBERS),
        ("stream", ctypes.c_void_p),
        ("inputs", _Tensors),
        ("gradients", _Tensors),
        *((name, ctypes.c_void_p) for name in _ARRAYS),
    )


class Launch(NamedTuple):
    """Where a call runs, and in how many parts."""

    library: ctypes.CDLL
    parts: int
    device: int = 0
    stream: int = 0


def call(
    launch: Launch,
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
        launch.parts,
        launch.device,
        launch.stream,
        _Tensors(*map(_address, inputs)),
        _Tensors(*map(_address, gradients)),
        _address(resets),
        *map(_address, results),
    )
    library, function = launch.library, "wkv_backward" if gradients else "wkv_forward"
    if "wkv_workspace" in vars(library):
        # From torch's allocator, which will not hand it out again before this stream is done with it.
        workspace = k.new_empty(library.wkv_workspace(ctypes.byref(arguments), bool(gradients)), dtype=torch.float32)
        arguments.workspace = _address(workspace)
    status = getattr(library, function)(ctypes.byref(arguments))
    if status == _OUT_OF_MEMORY:
        raise MemoryError(f"{function} ran out of memory on sequences of {list(k.shape)}")
    if status >= _CUDA_ERROR:
        raise RuntimeError(
            f"CUDA error {status - _CUDA_ERROR} in {function}: {library.wkv_cuda_error(status).decode()}"
        )
    if status != _OK:
        raise RuntimeError(f"{function} refused its arguments (status {status})")


def declare_cuda_functions(library: ctypes.CDLL) -> ctypes.CDLL:
    library.wkv_workspace.restype = ctypes.c_int64
    library.wkv_cuda_error.restype = ctypes.c_char_p
    return library


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None or tensor.numel() == 0 else tensor.data_ptr()
