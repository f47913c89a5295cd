"""RWKV-5.2 ("Eagle"): a matrix state per head, with a learned, constant decay per channel."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from infctx.model.layers import Context, HeadNorm, Mix, linear, parameter, per_channel, squared_relu
from infctx.model.spec import ModelSpec
from infctx.ops.wkv import wkv6


class TimeMix(Mix):
    LR_MULTIPLIERS: ClassVar = {"time_decay": 2.0}

    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__(spec, layer)
        self.time_mix_k = per_channel(spec.n_embd)
        self.time_mix_v = per_channel(spec.n_embd)
        self.time_mix_r = per_channel(spec.n_embd)
        self.time_mix_g = per_channel(spec.n_embd)
        self.time_decay = parameter(spec.n_head, spec.head_size)
        self.time_faaaa = parameter(spec.n_head, spec.head_size)
        self.receptance = linear(spec.n_embd, spec.dim_att)
        self.key = linear(spec.n_embd, spec.dim_att)
        self.value = linear(spec.n_embd, spec.dim_att)
        self.output = linear(spec.dim_att, spec.n_embd)
        self.gate = linear(spec.n_embd, spec.dim_att)
        self.ln_x = HeadNorm(spec.dim_att)

    def forward(
        self, x: Tensor, previous: Tensor, state: Tensor, first_value: None, context: Context
    ) -> tuple[Tensor, Tensor, None]:
        heads = (self.spec.n_head, self.spec.head_size)
        r = self.receptance(previous.lerp(x, self.time_mix_r)).unflatten(-1, heads)
        k = self.key(previous.lerp(x, self.time_mix_k)).unflatten(-1, heads)
        v = self.value(previous.lerp(x, self.time_mix_v)).unflatten(-1, heads)
        gate = F.silu(self.gate(previous.lerp(x, self.time_mix_g)))
        y, state = wkv6(r, k, v, self.time_decay, self.time_faaaa, state, context.resets, backend=context.backend)
        return self.output(self.ln_x(y) * gate), state, None

    def initialise(self) -> None:
        self.time_mix_k.copy_(self.channel_ramp(self.shallowness))
        self.time_mix_v.copy_(self.channel_ramp(self.shallowness) + 0.3 * self.depth)
        self.time_mix_r.copy_(self.channel_ramp(0.5 * self.shallowness))
        self.time_mix_g.copy_(self.channel_ramp(0.5 * self.shallowness))
        across = torch.linspace(0, 1, self.spec.dim_att, dtype=torch.float64)
        zigzag = 0.1 * (torch.arange(1, self.spec.dim_att + 1) % 3 - 1)
        self.time_decay.view(-1).copy_(5 * across ** (0.7 + 1.3 * self.depth) - 6)
        self.time_faaaa.view(-1).copy_(self.depth * (1 - across) + zigzag)
        for layer, gain in ((self.receptance, 1.0), (self.key, 0.1), (self.value, 1.0), (self.gate, 0.1)):
            nn.init.orthogonal_(layer.weight, gain=gain)
        self.output.weight.zero_()


class ChannelMix(Mix):
    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__(spec, layer)
        self.time_mix_k = per_channel(spec.n_embd)
        self.time_mix_r = per_channel(spec.n_embd)
        self.key = linear(spec.n_embd, spec.dim_ffn)
        self.receptance = linear(spec.n_embd, spec.n_embd)
        self.value = linear(spec.dim_ffn, spec.n_embd)

    def forward(self, x: Tensor, previous: Tensor) -> Tensor:
        gate = self.receptance(previous.lerp(x, self.time_mix_r)).sigmoid()
        return gate * self.value(squared_relu(self.key(previous.lerp(x, self.time_mix_k))))

    def initialise(self) -> None:
        self.time_mix_k.copy_(self.channel_ramp(self.shallowness))
        self.time_mix_r.copy_(self.channel_ramp(self.shallowness))
        nn.init.orthogonal_(self.key.weight)
        self.receptance.weight.zero_()
        self.value.weight.zero_()
