"""The base class of the fused formulas. A formula's native code is in csrc/fused, under the same class name."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

Tensors = Sequence[Tensor | None]


class Kind(Enum):
    """The dtype and shape of an input or an output, and of its gradient."""

    COMPUTE = auto()
    """[B, T, C] in the compute dtype."""
    FP32 = auto()
    """[B, T, C] in fp32, or in float64 if that is the compute dtype."""
    UNBOUNDED = auto()
    """Like COMPUTE, but fp32 in place of fp16: WKV6's output is not normalized, and outgrows fp16 on a long sample."""
    STATE = auto()
    """[B, C] in fp32, or in float64 if that is the compute dtype."""

    def dtype(self, compute: torch.dtype) -> torch.dtype:
        is_compute = self is Kind.COMPUTE or (self is Kind.UNBOUNDED and compute != torch.float16)
        return compute if is_compute else torch.promote_types(compute, torch.float32)


class Signature(NamedTuple):
    inputs: tuple[Kind, ...]
    outputs: tuple[Kind, ...]
    parameters: int = 0
    """The number of parameters. Each has one entry for each channel."""
    head_size: int | None = None
    """The number of channels that the formula reduces over, if it works head by head."""
    sums_rows: bool = False
    """Whether the formula reduces over all channels."""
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
        """Compute the formula in PyTorch, as the fallback and the kernels' reference. The caller casts the results."""
        raise NotImplementedError

    def passed_on(self, inputs: Tensors) -> dict[int, int]:
        """Map each output that is an unchanged input to that input's index. Backward adds their two gradients."""
        return {}

    def kept(self, inputs: Tensors, outputs: Sequence[Tensor]) -> Tensors:
        """Return what to save for the backward kernel in place of each input."""
        return inputs

    def __str__(self) -> str:
        return f"{type(self).__name__}({', '.join(str(getattr(self, field.name)) for field in fields(self))})"
