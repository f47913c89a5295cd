"""What a fused formula tells the code that runs it. Its arithmetic is in csrc/fused, under the same class name."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

Tensors = Sequence[Tensor | None]


class Kind(Enum):
    """The dtype and shape of an input or an output, and of its gradient."""

    NARROW = auto()
    """[B, T, C] in the compute dtype."""
    WIDE = auto()
    """[B, T, C] in fp32 at the least."""
    UNBOUNDED = auto()
    """Like NARROW, but fp32 in place of fp16: WKV6's output is not normalized, and outgrows fp16 on a long sample."""
    STATE = auto()
    """[B, C] in fp32 at the least."""

    def dtype(self, compute: torch.dtype) -> torch.dtype:
        is_narrow = self is Kind.NARROW or (self is Kind.UNBOUNDED and compute != torch.float16)
        return compute if is_narrow else torch.promote_types(compute, torch.float32)


class Signature(NamedTuple):
    inputs: tuple[Kind, ...]
    outputs: tuple[Kind, ...]
    parameters: int = 0
    """How many it takes. Each has one entry for each channel."""
    head_size: int | None = None
    """The channels that its sums run over, if it works head by head."""
    sums_rows: bool = False
    """Whether its sums run over all channels."""
    shifts: bool = False
    """Whether a token depends on the one before. It then takes resets, and keeps each row's mean and variance."""
    options: tuple[int, int] = (0, 0)
    constants: tuple[float, float] = (0.0, 0.0)


@dataclass(frozen=True)
class Formula:
    width: int

    def signature(self) -> Signature:
        raise NotImplementedError

    def unfused(self, inputs: Tensors, parameters: Sequence[Tensor], resets: Tensor | None) -> Sequence[Tensor]:
        """The PyTorch form: the fallback, and what the kernels are checked against. The caller rounds its results."""
        raise NotImplementedError

    def passed_on(self, inputs: Tensors) -> dict[int, int]:
        """The outputs that are inputs, unchanged, by their indices. Backward adds up the two gradients in its pass."""
        return {}

    def kept(self, inputs: Tensors, outputs: Sequence[Tensor]) -> Tensors:
        """What the backward kernel reads in the place of each input."""
        return inputs

    def __str__(self) -> str:
        return f"{type(self).__name__}({', '.join(str(getattr(self, field.name)) for field in fields(self))})"
