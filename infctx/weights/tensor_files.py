"""One file of tensors, PyTorch's or safetensors. Its content tells which: the hub's cache keeps no suffix."""

import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

import safetensors
import torch

from infctx.errors import UserError


def read_tensor_file(path: Path) -> dict[str, Any]:
    """The dictionary in the file, whose tensors stay on the disk until they are used. No code from it is run."""
    try:
        content = _load_safetensors(path) if _is_safetensors(_start_of(path)) else _load_torch(path)
    except PermissionError as error:
        raise UserError(f"Cannot read {str(path)!r}: {error.strerror}.") from error
    except Exception as error:  # What torch raises depends on where the damage is.
        raise UserError(f"Cannot read {str(path)!r}: {_diagnose(path, error)}") from error
    if not isinstance(content, dict):
        raise UserError(f"{str(path)!r} is not an RWKV model: it holds a {type(content).__name__}, not named tensors.")
    return content


def _load_torch(path: Path) -> object:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected pickle protocol")
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def _load_safetensors(path: Path) -> object:
    with safetensors.safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def _is_safetensors(start: bytes) -> bool:
    """Such a file starts with the length of a JSON object, in eight bytes, and then that object."""
    return start[4:9] == b"\0\0\0\0{"


def _diagnose(path: Path, error: Exception) -> str:
    start = _start_of(path)
    if not _is_safetensors(start):
        if start.startswith(b"version https://git-lfs"):
            return "it is a Git LFS pointer, not the model. Run `git lfs pull`, or download the file itself."
        if start.lstrip().startswith(b"<"):
            return "it is a web page, not a model. Download the file itself (a /resolve/ address, not /blob/)."
        if start.startswith(b"GGUF"):
            return "it is a GGUF file, which infctx writes and does not read. Name the model that it was made from."
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            return (
                "it holds Python objects besides tensors, and loading those could run code. Save its state_dict alone."
            )
        if start and not start.startswith((b"PK", b"\x80")):
            return "it is not a PyTorch file, so it is no RWKV model. Name a .pth, .safetensors or .ckpt file."
    return f"it is truncated or damaged ({path.stat().st_size:,} bytes). Download or copy it again."
