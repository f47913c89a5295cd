"""Sequence parallelism: the ranks of a group each compute one consecutive slice of the same batch rows.

Only the token shifts and WKV pass anything from one token to the next. For each, every rank first summarizes what its
slice does to any state. The ranks all-gather the summaries and fold them, which gives each its slice's true incoming
state. The backward pass does the same with the state's gradient, from the last slice to the first.
The state before and after all the slices, and its gradient, are the same on every rank.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from infctx.ops.fused.formulas import Tensors

# torch 2.13 has renamed it.
_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"


class Recurrence(Protocol):
    """How a state passes through a slice. Its methods run without gradients, on the tensors given to `run`."""

    def summarize(self, inputs: Tensors) -> tuple[Tensor, Tensor | None]:
        """Return this slice's summary for the other ranks, and anything that `own_gradient` needs again."""

    def fold(self, state: Tensor, summaries: Tensor) -> Sequence[Tensor]:
        """Return the state before each slice, and after the last."""

    def own_gradient(self, inputs: Tensors, start: Tensor, kept: Tensor | None, d_outputs: Sequence[Tensor]) -> Tensor:
        """Return the gradient of the slice's incoming state, if none came from its outgoing one."""

    def fold_back(self, state: Tensor, summaries: Tensor, own_gradients: Tensor, d_final: Tensor) -> Sequence[Tensor]:
        """Return the gradient of each state that `fold` returns."""


@dataclass(frozen=True, eq=False)
class SequenceGroup:
    """The ranks that share batch rows, in the order of their slices."""

    rank: int
    size: int
    process_group: dist.ProcessGroup | None = None

    @torch.compiler.disable
    def gather(self, tensor: Tensor) -> Tensor:
        """Stack every rank's tensor."""
        stacked = tensor.new_empty(self.size, *tensor.shape)
        getattr(dist, _ALL_GATHER)(stacked.flatten(0, 1), tensor.contiguous(), self.process_group)
        return stacked

    @torch.compiler.disable
    def run(
        self, recurrence: Recurrence, inputs: Tensors, state: Tensor, operation: Callable[[Tensor], Sequence[Tensor]]
    ) -> Sequence[Tensor]:
        """Run `operation`, which maps a state to the next one and any outputs, on this rank's slice.

        `state` is the one before the first slice, and the state that is returned is the one after the last.
        """
        with torch.no_grad():
            summary, kept = recurrence.summarize(inputs)
            summaries = self.gather(summary)
            states = recurrence.fold(state, summaries)
            # Copies, since a view would keep all the summaries alive.
            start, final = (states[index].to(state.dtype, copy=True) for index in (self.rank, -1))
        end, *outputs = operation(start)
        return _Join.apply(self, recurrence, (final, start, summaries, kept, *inputs), state, end, *outputs)


class _JoinContext(FunctionCtx):
    group: SequenceGroup
    recurrence: Recurrence
    saved_tensors: tuple[Tensor, ...]


class _Join(torch.autograd.Function):
    """Passes a slice's outputs on, and gives the slice's own backward pass the gradient from the later slices."""

    @staticmethod
    def forward(
        ctx: _JoinContext,
        group: SequenceGroup,
        recurrence: Recurrence,
        constants: Sequence[Tensor],
        state: Tensor,
        end: Tensor,
        *outputs: Tensor,
    ) -> tuple[Tensor, ...]:
        final, *saved = constants
        ctx.group, ctx.recurrence = group, recurrence
        ctx.save_for_backward(state, *saved)
        return final, *outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: _JoinContext, d_final: Tensor, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (state, start, summaries, kept, *inputs), group = ctx.saved_tensors, ctx.group
        own = ctx.recurrence.own_gradient(inputs, start, kept, d_outputs).to(state.dtype)
        gradients = ctx.recurrence.fold_back(state, summaries, group.gather(own), d_final)
        d_state, d_end = (gradients[index].to(state.dtype) for index in (0, group.rank + 1))
        return None, None, None, d_state, d_end, *d_outputs
