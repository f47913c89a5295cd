"""Temporary files that take their target's place in one step, and that a killed process does not leave behind."""

import contextlib
import os
import re
import secrets
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

_DESCRIPTORS = Path("/proc/self/fd")


def staging_path(path: Path) -> Path:
    """A hidden name beside `path`, from where a rename is atomic."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")


@contextlib.contextmanager
def temporary_file(path: Path) -> Iterator[Path]:
    """Yield an empty file on the file system of `path`, to be written and given to `publish`.

    Where Linux allows it, the file has no name, so that it vanishes with the process even after SIGKILL.
    """
    if (descriptor := _open_unnamed(path.parent)) is not None:
        try:
            yield _DESCRIPTORS / str(descriptor)
        finally:
            os.close(descriptor)
        return
    staged = staging_path(path)
    with _unwinding_on_termination():
        try:
            staged.touch()
            yield staged
        finally:
            staged.unlink(missing_ok=True)


def publish(temporary: Path, path: Path) -> None:
    if temporary.parent != _DESCRIPTORS:
        temporary.replace(path)
        return
    named = staging_path(path)  # A link cannot replace a file.
    try:
        try:
            # With a directory descriptor, which the absolute path overrides, Python calls linkat and follows the link.
            os.link(temporary, named, src_dir_fd=int(temporary.name))
        except OSError:
            shutil.copyfile(temporary, named)
            flush(named)
        named.replace(path)
    finally:
        named.unlink(missing_ok=True)


def remove_leftovers(path: Path) -> None:
    """Remove what killed attempts to write `path` have left beside it, on a file system without unnamed files."""
    pattern = re.compile(re.escape(f".{path.name}.") + r"[0-9a-f]{8}\.tmp")
    with contextlib.suppress(OSError):
        for entry in list(path.parent.iterdir()):
            if pattern.fullmatch(entry.name):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _open_unnamed(folder: Path) -> int | None:
    if not (hasattr(os, "O_TMPFILE") and _DESCRIPTORS.is_dir()):
        return None
    try:
        return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    except OSError:  # NFS, for one, has no such files.
        return None


@contextlib.contextmanager
def _unwinding_on_termination() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into SystemExit, so that `finally` blocks run. A handler that is already set stays."""
    names = ("SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    signals = [one for one in signal.Signals if one.name in names and signal.getsignal(one) == signal.SIG_DFL]
    for one in signals:
        signal.signal(one, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        for one in signals:
            signal.signal(one, signal.SIG_DFL)
