"""Loads a model from its files: the weights, and optionally a base model, an adapter and a tuned state."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from infctx.errors import UserError
from infctx.mismatch import Mismatch, allowing, parse_mismatches, report_mismatch
from infctx.model.adapters import is_state_tensor, state_shapes
from infctx.model.rwkv import RWKV
from infctx.model.spec import ModelSpec, read_spec
from infctx.weights import inference
from infctx.weights.adapters import Adapter, check_fit, merged_adapter, read_adapter
from infctx.weights.lazy import LazyTensor, Weights
from infctx.weights.pretrained import directory_tensors, official_tensors, weights_file
from infctx.weights.read import find_file, fingerprint_of, read_file, read_weights, tuned_from, weights_in
from infctx.weights.targets import read_export_record

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class ModelFiles:
    """The files that make up a model. `load_model`, `generate` and `evaluate` all load through this class."""

    path: str | Path
    """A model file, a checkpoint, a Hugging Face or fla directory, or an address like hf://owner/name/file.pth."""
    base: str | Path | None = None
    """The model that the checkpoint of an adapter or of state tuning started from, if it has moved."""
    adapter: str | Path | None = None
    """An adapter directory, which is merged into the weights."""
    state: str | Path | None = None
    """A file from state tuning, which every text then starts from."""

    @classmethod
    def of(cls, model: "str | Path | ModelFiles") -> "ModelFiles":
        return model if isinstance(model, ModelFiles) else cls(model)

    def spec(self) -> ModelSpec:
        """Return the model's generation and sizes, after checking that the state and the base belong to it."""
        return self._spec_and_state[0]

    def load(
        self, precision: str | torch.dtype, device: torch.device, **settings: Any
    ) -> tuple[RWKV, torch.dtype | None]:
        """Return the model in evaluation mode, and its autocast dtype. The arguments are those of `load_at`."""
        state, file = self._spec_and_state[1], find_file(self.path)
        if not self.adapter:
            weights = read_weights(file, self.base)
        else:
            weights = with_adapter(file, read_adapter(self.adapter), f"The adapter {str(self.adapter)!r}", self.base)
        return interpreted(weights, partial(inference.load_at, precision, device=device, state=state, **settings), file)

    @cached_property
    def _spec_and_state(self) -> tuple[ModelSpec, dict[str, Tensor] | None]:
        spec, model = interpret_file(self.path, read_spec, self.base), str(self.path)
        if self.base and not tuned_from(find_file(model)):
            log.warning(f"--base has no effect: {model!r} is a whole model, not the checkpoint of an adapter or state.")
        if not self.state:
            return spec, None
        _require_state_alone(str(self.state))
        if spec.has_initial_state:
            log.warning(f"The state {str(self.state)!r} replaces the tuned one that {model!r} has.")
        tensors = read_state(self.state, spec)
        check_state_base(self.state, model, self.base, adapted=bool(self.adapter))
        return spec, tensors


def load_model(
    path: str | Path,
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    wkv_backend: str = "auto",
    grad_cp: bool = False,
    dropout: float = 0.0,
    base: str | Path | None = None,
    adapter: str | Path | None = None,
    state: str | Path | None = None,
    allow_mismatch: str | None = None,
) -> RWKV:
    """Load a model in evaluation mode. Its generation and sizes are read from the weights.

    Call it as `logits, state = model(tokens, state)`, with `tokens` of shape [B, T] and `state=None` at the start.
    `ModelFiles` describes `path`, `base`, `adapter` and `state`. With `allow_mismatch="base_model"`, a state, an
    adapter or an adapter's checkpoint is used even if it was tuned on another model.
    """
    files = ModelFiles(path, base, adapter, state)
    with allowing(*parse_mismatches(allow_mismatch)):
        return files.load(dtype, torch.device(device), wkv_backend=wkv_backend, grad_cp=grad_cp, dropout=dropout)[0]


def read_state(path: str | Path, spec: ModelSpec) -> dict[str, Tensor]:
    """Read a state file or a checkpoint of state tuning, and check that it fits a model of this spec."""
    if spec.arch == "v4":
        raise UserError(f"The state {str(path)!r} cannot be used: RWKV-4 has no state files.")
    content = read_file(find_file(path))
    tensors = dict(weights_in(content, path))
    check_fit(tensors, state_shapes(spec), f"The state {str(path)!r}")
    return tensors


def _require_state_alone(path: str) -> None:
    content = read_file(find_file(path))
    are_states = [is_state_tensor(name) for name in weights_in(content, path).stored]
    if all(are_states):
        return
    if not any(are_states):
        raise UserError(f"The state {path!r} holds no tuned state. To use its weights, give it as the model instead.")
    raise UserError(
        f"The state {path!r} holds other weights too, such as an adapter's, and its state suits only those. "
        "Give it as the model, without --state: that uses both."
    )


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
        fact = f"The state {str(state)!r} was tuned together with LoRA or MiSS, which {str(model)!r} lacks."
    else:
        return
    wanted = "was exported from its run" if record and record.needs_lora else "its run started from"
    report_mismatch(Mismatch.BASE_MODEL, fact, f"Name the model that {wanted}.")


def base_fingerprint_of(path: Path) -> str | None:
    """Return the base model's fingerprint, if `path` is the checkpoint of an adapter or state, or its export."""
    record = read_export_record(weights_file(path) or path)
    return record.base_fingerprint if record else tuned_from(path)


def with_adapter(model: Path, adapter: Adapter, what: str, base: str | Path | None = None) -> Weights:
    """Return the weights of `model` with the adapter merged in. `what` names the adapter in errors."""
    if not adapter.has_hf_names:
        weights = merged_adapter(read_weights(model, base), adapter, what)
        if adapter.base_fingerprint:
            adapter.check_base(fingerprint_of(model, base), what, repr(str(model)))
        return weights
    if not weights_file(model):
        raise UserError(
            f"{what} was trained on a Hugging Face or fla model, whose layers are named like {adapter.targets[0]!r}. "
            "Give that model's directory as --base."
        )
    theirs = Weights({name: LazyTensor.of(tensor) for name, tensor in directory_tensors(model).items()})
    return weights_in(official_tensors(dict(merged_adapter(theirs, adapter, what)), model), model)


def load_spec(path: str | Path) -> ModelSpec:
    """Return the generation and sizes of the model in a file, without reading its tensors."""
    file = find_file(path)
    return interpreted(read_weights(file, verify=False), read_spec, file)


def interpret_file(path: str | Path, interpret: Callable[[Weights], T], base: str | Path | None = None) -> T:
    """Return `interpret(weights)` for the weights in a file."""
    file = find_file(path)
    return interpreted(read_weights(file, base), interpret, file)


def interpreted(weights: Weights, interpret: Callable[[Weights], T], file: Path) -> T:
    """Return `interpret(weights)`, and add the file's name to any UserError that it raises."""
    try:
        return interpret(weights)
    except UserError as error:
        raise UserError(f"Cannot load {str(file)!r}. {error}") from error
