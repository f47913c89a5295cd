"""Fused formulas for the gates, the head norm and the activation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from infctx.ops.fused.formula import Formula, Kind, Signature, Tensors

HEAD_NORM_EPSILON = 64e-5
_MIN_KEY_LENGTH = 1e-12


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
