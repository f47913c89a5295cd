"""Read a Hugging Face or fla model directory: a config.json, and weights in one file or several."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from infctx.errors import UserError
from infctx.ops.fused.gating import HEAD_NORM_EPSILON
from infctx.weights.fla_layout import from_fla
from infctx.weights.targets import CONFIG, INDEX, WEIGHT_FILES
from infctx.weights.tensor_files import read_tensor_file

# The official parts of a tensor's name, and those of transformers. Its RWKV-7 only adds a prefix.
HF_PARTS = {
    "emb": "embeddings",
    "ln0": "pre_ln",
    "att": "attention",
    "ffn": "feed_forward",
    "time_mix_k": "time_mix_key",
    "time_mix_v": "time_mix_value",
    "time_mix_r": "time_mix_receptance",
}
_OFFICIAL_PARTS = {theirs: ours for ours, theirs in HF_PARTS.items()}
_PREFIXES = ("rwkv", "rwkv7", "model")
# What infctx computes. With another value, the same tensors would mean another model.
_FIXED_SETTINGS = {
    "layer_norm_epsilon": 1e-5,
    "norm_eps": 1e-5,
    "group_norm_epsilon": HEAD_NORM_EPSILON,
    "norm_first": True,
    "norm_bias": True,
    "hidden_act": "sqrelu",
    "attn": None,
    "tie_word_embeddings": False,
    "embedding_layer_norm_fused": False,
    "quantization_config": None,
}


def weights_file(directory: Path) -> Path | None:
    """Return the weights file or index that `transformers` would open, or None if this is no model directory."""
    files = (directory / name for name in WEIGHT_FILES if (directory / CONFIG).is_file())
    return next((file for file in files if file.is_file()), None)


def directory_of(file: Path) -> Path | None:
    """Return the model's directory, if `file` holds the weights that its config describes."""
    try:
        kind = _read_json(file.with_name(CONFIG)).get("model_type") if file == weights_file(file.parent) else None
    except UserError:
        return None
    return file.parent if str(kind).startswith("rwkv") else None


def needs_config(tensors: dict[str, Any]) -> bool:
    """Tell whether the tensors have Hugging Face or fla names, and so need their config.json."""
    return any(str(name).startswith(("rwkv.", "rwkv7.")) or ".attn_norm." in str(name) for name in tensors)


def shard_names(index: Path) -> list[str]:
    names = _read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(n, str) and Path(n).name == n for n in names.values()):
        raise UserError(f"{str(index)!r} has no weight_map that names files beside it. Download or copy it again.")
    return sorted(set(names.values()))


def read_pretrained(directory: Path, verify: bool = True) -> dict[str, Any]:
    """Read the tensors, under their official names and in their official shapes."""
    return official_tensors(directory_tensors(directory, verify), directory)


def directory_tensors(directory: Path, verify: bool = True) -> dict[str, Tensor]:
    """Read the tensors, under the names that they have in the directory."""
    file = weights_file(directory)
    assert file
    tensors: dict[str, Tensor] = {}
    for name in shard_names(file) if file.name.endswith(INDEX) else [file.name]:
        if not (directory / name).is_file():
            raise UserError(f"The model is incomplete: {str(directory / name)!r} is missing. Copy the whole directory.")
        tensors |= read_tensor_file(directory / name, verify)
    return tensors


def official_tensors(tensors: dict[str, Tensor], directory: Path) -> dict[str, Any]:
    """Convert tensors from the names and shapes in this model directory to the official ones."""
    config = _read_json(directory / CONFIG)
    try:
        return _official(tensors, config)
    except UserError as error:
        raise UserError(f"Cannot load {str(directory)!r}. {error}") from error
    except (AttributeError, IndexError, KeyError, RuntimeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"Cannot load {str(directory)!r}: a tensor is missing or misshapen ({error!r}).") from error


def _official(tensors: dict[str, Tensor], config: dict[str, Any]) -> dict[str, Any]:
    kind, is_fla = config.get("model_type"), any(name.startswith("model.layers.") for name in tensors)
    if kind not in (("rwkv6", "rwkv7") if is_fla else ("rwkv", "rwkv7")):
        raise UserError(
            f"Its model_type is {kind!r}. infctx reads transformers' RWKV-4 and 7, and fla's RWKV-6 and 7. "
            "For another RWKV, name the .pth file that it was made from."
        )
    for key, value in _FIXED_SETTINGS.items():
        if config.get(key, value) != value:
            raise UserError(
                f"Its {CONFIG} sets {key} to {json.dumps(config[key])[:80]}, and infctx computes only the model with "
                f"{json.dumps(value)}. Name a model with RWKV's own settings."
            )
    weights = from_fla(tensors, f"v{kind[-1]}") if is_fla else _from_hf(tensors, config)
    layers = len({name.split(".")[1] for name in weights if name.startswith("blocks.")})
    if config.get("num_hidden_layers", layers) != layers:
        raise UserError(
            f"Its {CONFIG} sets num_hidden_layers to {config['num_hidden_layers']!r}, but its weights have {layers}. "
            "Download or copy the whole directory again."
        )
    return weights


def _from_hf(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    def renamed(name: str) -> str:
        parts = name.split(".")
        return ".".join(_OFFICIAL_PARTS.get(part, part) for part in parts[parts[0] in _PREFIXES :])

    weights = {renamed(name): tensor for name, tensor in tensors.items()}
    bonus = weights.get("blocks.0.att.r_k")
    # Some ports fix that epsilon and others scale it with the head size. At 64 they agree.
    if bonus is not None and bonus.shape[-1] != 64 and "group_norm_epsilon" not in config:
        raise UserError(
            f"Its head size is {bonus.shape[-1]}, and its config.json does not say which epsilon the heads' norm has. "
            f'If that is RWKV\'s own, add "group_norm_epsilon": {HEAD_NORM_EPSILON}.'
        )
    return weights


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {str(path)!r} ({error}). Download or copy it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"Cannot read {str(path)!r}: it holds no JSON object. Download or copy it again.")
    return content
