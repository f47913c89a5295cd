"""WKV7 on tensor cores, for bf16 sequences: the launches and workspaces of the kernels in csrc/cuda/chunked."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from infctx.ops.cuda import launch
from infctx.ops.cuda.launch import ceil_div
from infctx.ops.wkv_base import Spans, WkvInputs

HEAD_SIZE = 64
CHUNK_LENGTH = 16
MIN_CAPABILITY = (8, 0)
BACKWARD_SHARED_BYTES = 81 * 1024

_THREADS = 128
_RECORD_INTERVAL = 2 * CHUNK_LENGTH
_MATRIX_BYTES = 4 * HEAD_SIZE * HEAD_SIZE
_LINK_BLOCKS_PER_HEAD = 4
_RECOMPUTED_BYTES = 12 * CHUNK_LENGTH * HEAD_SIZE  # one chunk of w, k, v, a and b

# The backward kernel's shared memory lets two blocks share a multiprocessor. Summaries add about half to the work,
# so two spans would gain little.
_BLOCKS_PER_MULTIPROCESSOR = 2
_MIN_SPANS = 3
_MIN_RECORDS_PER_SPAN = 2

# Matrix instructions for one chunk of one head. With a `reset_state`, a chunk that has a reset takes about a third
# more. That is left out, because only the device knows where the resets are.
_INSTRUCTIONS = {"forward": 544, "backward": 1368, "summarize_forward": 576, "summarize_backward": 360}
_RECOMPUTING_INSTRUCTIONS = 360

_PROGRAMS = [
    launch.Program("cuda/chunked/wkv7.cu", (("RESET_STATE", flag), ("BACKWARD_SHARED_BYTES", BACKWARD_SHARED_BYTES)))
    for flag in (0, 1)
]


def programs(with_reset_state: bool = False) -> tuple[launch.Program, ...]:
    """Return the programs that a call launches."""
    return (_PROGRAMS[with_reset_state],)


def span_count(shape: Sequence[int], multiprocessors: int) -> int:
    """Return how many spans to cut each row into, at most, so that a few heads still fill the card."""
    batch, length, heads, *_ = shape
    to_fill = _BLOCKS_PER_MULTIPROCESSOR * multiprocessors // (batch * heads)
    spans = min(to_fill, ceil_div(length, _RECORD_INTERVAL) // _MIN_RECORDS_PER_SPAN)
    return spans if spans >= _MIN_SPANS else 1


@launch.outside_compiled_graphs
def wkv(x: WkvInputs) -> tuple[Tensor, Tensor]:
    """Run WKV7 for bf16 `r`, `k`, `v`, `a` and `b` with heads of HEAD_SIZE."""
    x = launch.dense_inputs(x, torch.bfloat16)
    return _Wkv7.apply(*x) if x.needs_gradient else _forward(_plan(x), x, records=None)[:2]


def summarize(x: WkvInputs) -> Spans:
    return _plan(x).summarize(launch.dense_inputs(x, torch.bfloat16))


def summarize_backward(x: WkvInputs, d_y: Tensor, transitions: Tensor) -> Spans:
    offsets = _plan(x).summarize_backward(launch.dense_inputs(x, torch.bfloat16), launch.dense(d_y, torch.bfloat16))
    return Spans(offsets.flip(1), transitions.flip(1).mT)


@dataclass(frozen=True)
class _Plan:
    """How one call is spread over blocks: one for each row, span and head."""

    batch: int
    length: int
    heads: int
    spans: int
    chunks_per_span: int
    program: launch.Program

    def matrices(self, like: Tensor) -> Tensor:
        """Allocate one matrix for each block."""
        return like.new_empty((self.batch, self.spans, self.heads, HEAD_SIZE, HEAD_SIZE), dtype=torch.float32)

    def summarize(self, x: WkvInputs) -> Spans:
        spans = Spans(self.matrices(x.w), self.matrices(x.w))
        self.run("summarize_forward", x, None, *spans, unread="r")
        return spans

    def summarize_backward(self, x: WkvInputs, d_y: Tensor) -> Tensor:
        self.run("summarize_backward", x, d_y, offsets := self.matrices(x.w), None, unread="kv")
        return offsets

    def run(self, kernel: str, x: WkvInputs, d_y: Tensor | None, *others: Tensor | None, unread: str = "") -> None:
        """Launch a kernel whose arguments start with `Inputs` of sequences.h. It gets none of the `unread` inputs."""
        inputs = (*(None if name in unread else getattr(x, name) for name in "rwkvab"), d_y, x.resets, x.reset_state)
        sizes = (self.length, self.heads, self.spans, self.chunks_per_span)
        launch.run(
            self.program,
            f"wkv7_chunked_{kernel}",
            self.batch * self.spans * self.heads,
            _THREADS,
            (*inputs, *sizes, *others),
            shared_bytes=BACKWARD_SHARED_BYTES if kernel == "backward" else 0,
            work=self._work(kernel, x),
        )

    def link(self, first: Tensor | None, offsets: Tensor, transitions: Tensor | None, *, backward: bool) -> Tensor:
        """Return the state that each span starts from, or in the backward pass the gradient."""
        starts, all_heads = self.matrices(offsets), self.batch * self.heads
        # Each of a head's blocks reads the whole transition, and the last span's summary is not read.
        extra_matrices = all_heads * ((_LINK_BLOCKS_PER_HEAD - 1) * (self.spans - 1) - 2)
        launch.run(
            self.program,
            "wkv7_chunked_link",
            all_heads * _LINK_BLOCKS_PER_HEAD,
            _THREADS,
            (first, offsets, transitions, starts, self.heads, self.spans, int(backward)),
            work=launch.Work(extra_bytes=extra_matrices * _MATRIX_BYTES),
        )
        return starts

    def _work(self, kernel: str, x: WkvInputs) -> launch.Work:
        chunks, all_heads = ceil_div(self.length, CHUNK_LENGTH), self.batch * self.heads
        recomputed = all_heads * (chunks // 2) if kernel == "backward" else 0
        resets_again = 0 if x.resets is None else self.batch * self.length * (self.heads - 1)
        return launch.Work(
            extra_bytes=recomputed * _RECOMPUTED_BYTES + resets_again,
            matrix_instructions=all_heads * chunks * _INSTRUCTIONS[kernel] + recomputed * _RECOMPUTING_INSTRUCTIONS,
        )


def _plan(x: WkvInputs) -> _Plan:
    """Cut each row into non-empty spans that begin where a state is saved."""
    batch, length, heads, _ = x.k.shape
    records = ceil_div(length, _RECORD_INTERVAL)
    records_per_span = ceil_div(records, span_count(x.k.shape, launch.card(x.k.device).multiprocessors))
    chunks_per_span = records_per_span * _RECORD_INTERVAL // CHUNK_LENGTH
    spans = ceil_div(records, records_per_span)
    return _Plan(batch, length, heads, spans, chunks_per_span, _PROGRAMS[x.reset_state is not None])


def _forward(plan: _Plan, x: WkvInputs, records: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the output, the final state and the spans' transitions, if there are spans."""
    starts, transitions = x.state, None
    if plan.spans > 1:
        offsets, transitions = plan.summarize(x)
        starts = plan.link(x.state, offsets, transitions, backward=False)
    y, final_state = x.k.new_empty(x.k.shape), x.state.new_empty(x.state.shape)
    plan.run("forward", x, None, starts, y, final_state, records)
    return y, final_state, transitions


class _Context(FunctionCtx):
    plan: _Plan
    saved_tensors: tuple[Tensor, ...]


class _Wkv7(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        x = WkvInputs._make(inputs)
        plan = ctx.plan = _plan(x)
        records = x.state.new_empty((plan.batch, plan.heads, ceil_div(plan.length, _RECORD_INTERVAL), HEAD_SIZE**2))
        y, final_state, transitions = _forward(plan, x, records)
        # The first record holds the state, so that need not be kept.
        ctx.save_for_backward(records, transitions, *x._replace(state=None))  # type: ignore[arg-type]
        ctx.set_materialize_grads(False)
        return y, final_state

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, d_y: Tensor | None, d_final_state: Tensor | None) -> tuple[Tensor | None, ...]:
        records, transitions, *inputs = ctx.saved_tensors
        plan, x = ctx.plan, WkvInputs._make(inputs)
        d_y = torch.zeros_like(x.k) if d_y is None else launch.dense(d_y, torch.bfloat16)
        d_ends = None if d_final_state is None else launch.dense(d_final_state, torch.float32)
        if plan.spans > 1:
            d_ends = plan.link(d_ends, plan.summarize_backward(x, d_y), transitions, backward=True)
        d_r, d_w, d_k, d_v, d_a, d_b = gradients = [tensor.new_empty(tensor.shape) for tensor in x.pick("rwkvab")]
        d_state = x.w.new_empty((plan.batch, plan.heads, HEAD_SIZE, HEAD_SIZE))
        partial_sums = None if x.reset_state is None else plan.matrices(x.w)
        plan.run("backward", x, d_y, records, d_ends, *gradients, d_state, partial_sums)
        d_reset_state = None if partial_sums is None else partial_sums.sum((0, 1))
        return tuple(WkvInputs(d_k, d_v, d_w, d_state, r=d_r, a=d_a, b=d_b, reset_state=d_reset_state))
