"""LoRA adapters in the `peft` library's layout, state files, and merging either into a model's weights."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from infctx.errors import UserError
from infctx.weights.stored import Stored, Weights
from infctx.weights.write import staged_file

ADAPTER_VERSION = 1
CONFIG_FILE, TENSOR_FILE = "adapter_config.json", "adapter_model.safetensors"
DOWN, UP, STATE = ".lora_A.weight", ".lora_B.weight", ".att.time_state"
_PEFT_PREFIX = "base_model.model."
# With any of these, the tensors would mean something else.
_PEFT_VARIANTS = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out", "lora_bias")


@dataclass(frozen=True)
class Adapter:
    rank: int
    alpha: float
    tensors: Mapping[str, Tensor]
    """The pairs, and the tensors that were trained in full, under their names in the model."""
    base_fingerprint: str | None = None

    @property
    def targets(self) -> list[str]:
        return [name.removesuffix(DOWN) for name in self.tensors if name.endswith(DOWN)]

    @property
    def whole_tensors(self) -> list[str]:
        return [name for name in self.tensors if not name.endswith((DOWN, UP))]


@dataclass(frozen=True)
class _Merged(Stored):
    """A matrix plus its LoRA pair's product, worked out when it is read."""

    down: Stored
    up: Stored
    scale: float

    @property
    def dtype(self) -> torch.dtype:
        return torch.promote_types(self.up.dtype, torch.float32)

    def cut(self, start: int, shape: Sequence[int]) -> Stored:
        base, up, down = (part.read().to(self.dtype) for part in (Stored(self.shape, self.pieces), self.up, self.down))
        return Stored.of(torch.addmm(base.view(len(up), -1), up, down, alpha=self.scale)).cut(start, shape)


def merged(base: Weights, tuned: Weights, lora_scale: float) -> Weights:
    weights = base.stored | {name: part for name, part in tuned.stored.items() if not name.endswith((DOWN, UP))}
    for layer in (name.removesuffix(DOWN) for name in tuned if name.endswith(DOWN)):
        matrix = weights[f"{layer}.weight"].cut(0, weights[f"{layer}.weight"].shape)
        pair = tuned.stored[layer + DOWN], tuned.stored[layer + UP]
        weights[f"{layer}.weight"] = _Merged(matrix.shape, matrix.pieces, *pair, lora_scale)
    return Weights(weights)


def write_adapter(adapter: Adapter, folder: Path, dtype: torch.dtype) -> None:
    """The tensors' file repeats the rank and alpha, so that it never depends on a config of another export."""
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
    record = {"format_version": ADAPTER_VERSION, "r": adapter.rank, "lora_alpha": adapter.alpha}
    metadata = {"format": "pt", "infctx": json.dumps(record | {"base_fingerprint": adapter.base_fingerprint})}
    tensors = {_PEFT_PREFIX + name: tensor.to(dtype, copy=True) for name, tensor in adapter.tensors.items()}
    with staged_file(folder / CONFIG_FILE) as config_file, staged_file(folder / TENSOR_FILE) as tensor_file:
        config_file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        tensor_file.write_bytes(safetensors.torch.save(tensors, metadata))


def read_adapter(path: str | Path) -> Adapter:
    folder = Path(path).expanduser()
    folder = folder.parent if folder.name in (CONFIG_FILE, TENSOR_FILE) else folder
    for name in (CONFIG_FILE, TENSOR_FILE):
        if not (folder / name).is_file():
            problem = f"has no {name}" if folder.is_dir() else "is no folder" if folder.exists() else "does not exist"
            raise UserError(
                f"The adapter {str(path)!r} {problem}. Name a folder from `infctx export --format adapter`."
            )
    try:
        config = json.loads((folder / CONFIG_FILE).read_text(encoding="utf-8-sig"))
        with safetensors.safe_open(folder / TENSOR_FILE, "pt") as file:
            config |= json.loads((file.metadata() or {}).get("infctx", "{}"))
            tensors = {name.removeprefix(_PEFT_PREFIX): file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        adapter = Adapter(int(config["r"]), float(config["lora_alpha"]), tensors, config.get("base_fingerprint"))
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise UserError(f"The adapter {str(path)!r} is damaged or of another kind ({error!r}).") from error
    _check_kind(config, path)
    if not adapter.targets or adapter.rank < 1 or not adapter.alpha > 0:
        raise UserError(f"The adapter {str(path)!r} holds no LoRA pair, or has no positive r and lora_alpha.")
    return adapter


def _check_kind(config: dict[str, Any], path: object) -> None:
    if config.get("format_version", 0) > ADAPTER_VERSION:
        raise UserError(f"The adapter {str(path)!r} has format {config['format_version']}. Upgrade infctx.")
    variants = [key for key in _PEFT_VARIANTS if config.get(key)] + ["peft_type"] * (config.get("peft_type") != "LORA")
    if variants:
        raise UserError(
            f"The adapter {str(path)!r} has {variants[0]} {config.get(variants[0])!r}; only plain LoRA is supported."
        )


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
