"""The fused formula that starts each half of a block: the residual add, LayerNorm and the token-shift lerps."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from infctx.ops.fused.formula import Formula, Kind, Signature, Tensors

LAYER_NORM_EPSILON = 1e-5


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
