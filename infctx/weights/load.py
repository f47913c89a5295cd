"""From a file to a model."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from infctx.errors import UserError
from infctx.model.building import from_weights
from infctx.model.rwkv import RWKV
from infctx.model.spec import ModelSpec, read_spec
from infctx.weights.read import find_file, read_weights
from infctx.weights.stored import Weights

T = TypeVar("T")


def load_model(
    path: str | Path,
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    wkv_backend: str = "auto",
    grad_cp: bool = False,
    dropout: float = 0.0,
) -> RWKV:
    """The model in a .pth file or a checkpoint, in evaluation mode. Its generation and sizes come from the weights.

    Call it as `logits, state = model(tokens, state)`, with `tokens` of shape [B, T] and `state=None` at the start.
    """
    build = partial(from_weights, dtype=dtype, wkv_backend=wkv_backend, grad_cp=grad_cp, dropout=dropout)
    return interpret_file(path, build).to(device).eval()


def load_spec(path: str | Path) -> ModelSpec:
    """The generation and sizes of the model in a file, without reading its tensors."""
    return interpret_file(path, read_spec)


def interpret_file(path: str | Path, interpret: Callable[[Weights], T]) -> T:
    """What `interpret` makes of the weights in a file. Its complaints get the file's name."""
    file = find_file(path)
    weights = read_weights(file)
    try:
        return interpret(weights)
    except UserError as error:
        raise UserError(f"Cannot load {str(file)!r}. {error}") from error
