"""The network that every generation shares: embedding, blocks, head."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from infctx.model import v4, v5, v6, v7
from infctx.model.layers import Context, Head, HeadNorm, Mix, Shift, TimeMixBase, init_orthogonal, wkv6_dtype
from infctx.model.spec import ModelSpec
from infctx.model.state import LayerState, State
from infctx.ops.backends import choose_backend
from infctx.ops.products import product_dtype

_MIXES: dict[str, tuple[type[TimeMixBase], type[Mix]]] = {
    "v4": (v4.TimeMix, v4.ChannelMix),
    "v5.0": (v5.TimeMix, v4.ChannelMix),
    "v5.1": (v5.TimeMix, v4.ChannelMix),
    "v5.2": (v5.TimeMix, v4.ChannelMix),
    "v6": (v6.TimeMix, v6.ChannelMix),
    "v7": (v7.TimeMix, v7.ChannelMix),
}


class Block(nn.Module):
    def __init__(self, spec: ModelSpec, layer: int, dropout: float) -> None:
        super().__init__()
        time_mix, channel_mix = _MIXES[spec.arch]
        self.ln0 = nn.LayerNorm(spec.n_embd) if layer == 0 else nn.Identity()
        self.ln1 = nn.LayerNorm(spec.n_embd)
        self.ln2 = nn.LayerNorm(spec.n_embd)
        self.att = time_mix(spec, layer)
        self.ffn = channel_mix(spec, layer)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, x: Tensor, state: LayerState, first_value: Tensor | None, context: Context
    ) -> tuple[Tensor, LayerState, Tensor | None]:
        x = self.ln0(x)
        att = Shift(self.ln1(x), state.att_shift, context)
        mixed, wkv, first_value = self.att(att, state.wkv, first_value)
        x = self.dropout(x + mixed)
        ffn = Shift(self.ln2(x), state.ffn_shift, context)
        if not context.stops_at_state:
            x = self.dropout(x + self.ffn(ffn))
        return x, LayerState(att.next_last(), wkv, ffn.next_last()), first_value


class RWKV(nn.Module):
    """An RWKV language model. Get one from `infctx.load_model`, `from_weights` or `new_model`.

    With `grad_cp`, each block but the last is computed again in the backward pass instead of keeping its activations.
    """

    def __init__(
        self, spec: ModelSpec, *, wkv_backend: str = "auto", grad_cp: bool = False, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.spec = spec
        self.wkv_backend = wkv_backend
        self.grad_cp = grad_cp
        self.emb = nn.Embedding.from_pretrained(torch.empty(spec.vocab_size, spec.n_embd), freeze=False)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(spec, layer, dropout) for layer in range(spec.n_layer))
        self.ln_out = nn.LayerNorm(spec.n_embd)
        self.head = Head(spec.n_embd, spec.vocab_size, bias=False)

    def forward(
        self,
        tokens: Tensor,
        state: State | None = None,
        resets: Tensor | None = None,
        finish: Callable[[Tensor], Any] | None = None,
        state_only: bool = False,
    ) -> tuple[Any, State]:
        """The logits [B, T, vocabulary] for `tokens` [B, T], and the state after them.

        Where `resets` [B, T] is true, a new sample starts and nothing before it is remembered. `finish` takes the
        head's place: sharded strategies need all the work on a segment to lie within this one call. With
        `state_only`, None stands for the logits, and what only they need is not computed.
        """
        hidden, state = self.features(tokens, state, resets, state_only)
        return None if state_only else (finish or self.head)(hidden), state

    def features(
        self, tokens: Tensor, state: State | None = None, resets: Tensor | None = None, state_only: bool = False
    ) -> tuple[Tensor, State]:
        """Like `forward`, but returns the head's input [B, T, n_embd], which `state_only` leaves meaningless."""
        if tokens.dim() != 2 or tokens.numel() == 0:
            raise ValueError(f"tokens must have the shape [batch, time] and not be empty; got {list(tokens.shape)}")
        # From here on x tells the weights' dtype: under a sharded strategy, they exist only while their layer runs.
        x, first_value = self.emb(tokens), None
        if torch.is_autocast_enabled(x.device.type) and x.element_size() < 4:  # A frozen embedding may be narrow.
            x = x.float()
        x, stretches = self.dropout(x), []
        if self.spec.has_initial_state:
            resets = torch.zeros_like(tokens, dtype=torch.bool) if resets is None else resets.clone()
            resets[:, 0] |= state is None
            cuts = [0, *(resets[:, 1:].any(dim=0).nonzero().flatten() + 1).tolist(), tokens.shape[1]]
            stretches = [stop - start for start, stop in pairwise(cuts)]
        if state is None:
            state = self.empty_state(len(tokens), x)
        # Chosen out here: a first use runs a trial, which must not land in a block that `grad_cp` computes twice.
        context = Context(resets, self.backend_on(tokens.device, product_dtype(x)), stretches)
        layer_states = []
        for block, layer_state in zip(self.blocks, state, strict=True):
            is_last = block is self.blocks[-1]
            arguments = (x, layer_state, first_value, context._replace(stops_at_state=state_only and is_last))
            # The last block's backward pass comes first, so its activations would be needed again at once.
            if self.grad_cp and torch.is_grad_enabled() and not is_last:
                x, layer_state, first_value = checkpoint(block, *arguments, use_reentrant=False)
            else:
                x, layer_state, first_value = block(*arguments)
            layer_states.append(layer_state)
        return self.ln_out(x), tuple(layer_states)

    def initial_state(self, batch_size: int) -> State:
        """The state before a sample's first token. It is fp32 at the least, whatever the weights are."""
        state = self.empty_state(batch_size, self.emb.weight)
        trained = (block.att.time_state for block in cast(list[Block], self.blocks))
        return tuple(
            layer if start is None else layer._replace(wkv=layer.wkv + start)
            for layer, start in zip(state, trained, strict=True)
        )

    def empty_state(self, batch_size: int, like: Tensor) -> State:
        """A state that remembers nothing, on the device of `like`."""
        spec = self.spec

        def zeros(*shape: int) -> Tensor:
            return like.new_zeros(batch_size, *shape, dtype=torch.promote_types(like.dtype, torch.float32))

        return tuple(
            LayerState(zeros(spec.n_embd), block.att.empty_state(zeros), zeros(spec.n_embd))
            for block in cast(list[Block], self.blocks)
        )

    def backend_on(self, device: torch.device, dtype: torch.dtype, requested: str | None = None) -> str:
        """The WKV backend for matrix products in `dtype` on `device`. Asking builds and checks its kernels."""
        operator = _MIXES[self.spec.arch][0].OPERATOR
        dtype = wkv6_dtype(dtype) if operator == "wkv6" else dtype
        return choose_backend(requested or self.wkv_backend, operator, device, self.spec.head_size, dtype)

    def units(self) -> list[tuple[str, nn.Module]]:
        """The parts, by name, that are loaded and sharded one at a time."""
        blocks = [(f"blocks.{layer}", block) for layer, block in enumerate(self.blocks)]
        return [("emb", self.emb), *blocks, ("ln_out", self.ln_out), ("head", self.head)]

    def first_trained_layer(self) -> int:
        """No gradient needs to reach the blocks before it."""
        trained = [any(parameter.requires_grad for parameter in unit.parameters()) for _, unit in self.units()]
        return max(0, min([*trained, True].index(True) - 1, self.spec.n_layer))

    def lr_multipliers(self) -> dict[str, float]:
        """The parameters that RWKV-LM trains faster than the rest, by their full names."""
        return {
            f"{prefix}.{name}": multiplier
            for prefix, module in self.named_modules()
            if isinstance(module, Mix)
            for name, multiplier in module.LR_MULTIPLIERS.items()
        }


@torch.no_grad()
def new_model(spec: ModelSpec, emb_scale: float = 1e-4) -> RWKV:
    """An untrained model with RWKV-LM's initial weights, drawn from torch's global generator."""
    model = RWKV(spec)
    model.emb.weight.uniform_(-emb_scale, emb_scale)
    for layer, block in enumerate(model.blocks):
        for module in block.modules():
            if isinstance(module, Mix):
                module.initialise()
            elif isinstance(module, HeadNorm):
                module.weight.fill_(((layer + 1) / spec.n_layer) ** 0.7)
    init_orthogonal(model.head.weight, 0.5)
    return model
