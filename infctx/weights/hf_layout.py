"""The names and configs of `transformers`: its RWKV-4, and the RWKV-7 that keeps the official names behind a prefix."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from infctx.errors import UserError
from infctx.model.spec import ModelSpec
from infctx.ops.fused.gating import HEAD_NORM_EPSILON

_PARTS = {
    "emb": "embeddings",
    "ln0": "pre_ln",
    "att": "attention",
    "ffn": "feed_forward",
    "time_mix_k": "time_mix_key",
    "time_mix_v": "time_mix_value",
    "time_mix_r": "time_mix_receptance",
}
_OFFICIAL_PARTS = {theirs: ours for ours, theirs in _PARTS.items()}
_PREFIXES = ("rwkv", "rwkv7", "model")


def check_hf(spec: ModelSpec) -> None:
    if spec.n_layer == 1:
        raise UserError("transformers cannot build an RWKV-4 with a single layer. Use --format pth or safetensors.")
    if spec.dim_att != spec.n_embd:
        raise UserError(
            f"transformers keeps no state for a model whose attention width ({spec.dim_att}) is not its width "
            f"({spec.n_embd}). Use --format pth or safetensors."
        )


def hf_config(spec: ModelSpec) -> dict[str, Any]:
    return {
        "architectures": ["RwkvForCausalLM"],
        "model_type": "rwkv",
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.n_embd,
        "attention_hidden_size": spec.dim_att,
        "intermediate_size": spec.dim_ffn,
        "num_hidden_layers": spec.n_layer,
        "layer_norm_epsilon": 1e-5,
        # Halving the activations guards fp16 against overflow, but the norms' epsilon makes it change the logits.
        "rescale_every": 0,
    }


def to_hf(weights: Mapping[str, Tensor], spec: ModelSpec) -> dict[str, Tensor]:
    def renamed(name: str) -> str:
        return name if name == "head.weight" else ".".join(["rwkv", *(_PARTS.get(p, p) for p in name.split("."))])

    return {renamed(name): tensor for name, tensor in weights.items()}


def from_hf(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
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
