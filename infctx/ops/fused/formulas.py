"""The fused formulas, each with its PyTorch form. Their native code is in csrc/fused, under the same names."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import Enum, auto
from typing import Literal, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

Tensors = Sequence[Tensor | None]

HEAD_NORM_EPSILON = 64e-5
_MIN_KEY_LENGTH = 1e-12

LAYER_NORM_EPSILON = 1e-5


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


def _all_given(inputs: Tensors) -> Sequence[Tensor]:
    return cast(Sequence[Tensor], inputs)


@dataclass(frozen=True)
class SquaredRelu(Formula):
    def signature(self) -> Signature:
        return Signature((Kind.COMPUTE,), (Kind.COMPUTE,))

    def unfused(self, inputs: Tensors, parameters: Sequence[Tensor], resets: Tensor | None) -> Sequence[Tensor]:
        positive = _all_given(inputs)[0].relu()
        return (positive * positive,)  # Not `square`, which autocast would run in fp32 on a GPU.

    def kept(self, inputs: Tensors, outputs: Sequence[Tensor]) -> Tensors:
        return outputs


@dataclass(frozen=True)
class AddBias(Formula):
    """Adds the bias to a decay's logit, in fp32: rounding the sum to bf16 would move slow decays by a percent."""

    def signature(self) -> Signature:
        return Signature((Kind.COMPUTE,), (Kind.FP32,), parameters=1)

    def unfused(self, inputs: Tensors, parameters: Sequence[Tensor], resets: Tensor | None) -> Sequence[Tensor]:
        return (_fp32_sum(_all_given(inputs)[0], parameters[0]),)

    def kept(self, inputs: Tensors, outputs: Sequence[Tensor]) -> Tensors:
        return (None,)


def _fp32_sum(x: Tensor, bias: Tensor) -> Tensor:
    return bias.to(Kind.FP32.dtype(bias.dtype)) + x


@dataclass(frozen=True)
class SigmoidGate(Formula):
    """Maps (x, gate) to x * sigmoid(gate)."""

    def signature(self) -> Signature:
        return Signature((Kind.COMPUTE,) * 2, (Kind.COMPUTE,))

    def unfused(self, inputs: Tensors, parameters: Sequence[Tensor], resets: Tensor | None) -> Sequence[Tensor]:
        x, gate = _all_given(inputs)
        return (gate.sigmoid() * x,)


@dataclass(frozen=True)
class VaryingMixes(Formula):
    """Maps (x, difference, *offsets), with a base parameter for each offset, to x + difference * (base + offset)."""

    mixes: int

    def signature(self) -> Signature:
        return Signature((Kind.COMPUTE,) * (2 + self.mixes), (Kind.COMPUTE,) * self.mixes, parameters=self.mixes)

    def unfused(self, inputs: Tensors, parameters: Sequence[Tensor], resets: Tensor | None) -> Sequence[Tensor]:
        x, difference, *offsets = _all_given(inputs)
        return [torch.addcmul(x, difference, base + offset) for base, offset in zip(parameters, offsets, strict=True)]


@dataclass(frozen=True)
class GatedHeadNorm(Formula):
    """Group normalization of WKV's output y, with one group for each head and the parameters (weight, bias).

    By `gate`: "none" takes (y); "silu" takes (y, gate) and gives norm(y) * silu(gate); RWKV-7's "bonus" takes
    (y, gate, bonus) and gives (norm(y) + bonus) * gate.
    """

    head_size: int
    gate: Literal["none", "silu", "bonus"]

    def signature(self) -> Signature:
        option = ("none", "silu", "bonus").index(self.gate)
        return Signature(
            inputs=(Kind.COMPUTE if self.gate == "bonus" else Kind.UNBOUNDED, *[Kind.COMPUTE] * option),
            outputs=(Kind.COMPUTE,),
            parameters=2,
            head_size=self.head_size,
            options=(option, 0),
            constants=(HEAD_NORM_EPSILON, 0.0),
        )

    def unfused(self, inputs: Tensors, parameters: Sequence[Tensor], resets: Tensor | None) -> Sequence[Tensor]:
        (y, *others), (weight, bias) = _all_given(inputs), parameters
        unit = F.layer_norm(y.unflatten(-1, (-1, self.head_size)), (self.head_size,), eps=HEAD_NORM_EPSILON)
        normed = torch.addcmul(bias, unit.flatten(-2), weight).to(weight.dtype)
        if self.gate == "bonus":
            return ((normed + others[1]) * others[0],)
        return (normed * F.silu(others[0]) if others else normed,)


@dataclass(frozen=True)
class KeysAndGates(Formula):
    """Computes everything between RWKV-7's projections and its WKV.

    It maps (r, k, v, decay logit, rate logit) and the parameters (w0, a0, k_k, k_a, r_k) to (w, k, v, a, b, bonus, r).
    The rate is the in-context learning rate, and the bonus is what a token reads of its own value. `mixes_value` adds
    the inputs (value logit, layer 0's value), the parameter v0, and layer 0's value as an output.
    """

    head_size: int
    mixes_value: bool

    def signature(self) -> Signature:
        return Signature(
            inputs=(Kind.COMPUTE,) * (5 + 2 * self.mixes_value),
            outputs=(Kind.FP32, *[Kind.COMPUTE] * (6 + self.mixes_value)),
            parameters=5 + self.mixes_value,
            head_size=self.head_size,
            options=(self.mixes_value, 0),
            constants=(_MIN_KEY_LENGTH, 0.0),
        )

    def unfused(self, inputs: Tensors, parameters: Sequence[Tensor], resets: Tensor | None) -> Sequence[Tensor]:
        r, k, v, decay_logit, rate_logit, *value_inputs = _all_given(inputs)
        w0, a0, k_k, k_a, r_k = parameters[:5]
        heads = (-1, self.head_size)
        if self.mixes_value:
            value_logit, first_value = value_inputs
            v = torch.addcmul(v, first_value - v, (parameters[5] + value_logit).sigmoid())
        rate = (a0 + rate_logit).sigmoid()
        unit = F.normalize((k * k_k).unflatten(-1, heads), dim=-1, eps=_MIN_KEY_LENGTH).flatten(-2)
        k = torch.addcmul(k, k, (rate - 1) * k_a)
        score = ((r * k).unflatten(-1, heads) * r_k.view(heads)).sum(dim=-1, keepdim=True)
        bonus = (score * v.unflatten(-1, heads)).flatten(-2)
        return _fp32_sum(decay_logit, w0), k, v, -unit, unit * rate, bonus, r, *value_inputs[1:]

    def passed_on(self, inputs: Tensors) -> dict[int, int]:
        return {6: 0, 7: 6} if self.mixes_value else {6: 0}

    def kept(self, inputs: Tensors, outputs: Sequence[Tensor]) -> Tensors:
        return *inputs[:3], None, *inputs[4:]


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Normalize in the dtype of `x`, the residual stream, which may be fp32 while the weights have 16 bits."""
    return F.layer_norm(x, x.shape[-1:], weight.to(x.dtype), bias.to(x.dtype), LAYER_NORM_EPSILON)


@dataclass(frozen=True)
class NormAndShift(Formula):
    """Maps (x, delta or None, last) and the parameters (weight, bias, *mixes) to (x + delta, next last, *mixed).

    With n = LayerNorm(x + delta), each mixed output is n + (previous - n) * mix. `last` is the n before the first
    token, and zeros precede a token at which `resets` is true.
    """

    mixes: int
    weighs_own_token: bool = False
    """Up to RWKV-5, a mix is the weight of the token itself and not of the previous one."""
    gives_difference: bool = False
    """Whether n and previous - n follow as two more outputs, for RWKV-6's mixes that vary by token."""

    def signature(self) -> Signature:
        return Signature(
            inputs=(Kind.FP32, Kind.COMPUTE, Kind.STATE),
            outputs=(Kind.FP32, Kind.STATE, *[Kind.COMPUTE] * (self.mixes + 2 * self.gives_difference)),
            parameters=2 + self.mixes,
            sums_rows=True,
            shifts=True,
            options=(self.weighs_own_token, self.gives_difference),
            constants=(LAYER_NORM_EPSILON, 0.0),
        )

    def unfused(self, inputs: Tensors, parameters: Sequence[Tensor], resets: Tensor | None) -> Sequence[Tensor]:
        (x, delta, last), (weight, bias, *mixes) = inputs, parameters
        assert x is not None
        assert last is not None
        x = x if delta is None else x + delta
        normed = layer_norm(x, weight, bias)
        next_last = normed[:, -1].clone()  # A view would keep every token alive for as long as the state.
        normed = normed.to(weight.dtype)
        previous = torch.cat([last.to(normed.dtype).unsqueeze(1), normed[:, :-1]], dim=1)
        if resets is not None:
            previous.masked_fill_(resets.unsqueeze(-1), 0)
        mixed = [previous.lerp(normed, mix) if self.weighs_own_token else normed.lerp(previous, mix) for mix in mixes]
        return x, next_last, *mixed, *((normed, previous - normed) if self.gives_difference else ())

    def passed_on(self, inputs: Tensors) -> dict[int, int]:
        return {0: 0} if inputs[1] is None else {}

    def kept(self, inputs: Tensors, outputs: Sequence[Tensor]) -> Tensors:
        return outputs[0], None, inputs[2]


class LossRows(NamedTuple):
    """The inputs and outputs that go with logits [M, V]. Each tensor is [M] and dense; floats are at least fp32."""

    targets: Tensor
    weights: Tensor
    """Set to zero where the loss does not exceed a positive `threshold`."""
    losses: Tensor
    """Filled with the plain cross-entropy."""
    threshold: float
    l2wrap: float
    l2wrap_weights: Tensor | None = None
    """Each row's weight in the L2Wrap penalty; by default the absolute value of `weights`."""

    def chunk(self, rows: slice) -> "LossRows":
        return LossRows._make(field[rows] if isinstance(field, Tensor) else field for field in self)


@dataclass(frozen=True)
class SoftmaxLoss(Formula):
    """Fills in `LossRows`, and overwrites the logits with their gradient.

    That is the gradient of `weight * loss + l2wrap_weight * l2wrap / 2 * max(logits)^2`.
    """

    def signature(self) -> Signature:
        return Signature((Kind.COMPUTE,), (Kind.COMPUTE,), sums_rows=True)

    def unfused_(self, logits: Tensor, rows: LossRows, gives_gradient: bool) -> None:
        work, target, scale = logits.to(rows.losses.dtype), rows.targets[:, None], rows.weights[:, None]
        target_logit = work.gather(1, target)
        largest, largest_at = work.max(dim=1, keepdim=True)
        total = work.sub_(largest).exp_().sum(dim=1, keepdim=True)
        rows.losses.copy_((total.log() + (largest - target_logit)).squeeze(1))
        l2wrap_weights = rows.weights.abs() if rows.l2wrap_weights is None else rows.l2wrap_weights
        if rows.threshold > 0:
            rows.weights.mul_(selected := rows.losses > rows.threshold)
            l2wrap_weights = l2wrap_weights * selected
        if gives_gradient:
            work.mul_(scale / total).scatter_add_(1, target, -scale)
            logits.copy_(work.scatter_add_(1, largest_at, rows.l2wrap * largest * l2wrap_weights[:, None]))
