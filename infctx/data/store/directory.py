"""The folder at data_path: one process in it at a time, replaced only whole, and never at the cost of other files."""

import errno
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from infctx.data.store.manifest import KEPT_FOLDER, MANIFEST_FILE, Manifest, file_sizes, read_manifest
from infctx.errors import UserError

log = logging.getLogger(__name__)

_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)
# A file manager leaves these in any folder that it shows.
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")
_SILENT_SECONDS = 1


def is_remote(data_path: str | None) -> bool:
    return "://" in str(data_path)


@contextmanager
def holding(lock_file: Path, data_path: Path | str) -> Iterator[None]:
    """Waits for the lock as long as it takes. The system releases it if its holder is killed."""
    lock = FileLock(lock_file)
    try:
        lock.acquire(timeout=_SILENT_SECONDS)
    except Timeout:
        log.info(f"Waiting for another process that is preparing {data_path}.")
        lock.acquire(timeout=-1)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other processes out, and clears away what a killed one left."""
    with ExitStack() as stack:
        try:
            stack.enter_context(holding(_beside(folder, "lock"), folder))
        except OSError as error:
            # Data in a read-only place can still be used, and a build there fails by itself.
            if error.errno not in _READ_ONLY:
                raise
        else:
            _tidy_up(folder)
        yield


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `folder` if the block succeeds. Needs the lock."""
    _check_replaceable(folder)
    new = _beside(folder, "new")
    try:
        new.mkdir()
        yield new
        _flush(new)
        _check_replaceable(folder)  # Again, since a build can take hours.
        if folder.exists():
            _keep_version_1(folder, new / KEPT_FOLDER)
            folder.rename(_beside(folder, "old"))
        new.rename(folder)
    finally:
        _tidy_up(folder)


def refresh_manifest(folder: Path, saved: Manifest, **changes: Any) -> Manifest:
    """For data that is up to date. The write can wait, so a read-only folder is left alone. Needs the lock."""
    manifest = replace(saved, **changes)
    if manifest != saved:
        with suppress(OSError):
            draft = _beside(folder, "manifest")
            manifest.write(draft)
            draft.replace(folder / MANIFEST_FILE)
    return manifest


def _check_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UserError(
            f"data.data_path ({folder}) is a file. Name a new folder; your own data goes in source_data_dir."
        )
    manifest = read_manifest(folder)
    names = file_sizes(folder).keys() - manifest.files.keys() if manifest else os.listdir(folder)
    kept = KEPT_FOLDER if manifest and manifest.format_version > 1 else None
    others = sorted(name for name in names if Path(name).name not in _LITTER and Path(name).parts[0] != kept)
    if others:
        raise UserError(
            f"The data must be built, but data.data_path ({folder}) holds files that infctx did not write, "
            f"such as {others[0]}.\nA build replaces the whole folder: name a new one, or move those files out."
        )
    if os.path.ismount(folder) or Path.cwd().is_relative_to(folder):
        raise UserError(
            f"data.data_path ({folder}) is a mount point or the working directory, which a build cannot replace. "
            f"Name a folder inside it, such as {folder / 'datapath'}."
        )


def _keep_version_1(folder: Path, target: Path) -> None:
    """Carry data of format version 1 over into a new build, for the runs that were started on it."""
    manifest = read_manifest(folder)
    kept = folder if manifest and manifest.format_version == 1 else folder / KEPT_FOLDER
    if kept.is_dir():
        shutil.copytree(kept, target, symlinks=True, copy_function=_link_or_copy)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Not every file system has hard links.
        _flush_file(Path(shutil.copyfile(source, target)))


def _tidy_up(folder: Path) -> None:
    """Removes what a build left, and puts the old data back if the build stopped between its two renames."""
    old = _beside(folder, "old")
    if old.exists() and not folder.exists():
        old.rename(folder)
    for leftover in (old, _beside(folder, "new")):
        shutil.rmtree(leftover, ignore_errors=True)


def _flush(folder: Path) -> None:
    """Otherwise a power cut could keep the rename and lose the content."""
    for path in folder.rglob("*"):
        if path.is_file():
            _flush_file(path)


def _flush_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _beside(folder: Path, purpose: str) -> Path:
    return folder.parent / f".{folder.name}.infctx-{purpose}"
