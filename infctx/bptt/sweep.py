"""The exact gradient of a run of segments, with the activations of one segment in memory.

Segments that pass gradients to each other form a chain. The sweep goes forward along a chain without gradients,
keeping the state at each boundary. It then goes backward, computes each segment again from its boundary state, and
backpropagates the segment's loss together with the gradient that the next segment left for its outgoing state.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from infctx.bptt.objective import Objective
from infctx.bptt.segment import Segment
from infctx.bptt.state_stack import StateStack
from infctx.model.rwkv import RWKV
from infctx.model.state import State, map_state, state_tensors
from infctx.ops.cross_entropy import HeadLoss, head_cross_entropy
from infctx.ops.host_memory import release_gaps
from infctx.ops.matmul import compute_dtype

_SEGMENTS_PER_RELEASE = 16
"""The pass after a release faults its pages in again, so releases are rare."""


class LossSums(NamedTuple):
    """Sums over trained tokens. They stay on the device, so that no segment has to wait for it."""

    data: Tensor
    """The plain cross-entropy."""
    learned: Tensor
    """The same after token weights and selection."""
    selected: Tensor
    """The number of tokens that `learned` covers."""


class Turn(NamedTuple):
    """What a rank would do next or, as the greatest of each over the ranks, what all of them do."""

    state_only: bool
    """A pass without gradients and without the head."""
    passes_left: int
    """The passes of the other kind, this one included."""


def _plain_backward(objective: Tensor, is_last: bool) -> None:
    objective.backward()


def _alone(wanted: Turn) -> Turn:
    return wanted


@dataclass
class Sweep:
    model: RWKV
    objective: Objective = field(default_factory=Objective)
    backward: Callable[[Tensor, bool], None] = _plain_backward
    """Backpropagates a scalar; the flag marks the step's last pass, where ranks exchange their gradients."""
    backward_scale: float = 1.0
    """What `backward` multiplies its scalar by (fp16 loss scaling)."""
    dropout_seed: int | None = None
    """Makes both computations of a segment draw the same dropout. Needed if the model has any."""
    network: Callable[..., Any] | None = None
    """Called in the model's place, if a strategy has wrapped it."""
    agree: Callable[[Turn], Turn] = _alone
    """Asked before each pass. Where the answer is another kind of pass, this rank runs that on a filler first."""
    pin_memory: bool = True
    boundary_bytes: float = math.inf

    def __post_init__(self) -> None:
        weight = self.model.emb.weight
        self._device, self._sum_dtype = weight.device, torch.promote_types(weight.dtype, torch.float32)
        self._first_trained = self.model.first_trained_layer()

    def train(self, segments: Sequence[Segment], loss_factor: float) -> LossSums:
        """Add the gradient of `loss_factor` x the summed loss to the parameters' `.grad`."""
        sums, state, chains = self.no_loss(), None, _chains(segments)
        learns = [chain is chains[-1] or any(len(segments[index].targets) for index in chain) for chain in chains]
        self._passes_left = sum(len(chain) for chain in compress(chains, learns))
        for chain, has_loss in zip(chains, learns, strict=True):
            if not has_loss:
                for index in chain:
                    state = self._advance(segments[index], index, state)
                continue

            first_state, boundaries = state, StateStack(len(chain) - 1, self.pin_memory, self.boundary_bytes)
            for index in chain[:-1]:
                state = self._advance(segments[index], index, state)
                boundaries.push(state)
            state_gradient = None
            for index in reversed(chain):
                incoming = first_state if index == chain.start else boundaries.pop()
                segment_sums, outgoing, state_gradient = self._backpropagate(
                    segments[index], index, incoming, state_gradient, loss_factor, is_last=self._await_turn()
                )
                sums += segment_sums
                if index == chain[-1]:
                    state = outgoing
        self._fill_in(lambda is_last: self._backpropagate(Segment.dummy(), 0, None, None, 0.0, is_last))
        return LossSums(*sums)

    @torch.no_grad()
    def evaluate(self, segments: Sequence[Segment]) -> LossSums:
        sums, state = self.no_loss(), None
        self._passes_left, self._all_done = len(segments), not segments
        for index, segment in enumerate(segments):
            self._await_turn()
            (_, segment_sums), state = self._run(segment, index, self._incoming(segment, state))
            sums += segment_sums
        self._fill_in(lambda _: self._run(Segment.dummy(), 0, None))
        return LossSums(*sums)

    def _await_turn(self) -> bool:
        """Returns when the ranks agree on a pass with the head, and tells whether it is the last."""
        while (turn := self.agree(Turn(False, self._passes_left))).state_only:
            self._state_after(Segment.dummy(), 0, None)
        self._passes_left -= 1
        self._all_done = turn.passes_left == 1
        return self._all_done

    def _fill_in(self, filler_pass: Callable[[bool], object]) -> None:
        """Keep the others company until they too are done."""
        while not self._all_done:
            filler_pass(self._await_turn())

    def _advance(self, segment: Segment, index: int, state: State | None) -> State:
        self.agree(Turn(True, self._passes_left))
        return self._state_after(segment, index, self._incoming(segment, state))

    @torch.no_grad()
    def _state_after(self, segment: Segment, index: int, state: State | None) -> State:
        return self._run(segment, index, state, state_only=True)[1]

    def _backpropagate(
        self,
        segment: Segment,
        index: int,
        state: State | None,
        outgoing_gradient: list[Tensor] | None,
        loss_factor: float,
        is_last: bool,
    ) -> tuple[Tensor, State, list[Tensor] | None]:
        """One segment with gradients: its loss sums, its outgoing state, and the gradient of its incoming state.

        The graph reaches both states even where no gradient passes. ZeRO gathers and reduces as it is walked, so it
        must be the same on every rank.
        """
        incoming = self._incoming(segment, state) or self.model.empty_state(len(segment.tokens), self.no_loss())
        leaves: list[Any] = [tensor.requires_grad_() for tensor in state_tensors(incoming[self._first_trained :])]
        (loss, sums), outgoing = self._run(segment, index, incoming)
        # An infinite loss can have a finite gradient. This spoils it, so that one check on all ranks finds both.
        terms = [loss * (loss_factor + 0 * loss.detach())]
        for tensor, gradient in zip_longest(state_tensors(outgoing[self._first_trained :]), outgoing_gradient or []):
            terms.append(tensor[:0].sum() if gradient is None else (tensor[: len(gradient)] * gradient).sum())
        objective = torch.stack(terms).sum()
        with torch.autocast(self._device.type, enabled=False):
            self.backward(objective, is_last)

        incoming_gradient = None
        if segment.gradient_rows.any():
            # The scale comes off here because the next `backward` puts it on again.
            passed_on = self._to_device(segment.gradient_rows.double() / self.backward_scale, self._sum_dtype)
            incoming_gradient = [leaf.grad * passed_on.view(-1, *[1] * (leaf.dim() - 1)) for leaf in leaves]
        return sums, map_state(Tensor.detach, outgoing), incoming_gradient

    def _incoming(self, segment: Segment, state: State | None) -> State | None:
        if state is None or not segment.needs_state:
            return None
        lanes = len(segment.tokens)
        return map_state(lambda tensor: tensor[:lanes].to(self._device, non_blocking=True).detach(), state)

    def _run(self, segment: Segment, index: int, state: State | None, state_only: bool = False) -> tuple[Any, State]:
        if self._device.type == "cpu" and (index + 1) % _SEGMENTS_PER_RELEASE == 0:
            release_gaps()
        # A reset at the very start of an empty state does nothing, and the model is quicker without any.
        resets = segment.resets if segment.needs_state or self.model.spec.has_initial_state else segment.resets[:, 1:]
        with self._dropout_for(index):
            return (self.network or self.model)(
                self._to_device(segment.tokens),
                state,
                self._to_device(segment.resets) if resets.any() else None,
                partial(self._loss, segment),
                state_only,
            )

    def _loss(self, segment: Segment, hidden: Tensor) -> tuple[Tensor, Tensor]:
        def readout(hidden: Tensor, weight: Tensor) -> HeadLoss:
            wide = torch.promote_types(hidden.dtype, torch.float32)
            targets, weights = self._to_device(segment.targets), self._to_device(segment.weights, wide)
            backend = self.model.backend_on(self._device, compute_dtype(weight))
            return head_cross_entropy(hidden, weight, targets, weights, self.objective.loss_threshold, backend=backend)

        hidden = hidden.flatten(0, 1)
        if len(segment.positions) < len(hidden):
            hidden = hidden.index_select(0, self._to_device(segment.positions))
        result: HeadLoss = self.model.head(hidden, readout)
        return result.loss, torch.stack([result.token_losses.sum(), result.loss.detach(), result.selected])

    def no_loss(self) -> Tensor:
        return torch.zeros(len(LossSums._fields), dtype=self._sum_dtype, device=self._device)

    @contextmanager
    def _dropout_for(self, index: int) -> Iterator[None]:
        if self.dropout_seed is None:
            yield
            return
        device = self._device
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.manual_seed(self.dropout_seed + index)
            yield

    def _to_device(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        tensor = tensor.to(dtype or tensor.dtype)
        if self._device.type == "cuda" and self.pin_memory:
            # A copy from pageable memory would wait for all the work queued on the GPU.
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor.to(self._device)


def _chains(segments: Sequence[Segment]) -> list[range]:
    starts = [index for index, segment in enumerate(segments) if not segment.gradient_rows.any()]
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], len(segments)], strict=True)]
