"""Read a Hugging Face or fla model directory, and convert its tensors to the official names and shapes."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from infctx.errors import UserError
from infctx.ops.fused.gating import HEAD_NORM_EPSILON
from infctx.weights.fla_layout import from_fla
from infctx.weights.hub import CONFIG, read_json, shards_of, weights_file
from infctx.weights.lazy import Tensors
from infctx.weights.tensor_files import loading, read_tensor_file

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


def belongs_to_directory(file: Path) -> bool:
    """Tell whether the file holds the weights of the RWKV model that the config.json beside it describes."""
    with suppress(UserError):
        if file == weights_file(file.parent):
            return str(read_json(file.with_name(CONFIG)).get("model_type")).startswith("rwkv")
    return False


def directory_tensors(file: Path, verify: bool = True) -> dict[str, Tensor]:
    """Read a directory's `weights_file`, or the shards that it names. The tensors keep their names."""
    tensors: dict[str, Tensor] = {}
    for shard in shards_of(file):
        if not shard.is_file():
            raise UserError(f"The model is incomplete: {str(shard)!r} is missing. Copy the whole directory.")
        tensors |= read_tensor_file(shard, verify)
    return tensors


def official_tensors(tensors: Mapping[str, Tensor], directory: Path) -> Tensors:
    config = read_json(directory / CONFIG)
    kind, is_fla = config.get("model_type"), any(name.startswith("model.layers.") for name in tensors)
    with loading(directory):
        if kind not in (("rwkv6", "rwkv7") if is_fla else ("rwkv", "rwkv7")):
            raise UserError(
                f"Its model_type is {kind!r}. infctx reads transformers' RWKV-4 and 7, and fla's RWKV-6 and 7. "
                "For another RWKV, name the .pth file that it was made from."
            )
        for key, value in _FIXED_SETTINGS.items():
            if config.get(key, value) != value:
                raise UserError(
                    f"Its {CONFIG} sets {key} to {json.dumps(config[key])[:80]}, and infctx computes only the model "
                    f"with {json.dumps(value)}. Name a model with RWKV's own settings."
                )
        try:
            weights = from_fla(tensors, f"v{kind[-1]}") if is_fla else _from_hf(tensors, "group_norm_epsilon" in config)
        except (AttributeError, IndexError, KeyError, RuntimeError, ValueError, ZeroDivisionError) as error:
            raise UserError(f"A tensor is missing or misshapen ({error!r}).") from error
        layers = len({name.split(".")[1] for name in weights if name.startswith("blocks.")})
        if config.get("num_hidden_layers", layers) != layers:
            raise UserError(
                f"Its {CONFIG} sets num_hidden_layers to {config['num_hidden_layers']!r}, but its weights have "
                f"{layers}. Download or copy the whole directory again."
            )
    return weights


def _from_hf(tensors: Mapping[str, Tensor], states_epsilon: bool) -> Tensors:
    def renamed(name: str) -> str:
        parts = name.split(".")
        return ".".join(_OFFICIAL_PARTS.get(part, part) for part in parts[parts[0] in ("rwkv", "rwkv7", "model") :])

    weights = {renamed(name): tensor for name, tensor in tensors.items()}
    bonus = weights.get("blocks.0.att.r_k")
    # Some ports fix that epsilon and others scale it with the head size. At 64 they agree.
    if bonus is not None and bonus.shape[-1] != 64 and not states_epsilon:
        raise UserError(
            f"Its head size is {bonus.shape[-1]}, and its config.json does not say which epsilon the heads' norm has. "
            f'If that is RWKV\'s own, add "group_norm_epsilon": {HEAD_NORM_EPSILON}.'
        )
    return weights
