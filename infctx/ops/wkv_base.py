"""What every WKV kernel shares: its inputs, their decays, and span summaries.

A span of tokens turns any matrix state S into S P + Q, where P is the span's transition and Q its offset. In the
backward pass, it turns the state's gradient dS into dS P' + D. A kernel's module may find these with `summarize` and
`summarize_backward`, more cheaply than with WKV.
"""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Operator = Literal["wkv4", "wkv6", "wkv7"]

EMPTY_LOG_WEIGHT = -1e30
"""WKV4's log-weight before any token. It is finite, so that gradients stay free of NaN."""

# exp(-exp(7)) and its slope are zero even in float64, so a cap changes no value. It keeps 0 * inf out of backward.
# WKV4's is higher, because there a large key can make up for a strong decay.
_SATURATED_LOGITS = {"wkv4": 30.0, "wkv6": 7.0}


class WkvInputs(NamedTuple):
    """The arguments of an operator in ops/wkv.py. WKV4 has no `r`, and WKV7 has `a` and `b` in place of `u`."""

    k: Tensor
    v: Tensor
    w: Tensor
    state: Tensor
    resets: Tensor | None = None
    r: Tensor | None = None
    u: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None
    reset_state: Tensor | None = None

    @property
    def operator(self) -> Operator:
        return "wkv4" if self.r is None else "wkv7" if self.u is None else "wkv6"

    @property
    def output_dtype(self) -> torch.dtype:
        return (self.v if self.r is None else self.r).dtype

    @property
    def sequence_dtype(self) -> torch.dtype:
        """The dtype that a kernel reads the sequences in: their own if they share one, or else the state's."""
        is_shared = all(x is None or x.dtype == self.k.dtype for x in (self.r, self.v, self.a, self.b))
        return (self.k if is_shared else self.state).dtype

    @property
    def needs_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in self)

    def pick(self, letters: str) -> list[Tensor]:
        """Return inputs that this operator has, such as "rkv"."""
        return [getattr(self, letter) for letter in letters]


def log_decay(operator: Operator, w: Tensor) -> Tensor:
    """Return the logarithm of the decay, from its logit `w`."""
    if operator == "wkv7":
        return -math.exp(-0.5) * torch.sigmoid(w)
    return -torch.exp(w.clamp(max=_SATURATED_LOGITS[operator]))


class Spans(NamedTuple):
    """The summaries of each row's consecutive spans, in the order in which the pass meets them."""

    offsets: Tensor
    """[B, spans, H, value, key]"""
    transitions: Tensor | None = None
    """The same shape. A single span may leave it out in WKV6, where it is just the decay, and in the backward pass."""

    def offset(self) -> Tensor:
        """Return the offset of all the spans together, in float64."""
        return self._carry(self.offsets.double())

    def offset_and_transition(self) -> Tensor:
        """Return [B, H, 2 x value, key]: the offset of all the spans, and below it their transition."""
        assert self.transitions is not None
        offsets = torch.cat([self.offsets, torch.zeros_like(self.offsets)], dim=-2).double()
        offsets[:, 0, :, self.offsets.shape[-2] :] = self.transitions[:, 0]
        return self._carry(offsets)

    def _carry(self, offsets: Tensor) -> Tensor:
        total, *later = offsets.unbind(1)
        if later:
            assert self.transitions is not None
            for offset, transition in zip(later, self.transitions[:, 1:].double().unbind(1), strict=True):
                total = across_span(total, transition, offset)
        return total


def across_span(state: Tensor, transition: Tensor, offset: Tensor) -> Tensor:
    """Return S P + Q for matrices [B, H, ...]. Pass float64, because a GPU may run an fp32 matmul in TF32."""
    return torch.baddbmm(offset.flatten(0, 1), state.flatten(0, 1), transition.flatten(0, 1)).view(offset.shape)
