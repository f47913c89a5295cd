"""Write model files and checkpoints: whole, or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from infctx.errors import UserError
from infctx.model.rwkv import RWKV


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
            f"Cannot write {str(path)!r}: {cause.strerror}. Free some space or choose another path."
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
