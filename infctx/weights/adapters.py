"""LoRA adapters in the `peft` library's layout, and merging them into a model's weights."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from infctx.errors import UserError
from infctx.mismatch import Mismatch, report_mismatch
from infctx.model.spec import unsupported_kind
from infctx.weights.fingerprint import Fingerprint
from infctx.weights.lazy import LazyTensor, Weights
from infctx.weights.peft_config import PISSA, LoraVariant, read_variant
from infctx.weights.rounding import rounded
from infctx.weights.tensor_files import read_tensor_file
from infctx.weights.write import save_folder

ADAPTER_VERSION = 2
CONFIG_FILE, TENSOR_FILE = "adapter_config.json", "adapter_model.safetensors"
_PICKLED_TENSOR_FILE = "adapter_model.bin"  # What peft wrote until 2023.
DOWN, UP, STATE = ".lora_A.weight", ".lora_B.weight", ".att.time_state"
_EMBEDDING_DOWN, _EMBEDDING_UP, _MAGNITUDE = ".lora_embedding_A", ".lora_embedding_B", ".lora_magnitude_vector"
_LORA_PARTS = (DOWN, UP, _EMBEDDING_DOWN, _EMBEDDING_UP, _MAGNITUDE)
_PEFT_PREFIX = "base_model.model."
_WRAPPED = ".base_layer"  # In the name of a targeted layer's own weight or bias, where peft saves that too.


@dataclass(frozen=True)
class Adapter:
    rank: int
    alpha: float
    tensors: Mapping[str, Tensor]
    """The LoRA matrices, and the tensors that were trained in full, under their names in the model."""
    base_fingerprint: str | None = None
    variant: LoraVariant = field(default_factory=LoraVariant)

    @property
    def targets(self) -> list[str]:
        ends = (DOWN, _EMBEDDING_DOWN)
        return [name.removesuffix(end) for name in self.tensors for end in ends if name.endswith(end)]

    @property
    def whole_tensors(self) -> list[str]:
        return [name for name in self.tensors if not name.endswith(_LORA_PARTS)]

    @property
    def is_for_a_port(self) -> bool:
        """Whether its layers are named as in a Hugging Face or fla model, and not by the official names."""
        return any(name.startswith(("model.", "rwkv.", "rwkv7.", "lm_head.")) for name in self.tensors)

    def check_base(self, base: Fingerprint, what: str, base_name: str) -> None:
        if self.base_fingerprint and not base.matches(self.base_fingerprint):
            report_mismatch(
                Mismatch.BASE_MODEL,
                f"{what} was trained on another model than {base_name}.",
                "Name the model that its run started from.",
            )


@dataclass(frozen=True)
class _Merged(LazyTensor):
    """A matrix plus the product of its LoRA matrices, computed when it is read."""

    down: LazyTensor
    up: LazyTensor
    scale: float
    magnitude: Tensor | None = None
    """DoRA's norms for the result: a column for the norms of its rows, or a row for those of its columns."""

    @property
    def dtype(self) -> torch.dtype:
        return torch.promote_types(self.up.dtype, torch.float32)

    def cut(self, start: int, shape: Sequence[int]) -> LazyTensor:
        base, up, down = (
            part.read().to(self.dtype) for part in (LazyTensor(self.shape, self.pieces), self.up, self.down)
        )
        matrix = torch.addmm(base.view(len(up), -1), up, down, alpha=self.scale)
        if self.magnitude is not None:
            matrix *= self.magnitude / matrix.norm(dim=int(self.magnitude.shape[1] == 1), keepdim=True)
        return LazyTensor.of(matrix).cut(start, shape)


def merged(base: Weights, tuned: Weights, lora_scale: float) -> Weights:
    """Merge the tensors of a checkpoint of LoRA or state tuning into its base model."""
    weights = base.stored | {name: part for name, part in tuned.stored.items() if not name.endswith((DOWN, UP))}
    for layer in (name.removesuffix(DOWN) for name in tuned if name.endswith(DOWN)):
        matrix = weights[f"{layer}.weight"].cut(0, weights[f"{layer}.weight"].shape)
        pair = tuned.stored[layer + DOWN], tuned.stored[layer + UP]
        weights[f"{layer}.weight"] = _Merged(matrix.shape, matrix.pieces, *pair, lora_scale)
    return Weights(weights)


def merged_adapter(base: Weights, adapter: Adapter, what: str) -> Weights:
    """Merge an adapter into its base model as `peft` does. `what` names the adapter."""
    check_fit(adapter.tensors, _places(base, adapter), what)
    tensors, variant = adapter.tensors, adapter.variant
    weights = base.stored | {name.replace(_WRAPPED, ""): LazyTensor.of(tensors[name]) for name in adapter.whole_tensors}
    for layer in adapter.targets:
        matrix = weights[f"{layer}.weight"].cut(0, weights[f"{layer}.weight"].shape)
        rank, scale = variant.rank_and_scale(layer, adapter.rank, adapter.alpha)
        is_linear = layer + DOWN in tensors
        if is_linear:
            down, up = tensors[layer + DOWN], tensors[layer + UP]
        else:  # An embedding is the transpose of a linear layer.
            down, up = tensors[layer + _EMBEDDING_UP].T, tensors[layer + _EMBEDDING_DOWN].T
        if variant.init and is_linear and f"{layer}{_WRAPPED}.weight" not in tensors:
            first_down, first_up = _initial_matrices(variant.init, matrix.read().float(), rank, scale)
            down, up = torch.cat([down, first_down]), torch.cat([up, -first_up], dim=1)
        magnitude = tensors[layer + _MAGNITUDE].view((-1, 1) if is_linear else (1, -1)) if variant.is_dora else None
        pair = LazyTensor.of(down), LazyTensor.of(up)
        weights[f"{layer}.weight"] = _Merged(matrix.shape, matrix.pieces, *pair, scale, magnitude)
    return Weights(weights)


def _places(base: Weights, adapter: Adapter) -> dict[str, Sequence[int]]:
    """The shapes that the adapter's tensors must have to fit this model."""
    own_names = {name: name.replace(_WRAPPED, "") for name in adapter.whole_tensors}
    places = {name: base.stored[own].shape for name, own in own_names.items() if own in base}
    for layer in adapter.targets:
        if f"{layer}.weight" not in base or len(shape := base.stored[f"{layer}.weight"].shape) != 2:
            continue
        rank, _ = adapter.variant.rank_and_scale(layer, adapter.rank, adapter.alpha)
        is_linear = layer + DOWN in adapter.tensors
        (outputs, inputs), (down, up) = (shape, (DOWN, UP)) if is_linear else (shape[::-1], _LORA_PARTS[2:4])
        places |= {layer + down: (rank, inputs), layer + up: (outputs, rank)}
        if adapter.variant.is_dora:
            places[layer + _MAGNITUDE] = (outputs,)
    return places


def _initial_matrices(init: str, matrix: Tensor, rank: int, scale: float) -> tuple[Tensor, Tensor]:
    """The A and B that PiSSA or OLoRA began with. Their scaled product was taken out of the matrix for training."""
    if init == PISSA:
        left, values, right = torch.linalg.svd(matrix, full_matrices=False)
        return right[:rank], left[:, :rank] * values[:rank] / scale
    left, right = torch.linalg.qr(matrix)
    return right[:rank], left[:, :rank]


def write_adapter(adapter: Adapter, folder: Path, dtype: torch.dtype) -> None:
    """Write a plain LoRA adapter."""
    config = {
        "peft_type": "LORA",
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": adapter.targets,
        "modules_to_save": _outermost(name.rpartition(".")[0] for name in adapter.whole_tensors) or None,
        "inference_mode": True,
    }
    metadata = {"infctx": json.dumps({"format_version": ADAPTER_VERSION, "base_fingerprint": adapter.base_fingerprint})}
    tensors = {_PEFT_PREFIX + name: rounded(tensor, dtype) for name, tensor in adapter.tensors.items()}
    save_folder(folder, TENSOR_FILE, tensors, metadata, {CONFIG_FILE: json.dumps(config, indent=2)}, [])


def adapter_folder(path: str | Path) -> Path:
    """An adapter may be named by one of its files."""
    folder = Path(path).expanduser()
    return folder.parent if folder.name in (CONFIG_FILE, TENSOR_FILE, _PICKLED_TENSOR_FILE) else folder


def tensor_file_of(folder: Path) -> Path:
    files = [folder / TENSOR_FILE, folder / _PICKLED_TENSOR_FILE]
    return next(filter(Path.is_file, files), files[0])


def read_adapter(path: str | Path) -> Adapter:
    folder, what = adapter_folder(path), f"The adapter {str(path)!r}"
    if folder.is_file() and (kind := unsupported_kind(read_tensor_file(folder, verify=False))):
        raise UserError(f"{what} cannot be used. {kind}")
    for file in (folder / CONFIG_FILE, tensor_file := tensor_file_of(folder)):
        if not file.is_file():
            problem = (
                f"has no {file.name}" if folder.is_dir() else "is no folder" if folder.exists() else "does not exist"
            )
            raise UserError(f"{what} {problem}. Name a folder from `infctx export --format adapter`, or from peft.")
    tensors = {name.removeprefix(_PEFT_PREFIX): tensor for name, tensor in read_tensor_file(tensor_file).items()}
    try:
        config, record = dict(json.loads((folder / CONFIG_FILE).read_bytes())), adapter_record(tensor_file)
        if record.get("format_version", 0) > ADAPTER_VERSION:
            raise UserError(f"{what} has format {record['format_version']}. Upgrade infctx.")
        variant, base = read_variant(config, what), record.get("base_fingerprint")
        adapter = Adapter(int(config["r"]), float(config["lora_alpha"]), tensors, base, variant)
    except (OSError, ValueError, KeyError, TypeError, re.error) as error:
        raise UserError(f"{what} is damaged or of another kind ({error!r}).") from error
    if not adapter.targets or adapter.rank < 1 or not adapter.alpha > 0:
        raise UserError(f"{what} holds no LoRA matrices, or has no positive r and lora_alpha.")
    return adapter


def adapter_record(tensor_file: Path) -> dict[str, Any]:
    """What infctx recorded in an adapter that it wrote. Empty for any other."""
    try:
        with safetensors.safe_open(tensor_file, "pt") as file:
            return dict(json.loads((file.metadata() or {}).get("infctx", "{}")))
    except (OSError, safetensors.SafetensorError):
        return {}


def check_fit(tensors: Mapping[str, Tensor], places: Mapping[str, Sequence[int]], what: str) -> None:
    """`what` names the file, which must hold finite tensors of exactly these names and shapes."""
    for name in sorted(tensors.keys() | places.keys()):
        if name not in places or name not in tensors:
            problem = "lacks the tensor" if name in places else "has a tensor that has no place in this model:"
            raise UserError(f"{what} {problem} {name!r}.")
        if tuple(tensors[name].shape) != tuple(places[name]):
            raise UserError(
                f"{what} was made for another model: {name!r} has the shape {tuple(tensors[name].shape)}, "
                f"and this model needs {tuple(places[name])}."
            )
        if not tensors[name].isfinite().all():
            raise UserError(f"{what} holds NaN or infinite values in {name!r}.")


def _outermost(modules: Iterable[str]) -> list[str]:
    names = set(modules)
    return sorted(name for name in names if not any(name.startswith(f"{other}.") for other in names))
