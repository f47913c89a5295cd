"""MiSS (Matrix Shard Sharing, earlier called Bone and DiSHA), with the `peft` library's layout and variants."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from infctx.errors import UserError
from infctx.model.adapters import AdaptedLinear, AdapterMethod, unsupported_adapter
from infctx.model.layers import parameter
from infctx.ops import matmul

_BLOCK = "miss_block"


@dataclass(frozen=True)
class Miss(AdapterMethod):
    """Trains one block of shape (rank, outputs), and adds its row `i % rank` to the matrix's column `i`.

    The fields describe variants, read from `peft` files.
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
