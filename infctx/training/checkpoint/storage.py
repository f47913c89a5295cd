"""Write, duplicate and remove checkpoints, each in one atomic step.

A sharded checkpoint is a directory, and a directory cannot be renamed over another. So its pointer file names the
subdirectory with the content, and a new save adds a second subdirectory and then moves the pointer.
"""

import os
import secrets
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins import CheckpointIO

from infctx.files import atomic_file, discard, fsync, link_or_copy, staging_path, writing
from infctx.weights.read import find_file, read_checkpoint
from infctx.weights.sharded import POINTER, content_directory, is_sharded_checkpoint
from infctx.weights.write import save_durably

CONTENT = "checkpoint"
"""The usual name of the subdirectory with the content."""
STEP_MARKER = "step={}"
"""The name of an empty file in it that records the step."""
_RECOVERY_SCRIPTS = "zero_to_*.py"
_publishing = threading.Lock()  # The emergency thread and the main thread may both be saving.


class AtomicCheckpointIO(CheckpointIO):
    """Stages a file beside its target. Lightning's move from the temporary directory is not atomic across disks."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: object = None) -> None:
        with _staging(Path(path)) as staged:
            staged.parent.mkdir(parents=True, exist_ok=True)
            save_durably(checkpoint, staged)

    def load_checkpoint(self, path: str | Path, *args: object, **kwargs: object) -> dict[str, Any]:
        """Read with our own loader. Lightning's runs any code that a file names."""
        return read_checkpoint(find_file(path))

    def remove_checkpoint(self, path: str | Path) -> None:
        remove(Path(path))


def publish(staged: Path, path: Path) -> None:
    """Replace `path` with a completely written file or directory."""
    with _publishing, writing(path):
        if staged.is_dir():
            _write_pointer(staged, CONTENT)
        if staged.is_dir() and is_sharded_checkpoint(path) and not path.is_symlink():
            _swap_content(staged, path)
        elif os.path.lexists(path) and (staged.is_dir() or path.is_dir()):
            # From a file to a directory or back. In between, auto-resume still finds the old one.
            old = path.rename(path.with_stem(f"{path.stem}-replaced-{secrets.token_hex(2)}"))
            staged.rename(path)
            remove(old)
        else:
            staged.replace(path)
        fsync(path.parent)


def duplicate(source: Path, path: Path) -> None:
    """Copy a checkpoint, with hard links where the file system has them."""
    with _staging(path) as staged:
        if source.is_dir():
            shutil.copytree(content_directory(source), staged / CONTENT, copy_function=link_or_copy)
            for script in source.glob(_RECOVERY_SCRIPTS):
                shutil.copy(script, staged)
        else:
            link_or_copy(source, staged)


def remove(path: Path) -> None:
    """Remove a checkpoint. The user's own files in its directory, such as an export, are moved beside it."""
    if is_sharded_checkpoint(path) and not path.is_symlink():
        for entry in path.iterdir():
            if not (entry.name == POINTER or entry.match(_RECOVERY_SCRIPTS) or _is_content(entry)):
                entry.rename(path.with_name(f"{path.stem}-{entry.name}"))
        path = path.rename(staging_path(path))
    discard(path)


def remove_leftovers(directory: Path) -> None:
    """Remove the temporary files of saves and removals that were in progress when a run was killed."""
    for path in directory.glob(".*.ckpt.*.tmp"):
        discard(path)


@contextmanager
def _staging(path: Path) -> Iterator[Path]:
    """Yield a path to write to, and publish it as `path` if the block succeeds."""
    staged = staging_path(path)
    try:
        with writing(path):
            yield staged
        publish(staged, path)
    finally:
        discard(staged)


def _swap_content(staged: Path, path: Path) -> None:
    name = f"{CONTENT}-{secrets.token_hex(4)}" if (path / CONTENT).exists() else CONTENT
    (staged / CONTENT).rename(path / name)
    _write_pointer(path, name)
    for entry in path.iterdir():
        if _is_content(entry) and entry.name != name:
            discard(entry)
    discard(staged)


def _is_content(entry: Path) -> bool:
    is_subdirectory = entry.is_dir() and entry.name.partition("-")[0] == CONTENT
    return is_subdirectory or entry.match(f".{POINTER}.*.tmp")


def _write_pointer(path: Path, name: str) -> None:
    fsync(path / name)
    with atomic_file(path / POINTER) as pointer:
        pointer.write_text(name, encoding="utf-8")
    fsync(path)
