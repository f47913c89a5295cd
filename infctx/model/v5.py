"""RWKV-5 ("Eagle"): a matrix state per head, with a learned, constant decay. Its channel mix is RWKV-4's.

5.0 has one decay and one bonus for each head, 5.1 adds a gate, and 5.2 has a decay and a bonus for each channel.
"""

from collections.abc import Sequence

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
from infctx.model.v4 import ShiftedProjections
from infctx.ops.fused.formulas import NormAndShift


class TimeMix(ShiftedProjections):
    OPERATOR = "wkv6"

    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__(spec, layer)
        shape = (spec.n_head, spec.head_size) if spec.arch == "v5.2" else (spec.n_head,)
        self.time_decay = parameter(*shape)
        if spec.has_time_first:
            self.time_first = parameter(*shape)
        else:
            self.time_faaaa = parameter(*shape)
        if spec.arch != "v5.0":
            self.time_mix_g = per_channel(spec.n_embd)
            self.gate = linear(spec.n_embd, spec.dim_att)
            self.shift = NormAndShift(spec.n_embd, 4, weighs_own_token=True)
        self.ln_x = HeadNorm(spec, "none" if spec.arch == "v5.0" else "silu")

    def shift_mixes(self) -> Sequence[Tensor]:
        return *super().shift_mixes(), *(() if self.spec.arch == "v5.0" else (self.time_mix_g,))

    def mix(
        self, shifted: Sequence[Tensor], state: Tensor, first_value: Tensor | None, context: Context
    ) -> tuple[Tensor, Tensor, None]:
        heads = (self.spec.n_head, self.spec.head_size)
        r, k, v = (projection.unflatten(-1, heads) for projection in self.project(shifted))
        bonus = self.time_first.to(state.dtype).exp() if self.spec.has_time_first else self.time_faaaa
        w, u = (per_head.view(heads[0], -1).expand(heads) for per_head in (self.time_decay, bonus))
        y, state = self.recur(state, context, r=wkv6_receptance(r), k=k, v=v, w=w, u=u)
        return self.ln_x(context.backend, y, *[self.gate(xg) for xg in shifted[3:]]), state, None

    def initialize(self) -> None:
        super().initialize()
        self.time_decay.view(-1).copy_(self.decay_curve(self.time_decay.numel(), -6, -1))
        if self.spec.has_time_first:
            self.time_first.fill_(-3)
        else:
            self.time_faaaa.view(-1).copy_(initial_bonus(self, self.time_faaaa.numel()))
        damped = 0.1 if self.spec.arch == "v5.2" else 1
        init_matrices(self, receptance=1, key=damped, value=1, output=0)
        if self.spec.arch != "v5.0":
            self.time_mix_g.copy_(self.channel_ramp(0.5 * self.shallowness))
            init_matrices(self, gate=damped)


def initial_bonus(mix: TimeMixBase, count: int) -> Tensor:
    """Return the initial bonus `u` for `count` heads, or channels."""
    falling = mix.depth * torch.linspace(1, 0, count, dtype=torch.float64)
    return falling + 0.1 * mix.zigzag() if count == mix.spec.dim_att else falling
