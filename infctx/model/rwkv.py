"""The network that every generation shares: embedding, blocks, head."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from infctx.model import v4, v5, v6, v7
from infctx.model.layers import (
    ChannelMixBase,
    Context,
    Embedding,
    Head,
    HeadNorm,
    LayerNorm,
    Mix,
    Residual,
    TimeMixBase,
    init_orthogonal,
)
from infctx.model.sequence_parallel import SequenceGroup
from infctx.model.spec import ModelSpec
from infctx.model.state import LayerState, State
from infctx.ops.backends import Backend, Request, choose_backend
from infctx.ops.fused.formulas import Formula, Kind, SoftmaxLoss
from infctx.ops.matmul import compute_dtype

_MIXES: dict[str, tuple[type[TimeMixBase], type[ChannelMixBase]]] = {
    "v4": (v4.TimeMix, v4.ChannelMix),
    "v5.0": (v5.TimeMix, v4.ChannelMix),
    "v5.1": (v5.TimeMix, v4.ChannelMix),
    "v5.2": (v5.TimeMix, v4.ChannelMix),
    "v6": (v6.TimeMix, v6.ChannelMix),
    "v7": (v7.TimeMix, v7.ChannelMix),
}
# The determinism check would take more host time than launching a block's kernels does.
_checkpoint = partial(checkpoint, use_reentrant=False, determinism_check="none")


class Block(nn.Module):
    def __init__(self, spec: ModelSpec, layer: int, dropout: float) -> None:
        super().__init__()
        time_mix, channel_mix = _MIXES[spec.arch]
        self.ln0 = LayerNorm(spec.n_embd) if layer == 0 else nn.Identity()
        self.ln1 = LayerNorm(spec.n_embd)
        self.ln2 = LayerNorm(spec.n_embd)
        self.att = time_mix(spec, layer)
        self.ffn = channel_mix(spec, layer)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, residual: Residual, state: LayerState, first_value: Tensor | None, context: Context
    ) -> tuple[Residual, LayerState, Tensor | None]:
        residual = residual._replace(x=self.ln0(residual.x))
        residual, att_shift, wkv, first_value = self.att(
            self.ln1, residual, state.att_shift, state.wkv, first_value, context
        )
        residual = self._drop(residual)
        if context.stops_at_state:
            last = context.group.gather(residual.last_token())[-1] if context.group else residual.last_token()
            return residual, LayerState(att_shift, wkv, self.ln2(last)), first_value
        residual, ffn_shift = self.ffn(self.ln2, residual, state.ffn_shift, context)
        return self._drop(residual), LayerState(att_shift, wkv, ffn_shift), first_value

    def _drop(self, residual: Residual) -> Residual:
        return Residual(self.dropout(residual.total())) if self.training and self.dropout.p else residual


class RWKV(nn.Module):
    """An RWKV language model. Get one from `infctx.load_model` or `new_model`.

    `grad_cp` turns on gradient checkpointing: each block but the last is recomputed in the backward pass.
    """

    def __init__(
        self,
        spec: ModelSpec,
        *,
        wkv_backend: str = "auto",
        fused_kernels: bool = True,
        grad_cp: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.spec = spec
        self.wkv_backend, self.fused_kernels = wkv_backend, fused_kernels
        self.excluded_kernels: frozenset[str] = frozenset()
        """The kernels that this rank must not use, because another rank cannot."""
        self.grad_cp = grad_cp
        self.emb = Embedding.from_pretrained(torch.empty(spec.vocab_size, spec.n_embd), freeze=False)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(spec, layer, dropout) for layer in range(spec.n_layer))
        self.ln_out = LayerNorm(spec.n_embd)
        self.head = Head(spec.n_embd, spec.vocab_size, bias=False)
        held = (value for module in self.modules() for value in vars(module).values() if isinstance(value, Formula))
        self.formulas = (*dict.fromkeys(held), SoftmaxLoss(spec.vocab_size))
        """The operations between the matmuls, apart from WKV, for which there may be fused kernels."""

    def forward(
        self,
        tokens: Tensor,
        state: State | None = None,
        resets: Tensor | None = None,
        head_fn: Callable[[Tensor], Any] | None = None,
        state_only: bool = False,
        group: SequenceGroup | None = None,
    ) -> tuple[Any, State]:
        """Return the logits [B, T, vocabulary] for `tokens` [B, T], and the state after them.

        Where `resets` [B, T] is true, a new sample starts and nothing before it is remembered. `head_fn` is called
        instead of the head, since sharded strategies need all the work on a segment within this one call. With
        `state_only`, the logits are None, and the work that only they need is skipped. With a `group`, the tokens
        are this rank's slice of longer rows, and both states are those of the whole rows.
        """
        hidden, state = self.features(tokens, state, resets, state_only, group)
        return None if state_only else (head_fn or self.head)(hidden), state

    def features(
        self,
        tokens: Tensor,
        state: State | None = None,
        resets: Tensor | None = None,
        state_only: bool = False,
        group: SequenceGroup | None = None,
    ) -> tuple[Tensor, State]:
        """Like `forward`, but returns the head's input [B, T, n_embd], which `state_only` leaves meaningless."""
        if tokens.dim() != 2 or tokens.numel() == 0:
            raise ValueError(f"tokens must have the shape [batch, time] and not be empty; got {list(tokens.shape)}")
        # From here on x tells the weights' dtype: under a sharded strategy, they exist only while their layer runs.
        x, first_value = self.emb(tokens), None
        # Chosen out here: a first use runs a self-check, which must not land in a block that `grad_cp` computes twice.
        backend = self.backend_on(tokens.device, compute_dtype(x))
        if self.spec.has_initial_state:
            resets = torch.zeros_like(tokens, dtype=torch.bool) if resets is None else resets.clone()
            resets[:, 0] |= state is None and not (group and group.rank)
        if state is None:
            state = self.empty_state(len(tokens), x)
        residual, layer_states = Residual(self.dropout(x.to(Kind.FP32.dtype(x.dtype)))), []
        for block, layer_state in zip(self.blocks, state, strict=True):
            is_last = block is self.blocks[-1]
            others = (layer_state, first_value, Context(resets, backend, state_only and is_last, group))
            # The last block's backward pass comes first, so its activations would be needed again at once.
            if self.grad_cp and torch.is_grad_enabled() and not is_last:
                added_up = Residual(residual.total())  # One tensor to keep for each block, and not two.
                residual, layer_state, first_value = _checkpoint(block, added_up, *others)
            else:
                residual, layer_state, first_value = block(residual, *others)
            layer_states.append(layer_state)
        return self.ln_out(residual.total()).to(self.ln_out.weight.dtype), tuple(layer_states)

    def empty_state(self, batch_size: int, like: Tensor) -> State:
        """Return the state of no tokens, in fp32 or wider, on the device of `like`. It ignores any trained state."""
        spec = self.spec

        def zeros(*shape: int) -> Tensor:
            return like.new_zeros(batch_size, *shape, dtype=torch.promote_types(like.dtype, torch.float32))

        return tuple(
            LayerState(zeros(spec.n_embd), block.att.empty_state(zeros), zeros(spec.n_embd))
            for block in cast(list[Block], self.blocks)
        )

    def backend_on(self, device: torch.device, dtype: torch.dtype) -> Backend:
        """Choose the kernels for the compute `dtype` on `device`. The first call builds and checks them."""
        spec, formulas = self.spec, self.formulas if self.fused_kernels else ()
        task = (_MIXES[spec.arch][0].OPERATOR, device, spec.head_size, dtype)
        return choose_backend(Request(*task, self.wkv_backend, formulas, spec.has_initial_state, self.excluded_kernels))

    def units(self) -> list[tuple[str, nn.Module]]:
        """List the submodules, by name, that are loaded and sharded one at a time."""
        blocks = [(f"blocks.{layer}", block) for layer, block in enumerate(self.blocks)]
        return [("emb", self.emb), *blocks, ("ln_out", self.ln_out), ("head", self.head)]

    def first_trained_layer(self) -> int:
        """Return the index of the first block that the backward pass must reach."""
        trained = [any(parameter.requires_grad for parameter in unit.parameters()) for _, unit in self.units()]
        return max(0, min([*trained, True].index(True) - 1, self.spec.n_layer))

    def lr_multipliers(self) -> dict[str, float]:
        """Return RWKV-LM's learning rate multipliers, by parameter name, for the parameters that have one."""
        return {
            f"{prefix}.{name}": multiplier
            for prefix, module in self.named_modules()
            if isinstance(module, Mix)
            for name, multiplier in module.LR_MULTIPLIERS.items()
        }


@torch.no_grad()
def new_model(spec: ModelSpec, emb_scale: float = 1e-4) -> RWKV:
    """Build an untrained model with RWKV-LM's initial weights, sampled from torch's global generator."""
    model = RWKV(spec)
    model.emb.weight.uniform_(-emb_scale, emb_scale)
    for layer, block in enumerate(model.blocks):
        for module in block.modules():
            if isinstance(module, Mix):
                module.initialize()
            elif isinstance(module, HeadNorm):
                module.weight.fill_(((layer + 1) / spec.n_layer) ** 0.7)
    init_orthogonal(model.head.weight, 0.5)
    return model
