"""The directory at `data_path`: its manifest, its lock, and replacing it without deleting files of the user."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from infctx import files
from infctx.config.data import DataOptions
from infctx.data.store.manifest import FORMAT_1_DIRECTORY, MANIFEST_FILE, Manifest, file_sizes, read_manifest
from infctx.errors import UserError

WAITING = "Waiting for another process that is preparing {}."
_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)
# A file manager leaves these in any directory that it shows.
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")


def is_remote(data_path: str | None) -> bool:
    return "://" in str(data_path)


def local_directory(options: DataOptions) -> Path:
    if not options.data_path:
        raise UserError(
            "data.data_path is not set. Name the directory that holds the tokenized data, or is to hold it."
        )
    return Path(options.data_path).expanduser().resolve()


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Keep other processes out of the directory, and clean up after one that was killed."""
    with ExitStack() as stack:
        try:
            stack.enter_context(files.locked(files.hidden_sibling(directory, "lock"), WAITING.format(directory)))
        except OSError as error:
            # Data in a read-only place can still be used, and a build there fails by itself.
            if error.errno not in _READ_ONLY:
                raise
        else:
            files.recover_directory(directory)
            files.remove_leftovers(directory / MANIFEST_FILE)
        yield


@contextmanager
def replacing(directory: Path) -> Iterator[Path]:
    """Yield an empty directory that replaces `directory` if the block succeeds. The caller must hold the lock."""
    _check_replaceable(directory)
    with files.atomic_directory(directory) as new:
        yield new
        _check_replaceable(directory)  # Again, since a build can take hours.


def update_manifest(directory: Path, manifest: Manifest) -> None:
    """Rewrite the manifest of an up-to-date dataset. Nothing depends on it, so a read-only directory is no error."""
    with suppress(OSError), files.atomic_file(directory / MANIFEST_FILE) as temporary:
        manifest.write(temporary)


def _check_replaceable(directory: Path) -> None:
    if not directory.exists():
        return
    if not directory.is_dir():
        raise UserError(
            f"data.data_path ({directory}) is a file. Name a new directory; your own data goes in source_data_dir."
        )
    manifest = read_manifest(directory)
    names = file_sizes(directory).keys() - manifest.files.keys() if manifest else os.listdir(directory)
    kept = FORMAT_1_DIRECTORY if manifest and manifest.format_version > 1 else None
    others = sorted(name for name in names if Path(name).name not in _LITTER and Path(name).parts[0] != kept)
    if others:
        raise UserError(
            f"The data must be built, but data.data_path ({directory}) holds files that infctx did not write, "
            f"such as {others[0]}.\nA build replaces the whole directory: name a new one, or move those files out."
        )
    if os.path.ismount(directory) or Path.cwd().is_relative_to(directory):
        raise UserError(
            f"data.data_path ({directory}) is a mount point or the working directory, which a build cannot replace. "
            f"Name a directory inside it, such as {directory / 'datapath'}."
        )
