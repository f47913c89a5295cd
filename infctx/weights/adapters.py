"""Adapter directories in the `peft` library's layout, and merging an adapter into a model's weights."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

import safetensors
import torch
from torch import Tensor

from infctx.errors import UserError
from infctx.mismatch import Mismatch, report_mismatch
from infctx.model.adapters import AdapterMethod, unsupported_adapter
from infctx.model.lora import Lora
from infctx.model.miss import Miss
from infctx.model.spec import unsupported_kind
from infctx.weights.fingerprint import Fingerprint
from infctx.weights.lazy import LazyTensor, Weights
from infctx.weights.tensor_files import read_tensor_file
from infctx.weights.write import rounded, save_directory

T = TypeVar("T")

METHODS: tuple[type[AdapterMethod], ...] = (Lora, Miss)

ADAPTER_VERSION = 2
CONFIG_FILE, TENSOR_FILE = "adapter_config.json", "adapter_model.safetensors"
_PICKLED_TENSOR_FILE = "adapter_model.bin"  # What peft wrote until 2023.
_PEFT_PREFIX = "base_model.model."
_WRAPPED = ".base_layer"  # In the name of a targeted layer's own weight or bias, where peft saves that too.
_PEFT_NAMES = {"ADALORA": "AdaLoRA", "LOHA": "LoHa", "LOKR": "LoKr", "BONE": "Bone", "VERA": "VeRA"}


@dataclass(frozen=True)
class Adapter:
    """The content of an adapter directory."""

    method: AdapterMethod
    tensors: Mapping[str, Tensor]
    """The method's tensors, and those that were trained in full, under their names in the model."""
    base_fingerprint: str | None = None

    @property
    def targets(self) -> list[str]:
        """The names of the adapted layers."""
        return list(self.method.split(self.tensors)[0])

    @property
    def whole_tensors(self) -> list[str]:
        """The names of the tensors that were trained in full."""
        return list(self.method.split(self.tensors)[1])

    @property
    def has_hf_names(self) -> bool:
        """Whether its layers are named as in a Hugging Face or fla model, and not by the official names."""
        return any(name.startswith(("model.", "rwkv.", "rwkv7.", "lm_head.")) for name in self.tensors)

    def check_base(self, base: Fingerprint, what: str, base_name: str) -> None:
        """Report a mismatch if the adapter is known to have been trained on another model than `base`."""
        if self.base_fingerprint and not base.matches(self.base_fingerprint):
            report_mismatch(
                Mismatch.BASE_MODEL,
                f"{what} was trained on another model than {base_name}.",
                "Name the model that its run started from.",
            )


def method_in(options: Mapping[str, Any]) -> AdapterMethod | None:
    """Return the method that the keys under `model:`, or a checkpoint's record of them, turn on."""
    return next((method.from_options(options) for method in METHODS if options.get(method.RANK_OPTION)), None)


@dataclass(frozen=True)
class _Merged(LazyTensor):
    """A layer's matrix with its adapter merged in, computed when it is read."""

    method: AdapterMethod
    layer: str
    tensors: Mapping[str, LazyTensor]

    @property
    def dtype(self) -> torch.dtype:
        return reduce(torch.promote_types, (tensor.dtype for tensor in self.tensors.values()), torch.float32)

    def cut(self, start: int, shape: Sequence[int]) -> LazyTensor:
        weight = LazyTensor(self.shape, self.pieces).read().to(self.dtype)
        tensors = {name: tensor.read().to(self.dtype) for name, tensor in self.tensors.items()}
        return LazyTensor.of(self.method.merged_weight(self.layer, weight, tensors)).cut(start, shape)


def merged(base: Weights, tuned: Weights, method: AdapterMethod | None) -> Weights:
    """Merge the adapter tensors in `tuned` into the base model. Its other tensors replace or join the model's."""
    layers, others = method.split(tuned.stored) if method else ({}, tuned.stored)
    weights = base.stored | others
    for layer, tensors in layers.items():
        assert method
        matrix = weights[f"{layer}.weight"].cut(0, weights[f"{layer}.weight"].shape)
        weights[f"{layer}.weight"] = _Merged(matrix.shape, matrix.pieces, method, layer, tensors)
    return Weights(weights)


def merged_adapter(base: Weights, adapter: Adapter, what: str) -> Weights:
    """Check that an adapter fits its base model, and merge it as `peft` does. `what` names the adapter."""
    method = adapter.method
    layers, whole = method.split(adapter.tensors)
    shapes = {name: base.stored[own].shape for name in whole if (own := name.replace(_WRAPPED, "")) in base}
    for layer, own_tensors in layers.items():
        if (matrix := base.stored.get(f"{layer}.weight")) and len(matrix.shape) == 2:
            shapes |= _in_layer(layer, method.shapes(layer, matrix.shape, own_tensors))
    check_fit(adapter.tensors, shapes, what)
    tensors = {name.replace(_WRAPPED, ""): tensor for name, tensor in whole.items()}
    for layer, own_tensors in layers.items():
        name = f"{layer}.weight"
        tensors |= _in_layer(
            layer, own_tensors if name in tensors else method.relative_to(layer, base[name], own_tensors)
        )
    return merged(base, Weights({name: LazyTensor.of(tensor) for name, tensor in tensors.items()}), method)


def _in_layer(layer: str, values: Mapping[str, T]) -> dict[str, T]:
    return {f"{layer}.{name}": value for name, value in values.items()}


def write_adapter(adapter: Adapter, directory: Path, dtype: torch.dtype) -> None:
    config = {
        "peft_type": adapter.method.PEFT_TYPE,
        **adapter.method.peft_config(),
        "bias": "none",
        "target_modules": adapter.targets,
        "modules_to_save": _outermost(name.rpartition(".")[0] for name in adapter.whole_tensors) or None,
        "inference_mode": True,
    }
    metadata = {"infctx": json.dumps({"format_version": ADAPTER_VERSION, "base_fingerprint": adapter.base_fingerprint})}
    tensors = {_PEFT_PREFIX + name: rounded(tensor, dtype) for name, tensor in adapter.tensors.items()}
    save_directory(directory, TENSOR_FILE, tensors, metadata, {CONFIG_FILE: json.dumps(config, indent=2)}, [])


def adapter_directory(path: str | Path) -> Path:
    """Return the directory of an adapter, which may also be named by one of its files."""
    directory = Path(path).expanduser()
    return directory.parent if directory.name in (CONFIG_FILE, TENSOR_FILE, _PICKLED_TENSOR_FILE) else directory


def tensor_file_of(directory: Path) -> Path:
    files = [directory / TENSOR_FILE, directory / _PICKLED_TENSOR_FILE]
    return next(filter(Path.is_file, files), files[0])


def read_adapter(path: str | Path) -> Adapter:
    directory, what = adapter_directory(path), f"The adapter {str(path)!r}"
    if directory.is_file() and (kind := unsupported_kind(read_tensor_file(directory, verify=False))):
        raise UserError(f"{what} cannot be used. {kind}")
    for file in (directory / CONFIG_FILE, tensor_file := tensor_file_of(directory)):
        if not file.is_file():
            problem = (
                f"has no {file.name}"
                if directory.is_dir()
                else "is no directory"
                if directory.exists()
                else "does not exist"
            )
            raise UserError(f"{what} {problem}. Name a directory from `infctx export --format adapter`, or from peft.")
    tensors = {name.removeprefix(_PEFT_PREFIX): tensor for name, tensor in read_tensor_file(tensor_file).items()}
    try:
        config, record = dict(json.loads((directory / CONFIG_FILE).read_bytes())), adapter_record(tensor_file)
        if record.get("format_version", 0) > ADAPTER_VERSION:
            raise UserError(f"{what} has format {record['format_version']}. Upgrade infctx.")
        kind = config["peft_type"]
        if (method := next((method for method in METHODS if kind == method.PEFT_TYPE), None)) is None:
            raise unsupported_adapter(what, _PEFT_NAMES.get(kind, kind), config, "peft_type")
        adapter = Adapter(method.from_peft_config(config, what), tensors, record.get("base_fingerprint"))
    except (OSError, ValueError, KeyError, TypeError, re.error) as error:
        raise UserError(f"{what} is damaged or of another kind ({error!r}).") from error
    if not adapter.targets:
        raise UserError(f"{what} holds no {method.NAME} matrices.")
    return adapter


def adapter_record(tensor_file: Path) -> dict[str, Any]:
    """Return what infctx recorded in an adapter that it wrote, or nothing for any other adapter."""
    try:
        with safetensors.safe_open(tensor_file, "pt") as file:
            return dict(json.loads((file.metadata() or {}).get("infctx", "{}")))
    except (OSError, safetensors.SafetensorError):
        return {}


def check_fit(tensors: Mapping[str, Tensor], shapes: Mapping[str, Sequence[int]], what: str) -> None:
    """Check that the tensors are finite and have exactly these names and shapes. `what` names their file."""
    for name in sorted(tensors.keys() | shapes.keys()):
        if name not in shapes or name not in tensors:
            problem = "lacks the tensor" if name in shapes else "has a tensor that has no place in this model:"
            raise UserError(f"{what} {problem} {name!r}.")
        if tuple(tensors[name].shape) != tuple(shapes[name]):
            raise UserError(
                f"{what} was made for another model: {name!r} has the shape {tuple(tensors[name].shape)}, "
                f"and this model needs {tuple(shapes[name])}."
            )
        if not tensors[name].isfinite().all():
            raise UserError(f"{what} holds NaN or infinite values in {name!r}.")


def _outermost(modules: Iterable[str]) -> list[str]:
    names = set(modules)
    return sorted(name for name in names if not any(name.startswith(f"{other}.") for other in names))
