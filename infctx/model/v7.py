"""RWKV-7 ("Goose"): a matrix state per head, which each token decays, partly erases and writes to."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from infctx.model.layers import (
    ChannelMixBase,
    Context,
    HeadNorm,
    TimeMixBase,
    init_matrices,
    init_orthogonal,
    linear,
    parameter,
    per_channel,
)
from infctx.model.spec import ModelSpec
from infctx.ops.backends import Backend
from infctx.ops.fused.formulas import KeysAndGates, NormAndShift
from infctx.ops.matmul import matmul


class TimeMix(TimeMixBase):
    OPERATOR = "wkv7"
    LR_MULTIPLIERS: ClassVar = {"w0": 2.0}

    v0: Tensor
    v1: Tensor
    v2: Tensor

    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__(spec, layer)
        self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g = (per_channel(spec.n_embd) for _ in range(6))
        self.w0, self.a0, self.k_k, self.k_a = (per_channel(spec.dim_att) for _ in range(4))
        self.w1, self.w2 = self._low_rank_pair("w")
        self.a1, self.a2 = self._low_rank_pair("a")
        self.g1, self.g2 = self._low_rank_pair("g")
        if layer > 0:
            self.v0, self.v1, self.v2 = per_channel(spec.dim_att), *self._low_rank_pair("v")
        elif spec.first_layer_has_value_mix:
            # Unused, so buffers: they get no gradient, yet an export has the keys of the file it came from.
            for name, unused in zip(("v0", "v1", "v2"), (self.w0, *self._low_rank_pair("v")), strict=True):
                self.register_buffer(name, torch.empty(unused.shape))
        self.r_k = parameter(spec.n_head, spec.head_size)
        self.ln_x = HeadNorm(spec, "bonus")
        self.shift = NormAndShift(spec.n_embd, 6)
        self.keys_and_gates = KeysAndGates(spec.dim_att, spec.head_size, mixes_value=layer > 0)

    def _low_rank_pair(self, name: str) -> tuple[nn.Parameter, nn.Parameter]:
        rank = self.spec.ranks[name]
        return parameter(self.spec.n_embd, rank), parameter(rank, self.spec.dim_att)

    def shift_mixes(self) -> Sequence[Tensor]:
        return self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g

    def mix(
        self, shifted: Sequence[Tensor], state: Tensor, first_value: Tensor | None, context: Context
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run the time mix. Every layer after the first mixes layer 0's value into its own."""
        xr, xw, xk, xv, xa, xg = shifted
        inputs = [self.receptance(xr), self.key(xk), self.value(xv)]
        inputs += [matmul(matmul(xw, self.w1).tanh(), self.w2), matmul(matmul(xa, self.a1), self.a2)]
        parameters: list[Tensor] = [self.w0, self.a0, self.k_k, self.k_a, self.r_k]
        if first_value is not None:
            inputs += [matmul(matmul(xv, self.v1), self.v2), first_value]
            parameters.append(self.v0)
        gate = matmul(matmul(xg, self.g1).sigmoid(), self.g2)
        w, k, v, a, b, bonus, r, *first = context.backend.run(self.keys_and_gates, inputs, parameters)
        heads = (self.spec.n_head, self.spec.head_size)
        sequences = {name: t.unflatten(-1, heads) for name, t in zip("rwkvab", (r, w, k, v, a, b), strict=True)}
        y, state = self.recur(state, context, **sequences)
        return self.ln_x(context.backend, y, gate, bonus), state, first[0] if first else v

    def initialize(self) -> None:
        for pair, exponent in (((self.x_r, self.x_g), 0.2), ((self.x_k, self.x_v), 0.7), ((self.x_w, self.x_a), 0.9)):
            for mix in pair:
                mix.copy_(1 - self.channel_ramp(exponent * self.shallowness))
        across = torch.linspace(0, 1, self.spec.dim_att, dtype=torch.float64)
        slope = across - 0.5
        within_head = torch.linspace(-1, 1, self.spec.head_size, dtype=torch.float64).repeat(self.spec.n_head)
        zigzag = within_head * within_head.abs()
        self.w0.copy_(6 * across ** (1 + self.depth**0.3) - 5.5 + 2.5 * zigzag)
        self.a0.copy_(0.3 * zigzag + 0.4 * slope - 0.19)
        self.k_k.copy_(0.71 - 0.1 * slope)
        self.k_a.fill_(1.02)
        self.r_k.fill_(-0.04)
        pairs: list[tuple[Tensor, Tensor]] = [(self.w1, self.w2), (self.a1, self.a2), (self.g1, self.g2)]
        if hasattr(self, "v0"):
            self.v0.copy_(0.73 - 0.4 * slope)
            pairs.append((self.v1, self.v2))
        for down, up in pairs:
            down.zero_()
            init_orthogonal(up, 0.1)
        init_matrices(self, receptance=1, key=0.1, value=1, output=0)


class ChannelMix(ChannelMixBase):
    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__(spec, layer)
        self.x_k = per_channel(spec.n_embd)
        self.key = linear(spec.n_embd, spec.dim_ffn)
        self.value = linear(spec.dim_ffn, spec.n_embd)
        self.shift = NormAndShift(spec.n_embd, 1)

    def shift_mixes(self) -> Sequence[Tensor]:
        return (self.x_k,)

    def mix(self, shifted: Sequence[Tensor], backend: Backend) -> Tensor:
        return self.value(*backend.run(self.activation, (self.key(*shifted),)))

    def initialize(self) -> None:
        self.x_k.copy_(1 - self.channel_ramp(self.shallowness**4))
        init_matrices(self, key=1, value=0)
