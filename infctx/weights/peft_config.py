"""Read the `adapter_config.json` of the `peft` library, and refuse by name what infctx cannot merge."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from infctx.errors import UserError

T = TypeVar("T")

PISSA, OLORA = "PiSSA", "OLoRA"
# Each initialization that changes the base model's matrices, by `init_lora_weights` up to any number.
_BASE_CHANGING_INITS = {
    "pissa": PISSA,
    "olora": OLORA,
    "pissa_niter_": "PiSSA with a randomized SVD",
    "corda": "CorDA",
    "astra": "Astra",
    "loftq": "LoftQ",
    "lora_ga": "LoRA-GA",
}
_PLAIN_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_METHODS = {"ADALORA": "AdaLoRA", "LOHA": "LoHa", "LOKR": "LoKr", "MISS": "MiSS", "BONE": "Bone", "VERA": "VeRA"}
_UNSUPPORTED_KEYS = {
    "lora_bias": "LoRA with a bias",
    "layer_replication": "LoRA with replicated layers",
    "target_parameters": "LoRA on bare parameters",
    "trainable_token_indices": "LoRA with trainable tokens",
    "alora_invocation_tokens": "aLoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "velora_config": "VeLoRA",
}
# Any other key of the form use_x or x_config is taken for a variant that a later peft has added.
_UNDERSTOOD_KEYS = {
    "use_dora",
    "use_rslora",
    *(f"{name}_config" for name in ("runtime", "eva", "loftq", "corda", "astra", "lora_ga")),
}


@dataclass(frozen=True)
class LoraVariant:
    """How an adapter differs from plain LoRA."""

    is_rank_stabilized: bool = False
    is_dora: bool = False
    init: str | None = None
    """PISSA or OLORA, which move a part of each matrix into its LoRA matrices before training."""
    rank_pattern: Mapping[str, int] = field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)

    def rank_and_scale(self, layer: str, rank: int, alpha: float) -> tuple[int, float]:
        rank, alpha = _for_layer(self.rank_pattern, layer, rank), _for_layer(self.alpha_pattern, layer, alpha)
        return rank, alpha / (math.sqrt(rank) if self.is_rank_stabilized else rank)


def read_variant(config: Mapping[str, Any], what: str) -> LoraVariant:
    """`what` names the adapter. A value of the wrong type raises TypeError, ValueError or re.error."""

    def unsupported(name: str, key: str) -> UserError:
        return UserError(
            f"{what} is {name} ({key}: {str(config[key])[:80]}), which infctx cannot merge or train. "
            "Merge it with peft's merge_and_unload(), and use the model that this gives."
        )

    if config["peft_type"] != "LORA":
        raise unsupported(_METHODS.get(config["peft_type"], config["peft_type"]), "peft_type")
    init = str(config.get("init_lora_weights", True)).lower().rstrip("0123456789")
    init_name = None if init in _PLAIN_INITS else _BASE_CHANGING_INITS.get(init, "a variant of LoRA")
    if init_name and init_name not in (PISSA, OLORA):
        raise unsupported(init_name, "init_lora_weights")
    for key, value in config.items():
        is_unknown = (key.startswith("use_") or key.endswith("_config")) and key not in _UNDERSTOOD_KEYS
        if value and (key in _UNSUPPORTED_KEYS or is_unknown):
            raise unsupported(_UNSUPPORTED_KEYS.get(key, "a variant of LoRA"), key)
    ranks = {pattern: int(rank) for pattern, rank in dict(config.get("rank_pattern") or {}).items()}
    alphas = {pattern: float(alpha) for pattern, alpha in dict(config.get("alpha_pattern") or {}).items()}
    for pattern in (*ranks, *alphas):
        re.compile(pattern)
    if min(ranks.values(), default=1) < 1:
        raise ValueError("rank_pattern has a rank below 1")
    return LoraVariant(bool(config.get("use_rslora")), bool(config.get("use_dora")), init_name, ranks, alphas)


def _for_layer(values: Mapping[str, T], layer: str, default: T) -> T:
    """The first pattern wins that matches the end of the layer's name, as a regular expression."""
    return next((values[pattern] for pattern in values if re.fullmatch(rf"(.*\.)?({pattern})", layer)), default)
