"""Checkpoint files and folders appear, change and vanish in one step, on any file system with atomic renames.

A folder cannot be renamed over another. It changes by getting a second subfolder, to which its pointer is then moved.
"""

import contextlib
import os
import secrets
import shutil
import threading
from pathlib import Path

from infctx.weights.sharded import POINTER, content_folder, is_checkpoint_folder
from infctx.weights.write import staged_file, staging_path, writing

CONTENT = "checkpoint"
"""The subfolder's usual name."""
_RECOVERY_SCRIPTS = "zero_to_*.py"
_publishing = threading.Lock()  # A run that is stuck is saved by another thread, and may then come back to life.


def publish(staged: Path, path: Path) -> None:
    """Put a whole file or folder in the place of `path`."""
    with _publishing, writing(path):
        if staged.is_dir():
            _point(staged, CONTENT)
        if staged.is_dir() and is_checkpoint_folder(path) and not path.is_symlink():
            _swap_content(staged, path)
        elif os.path.lexists(path) and (staged.is_dir() or path.is_dir()):
            # From a file to a folder or back. In between, auto-resume still finds the old one.
            old = path.rename(path.with_stem(f"{path.stem}-replaced-{secrets.token_hex(2)}"))
            staged.rename(path)
            remove(old)
        else:
            staged.replace(path)
        _flush(path.parent)


def duplicate(source: Path, path: Path) -> None:
    """With hard links where the file system has them, which take no time and no space."""
    staged = staging_path(path)
    try:
        with writing(path):
            if source.is_dir():
                shutil.copytree(content_folder(source), staged / CONTENT, copy_function=_link_or_copy)
                for script in source.glob(_RECOVERY_SCRIPTS):
                    shutil.copy(script, staged)
            else:
                _link_or_copy(source, staged)
        publish(staged, path)
    finally:
        discard(staged)


def remove(path: Path) -> None:
    """What the user has put into a checkpoint folder, such as an exported model, is moved beside it."""
    if is_checkpoint_folder(path) and not path.is_symlink():
        for entry in path.iterdir():
            if not (entry.name == POINTER or entry.match(_RECOVERY_SCRIPTS) or _is_content(entry)):
                entry.rename(path.with_name(f"{path.stem}-{entry.name}"))
        path = path.rename(staging_path(path))
    discard(path)


def remove_leftovers(folder: Path) -> None:
    """Of the saves and removals that were under way when a run was killed."""
    for path in folder.glob(".*.ckpt.*.tmp"):
        discard(path)


def discard(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()


def _swap_content(staged: Path, path: Path) -> None:
    name = f"{CONTENT}-{secrets.token_hex(4)}" if (path / CONTENT).exists() else CONTENT
    (staged / CONTENT).rename(path / name)
    _point(path, name)
    for entry in path.iterdir():
        if _is_content(entry) and entry.name != name:
            discard(entry)
    discard(staged)


def _is_content(entry: Path) -> bool:
    is_subfolder = entry.is_dir() and entry.name.partition("-")[0] == CONTENT
    return is_subfolder or entry.match(f".{POINTER}.*.tmp")


def _point(path: Path, name: str) -> None:
    _flush(path / name)
    with staged_file(path / POINTER) as pointer:
        pointer.write_text(name, encoding="utf-8")
        _flush(pointer)
    _flush(path)


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        _flush(Path(target))


def _flush(path: Path) -> None:
    """Against a power cut. Not every system can do this for a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
