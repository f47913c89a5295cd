"""The sweep: the exact gradient of a sequence of segments, with the activations of only one segment in memory.

Segments that pass gradients to each other form a chain. The sweep first runs a chain forward without gradients, and
keeps the state at each boundary. It then goes backward: it recomputes each segment from its boundary state, and
backpropagates the segment's loss together with the gradient that the next segment left for its outgoing state.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, zip_longest
from typing import Any

import torch
from torch import Tensor

from infctx.bptt.objective import LossSums, Objective, TrainedTokens
from infctx.bptt.segment import NextPass, Runner, Segment
from infctx.bptt.state_stack import StateStack
from infctx.errors import UserError
from infctx.model.state import State, map_state, state_tensors
from infctx.ops.backends import Backend


def _plain_backward(loss: Tensor, is_last: bool) -> None:
    loss.backward()


@dataclass
class Sweep(Runner):
    """A runner that backpropagates an objective through segments."""

    objective: Objective = field(default_factory=Objective)
    backward: Callable[[Tensor, bool], None] = _plain_backward
    """Backpropagates a scalar. The flag marks the step's last pass, in which ranks exchange their gradients."""
    backward_scale: float = 1.0
    """The factor that `backward` multiplies its scalar by (fp16 loss scaling)."""
    boundary_bytes: float = math.inf
    """The host memory for a chain's boundary states. The rest go to disk."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._first_trained = self.model.first_trained_layer()

    def train(
        self, segments: Sequence[Segment], loss_factor: float, example_weights: Tensor | Sequence[float] | None = None
    ) -> LossSums:
        """Add the gradient of `loss_factor` times the summed loss to the parameters' `.grad`.

        `example_weights` is the result of `Objective.example_weights`, indexed by example id.
        """
        if example_weights is not None:
            example_weights = torch.as_tensor(example_weights, dtype=torch.float64, device="cpu").detach()
        backpropagate = partial(self._backpropagate, partial(self._loss, example_weights))
        sums, state, chains = self.no_loss(), None, _chains(segments)
        has_loss = [chain is chains[-1] or any(len(segments[index].targets) for index in chain) for chain in chains]
        passes_left, all_done = sum(map(len, compress(chains, has_loss))), False
        for chain, is_trained in zip(chains, has_loss, strict=True):
            first_state, boundaries = state, StateStack(len(chain) - 1, self.pin_memory, self.boundary_bytes)
            for index in chain[:-1] if is_trained else chain:
                self.agree(NextPass(True, passes_left))
                state = self.advance(segments[index], index, self.incoming_state(segments[index], state))
                if is_trained:
                    boundaries.push(state)
            if not is_trained:
                continue

            state_gradient = None
            for index in reversed(chain):
                incoming = first_state if index == chain.start else boundaries.pop()
                all_done = self.wait_for_head_pass(passes_left)
                segment_sums, outgoing, state_gradient = backpropagate(
                    segments[index], index, incoming, state_gradient, loss_factor, is_last=all_done
                )
                sums += segment_sums
                passes_left -= 1
                if index == chain[-1]:
                    state = outgoing
        while not all_done:  # Run dummy passes until every rank has finished.
            all_done = self.wait_for_head_pass(0)
            backpropagate(Segment.dummy(), 0, None, None, 0.0, is_last=all_done)
        return LossSums(*sums)

    def no_loss(self) -> Tensor:
        """Return zeros for the fields of `LossSums`, as one tensor."""
        return torch.zeros(len(LossSums._fields), dtype=self.sum_dtype, device=self.device)

    def _backpropagate(
        self,
        loss_fn: Callable[[Segment, Tensor, Tensor, Backend], tuple[Tensor, Tensor]],
        segment: Segment,
        index: int,
        state: State | None,
        outgoing_gradient: list[Tensor] | None,
        loss_factor: float,
        is_last: bool,
    ) -> tuple[Tensor, State, list[Tensor] | None]:
        """Run one segment forward and backward. Return its loss sums, outgoing state and incoming state's gradient.

        The graph includes both states even where no gradient passes. ZeRO gathers and reduces as it walks the graph,
        so the graph must be the same on every rank.
        """
        incoming = self.incoming_state(segment, state) or self.model.empty_state(len(segment.tokens), self.no_loss())
        leaves: list[Any] = [tensor.requires_grad_() for tensor in state_tensors(incoming[self._first_trained :])]
        (loss, sums), outgoing = self.run(segment, index, incoming, loss_fn)
        # Make the gradient NaN when the loss is not finite, so that the check of the gradient norm catches both.
        terms = [loss * (loss_factor + 0 * loss.detach())]
        for tensor, gradient in zip_longest(state_tensors(outgoing[self._first_trained :]), outgoing_gradient or []):
            terms.append(tensor[:0].sum() if gradient is None else (tensor[: len(gradient)] * gradient).sum())
        total = torch.stack(terms).sum()
        with torch.autocast(self.device.type, enabled=False):
            self.backward(total, is_last)

        incoming_gradient = None
        if segment.gradient_rows.any():
            # Remove the loss scale, since the next `backward` applies it again.
            factors = self.to_device(segment.gradient_rows.double() / self.backward_scale, self.sum_dtype)
            incoming_gradient = [leaf.grad * factors.view(-1, *[1] * (leaf.dim() - 1)) for leaf in leaves]
        return sums, map_state(Tensor.detach, outgoing), incoming_gradient

    def _loss(
        self, example_weights: Tensor | None, segment: Segment, hidden: Tensor, head_weight: Tensor, backend: Backend
    ) -> tuple[Tensor, Tensor]:
        """Return the objective's loss, and the fields of `LossSums` as one tensor."""
        dtype = torch.promote_types(hidden.dtype, torch.float32)
        weights = self.to_device(segment.weights, dtype)
        tokens = TrainedTokens(self.to_device(segment.targets), weights, weights, segment, backend)
        if example_weights is not None:
            tokens = tokens.weighted(self.to_device(example_weights[segment.example_ids], dtype))
        result = self.objective.loss(hidden, head_weight, tokens)
        if not isinstance(result, Tensor):
            return result.loss, torch.stack([result.token_losses.sum(), result.loss.detach(), result.selected])
        if result.dim():
            name, shape = type(self.objective).__name__, list(result.shape)
            raise UserError(f"{name}.loss returned a tensor of shape {shape}. Return its sum, a scalar.")
        # Distributed strategies need a gradient for every parameter in every pass, whatever the objective has used.
        loss = result.to(dtype) + hidden[:0].sum() + head_weight[:0].sum()
        return loss, torch.stack([loss.detach(), loss.detach(), tokens.weights.count_nonzero()])


def _chains(segments: Sequence[Segment]) -> list[range]:
    starts = [index for index, segment in enumerate(segments) if not segment.gradient_rows.any()]
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], len(segments)], strict=True)]
