"""The exact gradient of a run of segments, with the activations of one segment in memory.

Segments that pass gradients to each other form a chain. The sweep goes forward along a chain without gradients,
keeping the state at each boundary. It then goes backward, computes each segment again from its boundary state, and
backpropagates the segment's loss together with the gradient that the next segment left for its outgoing state.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from infctx.model.rwkv import RWKV
from infctx.model.state import State, map_state, state_tensors
from infctx.ops.cross_entropy import HeadLoss, head_cross_entropy
from infctx.training.boundaries import BoundaryStack
from infctx.training.segment import Segment


class LossSums(NamedTuple):
    """Sums over trained tokens. They stay on the device, so that no segment has to wait for it."""

    data: Tensor
    """The plain cross-entropy."""
    learned: Tensor
    """The same after token weights and selection."""
    selected: Tensor
    """The number of tokens that `learned` covers."""


def _plain_backward(objective: Tensor, is_last: bool) -> None:
    objective.backward()


@dataclass(frozen=True)
class Sweep:
    model: RWKV
    loss_threshold: float = 0.0
    backward: Callable[[Tensor, bool], None] = _plain_backward
    """Backpropagates a scalar; the flag marks the step's last pass, where ranks exchange their gradients."""
    backward_scale: float = 1.0
    """What `backward` multiplies its scalar by (fp16 loss scaling)."""
    dropout_seed: int | None = None
    """Makes both computations of a segment draw the same dropout. Needed if the model has any."""

    def train(self, segments: Sequence[Segment], loss_factor: float) -> LossSums:
        """Add the gradient of `loss_factor` x the summed loss to the parameters' `.grad`."""
        sums, state = self._no_loss(), None
        for chain in _chains(segments):
            ends_step = chain.stop == len(segments)
            if not ends_step and not any(len(segments[index].targets) for index in chain):
                for index in chain:
                    state = self._advance(segments[index], index, state)
                continue

            first_state, boundaries = state, BoundaryStack(len(chain) - 1)
            for index in chain[:-1]:
                state = self._advance(segments[index], index, state)
                boundaries.push(state)
            state_gradient = None
            for index in reversed(chain):
                is_first = index == chain.start
                incoming = first_state if is_first else boundaries.pop()
                segment_sums, outgoing, state_gradient = self._backpropagate(
                    segments[index], index, incoming, state_gradient, loss_factor, is_last=ends_step and is_first
                )
                sums += segment_sums
                if index == chain[-1]:
                    state = outgoing
        return LossSums(*sums)

    @torch.no_grad()
    def evaluate(self, segments: Sequence[Segment]) -> LossSums:
        sums, state = self._no_loss(), None
        for index, segment in enumerate(segments):
            hidden, state = self._features(segment, index, self._incoming(segment, state))
            sums += self._loss(segment, hidden)[1]
        return LossSums(*sums)

    @torch.no_grad()
    def _advance(self, segment: Segment, index: int, state: State | None) -> State:
        return self._features(segment, index, self._incoming(segment, state))[1]

    def _backpropagate(
        self,
        segment: Segment,
        index: int,
        state: State | None,
        outgoing_gradient: list[Tensor] | None,
        loss_factor: float,
        is_last: bool,
    ) -> tuple[Tensor, State, list[Tensor] | None]:
        """One segment with gradients: its loss sums, its outgoing state, and the gradient of its incoming state."""
        incoming = self._incoming(segment, state)
        leaves: list[Any] = []
        if incoming is not None and segment.gradient_lanes.any():
            leaves = [tensor.requires_grad_() for tensor in state_tensors(incoming)]
        hidden, outgoing = self._features(segment, index, incoming)
        loss, sums = self._loss(segment, hidden)
        objective = loss * loss_factor
        if outgoing_gradient is not None:
            pairs = zip(state_tensors(outgoing), outgoing_gradient, strict=True)
            objective = objective + torch.stack([(tensor[: len(grad)] * grad).sum() for tensor, grad in pairs]).sum()
        with torch.autocast(hidden.device.type, enabled=False):
            self.backward(objective, is_last)

        incoming_gradient = None
        if leaves:
            # The scale comes off here because the next `backward` puts it on again.
            passed_on = self._to_device(segment.gradient_lanes.double() / self.backward_scale, leaves[0].dtype)
            incoming_gradient = [leaf.grad * passed_on.view(-1, *[1] * (leaf.dim() - 1)) for leaf in leaves]
        return sums, map_state(Tensor.detach, outgoing), incoming_gradient

    def _incoming(self, segment: Segment, state: State | None) -> State | None:
        if state is None or not segment.needs_state:
            return None
        lanes = len(segment.tokens)
        return map_state(lambda tensor: tensor[:lanes].to(self._device, non_blocking=True).detach(), state)

    def _features(self, segment: Segment, index: int, state: State | None) -> tuple[Tensor, State]:
        # A reset at the very start of a fresh state does nothing, and the model is quicker without any.
        resets = segment.resets if segment.needs_state else segment.resets[:, 1:]
        with self._dropout_for(index):
            return self.model.features(
                self._to_device(segment.tokens), state, self._to_device(segment.resets) if resets.any() else None
            )

    def _loss(self, segment: Segment, hidden: Tensor) -> tuple[Tensor, Tensor]:
        readout = partial(
            head_cross_entropy,
            targets=self._to_device(segment.targets),
            token_weights=self._to_device(segment.weights, torch.promote_types(hidden.dtype, torch.float32)),
            loss_threshold=self.loss_threshold,
        )
        hidden = hidden.flatten(0, 1)
        if len(segment.positions) < len(hidden):
            hidden = hidden.index_select(0, self._to_device(segment.positions))
        result: HeadLoss = self.model.head(hidden, readout)
        return result.loss, torch.stack([result.token_losses.sum(), result.loss.detach(), result.selected])

    def _no_loss(self) -> Tensor:
        dtype = torch.promote_types(self.model.emb.weight.dtype, torch.float32)
        return torch.zeros(len(LossSums._fields), dtype=dtype, device=self._device)

    @contextmanager
    def _dropout_for(self, index: int) -> Iterator[None]:
        if self.dropout_seed is None:
            yield
            return
        device = self._device
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.manual_seed(self.dropout_seed + index)
            yield

    @property
    def _device(self) -> torch.device:
        return self.model.emb.weight.device

    def _to_device(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        tensor = tensor.to(dtype or tensor.dtype)
        if self._device.type == "cuda":
            # A copy from pageable memory would wait for all the work queued on the GPU.
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor.to(self._device)


def _chains(segments: Sequence[Segment]) -> list[range]:
    starts = [index for index, segment in enumerate(segments) if not segment.gradient_lanes.any()]
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], len(segments)], strict=True)]
