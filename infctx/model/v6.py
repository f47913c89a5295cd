"""RWKV-6 ("Finch"): RWKV-5.2 in which the token shift and the decay depend on the token."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from infctx.model.layers import (
    Context,
    HeadNorm,
    TimeMixBase,
    init_matrices,
    linear,
    parameter,
    per_channel,
    wkv6_receptance,
)
from infctx.model.spec import ModelSpec
from infctx.model.v4 import GatedChannelMix
from infctx.model.v5 import initial_bonus
from infctx.ops.fused.formulas import AddBias, NormAndShift, VaryingMixes
from infctx.ops.matmul import cast, matmul

_MIXES = 5  # For w, k, v, r and g, in that order.


class TimeMix(TimeMixBase):
    OPERATOR = "wkv6"
    LR_MULTIPLIERS: ClassVar = {"time_decay": 2.0}

    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__(spec, layer)
        self.time_maa_x, self.time_maa_w, self.time_maa_k = (per_channel(spec.n_embd) for _ in range(3))
        self.time_maa_v, self.time_maa_r, self.time_maa_g = (per_channel(spec.n_embd) for _ in range(3))
        self.time_maa_w1 = parameter(spec.n_embd, _MIXES * spec.ranks["time_maa"])
        self.time_maa_w2 = parameter(_MIXES, spec.ranks["time_maa"], spec.n_embd)
        self.time_decay = per_channel(spec.dim_att)
        self.time_decay_w1 = parameter(spec.n_embd, spec.ranks["time_decay"])
        self.time_decay_w2 = parameter(spec.ranks["time_decay"], spec.dim_att)
        self.time_faaaa = parameter(spec.n_head, spec.head_size)
        self.gate = linear(spec.n_embd, spec.dim_att)
        self.ln_x = HeadNorm(spec, "silu")
        self.shift = NormAndShift(spec.n_embd, 1, gives_difference=True)
        self.varying_mixes, self.decay_bias = VaryingMixes(spec.n_embd, _MIXES), AddBias(spec.dim_att)

    def shift_mixes(self) -> Sequence[Tensor]:
        return (self.time_maa_x,)

    def mix(
        self, shifted: Sequence[Tensor], state: Tensor, first_value: Tensor | None, context: Context
    ) -> tuple[Tensor, Tensor, None]:
        (mixed, x, difference), backend = shifted, context.backend
        codes = matmul(mixed, self.time_maa_w1).tanh().chunk(_MIXES, dim=-1)
        bases = (self.time_maa_w, self.time_maa_k, self.time_maa_v, self.time_maa_r, self.time_maa_g)
        offsets = [code @ up for code, up in zip(codes, cast(self.time_maa_w2).unbind(), strict=True)]
        xw, xk, xv, xr, xg = backend.run(self.varying_mixes, (x, difference, *offsets), bases)
        decay_offset = matmul(matmul(xw, self.time_decay_w1).tanh(), self.time_decay_w2)
        (w,) = backend.run(self.decay_bias, (decay_offset,), (self.time_decay,))
        heads = (self.spec.n_head, self.spec.head_size)
        r, k, v, w = (t.unflatten(-1, heads) for t in (self.receptance(xr), self.key(xk), self.value(xv), w))
        y, state = self.recur(state, context, r=wkv6_receptance(r), k=k, v=v, w=w, u=self.time_faaaa)
        return self.ln_x(backend, y, self.gate(xg)), state, None

    def initialize(self) -> None:
        for lerp in (self.time_maa_x, self.time_maa_w, self.time_maa_k):
            lerp.copy_(1 - self.channel_ramp(self.shallowness))
        self.time_maa_v.copy_(1 - self.channel_ramp(self.shallowness) - 0.3 * self.depth)
        for lerp in (self.time_maa_r, self.time_maa_g):
            lerp.copy_(1 - self.channel_ramp(0.5 * self.shallowness))
        for down, up in ((self.time_maa_w1, self.time_maa_w2), (self.time_decay_w1, self.time_decay_w2)):
            down.zero_()
            torch.nn.init.uniform_(up, -0.01, 0.01)
        self.time_decay.copy_(self.decay_curve(self.spec.dim_att, -6, -1))
        self.time_faaaa.view(-1).copy_(initial_bonus(self, self.spec.dim_att))
        init_matrices(self, receptance=1, key=0.1, value=1, gate=0.1, output=0)


class ChannelMix(GatedChannelMix):
    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__(spec, layer)
        self.time_maa_k, self.time_maa_r = per_channel(spec.n_embd), per_channel(spec.n_embd)
        self.shift = NormAndShift(spec.n_embd, 2)

    def shift_mixes(self) -> Sequence[Tensor]:
        return self.time_maa_k, self.time_maa_r

    def initialize(self) -> None:
        super().initialize()
        self.time_maa_k.copy_(1 - self.channel_ramp(self.shallowness**3))
        self.time_maa_r.copy_(1 - self.channel_ramp(self.shallowness**3))
