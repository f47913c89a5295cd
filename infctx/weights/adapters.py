"""Adapter directories in the `peft` library's layout, and merging an adapter into a model's weights."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from infctx.errors import Mismatch, UserError, report_mismatch
from infctx.model.adapters import AdapterMethod, unsupported_adapter
from infctx.model.lora import Lora, Miss
from infctx.model.spec import unsupported_kind
from infctx.weights.fingerprint import Fingerprint
from infctx.weights.lazy import Tensors, Weights
from infctx.weights.tensor_files import check_version, read_tensor_file
from infctx.weights.write import Inputs, check_directory_target, file_metadata, rounded, save_directory

METHODS: tuple[type[AdapterMethod], ...] = (Lora, Miss)

ADAPTER_VERSION = 2
CONFIG_FILE, TENSOR_FILE = "adapter_config.json", "adapter_model.safetensors"
_TENSOR_FILES = (TENSOR_FILE, "adapter_model.bin")  # peft wrote the second until 2023.
_RECORD_KEY = "infctx"  # In the metadata of the tensor file, if infctx wrote it.
_PEFT_PREFIX = "base_model.model."
_WRAPPED = ".base_layer"  # In the name of a targeted layer's own weight or bias, where peft saves that too.
_PEFT_NAMES = {"ADALORA": "AdaLoRA", "LOHA": "LoHa", "LOKR": "LoKr", "BONE": "Bone", "VERA": "VeRA"}


@dataclass(frozen=True)
class Adapter:
    """The content of an adapter directory. Its methods take `what`, which names the adapter in errors."""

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
        if self.base_fingerprint and not base.matches(self.base_fingerprint):
            fact = f"{what} was trained on another model than {base_name}."
            report_mismatch(Mismatch.BASE_MODEL, fact, "Name the model that its run started from.")

    def merged_into(self, base: Weights, what: str) -> Weights:
        """Check that the adapter fits the model, and merge it as `peft` does."""
        layers, whole = self.method.split(self.tensors)
        shapes = {name: base.stored[own].shape for name in whole if (own := name.replace(_WRAPPED, "")) in base}
        for layer, tensors in layers.items():
            if (matrix := base.stored.get(f"{layer}.weight")) and len(matrix.shape) == 2:
                own_shapes = self.method.shapes(layer, matrix.shape, tensors)
                shapes |= {f"{layer}.{name}": shape for name, shape in own_shapes.items()}
        check_fit(self.tensors, shapes, what)
        whole = {name.replace(_WRAPPED, ""): tensor for name, tensor in whole.items()}
        for layer, tensors in layers.items():
            if f"{layer}.weight" not in whole:
                tensors |= self.method.relative_to(layer, base[f"{layer}.weight"], tensors)
        return merged(base, self.method, layers, whole)


def method_in(options: Mapping[str, Any]) -> AdapterMethod | None:
    """Return the method that the keys under `model:`, or a checkpoint's record of them, turn on."""
    return next((method.from_options(options) for method in METHODS if options.get(method.RANK_OPTION)), None)


def merged(base: Weights, method: AdapterMethod, layers: Mapping[str, Tensors], whole: Tensors) -> Weights:
    """Return the model with the `whole` tensors in it. Each layer's adapter is merged in when its matrix is read."""
    weights = base | Weights(whole)
    for layer, tensors in layers.items():
        dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors.values()), torch.float32)
        merge = partial(_merged_matrix, method, layer, Weights(tensors))
        weights.stored[f"{layer}.weight"] = weights.stored[f"{layer}.weight"].map(merge, dtype)
    return weights


def _merged_matrix(method: AdapterMethod, layer: str, tensors: Weights, matrix: Tensor) -> Tensor:
    return method.merged_weight(layer, matrix, {name: tensor.to(matrix.dtype) for name, tensor in tensors.items()})


def check_adapter_target(directory: Path, inputs: Inputs, force: bool) -> None:
    names = (CONFIG_FILE, *_TENSOR_FILES)
    earlier = names if _RECORD_KEY in file_metadata(directory / TENSOR_FILE) else ()
    check_directory_target(directory, inputs, names, earlier, force)


def write_adapter(adapter: Adapter, directory: Path, dtype: torch.dtype) -> None:
    modules = {name.rpartition(".")[0] for name in adapter.whole_tensors}
    outermost = sorted(name for name in modules if not any(name.startswith(f"{other}.") for other in modules))
    config = {
        "peft_type": adapter.method.PEFT_TYPE,
        **adapter.method.peft_config(),
        "bias": "none",
        "target_modules": adapter.targets,
        "modules_to_save": outermost or None,
        "inference_mode": True,
    }
    record = json.dumps({"format_version": ADAPTER_VERSION, "base_fingerprint": adapter.base_fingerprint})
    tensors = {_PEFT_PREFIX + name: rounded(tensor, dtype) for name, tensor in adapter.tensors.items()}
    save_directory(directory, TENSOR_FILE, tensors, {_RECORD_KEY: record}, {CONFIG_FILE: json.dumps(config, indent=2)})


def adapter_file(path: str | Path) -> Path:
    """Return the place of an adapter's tensor file. The adapter is named by its directory or by one of its files."""
    path = Path(path).expanduser()
    files = [(path.parent if path.name in (CONFIG_FILE, *_TENSOR_FILES) else path) / name for name in _TENSOR_FILES]
    return next(filter(Path.is_file, files), files[0])


def read_adapter(path: str | Path) -> Adapter:
    file, what = adapter_file(path), f"The adapter {str(path)!r}"
    if file.parent.is_file() and (kind := unsupported_kind(read_tensor_file(file.parent, verify=False))):
        raise UserError(f"{what} cannot be used. {kind}")
    for needed in (config_file := file.with_name(CONFIG_FILE), file):
        if not needed.is_file():
            problem = f"is no directory with an {needed.name}" if file.parent.exists() else "does not exist"
            raise UserError(f"{what} {problem}. Name a directory from `infctx export --format adapter`, or from peft.")
    tensors = {name.removeprefix(_PEFT_PREFIX): tensor for name, tensor in read_tensor_file(file).items()}
    try:
        config = dict(json.loads(config_file.read_bytes()))
        record = dict(json.loads(file_metadata(file).get(_RECORD_KEY, "{}")))
        check_version(file, record.get("format_version", 0), ADAPTER_VERSION)
        kind = config["peft_type"]
        if (method := next((method for method in METHODS if kind == method.PEFT_TYPE), None)) is None:
            raise unsupported_adapter(what, _PEFT_NAMES.get(kind, kind), config, "peft_type")
        adapter = Adapter(method.from_peft_config(config, what), tensors, record.get("base_fingerprint"))
    except (OSError, ValueError, KeyError, TypeError, re.error) as error:
        raise UserError(f"{what} is damaged or of another kind ({error!r}).") from error
    if not adapter.targets:
        raise UserError(f"{what} holds no {method.NAME} matrices.")
    return adapter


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
