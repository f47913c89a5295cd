"""A segment, which is the input of one forward pass, and the runner that training and scoring pass it through."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from infctx.model.rwkv import RWKV
from infctx.model.sequence_parallel import SequenceGroup
from infctx.model.state import State, map_state
from infctx.ops.backends import Backend
from infctx.ops.host_memory import HeapTrimmer
from infctx.ops.matmul import compute_dtype

T = TypeVar("T")

_heap = HeapTrimmer()  # One for the process, which has one heap.


def _no_indices() -> Tensor:
    return torch.zeros(0, dtype=torch.int64)


@dataclass(frozen=True)
class Segment:
    """A batch of up to `ctx_len` tokens in each row, of which M are trained. The tensors are in host memory.

    Where N ranks share samples, it is up to N times as wide, and each of them computes one slice of it.
    """

    tokens: Tensor
    """[rows, width]"""
    resets: Tensor
    """[rows, width]: true where an example starts."""
    positions: Tensor
    """[M]: the trained positions, as indices into the flattened tokens."""
    targets: Tensor
    """[M]"""
    weights: Tensor
    """[M]"""
    needs_state: bool
    """Whether an example continues from the previous segment, which then has at least as many rows."""
    gradient_rows: Tensor
    """[rows]: true for the rows whose gradient flows back into the previous segment."""
    example_ids: Tensor = field(default_factory=_no_indices)
    """[M]: the `Example.id` of each target. Plain cross-entropy training reads neither this nor `target_indices`."""
    target_indices: Tensor = field(default_factory=_no_indices)
    """[M]: each target's index in its document, which is the number of tokens before it."""

    @classmethod
    def dummy(cls) -> "Segment":
        """Return a segment of one token and no targets, for a rank that has no work but must take part in a pass."""
        token, nothing = torch.zeros(1, 1, dtype=torch.int64), _no_indices()
        return cls(token, token.bool(), nothing, nothing, nothing.double(), False, token[0].bool())

    def slice_for(self, group: SequenceGroup | None) -> "Segment":
        """Return this rank's slice. Only a segment whose rows all end in it can need padding, so no state sees any."""
        if group is None:
            return self
        total = self.tokens.shape[1]
        width = -(-total // group.size)
        start = group.rank * width

        def cut(tensor: Tensor) -> Tensor:
            return F.pad(tensor, (0, width * group.size - total))[:, start : start + width].contiguous()

        columns = self.positions % total - start
        is_own = (columns >= 0) & (columns < width)
        return replace(
            self,
            tokens=cut(self.tokens),
            resets=cut(self.resets),
            positions=(self.positions // total * width + columns)[is_own],
            targets=self.targets[is_own],
            weights=self.weights[is_own],
            example_ids=self.example_ids[is_own],
            target_indices=self.target_indices[is_own],
        )


class NextPass(NamedTuple):
    """A rank's next pass. Ranks in lockstep all-reduce it with MAX to pick the pass that all of them run."""

    state_only: bool
    """True for a pass that only advances the state, without gradients and without the head."""
    passes_left: int
    """The number of passes with the head that remain, including this one."""


def no_lockstep(wanted: NextPass) -> NextPass:
    return wanted


@dataclass
class Runner:
    """Runs a model on one segment at a time. It holds the settings that `Sweep` and `score` share."""

    model: RWKV
    _: KW_ONLY
    network: Callable[..., Any] | None = None
    """The model as a distributed strategy has wrapped it. If set, it is called instead of `model`."""
    agree: Callable[[NextPass], NextPass] = no_lockstep
    """Called before each pass. If the ranks pick another kind of pass, this rank first runs that on a dummy segment."""
    dropout_seed: int | None = None
    """Makes every pass over a segment use the same dropout masks. Required if the model has dropout."""
    pin_memory: bool = True
    group: SequenceGroup | None = None
    """The ranks that run the same segments as this one, each on its own slice."""

    def __post_init__(self) -> None:
        weight = self.model.emb.weight
        self.device, self.sum_dtype = weight.device, torch.promote_types(weight.dtype, torch.float32)

    def run(
        self,
        segment: Segment,
        index: int,
        state: State | None,
        loss_fn: Callable[[Segment, Tensor, Tensor, Backend], T],
    ) -> tuple[T, State]:
        """Run segment number `index`. Return `loss_fn(segment, hidden [M, C], head weight, backend)` and the state.

        In a group, `loss_fn` gets this rank's slice of the segment.
        """
        segment = segment.slice_for(self.group)

        def on_head(hidden: Tensor, weight: Tensor) -> T:
            return loss_fn(segment, hidden, weight, self.model.backend_on(self.device, compute_dtype(weight)))

        def head_fn(hidden: Tensor) -> T:
            hidden = hidden.flatten(0, 1)
            if len(segment.positions) < len(hidden):
                hidden = hidden.index_select(0, self.to_device(segment.positions))
            return self.model.head(hidden, on_head)

        return self._forward(segment, index, state, head_fn)

    @torch.no_grad()
    def advance(self, segment: Segment, index: int, state: State | None) -> State:
        """Return the state after the segment, without running the head."""
        return self._forward(segment.slice_for(self.group), index, state, None)[1]

    def wait_for_head_pass(self, passes_left: int) -> bool:
        """Run dummy passes until the ranks agree on a pass with the head. Return whether it is the last one."""
        while (agreed := self.agree(NextPass(False, passes_left))).state_only:
            self.advance(Segment.dummy(), 0, None)
        return agreed.passes_left <= 1

    def incoming_state(self, segment: Segment, state: State | None) -> State | None:
        """Return the rows of the previous segment's state that this segment continues, detached and on the device."""
        if state is None or not segment.needs_state:
            return None
        rows = len(segment.tokens)
        return map_state(lambda tensor: tensor[:rows].to(self.device, non_blocking=True).detach(), state)

    def to_device(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        tensor = tensor.to(dtype or tensor.dtype)
        if self.device.type == "cuda" and self.pin_memory:
            # A copy from pageable memory would wait for all the work queued on the GPU.
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def _forward(
        self, segment: Segment, index: int, state: State | None, head_fn: Callable[[Tensor], Any] | None
    ) -> tuple[Any, State]:
        if self.device.type == "cpu":
            _heap.before_pass()
        # Resetting an empty state at the first token does nothing, and the model is faster without any resets.
        starts_empty = not (segment.needs_state or self.model.spec.has_initial_state or self.group)
        resets = segment.resets[:, 1:] if starts_empty else segment.resets
        tokens, on_device = self.to_device(segment.tokens), self.to_device(segment.resets) if resets.any() else None
        with self._seeded_dropout(index):
            return (self.network or self.model)(tokens, state, on_device, head_fn, head_fn is None, self.group)

    @contextmanager
    def _seeded_dropout(self, index: int) -> Iterator[None]:
        if self.dropout_seed is None:
            yield
            return
        with torch.random.fork_rng([] if self.device.type == "cpu" else [self.device], device_type=self.device.type):
            torch.manual_seed(self.dropout_seed + index)
            yield
