"""Detect damage in a PyTorch file. It is a zip archive with a CRC for each member, which `torch.load` never checks."""

import errno
import time
import zipfile
from pathlib import Path
from typing import NamedTuple

from infctx.errors import UserError

_CHUNK_BYTES = 1 << 20


class DamagedFileError(UserError):
    """A model or checkpoint is truncated, incomplete or corrupt, as opposed to unreadable or of a later format."""


class FileStamp(NamedTuple):
    """Changes whenever the file is written or replaced, even if its modification time is then set back."""

    path: str
    size: int
    modified: int
    changed: int


_verified: set[FileStamp] = set()


def file_stamp(path: Path) -> FileStamp | None:
    """Return None if the file is so new that another write could get the same timestamp."""
    status = path.stat()
    tick = 2 * 10**9 if status.st_ctime_ns % 10**9 == 0 else 2 * 10**7  # Some file systems count whole seconds.
    if 0 <= time.time_ns() - status.st_ctime_ns < tick:
        return None
    return FileStamp(str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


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
            raise UserError(f"Cannot read {str(path)!r}: {error.strerror}.") from error
        raise damaged(path) from error
    if stamp and tensors:
        _verified.add(stamp)


def damaged(path: Path) -> DamagedFileError:
    return DamagedFileError(
        f"Cannot read {str(path)!r}: it is truncated or damaged ({path.stat().st_size:,} bytes). "
        "Download or copy it again, or use an earlier checkpoint."
    )
