"""Read a model directory of transformers or flash-linear-attention (fla), and convert tensors to and from them."""

import json
import math
import operator
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from infctx.errors import UserError
from infctx.model.spec import ModelSpec
from infctx.ops.fused.formulas import HEAD_NORM_EPSILON
from infctx.weights.hub import CONFIG, read_json, shards_of, weights_file
from infctx.weights.lazy import LazyTensor, Tensors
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

_OUTSIDE_BLOCKS = {
    "emb.weight": "model.embeddings.weight",
    "ln_out.weight": "model.norm.weight",
    "ln_out.bias": "model.norm.bias",
    "head.weight": "lm_head.weight",
}
_NORMS = {"ln0": "pre_norm", "ln1": "attn_norm", "ln2": "ffn_norm", "att.ln_x": "attn.g_norm"}
_SHARED = {f"{ours}.{kind}": f"{theirs}.{kind}" for ours, theirs in _NORMS.items() for kind in ("weight", "bias")} | {
    "att.output.weight": "attn.o_proj.weight",
    "ffn.value.weight": "ffn.value.weight",
}
_IN_A_BLOCK = {
    "v6": {
        **_SHARED,
        **{f"att.{name}.weight": f"attn.{name[0]}_proj.linear.weight" for name in ("receptance", "key", "value")},
        "att.gate.weight": "attn.g_proj.linear.weight",
        "att.time_maa_x": "attn.x_proj.0.mu",
        "att.time_maa_w1": "attn.x_proj.0.linear.weight",
        "att.time_maa_w2": "attn.x_proj.2.weight",
        "att.time_decay": "attn.w_proj.linear.lora.2.bias",
        "att.time_decay_w1": "attn.w_proj.linear.lora.0.weight",
        "att.time_decay_w2": "attn.w_proj.linear.lora.2.weight",
        "att.time_faaaa": "attn.bonus",
        **{f"ffn.{name}.weight": f"ffn.{name}.linear.weight" for name in ("key", "receptance")},
        **{f"ffn.time_maa_{name[0]}": f"ffn.{name}.mu" for name in ("key", "receptance")},
    },
    "v7": {
        **_SHARED,
        **{f"att.{name}.weight": f"attn.{name[0]}_proj.weight" for name in ("receptance", "key", "value")},
        **{f"att.{name}": f"attn.{name}" for name in ("x_r", "x_w", "x_k", "x_v", "x_a", "x_g", "k_k", "k_a", "r_k")},
        **{f"att.{pair}0": f"attn.{pair}_lora.lora.2.bias" for pair in "wav"},
        **{f"att.{pair}1": f"attn.{pair}_lora.lora.0.weight" for pair in "wavg"},
        **{f"att.{pair}2": f"attn.{pair}_lora.lora.2.weight" for pair in "wavg"},
        **{name: name for name in ("ffn.x_k", "ffn.key.weight")},
    },
}
# The rows of each stacked tensor. RWKV-7's is found only in the files of early releases.
_V6_LERPS = "attn.x_bias"
_STACKS = {_V6_LERPS: [f"att.time_maa_{c}" for c in "rwkvg"], "attn.x_x": [f"att.x_{c}" for c in "rwkvag"]}
_UNUSED = ("blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2")
_LOW_RANK = re.compile(r"att\.(time_decay_w|[wavg])[12]")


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


def to_fla(weights: Mapping[str, Tensor], spec: ModelSpec) -> dict[str, Tensor]:
    tensors = {theirs: weights[ours] for ours, theirs in _OUTSIDE_BLOCKS.items()}
    scales = _scales(spec.arch, spec.head_size)
    for layer in range(spec.n_layer):
        block, prefix = f"blocks.{layer}.", f"model.layers.{layer}."
        for ours, theirs in _IN_A_BLOCK[spec.arch].items():
            if block + ours in weights and block + ours not in _UNUSED:
                tensor = _in_fla_shape(ours, weights[block + ours])
                tensors[prefix + theirs] = tensor / scales[ours] if ours in scales else tensor
        if spec.arch == "v6":
            tensors[prefix + _V6_LERPS] = torch.stack([weights[block + row].flatten() for row in _STACKS[_V6_LERPS]])
    return tensors


def from_fla(tensors: Mapping[str, Tensor], arch: str) -> Tensors:
    """Convert to the official tensors. An unknown tensor keeps its name, so that building the model reports it."""
    outside, inside = ({theirs: ours for ours, theirs in t.items()} for t in (_OUTSIDE_BLOCKS, _IN_A_BLOCK[arch]))
    scales = _scales(arch, tensors[f"model.layers.0.attn.{'r_k' if arch == 'v7' else 'bonus'}"].shape[-1])
    weights: dict[str, Tensor | LazyTensor] = {}
    for name, tensor in tensors.items():
        match = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name)
        if match and match[2] in _STACKS:
            for row, values in zip(_STACKS[match[2]], tensor, strict=True):
                weights[f"blocks.{match[1]}.{row}"] = values.reshape(1, 1, -1)
        elif match and (ours := inside.get(match[2])):
            tensor = _in_official_shape(ours, tensor)
            weights[f"blocks.{match[1]}.{ours}"] = _scaled(tensor, scales[ours]) if ours in scales else tensor
        else:
            weights[outside.get(name, name)] = tensor
    return weights


def _scales(arch: str, head_size: int) -> dict[str, float]:
    """Return the official tensors as multiples of fla's.

    RWKV's norm over a head has the epsilon 64e-5. fla's has 1e-5 in RWKV-6, and 1e-5 times the head size in RWKV-7.
    Scaling the receptance, and so the norm's input, by the root of that ratio gives the same function. RWKV-7's bonus
    is added after the norm, so `r_k` takes the scale out again.
    """
    if arch == "v6":
        return {"att.receptance.weight": 8.0}
    scale = math.sqrt(64 / head_size)
    return {} if scale == 1 else {"att.receptance.weight": scale, "att.r_k": 1 / scale}


def _scaled(tensor: Tensor, factor: float) -> LazyTensor:
    """Only a power of two keeps the values exact in a 16-bit dtype."""
    dtype = tensor.dtype if math.log2(factor).is_integer() else torch.promote_types(tensor.dtype, torch.float32)
    return LazyTensor.of(tensor).map(partial(operator.mul, factor), dtype)


def _in_fla_shape(name: str, tensor: Tensor) -> Tensor:
    """Reshape a tensor. RWKV-6 orders its five token-shift lerps w, k, v, r, g, and fla orders them r, w, k, v, g."""
    if name == "att.time_maa_w1":
        return tensor.T.unflatten(0, (5, -1))[[3, 0, 1, 2, 4]].flatten(0, 1)
    if name == "att.time_maa_w2":
        return tensor[[3, 0, 1, 2, 4]].flatten(0, 1).T
    if _LOW_RANK.fullmatch(name):
        return tensor.T
    return tensor.flatten() if tensor.dim() == 3 and not name.startswith("att.x_") else tensor


def _in_official_shape(name: str, tensor: Tensor) -> Tensor:
    if name == "att.time_maa_w1":
        return tensor.unflatten(0, (5, -1))[[1, 2, 3, 0, 4]].flatten(0, 1).T
    if name == "att.time_maa_w2":
        return tensor.T.unflatten(0, (5, -1))[[1, 2, 3, 0, 4]]
    if _LOW_RANK.fullmatch(name):
        return tensor.T
    return tensor.reshape(1, 1, -1) if tensor.dim() == 1 and not name.endswith((".weight", ".bias")) else tensor
