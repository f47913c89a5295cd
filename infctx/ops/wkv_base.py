"""Span summaries of WKV6 and WKV7: a span of tokens turns any state S into S P + Q.

P is the span's transition and Q its offset. In the backward pass, the span turns the state's gradient dS into
dS P' + D. A kernel's module may find these with `summarize` and `summarize_backward`, more cheaply than with WKV.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# exp(-exp(7)) and its slope are zero even in float64, so this cap changes no value. It keeps 0 * inf out of backward.
_SATURATED_LOGIT = 7.0
_WKV4_SATURATED_LOGIT = 30.0  # Higher, because there a large key can make up for a strong decay.

EMPTY_LOG_WEIGHT = -1e30
"""WKV4's log-weight before any token. It is finite, so that gradients stay free of NaN."""


class MatrixInputs(NamedTuple):
    """The arguments of `wkv6`, which has no `a` and `b`, or of `wkv7`, which has no `u`."""

    r: Tensor
    w: Tensor
    k: Tensor
    v: Tensor
    state: Tensor
    resets: Tensor | None
    reset_state: Tensor | None
    u: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None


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


def wkv4_log_decay(w: Tensor) -> Tensor:
    return -torch.exp(w.clamp(max=_WKV4_SATURATED_LOGIT))


def wkv6_log_decay(w: Tensor) -> Tensor:
    return -torch.exp(w.clamp(max=_SATURATED_LOGIT))


def wkv7_log_decay(w: Tensor) -> Tensor:
    return -math.exp(-0.5) * torch.sigmoid(w)
