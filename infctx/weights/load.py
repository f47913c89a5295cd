"""Load a model from its files: the weights, and optionally a base model, an adapter and a tuned state."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from infctx.errors import Mismatch, UserError, allowing, parse_mismatches, report_mismatch
from infctx.model.adapters import is_state_tensor, set_initial_state, state_shapes
from infctx.model.building import empty_model, fill, matrices
from infctx.model.rwkv import RWKV
from infctx.model.spec import ModelSpec, read_spec
from infctx.ops.devices import DTYPES, is_out_of_memory
from infctx.ops.host_memory import free_memory, reuse_memory, trim_heap
from infctx.ops.threads import stop_spinning
from infctx.weights.adapters import check_fit, read_adapter
from infctx.weights.hub import weights_file
from infctx.weights.lazy import Weights
from infctx.weights.pretrained import directory_tensors, official_tensors
from infctx.weights.read import find_model, fingerprint_of, read_file, read_weights, tuned_from, weights_in
from infctx.weights.tensor_files import loading
from infctx.weights.write import read_export_record, rounded

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFiles:
    """The files that make up a model. `load_model`, `generate`, `evaluate` and `export` all load through this class."""

    path: str | Path
    """A model file, a checkpoint, a Hugging Face or fla directory, or an address like hf://owner/name/file.pth.

    A run's directory means its last checkpoint, or its best one if the run stopped early.
    """
    base: str | Path | None = None
    """The model that the checkpoint of an adapter or of state tuning started from, if it has moved."""
    adapter: str | Path | None = None
    """An adapter directory, which is merged into the weights."""
    state: str | Path | None = None
    """A file from state tuning, which every text then starts from."""

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            given = "None" if self.path is None else f"an object of the class {type(self.path).__name__}"
            raise UserError(f"The model is {given}. Pass the path of a model file or a checkpoint.")

    @classmethod
    def of(cls, model: "str | Path | ModelFiles") -> "ModelFiles":
        return model if isinstance(model, ModelFiles) else cls(model)

    @cached_property
    def file(self) -> Path:
        return find_model(self.path, announce=True)

    def spec(self) -> ModelSpec:
        """Return the model's generation and sizes, after checking that the state and the base belong to it."""
        return self._spec_and_state[0]

    def weights(self) -> Weights:
        """Return the weights, with the adapter merged in and without the `state`."""
        if not self.adapter:
            return read_weights(self.file, self.base)
        adapter, what = read_adapter(self.adapter), f"The adapter {str(self.adapter)!r}"
        if not adapter.has_hf_names:
            weights = adapter.merged_into(read_weights(self.file, self.base), what)
            if adapter.base_fingerprint:
                adapter.check_base(fingerprint_of(self.file, self.base), what, repr(str(self.file)))
            return weights
        if not (file := weights_file(self.file)):
            raise UserError(
                f"{what} was trained on a Hugging Face or fla model, whose layers are named like "
                f"{adapter.targets[0]!r}. Give that model's directory as --base."
            )
        return Weights(official_tensors(adapter.merged_into(Weights(directory_tensors(file)), what), self.file))

    def load(
        self, precision: str | torch.dtype, device: torch.device, as_exported: bool = False, **settings: str | float
    ) -> tuple[RWKV, torch.dtype | None]:
        """Return the model in evaluation mode and its autocast dtype. Each tensor is converted as it is read.

        A name such as "bf16" means mixed precision, in which only the matrices are 16-bit. They are rounded to the
        nearest value, as in training, or with `as_exported` stochastically. A dtype applies to every parameter, without
        autocast. The `settings` are passed to `RWKV`.
        """
        state, weights = self._spec_and_state[1], self.weights()
        dtype = DTYPES[precision] if isinstance(precision, str) else precision
        autocast = dtype if isinstance(precision, str) and dtype.itemsize == 2 else None
        with loading(self.file):
            model = empty_model(weights, torch.float32 if autocast else dtype, **settings).eval()
        if autocast:
            for matrix in matrices(model).values():
                matrix.data = matrix.data.to(autocast)
            if (stored := weights.stored["emb.weight"].dtype).itemsize == 2:
                model.emb.to(stored)
        with loading(self.file), _allocating(model, precision, device):
            for name, unit in model.units():
                if as_exported and autocast:
                    empty = unit.state_dict(prefix=f"{name}.")
                    fill(unit, {key: rounded(weights[key], empty[key].dtype) for key in empty}, name, device)
                else:
                    fill(unit, weights, name, device)
                trim_heap()  # Merging LoRA leaves freed temporaries between the weights.
            if state:
                set_initial_state(model, state)
        if device.type == "cpu":
            stop_spinning()
        return model, autocast

    def load_frozen(
        self, precision: str, device: torch.device, as_exported: bool = False
    ) -> tuple[RWKV, torch.dtype | None]:
        """Like `load`, for a process that only runs inference."""
        model, autocast = self.load(precision, device, as_exported)
        if device.type == "cpu":
            reuse_memory()
        return model.requires_grad_(False), autocast

    @cached_property
    def _spec_and_state(self) -> tuple[ModelSpec, dict[str, Tensor] | None]:
        spec, model = load_spec(self.file, self.base, verify=True), str(self.path)
        if self.base and not tuned_from(self.file):
            log.warning(f"--base has no effect: {model!r} is a whole model, not the checkpoint of an adapter or state.")
        if not self.state:
            return spec, None
        state, what = find_model(self.state, announce=True), f"The state {str(self.state)!r}"
        are_states = {is_state_tensor(name) for name in weights_in(read_file(state), state)}
        if are_states == {False}:
            raise UserError(f"{what} holds no tuned state. To use its weights, give it as the model instead.")
        if False in are_states:
            raise UserError(
                f"{what} holds other weights too, such as an adapter's, and its state suits only those. "
                "Give it as the model, without --state: that uses both."
            )
        if spec.has_initial_state:
            log.warning(f"{what} replaces the tuned one that {model!r} has.")
        tensors = read_state(state, spec)
        check_state_base(state, self.file, self.base, adapted=bool(self.adapter))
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
    tensors = dict(weights_in(read_file(find_model(path, announce=True)), path))
    check_fit(tensors, state_shapes(spec), f"The state {str(path)!r}")
    return tensors


def check_state_base(
    state: str | Path, model: str | Path, base: str | Path | None = None, adapted: bool = False
) -> None:
    """Stop if the state is known to belong to another model. With `adapted`, an adapter is added to `model`."""
    tuned_on, needs_lora = origin_of(find_model(state))
    if tuned_on is None or tuned_on == origin_of(find_model(model))[0]:
        return
    if not fingerprint_of(model, base).matches(tuned_on):
        fact = f"The state {str(state)!r} was tuned on another model than {str(model)!r}."
    elif needs_lora and not adapted:
        fact = f"The state {str(state)!r} was tuned together with LoRA or MiSS, which {str(model)!r} lacks."
    else:
        return
    wanted = "was exported from its run" if needs_lora else "its run started from"
    report_mismatch(Mismatch.BASE_MODEL, fact, f"Name the model that {wanted}.")


def origin_of(path: Path) -> tuple[str | None, bool]:
    """Return the `base_fingerprint` and `needs_lora` of an export's record, or their values for a checkpoint."""
    if record := read_export_record(weights_file(path) or path):
        return record.base_fingerprint, record.needs_lora and not record.files  # A directory holds no state.
    tuned_on = tuned_from(path)
    return tuned_on, bool(tuned_on) and not all(map(is_state_tensor, weights_in(read_file(path), path)))


def load_spec(path: str | Path, base: str | Path | None = None, verify: bool = False) -> ModelSpec:
    """Return the generation and sizes of a model. Its tensors are read only to `verify` them."""
    weights = read_weights(file := find_model(path), base, verify)
    with loading(file):
        return read_spec(weights)


def _allocating(model: RWKV, precision: str | torch.dtype, device: torch.device) -> AbstractContextManager[None]:
    size = sum(parameter.nbytes for parameter in model.parameters())
    # Warn first: a process that the system kills for lack of memory cannot report why.
    if device.type == "cpu" and (free := free_memory()) is not None and size > free:
        log.warning(
            f"The weights need {size / 1e9:.1f} GB of memory and {free / 1e9:.1f} GB are free, so the system may kill "
            f"this process. {_remedy(precision, device)}"
        )
    return explaining_lack_of_memory(f"The weights ({size / 1e9:.1f} GB) do not fit", precision, device)


def explaining_lack_of_memory(
    problem: str, precision: str | torch.dtype, device: torch.device
) -> AbstractContextManager[None]:
    return out_of_memory_as(f"{problem} in the free memory of {device}. {_remedy(precision, device)}")


@contextmanager
def out_of_memory_as(message: str) -> Iterator[None]:
    """Turn a failed allocation into a UserError."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(message) from error


def _remedy(precision: str | torch.dtype, device: torch.device) -> str:
    if isinstance(precision, str) and DTYPES[precision].itemsize > 2:
        return "Try --precision bf16."
    if isinstance(precision, torch.dtype) and precision.itemsize > 2:
        return "Try dtype=torch.bfloat16."
    return "Close other programs, or use a smaller model." if device.type == "cpu" else "Try --device cpu."
