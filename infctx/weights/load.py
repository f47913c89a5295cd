"""From a file to a model."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from infctx.errors import UserError
from infctx.model.adapters import set_initial_state
from infctx.model.building import from_weights
from infctx.model.rwkv import RWKV
from infctx.model.spec import ModelSpec, read_spec
from infctx.ops.threads import stop_spinning
from infctx.weights.adapters import STATE, check_fit
from infctx.weights.read import find_file, read_file, read_weights, weights_in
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
    state: str | Path | None = None,
) -> RWKV:
    """The model in a file or a checkpoint, in evaluation mode. Its generation and sizes come from the weights.

    `path` may also be a Hugging Face or fla folder, or an address such as hf://owner/repository/file.pth.
    Call it as `logits, state = model(tokens, state)`, with `tokens` of shape [B, T] and `state=None` at the start.
    The argument `state` names a file from state tuning, which is then what the model starts from.
    """
    build = partial(from_weights, dtype=dtype, wkv_backend=wkv_backend, grad_cp=grad_cp, dropout=dropout)
    model = interpret_file(path, build)
    if state is not None:
        set_initial_state(model, read_state(state, model.spec))
    if torch.device(device).type == "cpu":
        stop_spinning()
    return model.to(device).eval()


def read_state(path: str | Path, spec: ModelSpec) -> dict[str, Tensor]:
    """A state file, or a checkpoint of state tuning, that fits a model of this spec."""
    if spec.arch == "v4":
        raise UserError(f"The state {str(path)!r} cannot be used: RWKV-4 has no state files.")
    content = read_file(find_file(path))
    tensors = dict(weights_in(content, path))
    shape = (spec.n_head, spec.head_size, spec.head_size)
    check_fit(tensors, {f"blocks.{layer}{STATE}": shape for layer in range(spec.n_layer)}, f"The state {str(path)!r}")
    return tensors


def load_spec(path: str | Path) -> ModelSpec:
    """The generation and sizes of the model in a file, without reading its tensors."""
    return interpret_file(path, read_spec)


def interpret_file(path: str | Path, interpret: Callable[[Weights], T], base: str | Path | None = None) -> T:
    """What `interpret` makes of the weights in a file. Its complaints get the file's name."""
    file = find_file(path)
    weights = read_weights(file, base)
    try:
        return interpret(weights)
    except UserError as error:
        raise UserError(f"Cannot load {str(file)!r}. {error}") from error
