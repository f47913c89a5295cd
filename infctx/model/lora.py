"""LoRA and its relative MiSS. infctx trains their plain forms, and merges `peft`'s variants of their formulas."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from infctx.errors import UserError
from infctx.model.adapters import AdaptedLinear, AdapterMethod, unsupported_adapter
from infctx.model.layers import linear, parameter
from infctx.ops import matmul

_A, _B, _BLOCK = "lora_A.weight", "lora_B.weight", "miss_block"
_EMBEDDING_A, _EMBEDDING_B, _MAGNITUDE = "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector"
# The values of `init_lora_weights`, up to any number, that change the base model's matrices. Two can be repeated here.
_REPEATABLE_INITS = {"pissa": "PiSSA", "olora": "OLoRA"}
_UNSUPPORTED_INITS = {
    "pissa_niter_": "PiSSA with a randomized SVD",
    "corda": "CorDA",
    "astra": "Astra",
    "loftq": "LoftQ",
    "lora_ga": "LoRA-GA",
}
_PLAIN_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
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
_UNDERSTOOD_KEYS = {"use_dora", "use_rslora", "runtime_config", "eva_config"}
_UNDERSTOOD_KEYS |= {f"{init}_config" for init in _UNSUPPORTED_INITS}


@dataclass(frozen=True)
class Lora(AdapterMethod):
    """Adds alpha / rank times B @ A to a matrix. The fields after `alpha` describe variants, read from `peft` files."""

    NAME, PEFT_TYPE, RANK_OPTION = "LoRA", "LORA", "lora_r"
    TENSOR_NAMES = (_A, _B, _EMBEDDING_A, _EMBEDDING_B, _MAGNITUDE)

    alpha: float
    is_rank_stabilized: bool = False
    is_dora: bool = False
    init: str | None = None
    """PiSSA or OLoRA, which move a part of each matrix into A and B before training."""
    rank_pattern: Mapping[str, int] = field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"LoRA of rank {self.rank} and alpha {self.alpha:g}"

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        return cls(options["lora_r"], options["lora_alpha"] or 2.0 * options["lora_r"])

    def options(self) -> dict[str, object]:
        return {"lora_r": self.rank, "lora_alpha": self.alpha}

    @classmethod
    def from_peft_config(cls, config: Mapping[str, Any], what: str) -> Self:
        init = str(config.get("init_lora_weights", True)).lower().rstrip("0123456789")
        if init not in (*_PLAIN_INITS, *_REPEATABLE_INITS):
            name = _UNSUPPORTED_INITS.get(init, "a variant of LoRA")
            raise unsupported_adapter(what, name, config, "init_lora_weights")
        for key, value in config.items():
            is_unknown = (key.startswith("use_") or key.endswith("_config")) and key not in _UNDERSTOOD_KEYS
            if value and (key in _UNSUPPORTED_KEYS or is_unknown):
                raise unsupported_adapter(what, _UNSUPPORTED_KEYS.get(key, "a variant of LoRA"), config, key)
        rank, alpha = int(config["r"]), float(config["lora_alpha"])
        ranks = {pattern: int(value) for pattern, value in dict(config.get("rank_pattern") or {}).items()}
        alphas = {pattern: float(value) for pattern, value in dict(config.get("alpha_pattern") or {}).items()}
        for pattern in (*ranks, *alphas):
            re.compile(pattern)
        if min([rank, *ranks.values()]) < 1 or not alpha > 0:
            raise ValueError("it needs a positive r, lora_alpha and rank_pattern")
        is_rank_stabilized, is_dora = bool(config.get("use_rslora")), bool(config.get("use_dora"))
        return cls(rank, alpha, is_rank_stabilized, is_dora, _REPEATABLE_INITS.get(init), ranks, alphas)

    def peft_config(self) -> dict[str, float]:
        return {"r": self.rank, "lora_alpha": self.alpha, "lora_dropout": 0.0}

    def attach(self, layer: AdaptedLinear) -> None:
        outputs, inputs = layer.shape
        layer.lora_A, layer.lora_B = linear(inputs, self.rank), linear(self.rank, outputs)

    def initialize(self, shape: Sequence[int], generator: torch.Generator) -> dict[str, Tensor]:
        outputs, inputs = shape
        uniform = 2 * torch.rand(self.rank, inputs, generator=generator) - 1
        return {_A: uniform * inputs**-0.5, _B: torch.zeros(outputs, self.rank)}

    def delta(self, layer: AdaptedLinear, x: Tensor) -> Tensor:
        # Scaling between the two matmuls is cheapest, since the activations are only as wide as the rank there.
        return layer.lora_B(layer.lora_A(x) * (self.alpha / self.rank))  # type: ignore[operator]

    def shapes(self, layer: str, shape: Sequence[int], names: Collection[str]) -> dict[str, tuple[int, ...]]:
        rank, _ = self._rank_and_scale(layer)
        a, b = (_EMBEDDING_A, _EMBEDDING_B) if _EMBEDDING_A in names else (_A, _B)
        outputs, inputs = shape[::-1] if _EMBEDDING_A in names else shape
        return {a: (rank, inputs), b: (outputs, rank)} | ({_MAGNITUDE: (outputs,)} if self.is_dora else {})

    def merged_weight(self, layer: str, weight: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        is_embedding = _EMBEDDING_A in tensors  # Its matrix is the transpose of a linear layer's.
        a, b = (tensors[_EMBEDDING_B].T, tensors[_EMBEDDING_A].T) if is_embedding else (tensors[_A], tensors[_B])
        _, scale = self._rank_and_scale(layer)
        matrix = torch.addmm(weight.view(len(b), -1), b.contiguous(), a.contiguous(), alpha=scale)
        if self.is_dora:  # It sets the norm of each output's weights.
            norms = matrix.norm(dim=0 if is_embedding else 1, keepdim=True)
            matrix *= tensors[_MAGNITUDE].view_as(norms) / norms
        return matrix

    def relative_to(self, layer: str, weight: Tensor, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """PiSSA and OLoRA subtract their initial B @ A from the matrix. Append its negative, as further ranks."""
        if not self.init or _EMBEDDING_A in tensors:
            return tensors
        rank, scale = self._rank_and_scale(layer)
        if self.init == "PiSSA":
            left, values, right = torch.linalg.svd(weight.float(), full_matrices=False)
            initial_b = left[:, :rank] * values[:rank] / scale
        else:
            left, right = torch.linalg.qr(weight.float())
            initial_b = left[:, :rank]
        return {**tensors, _A: torch.cat([tensors[_A], right[:rank]]), _B: torch.cat([tensors[_B], -initial_b], dim=1)}

    def why_not_trainable(self) -> str | None:
        reasons = {
            f"is {self.init}": self.init,
            "is DoRA": self.is_dora,
            "has a rank_pattern": self.rank_pattern,
            "has an alpha_pattern": self.alpha_pattern,
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    def for_training(self) -> Self:
        alpha = self.alpha * math.sqrt(self.rank) if self.is_rank_stabilized else self.alpha
        return replace(self, alpha=alpha, is_rank_stabilized=False)

    def _rank_and_scale(self, layer: str) -> tuple[int, float]:
        def for_layer(values: Mapping[str, float], default: float) -> float:
            """Return the value of the first regular expression that matches the end of the layer's name."""
            return next((values[key] for key in values if re.fullmatch(rf"(.*\.)?({key})", layer)), default)

        rank, alpha = int(for_layer(self.rank_pattern, self.rank)), for_layer(self.alpha_pattern, self.alpha)
        return rank, alpha / (math.sqrt(rank) if self.is_rank_stabilized else rank)


@dataclass(frozen=True)
class Miss(AdapterMethod):
    """Trains one block of shape (rank, outputs), and adds its row `i % rank` to the matrix's column `i`.

    MiSS is Matrix Shard Sharing, earlier called Bone and DiSHA. The fields describe variants, read from `peft` files.
    """

    NAME, PEFT_TYPE, RANK_OPTION = "MiSS", "MISS", "miss_r"
    TENSOR_NAMES = (_BLOCK,)

    mini_rank: int | None = None
    """In the variant "mini", the block has this many columns, which repeat along the outputs."""
    is_bat: bool = False
    """The variant "bat" changes each (rank, rank) tile W of the matrix to W + W @ B + B, with a B per row of tiles."""

    @classmethod
    def from_peft_config(cls, config: Mapping[str, Any], what: str) -> Self:
        rank, variant = int(config["r"]), config.get("init_weights", True)
        if variant not in (True, False, "mini", "bat"):
            raise unsupported_adapter(what, "a variant of MiSS", config, "init_weights")
        mini_rank = int(config["mini_r"]) if variant == "mini" else None
        if rank < 1 or (mini_rank is not None and mini_rank < 1):
            raise ValueError("it needs a positive r and mini_r")
        return cls(rank, mini_rank, variant == "bat")

    def peft_config(self) -> dict[str, float]:
        return {"r": self.rank, "miss_dropout": 0.0, "init_weights": True}

    def attach(self, layer: AdaptedLinear) -> None:
        outputs, inputs = layer.shape
        if self.rank > inputs:  # The further rows would never be used, and peft refuses them.
            raise UserError(f"model.miss_r is {self.rank}; it must be at most {inputs}, the inputs of a layer.")
        layer.miss_block = parameter(self.rank, outputs)

    def initialize(self, shape: Sequence[int], generator: torch.Generator) -> dict[str, Tensor]:
        return {_BLOCK: torch.zeros(self.rank, shape[0])}

    def delta(self, layer: AdaptedLinear, x: Tensor) -> Tensor:
        if padding := -layer.shape[1] % self.rank:
            x = F.pad(x, (0, padding))
        return matmul.matmul(x.unflatten(-1, (-1, self.rank)).sum(-2), layer.miss_block)  # type: ignore[arg-type]

    def shapes(self, layer: str, shape: Sequence[int], names: Collection[str]) -> dict[str, tuple[int, ...]]:
        outputs, inputs = shape
        if (self.is_bat and (outputs % self.rank or inputs % self.rank)) or outputs % (self.mini_rank or 1):
            return {}  # The block does not tile this matrix.
        if self.is_bat:
            return {_BLOCK: (outputs // self.rank, self.rank, self.rank)}
        return {_BLOCK: (self.rank, self.mini_rank or outputs)}

    def merged_weight(self, layer: str, weight: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        block, (outputs, inputs) = tensors[_BLOCK], weight.shape
        if self.is_bat:
            tiles = weight.reshape(len(block), self.rank, -1, self.rank)
            return (tiles + tiles @ block[:, None] + block[:, :, None]).reshape(outputs, inputs)
        return weight + block.T.repeat(outputs // block.shape[1], -(-inputs // self.rank))[:, :inputs]

    def why_not_trainable(self) -> str | None:
        variant = "bat" if self.is_bat else "mini"
        return f"is MiSS's variant {variant}" if self.is_bat or self.mini_rank else None
