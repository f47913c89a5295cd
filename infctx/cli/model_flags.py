"""MODEL, `--base` and `--state`, as `generate` and `evaluate` take them."""

import logging

from torch import Tensor

from infctx.errors import UserError
from infctx.model.spec import ModelSpec, read_spec
from infctx.weights.adapters import STATE
from infctx.weights.load import check_state_base, interpret_file, read_state
from infctx.weights.read import find_file, read_file, tuned_from, weights_in

log = logging.getLogger(__name__)


def read_model_flags(model: str, base: str | None, state: str | None) -> tuple[ModelSpec, dict[str, Tensor] | None]:
    """The model's sizes and the state's tensors."""
    spec = interpret_file(model, read_spec, base)
    if base and not tuned_from(find_file(model)):
        log.warning(f"--base has no effect: {model!r} is a whole model, not a checkpoint of LoRA or state tuning.")
    if not state:
        return spec, None
    _require_state_alone(state)
    if spec.has_initial_state:
        log.warning(f"The state {state!r} takes the place of the tuned one that {model!r} has.")
    tensors = read_state(state, spec)
    check_state_base(state, model, base)
    return spec, tensors


def _require_state_alone(path: str) -> None:
    content = read_file(find_file(path))
    are_states = [name.endswith(STATE) for name in weights_in(content, path).stored]
    if all(are_states):
        return
    if not any(are_states):
        raise UserError(f"--state {path!r} holds no tuned state. To use its weights, give it as the model instead.")
    raise UserError(
        f"--state {path!r} holds other weights too, such as LoRA's, and its state suits only those. "
        "Give it as the model, without --state: that uses both."
    )
