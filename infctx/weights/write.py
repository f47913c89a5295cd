"""Write model files and checkpoints: whole, or not at all."""

import os
import secrets
from pathlib import Path
from typing import Any

import torch

from infctx.errors import UserError
from infctx.model.rwkv import RWKV


def save_atomically(content: dict[str, Any], path: Path) -> None:
    """`torch.save`, staged beside the target and renamed, so that a failure leaves what was there before."""
    staged = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with staged.open("wb") as file:
                torch.save(content, file)
                file.flush()
                os.fsync(file.fileno())
            staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:
        # torch reports a failed write as a RuntimeError, raised while it handles the OSError.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise UserError(
            f"Cannot write {str(path)!r}: {cause.strerror}. Free some space or choose another path."
        ) from error


def save_model(model: RWKV, path: Path, dtype: torch.dtype) -> None:
    """Write the flat dictionary of tensors that the `rwkv` package and its relatives load."""
    save_atomically({key: tensor.to("cpu", dtype) for key, tensor in model.state_dict().items()}, path)
