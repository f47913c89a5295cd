"""The cache directory, file locks, and atomic writes of files and directories.

An atomic write leaves either the old content or all of the new, after SIGKILL, a full disk or a power cut.
"""

import errno
import logging
import os
import re
import secrets
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from infctx.errors import UserError

log = logging.getLogger(__name__)

_DESCRIPTORS = Path("/proc/self/fd")
_MAX_NAME_BYTES = 240  # A file name may have 255, and a staging name adds 14.
_SILENT_SECONDS = 1


def cache_directory() -> Path:
    """Return the directory for files that infctx can make again. It may not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "infctx")
    return Path(os.path.expanduser(os.environ.get("INFCTX_CACHE_DIR") or default)).absolute()


@contextmanager
def locked(lock_file: Path, waiting_message: str | None = None) -> Iterator[None]:
    """Hold a lock between processes, waiting as long as it takes. The system releases it if its holder is killed."""
    from filelock import FileLock, Timeout

    lock = FileLock(lock_file)
    try:
        acquired = lock.acquire(timeout=_SILENT_SECONDS)
    except Timeout:
        if waiting_message:
            log.info(waiting_message)
        acquired = lock.acquire(timeout=-1)
    with acquired:
        yield


def require_writable(directory: Path, what: str, remedy: str) -> None:
    """Raise UserError unless a file can be made in a directory, which need not exist yet. This leaves nothing behind.

    It tries a file, since some mounts refuse one that their permissions allow.
    """
    try:
        nearest = next(path for path in (directory, *directory.parents) if path.exists() or path.is_symlink())
        if not nearest.is_dir():
            raise OSError(errno.ENOTDIR, f"{str(nearest)!r} is a {'file' if nearest.exists() else 'broken link'}")
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UserError(f"Cannot write {what} to {str(directory)!r}: {error.strerror}. {remedy}") from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk, or any other failure to write, into a UserError that names `path`."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch reports a failed write as a RuntimeError, raised while it handles the OSError.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise UserError(
            f"Cannot write {str(path)!r}: {cause.strerror or cause}. Free some space or choose another path."
        ) from error


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary file that replaces `path` if the block succeeds. Its own name has another suffix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _temporary_file(path) as temporary:
        yield temporary
        fsync(temporary)
        _publish(temporary, path)


@contextmanager
def atomic_files(directory: Path, names: Sequence[str], outdated: Iterable[str] = ()) -> Iterator[dict[str, Path]]:
    """Yield temporary files by name. If the block succeeds, move them into `directory` and remove the `outdated` ones.

    The last name is removed first and written last. Make it the file that readers start from, such as config.json,
    and nothing can load a mixture of old and new files. Other files in the directory stay.
    """
    directory.parent.mkdir(parents=True, exist_ok=True)
    near = directory / "export" if directory.is_dir() else directory  # An existing directory may be a mount point.
    remove_leftovers(near)
    with ExitStack() as stack:
        temporaries = {name: stack.enter_context(_temporary_file(near)) for name in names}
        yield temporaries
        for temporary in temporaries.values():
            fsync(temporary)
        directory.mkdir(exist_ok=True)
        for name in (names[-1], *(name for name in outdated if name not in names)):
            (directory / name).unlink(missing_ok=True)
        for name, temporary in temporaries.items():
            _publish(temporary, directory / name)


@contextmanager
def atomic_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty directory that replaces `directory`, with all that it holds, if the block succeeds.

    This takes two renames. So hold a lock around every use of the directory, and call `recover_directory` on taking it.
    """
    new = hidden_sibling(directory, "new")
    try:
        new.mkdir()
        yield new
        for path in filter(Path.is_file, new.rglob("*")):
            fsync(path)
        if directory.exists():
            directory.rename(hidden_sibling(directory, "old"))
        new.rename(directory)
    finally:
        recover_directory(directory)


def recover_directory(directory: Path) -> None:
    """Clean up after `atomic_directory`, and restore the old content if it was killed between its two renames."""
    old = hidden_sibling(directory, "old")
    if old.exists() and not directory.exists():
        old.rename(directory)
    discard(old)
    discard(hidden_sibling(directory, "new"))


def hidden_sibling(path: Path, purpose: str) -> Path:
    """Return a fixed hidden name beside `path`, such as that of its lock file."""
    return path.parent / f".{path.name}.infctx-{purpose}"


def staging_path(path: Path) -> Path:
    """Return a new hidden name beside `path`, from which a rename is atomic."""
    return path.with_name(f"{_staging_prefix(path)}{secrets.token_hex(4)}.tmp")


def remove_leftovers(path: Path) -> None:
    """Remove the staging files that killed attempts to write `path` have left beside it."""
    pattern = re.compile(re.escape(_staging_prefix(path)) + r"[0-9a-f]{8}\.tmp")
    with suppress(OSError):
        for entry in list(path.parent.iterdir()):
            if pattern.fullmatch(entry.name):
                discard(entry)


def discard(path: Path) -> None:
    """Remove a file, a link or a directory, and ignore any failure."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def link_or_copy(source: str | Path, target: str | Path, src_dir_fd: int | None = None) -> None:
    """Make a hard link, or a copy on a file system that has none."""
    try:
        os.link(source, target, src_dir_fd=src_dir_fd)
    except OSError:
        shutil.copyfile(source, target)
        fsync(Path(target))


def fsync(path: Path) -> None:
    """Write a file's content or a directory's entries to disk, so that a power cut cannot keep a later rename alone."""
    with suppress(OSError) if path.is_dir() else nullcontext():  # Not every system can sync a directory.
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _staging_prefix(path: Path) -> str:
    return f".{os.fsencode(path.name)[-_MAX_NAME_BYTES:].decode(errors='ignore')}."


@contextmanager
def _temporary_file(path: Path) -> Iterator[Path]:
    """Yield an empty file on the file system of `path`. On Linux it has no name, so even SIGKILL leaves nothing."""
    descriptor = None
    if hasattr(os, "O_TMPFILE") and _DESCRIPTORS.is_dir():
        with suppress(OSError):  # NFS, for one, has no unnamed files.
            descriptor = os.open(path.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
    if descriptor is not None:
        with open(descriptor, "rb"):  # This closes it afterward.
            yield _DESCRIPTORS / str(descriptor)
        return
    staged = staging_path(path)
    with _unwinding_on_termination():
        try:
            staged.touch()
            yield staged
        finally:
            discard(staged)


def _publish(temporary: Path, path: Path) -> None:
    if temporary.parent != _DESCRIPTORS:
        temporary.replace(path)
        return
    named = staging_path(path)  # A link cannot replace a file, but a rename can.
    try:
        # With a directory descriptor, which the absolute path overrides, Python calls linkat and follows the link.
        link_or_copy(temporary, named, src_dir_fd=int(temporary.name))
        named.replace(path)
    finally:
        discard(named)


@contextmanager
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
