"""A model's generation and sizes, read from its weights or chosen for a new one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from infctx.errors import UserError, did_you_mean

ARCHITECTURES = ("v5.2", "v7")
HEAD_SIZES = range(8, 129)


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    arch: str
    n_layer: int
    n_embd: int
    vocab_size: int
    dim_att: int
    dim_ffn: int
    head_size: int
    ranks: Mapping[str, int] = field(default_factory=dict)
    """Inner widths of the low-rank pairs, by the pair's name."""
    first_layer_has_value_mix: bool = False
    """Whether an RWKV-7 file holds layer 0's unused `v0`, `v1` and `v2`."""

    def __post_init__(self) -> None:
        for name in ("n_layer", "n_embd", "vocab_size", "dim_att", "dim_ffn"):
            if getattr(self, name) < 1:
                raise UserError(f"{name} is {getattr(self, name)}; it must be at least 1.")
        if self.head_size not in HEAD_SIZES:
            raise UserError(f"The head size is {self.head_size}; sizes {HEAD_SIZES[0]} to {HEAD_SIZES[-1]} work.")
        if self.dim_att % self.head_size:
            raise UserError(
                f"The width {self.dim_att} is not a multiple of the head size {self.head_size}. "
                "Change n_embd or head_size."
            )

    @property
    def n_head(self) -> int:
        return self.dim_att // self.head_size

    def __str__(self) -> str:
        return (
            f"RWKV-{self.arch[1:]}, {self.n_layer} layers x {self.n_embd}, "
            f"head size {self.head_size}, vocabulary {self.vocab_size:,}"
        )


def new_spec(
    arch: str, n_layer: int, n_embd: int, vocab_size: int, head_size: int = 64, dim_ffn: int | None = None
) -> ModelSpec:
    """The spec of a new model, with the inner widths that RWKV-LM recommends."""
    arch = {"v5": "v5.2"}.get(arch, arch)
    if arch not in ARCHITECTURES:
        raise UserError(
            f"Unknown architecture {arch!r}; choose from {', '.join(ARCHITECTURES)}.{did_you_mean(arch, ARCHITECTURES)}"
        )
    ranks = {}
    if arch == "v7":
        factors = {"w": 2.5, "a": 2.5, "v": 1.7, "g": 5.0}
        ranks = {name: 32 * max(1, round(factor * abs(n_embd) ** 0.5 / 32)) for name, factor in factors.items()}
    if dim_ffn is None:
        dim_ffn = 4 * n_embd if arch == "v7" else 32 * max(1, int(3.5 * n_embd) // 32)
    return ModelSpec(
        arch=arch,
        n_layer=n_layer,
        n_embd=n_embd,
        vocab_size=vocab_size,
        dim_att=n_embd,
        dim_ffn=dim_ffn,
        head_size=head_size,
        ranks=ranks,
        first_layer_has_value_mix=arch == "v7",
    )


def read_spec(weights: Mapping[str, Tensor]) -> ModelSpec:
    """The spec that these weights imply. Whether all of them fit it is checked when they are loaded."""

    def matrix_shape(key: str) -> tuple[int, int]:
        if key not in weights:
            raise UserError(f"The tensor {key!r} is missing.")
        if weights[key].dim() != 2:
            raise UserError(f"The tensor {key!r} has the shape {tuple(weights[key].shape)}, but should be a matrix.")
        rows, columns = weights[key].shape
        return rows, columns

    arch = _detect_arch(weights)
    n_layer = len({match[1] for key in weights if (match := re.match(r"blocks\.(\d+)\.", key))})
    vocab_size, n_embd = matrix_shape("emb.weight")
    ranks = {}
    if arch == "v7":
        ranks = {name: matrix_shape(f"blocks.0.att.{name}1")[1] for name in "wag"}
        if n_layer > 1 or "blocks.0.att.v1" in weights:
            ranks["v"] = matrix_shape(f"blocks.{n_layer - 1}.att.v1")[1]
    return ModelSpec(
        arch=arch,
        n_layer=n_layer,
        n_embd=n_embd,
        vocab_size=vocab_size,
        dim_att=matrix_shape("blocks.0.att.key.weight")[0],
        dim_ffn=matrix_shape("blocks.0.ffn.key.weight")[0],
        head_size=matrix_shape("blocks.0.att.r_k" if arch == "v7" else "blocks.0.att.time_faaaa")[1],
        ranks=ranks,
        first_layer_has_value_mix="blocks.0.att.v1" in weights,
    )


def _detect_arch(weights: Mapping[str, Tensor]) -> str:
    if "emb.weight" not in weights or "blocks.0.att.key.weight" not in weights:
        first_keys = ", ".join(repr(key) for key in list(weights)[:3])
        raise UserError(
            "It is not an RWKV model in the official layout, which has 'emb.weight' and 'blocks.0.att.key.weight'. "
            f"Its first keys are {first_keys or 'missing'}."
        )
    if "blocks.0.att.r_k" in weights:
        return "v7"
    if "blocks.0.att.time_faaaa" in weights and "blocks.0.att.time_mix_g" in weights:
        return "v5.2"
    raise UserError("It is neither RWKV-5.2 nor RWKV-7, the two generations that are supported.")
