"""RWKV-4 ("Dove"): each channel keeps a weighted mean of its past values. RWKV-5 builds on its token shift."""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar

from torch import Tensor

from infctx.model.layers import Mix, Shift, TimeMixBase, init_matrices, linear, parameter, per_channel
from infctx.model.spec import ModelSpec
from infctx.ops.activation import squared_relu
from infctx.ops.decay import EMPTY_LOG_WEIGHT
from infctx.ops.gating import sigmoid_gate
from infctx.ops.wkv import wkv4


def _blends(shift: Shift, *mixes: Tensor) -> Sequence[Tensor]:
    """Up to RWKV-5, a mix is the share of the token itself."""
    if mixes[0].element_size() < 4:  # 1 - mix would round a small share away.
        previous = shift.previous()
        return [previous.lerp(shift.x, mix) for mix in mixes]
    return shift.blends(*(1 - mix for mix in mixes))


class ShiftedProjections(TimeMixBase):
    """r, k and v from learned blends of each token with the one before."""

    LR_MULTIPLIERS: ClassVar = {"time_decay": 2.0, "time_first": 3.0}

    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__(spec, layer)
        self.time_mix_k, self.time_mix_v, self.time_mix_r = (per_channel(spec.n_embd) for _ in range(3))

    def project(self, shift: Shift, *other_mixes: Tensor) -> tuple[Tensor, ...]:
        """r, k and v, and then the plain blends of any other mixes."""
        xr, xk, xv, *others = _blends(shift, self.time_mix_r, self.time_mix_k, self.time_mix_v, *other_mixes)
        return self.receptance(xr), self.key(xk), self.value(xv), *others

    def initialise(self) -> None:
        self.time_mix_k.copy_(self.channel_ramp(self.shallowness))
        self.time_mix_v.copy_(self.channel_ramp(self.shallowness) + 0.3 * self.depth)
        self.time_mix_r.copy_(self.channel_ramp(0.5 * self.shallowness))


class TimeMix(ShiftedProjections):
    OPERATOR = "wkv4"

    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__(spec, layer)
        self.time_decay = parameter(spec.dim_att)
        self.time_first = parameter(spec.dim_att)

    def forward(self, shift: Shift, state: Tensor, first_value: None) -> tuple[Tensor, Tensor, None]:
        r, k, v = self.project(shift)
        y, state = self.recur(wkv4, (k, v, self.time_decay, self.time_first), state, shift.context)
        return self.output(sigmoid_gate(y, r, shift.context.backend)), state, None

    def empty_state(self, zeros: Callable[..., Tensor]) -> Tensor:
        state = zeros(2, self.spec.dim_att)
        state[:, 1].fill_(EMPTY_LOG_WEIGHT)
        return state

    def initialise(self) -> None:
        super().initialise()
        self.time_decay.copy_(self.decay_curve(self.spec.dim_att, -5, 3))
        self.time_first.copy_(math.log(0.3) + 0.5 * self.zigzag())
        init_matrices(self, receptance=0, key=0, value=1, output=0)


class GatedChannelMix(Mix):
    """The channel mix of RWKV-4 to 6, given its two blends of a token with the one before."""

    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__(spec, layer)
        self.key = linear(spec.n_embd, spec.dim_ffn)
        self.receptance = linear(spec.n_embd, spec.n_embd)
        self.value = linear(spec.dim_ffn, spec.n_embd)

    def mix(self, blends: Sequence[Tensor], backend: str) -> Tensor:
        xk, xr = blends
        return sigmoid_gate(self.value(squared_relu(self.key(xk), backend)), self.receptance(xr), backend)

    def initialise(self) -> None:
        init_matrices(self, key=1, receptance=0, value=0)


class ChannelMix(GatedChannelMix):
    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__(spec, layer)
        self.time_mix_k, self.time_mix_r = per_channel(spec.n_embd), per_channel(spec.n_embd)

    def forward(self, shift: Shift) -> Tensor:
        return self.mix(_blends(shift, self.time_mix_k, self.time_mix_r), shift.context.backend)

    def initialise(self) -> None:
        super().initialise()
        self.time_mix_k.copy_(self.channel_ramp(self.shallowness))
        self.time_mix_r.copy_(self.channel_ramp(self.shallowness))
