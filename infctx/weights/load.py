"""From a file to a model."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from infctx.errors import UserError
from infctx.mismatch import Mismatch, allowing, parse_mismatches, report_mismatch
from infctx.model.adapters import set_initial_state
from infctx.model.building import from_weights
from infctx.model.rwkv import RWKV
from infctx.model.spec import ModelSpec, read_spec
from infctx.ops.threads import stop_spinning
from infctx.weights.adapters import STATE, Adapter, check_fit, merged_adapter
from infctx.weights.export_record import read_export_record
from infctx.weights.lazy import LazyTensor, Weights
from infctx.weights.pretrained import folder_tensors, official_tensors, weights_file
from infctx.weights.read import find_file, fingerprint_of, read_file, read_weights, tuned_from, weights_in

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
    allow_mismatch: str | None = None,
) -> RWKV:
    """The model in a file or a checkpoint, in evaluation mode. Its generation and sizes come from the weights.

    `path` may also be a Hugging Face or fla folder, or an address such as hf://owner/repository/file.pth.
    Call it as `logits, state = model(tokens, state)`, with `tokens` of shape [B, T] and `state=None` at the start.
    The argument `state` names a file from state tuning, which is then what the model starts from.
    With `allow_mismatch="base_model"`, a state or a LoRA checkpoint is used although it was tuned on another model.
    """
    build = partial(from_weights, dtype=dtype, wkv_backend=wkv_backend, grad_cp=grad_cp, dropout=dropout)
    with allowing(*parse_mismatches(allow_mismatch)):
        model = interpret_file(path, build)
        if state is not None:
            set_initial_state(model, read_state(state, model.spec))
            check_state_base(state, path)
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


def check_state_base(
    state: str | Path, model: str | Path, base: str | Path | None = None, adapted: bool = False
) -> None:
    """Stop if the state is known to belong to another model. With `adapted`, an adapter is added to `model`."""
    file, model_file = find_file(state), find_file(model)
    tuned_on = base_fingerprint_of(file)
    if tuned_on in (None, base_fingerprint_of(model_file)):
        return
    record = read_export_record(file)
    if not fingerprint_of(model_file, base).matches(str(tuned_on)):
        fact = f"The state {str(state)!r} was tuned on another model than {str(model)!r}."
    elif record and record.needs_lora and not adapted:
        fact = f"The state {str(state)!r} was tuned together with LoRA, which {str(model)!r} lacks."
    else:
        return
    wanted = "was exported from its run" if record and record.needs_lora else "its run started from"
    report_mismatch(Mismatch.BASE_MODEL, fact, f"Name the model that {wanted}.")


def base_fingerprint_of(path: Path) -> str | None:
    """The fingerprint of the base model, if `path` is a checkpoint of LoRA or state tuning, or an export of one."""
    record = read_export_record(weights_file(path) or path)
    return record.base_fingerprint if record else tuned_from(path)


def with_adapter(model: Path, adapter: Adapter, what: str) -> Weights:
    """The weights of `model` with the adapter merged in. `what` names the adapter."""
    if not adapter.is_for_a_port:
        weights = merged_adapter(read_weights(model), adapter, what)
        if adapter.base_fingerprint:
            adapter.check_base(fingerprint_of(model), what, repr(str(model)))
        return weights
    if not weights_file(model):
        raise UserError(
            f"{what} was trained on a Hugging Face or fla model, whose layers are named like {adapter.targets[0]!r}. "
            "Give that model's folder as --base."
        )
    theirs = Weights({name: LazyTensor.of(tensor) for name, tensor in folder_tensors(model).items()})
    return weights_in(official_tensors(dict(merged_adapter(theirs, adapter, what)), model), model)


def load_spec(path: str | Path) -> ModelSpec:
    """The generation and sizes of the model in a file, without reading its tensors."""
    file = find_file(path)
    return interpreted(read_weights(file, verify=False), read_spec, file)


def interpret_file(path: str | Path, interpret: Callable[[Weights], T], base: str | Path | None = None) -> T:
    """What `interpret` makes of the weights in a file."""
    file = find_file(path)
    return interpreted(read_weights(file, base), interpret, file)


def interpreted(weights: Weights, interpret: Callable[[Weights], T], file: Path) -> T:
    """What `interpret` makes of the weights. Its errors get the name of their file."""
    try:
        return interpret(weights)
    except UserError as error:
        raise UserError(f"Cannot load {str(file)!r}. {error}") from error
