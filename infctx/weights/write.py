"""Write model files and checkpoints: whole, or not at all."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from infctx.errors import UserError
from infctx.model.rwkv import RWKV
from infctx.weights.targets import CONFIG, EXPORT_KEY, EXPORT_VERSION, WEIGHT_FILES, exported_files


def staging_path(path: Path) -> Path:
    """A hidden name beside `path`, from where a rename is atomic."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports a full disk, or any other failure to write, as a failure to write `path`."""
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


def save_durably(content: dict[str, Any], path: str | Path) -> None:
    with open(path, "wb") as file:
        torch.save(content, file)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`. A failure leaves what was there before."""
    staged = staging_path(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield staged
            staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)


def save_atomically(content: dict[str, Any], path: Path) -> None:
    with staged_file(path) as staged:
        save_durably(content, staged)


def save_model(model: RWKV, path: Path, dtype: torch.dtype) -> None:
    """Write the flat dictionary of tensors that the `rwkv` package and its relatives load."""
    save_atomically({key: tensor.to("cpu", dtype) for key, tensor in model.state_dict().items()}, path)


def save_safetensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    with staged_file(path) as staged:
        _save_safetensors(tensors, staged, [])


def save_pretrained(tensors: Mapping[str, Tensor], texts: Mapping[str, str], folder: Path) -> None:
    """Write the weights, and the `texts` by file name, in the place of an earlier export's. Other files stay."""
    names, exists = [WEIGHT_FILES[0], *texts], folder.is_dir()
    staged = staging_path(folder / "export" if exists else folder)  # An existing folder may be a mount point.
    with writing(folder):
        staged.mkdir(parents=True)
        try:
            _save_safetensors(tensors, staged / names[0], names)
            for name, text in texts.items():
                (staged / name).write_text(text + "\n", encoding="utf-8")
                flush(staged / name)
            if not exists:
                staged.rename(folder)
                return
            # The config goes first and comes last, so that nothing loads a mixture of two exports.
            for name in sorted(set(exported_files(folder)) - {names[0]}, key=lambda name: name != CONFIG):
                (folder / name).unlink(missing_ok=True)
            for name in sorted(names, key=lambda name: name == CONFIG):
                (staged / name).replace(folder / name)
        finally:
            shutil.rmtree(staged, ignore_errors=True)


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _save_safetensors(tensors: Mapping[str, Tensor], path: Path, files_of_folder: Sequence[str]) -> None:
    record = json.dumps({"format_version": EXPORT_VERSION, "files": files_of_folder})
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        safetensors.torch.save_file(contiguous, path, {"format": "pt", EXPORT_KEY: record})
    except safetensors.SafetensorError as error:
        if not (number := re.search(r"os error (\d+)", str(error))):
            raise
        raise OSError(int(number[1]), os.strerror(int(number[1]))) from error
    if path.stat().st_mode != usual_mode:  # Some releases make a file that only its owner can read.
        path.chmod(usual_mode)
    flush(path)
