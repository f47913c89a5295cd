"""The directory at `data_path`: its manifest, its lock, and replacing it without deleting files of the user."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from infctx import files
from infctx.config.data import DataOptions
from infctx.config.preference import PreferenceRows
from infctx.data.stats import DatasetStats
from infctx.errors import UserError

MANIFEST_FILE = "infctx_manifest.json"
FORMAT_VERSION = 2
FORMAT_1_DIRECTORY = "version-1"
"""The subdirectory in which a rebuilt dataset keeps the one of format 1 that it replaced: see `format_1`."""

WAITING = "Waiting for another process that is preparing {}."
_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)
# A file manager leaves these in any directory that it shows.
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")


@dataclass(frozen=True)
class Manifest:
    fingerprint: str
    tokenizer: str
    tokenizer_vocab_size: int
    source_hashes: dict[str, str]
    """Content hashes by path, size and time, which spare reading an unchanged source again."""
    files: dict[str, int]
    """The size of each file of the dataset: all that a rebuild may delete."""
    tokenizer_identity: str = ""
    accounts: dict[str, DatasetStats] = field(default_factory=dict)
    """The statistics of each part of the source, by title."""
    is_sorted: bool = False
    tokenizer_settings: dict[str, Any] | None = None
    """Further arguments of `load_tokenizer`. None for a datapack of ready-made ids."""
    template: dict[str, Any] | None = None
    """The fields of the `Template` that its rows were written in, if they have prompts and answers."""
    end_token: int = 0
    has_own_test: bool = True
    """Whether the validation rows are the user's choice. False if test_split chose them."""
    settings_digest: str = ""
    """A hash of everything in the fingerprint that is known without asking the hub."""
    entry_names: list[str] | None = None
    """For a datapack, a distinct name for each entry."""
    entry_test_rows: list[int] | None = None
    """For a datapack, how many validation rows each entry gave, in their saved order. Format 1 lacks both."""
    preference_rows: PreferenceRows | None = None
    """Set if the rows are for preference tuning, in the form that `data.preference` describes."""
    format_version: int = FORMAT_VERSION

    def write(self, file: Path) -> None:
        content = {"format_version": self.format_version, **vars(self)}
        file.write_text(json.dumps(content, indent=2, default=DatasetStats.to_json), encoding="utf-8")


def file_sizes(directory: Path) -> dict[str, int]:
    """Return the size of each file and link below `directory`, by relative path, apart from the manifest."""
    files = (path for path in sorted(directory.rglob("*")) if path.is_symlink() or not path.is_dir())
    sizes = {file.relative_to(directory).as_posix(): file.lstat().st_size for file in files}
    sizes.pop(MANIFEST_FILE, None)
    return sizes


def read_manifest(directory: Path) -> Manifest | None:
    """Read the manifest in `directory`, if there is one, and check that it still describes the files."""
    file = directory / MANIFEST_FILE
    if not file.is_file():
        return None
    remedy = f"Delete the directory to build it again, or only {MANIFEST_FILE} to use the data as it is."
    try:
        fields = json.loads(file.read_bytes())
        if (version := fields["format_version"]) > FORMAT_VERSION:
            raise UserError(
                f"The dataset in data.data_path ({directory}) has format version {version}, and this infctx reads "
                f"up to version {FORMAT_VERSION}. Upgrade infctx, or choose another data_path."
            )
        accounts = {title: DatasetStats.from_json(saved) for title, saved in fields.pop("accounts", {}).items()}
        manifest = Manifest(**fields, accounts=accounts)
        sizes = {directory / name: size for name, size in manifest.files.items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{file} is damaged ({error}).\n{remedy}") from error
    for path, size in sizes.items():
        if not path.is_file() or path.stat().st_size != size:
            raise UserError(f"{path} was changed or removed after the dataset in data.data_path was built.\n{remedy}")
    return manifest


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
