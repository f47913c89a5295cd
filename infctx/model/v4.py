"""RWKV-4 ("Dove"): each channel keeps a weighted mean of its past values. RWKV-5 builds on its token shift."""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar

from torch import Tensor

from infctx.model.layers import ChannelMixBase, Context, TimeMixBase, init_matrices, linear, parameter, per_channel
from infctx.model.spec import ModelSpec
from infctx.ops.backends import Backend
from infctx.ops.fused.formulas import NormAndShift, SigmoidGate
from infctx.ops.wkv_base import EMPTY_LOG_WEIGHT


class ShiftedProjections(TimeMixBase):
    """Projects r, k and v from learned lerps between each token and the one before."""

    LR_MULTIPLIERS: ClassVar = {"time_decay": 2.0, "time_first": 3.0}

    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__(spec, layer)
        self.time_mix_k, self.time_mix_v, self.time_mix_r = (per_channel(spec.n_embd) for _ in range(3))
        self.shift = NormAndShift(spec.n_embd, 3, weighs_own_token=True)

    def shift_mixes(self) -> Sequence[Tensor]:
        return self.time_mix_r, self.time_mix_k, self.time_mix_v

    def project(self, shifted: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        return self.receptance(shifted[0]), self.key(shifted[1]), self.value(shifted[2])

    def initialize(self) -> None:
        self.time_mix_k.copy_(self.channel_ramp(self.shallowness))
        self.time_mix_v.copy_(self.channel_ramp(self.shallowness) + 0.3 * self.depth)
        self.time_mix_r.copy_(self.channel_ramp(0.5 * self.shallowness))


class TimeMix(ShiftedProjections):
    OPERATOR = "wkv4"

    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__(spec, layer)
        self.time_decay = parameter(spec.dim_att)
        self.time_first = parameter(spec.dim_att)
        self.gating = SigmoidGate(spec.dim_att)

    def mix(
        self, shifted: Sequence[Tensor], state: Tensor, first_value: Tensor | None, context: Context
    ) -> tuple[Tensor, Tensor, None]:
        r, k, v = self.project(shifted)
        y, state = self.recur(state, context, k=k, v=v, w=self.time_decay, u=self.time_first)
        return context.backend.run(self.gating, (y, r))[0], state, None

    def empty_state(self, zeros: Callable[..., Tensor]) -> Tensor:
        state = zeros(2, self.spec.dim_att)
        state[:, 1].fill_(EMPTY_LOG_WEIGHT)
        return state

    def initialize(self) -> None:
        super().initialize()
        self.time_decay.copy_(self.decay_curve(self.spec.dim_att, -5, 3))
        self.time_first.copy_(math.log(0.3) + 0.5 * self.zigzag())
        init_matrices(self, receptance=0, key=0, value=1, output=0)


class GatedChannelMix(ChannelMixBase):
    """The channel mix of RWKV-4 to 6, which differ in their token shift."""

    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__(spec, layer)
        self.key = linear(spec.n_embd, spec.dim_ffn)
        self.receptance = linear(spec.n_embd, spec.n_embd)
        self.value = linear(spec.dim_ffn, spec.n_embd)
        self.gating = SigmoidGate(spec.n_embd)

    def mix(self, shifted: Sequence[Tensor], backend: Backend) -> Tensor:
        xk, xr = shifted
        value = self.value(*backend.run(self.activation, (self.key(xk),)))
        return backend.run(self.gating, (value, self.receptance(xr)))[0]

    def initialize(self) -> None:
        init_matrices(self, key=1, receptance=0, value=0)


class ChannelMix(GatedChannelMix):
    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__(spec, layer)
        self.time_mix_k, self.time_mix_r = per_channel(spec.n_embd), per_channel(spec.n_embd)
        self.shift = NormAndShift(spec.n_embd, 2, weighs_own_token=True)

    def shift_mixes(self) -> Sequence[Tensor]:
        return self.time_mix_k, self.time_mix_r

    def initialize(self) -> None:
        super().initialize()
        self.time_mix_k.copy_(self.channel_ramp(self.shallowness))
        self.time_mix_r.copy_(self.channel_ramp(self.shallowness))
