"""Read one file of tensors, PyTorch's or safetensors, and detect damage in it.

The content tells the format, since the hub's cache keeps no suffix. A PyTorch file is a zip archive with a CRC for each
member, which `torch.load` never checks.
"""

import errno
import pickle
import time
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch

from infctx.errors import UserError, first_line

_ZIP, _PICKLE = b"PK", b"\x80"
_CHUNK_BYTES = 1 << 20
_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer, not the model. Run `git lfs pull`, or download the file itself.",
    b"<": "a web page, not a model. Download the file itself (a /resolve/ address, not /blob/).",
    b"GGUF": "a GGUF file, which infctx writes and does not read. Name the model that it was made from.",
}

_Stamp = tuple[str, int, int, int]
_verified: set[_Stamp] = set()


class DamagedFileError(UserError):
    """A model or checkpoint is truncated, incomplete or corrupt, as opposed to unreadable or of a later format."""


class _Placeholder:
    """Replaces each class that is pickled beside the tensors, so that none of the file's code runs."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_tensor_file(path: Path, verify: bool = True, skip_objects: bool = False) -> dict[str, Any]:
    """Return the dictionary in the file, whose tensors stay on the disk until they are used. No code from it is run.

    Without `verify`, the tensors' values are not checked for damage, and must not be used.
    With `skip_objects`, objects of other classes, such as DeepSpeed's, are replaced by placeholders and not refused.
    """
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise _unreadable(path, f"{error.strerror}.") from error
    is_safetensors = start[4:9] == b"\0\0\0\0{"  # The length of a JSON object, in eight bytes, and then that object.
    is_archive = not is_safetensors and not start.startswith(_PICKLE) and is_zip(path)
    if is_archive:
        verify_archive(path, verify)
    try:
        if is_safetensors:
            with safetensors.safe_open(path, "pt") as tensors:
                return {name: tensors.get_tensor(name) for name in tensors.keys()}  # noqa: SIM118
        classes = torch.serialization.get_unsafe_globals_in_checkpoint(path) if skip_objects else []
        with warnings.catch_warnings(), torch.serialization.safe_globals([(_Placeholder, name) for name in classes]):
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive)
    except Exception as error:  # What torch raises depends on where the damage is.
        if is_archive:
            verify_archive(path)
        raise _unreadable(path, None if is_safetensors else _other_problem(path, start, is_archive, error)) from error
    if not isinstance(content, dict):
        raise UserError(f"{str(path)!r} is not an RWKV model: it holds a {type(content).__name__}, not named tensors.")
    return content


def file_stamp(path: Path) -> _Stamp | None:
    """Return a value that changes whenever the file does, or None if a write could still get the same timestamp."""
    status = path.stat()
    tick = 2 * 10**9 if status.st_ctime_ns % 10**9 == 0 else 2 * 10**7  # Some file systems count whole seconds.
    if 0 <= time.time_ns() - status.st_ctime_ns < tick:
        return None
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_zip(path: Path) -> bool:
    try:
        return zipfile.is_zipfile(path)
    except zipfile.BadZipFile:  # Raised for some kinds of damage to an archive's end.
        return True


def verify_archive(path: Path, tensors: bool = True) -> None:
    """Raise DamagedFileError unless every member matches its CRC. Without `tensors`, their members are skipped.

    A process checks an unchanged file once. The result is not kept on disk, since a failing disk changes no timestamp.
    """
    try:
        if (stamp := file_stamp(path)) in _verified:
            return
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if not any(member.CRC for member in members):  # Saved after `set_crc32_options(False)`.
                return
            for member in members:
                if tensors or member.filename.split("/")[1:2] != ["data"]:
                    with archive.open(member) as content:  # The read that reaches the end compares the CRC.
                        while content.read(_CHUNK_BYTES):
                            pass
    except Exception as error:  # What zipfile raises depends on where the damage is.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # EINVAL: a seek to a bad offset.
            raise _unreadable(path, f"{error.strerror}.") from error
        raise _unreadable(path) from error
    if stamp and tensors:
        _verified.add(stamp)


def check_version(path: Path, version: int, latest: int) -> None:
    if version > latest:
        raise UserError(f"{str(path)!r} has format {version}, and this infctx reads up to {latest}. Upgrade infctx.")


@contextmanager
def loading(path: Path) -> Iterator[None]:
    """Add the file's name to any UserError."""
    try:
        yield
    except UserError as error:
        raise UserError(f"Cannot load {str(path)!r}. {error}") from error


def _unreadable(path: Path, problem: str | None = None) -> UserError:
    if problem:
        return UserError(f"Cannot read {str(path)!r}: {problem}")
    return DamagedFileError(
        f"Cannot read {str(path)!r}: it is truncated or damaged ({path.stat().st_size:,} bytes). "
        "Download or copy it again, or use an earlier checkpoint."
    )


def _other_problem(path: Path, start: bytes, is_archive: bool, error: Exception) -> str | None:
    """Say why torch cannot load the file, unless the reason is damage."""
    for signature, kind in _OTHER_FILES.items():
        if start.lstrip().startswith(signature):
            return f"it is {kind}"
    if isinstance(error, pickle.UnpicklingError) and (is_archive or start.startswith(_PICKLE)):
        return "it holds more than plainly saved tensors, and loading that could run code. Save its state_dict alone."
    # torch has no exception class for a failed mmap.
    if is_archive and (isinstance(error, MemoryError | OSError) or "unable to mmap" in str(error)):
        return f"it is whole, but torch cannot load it ({first_line(error)})."
    if any(start) and not start.startswith((_ZIP, _PICKLE)) and path.suffix not in (".ckpt", ".pt", ".safetensors"):
        return "it is not a PyTorch file, so it is no RWKV model. Name a .pth, .safetensors or .ckpt file."
    return None
