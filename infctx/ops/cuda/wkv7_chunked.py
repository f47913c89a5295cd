"""WKV7 on tensor cores, for bf16 sequences: the launches and workspaces of the kernels in csrc/cuda/chunked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from infctx.ops.cuda import launch
from infctx.ops.cuda.launch import ceil_div
from infctx.ops.wkv_base import MatrixInputs, Spans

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
def wkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor,
    resets: Tensor | None,
    reset_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Run `infctx.ops.wkv.wkv7` for bf16 `r`, `k`, `v`, `a` and `b` with heads of HEAD_SIZE."""
    inputs = _dense_inputs(MatrixInputs(r, w, k, v, state, resets, reset_state, a=a, b=b))
    state = launch.dense(state, torch.float32)
    tensors = (*inputs[:6], state, inputs.resets, inputs.reset_state)
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        y, final_state = _Wkv7.apply(*tensors)
    else:
        y, final_state, _ = _forward(_plan(r, reset_state), inputs, state, records=None)
    return y, final_state


def summarize(x: MatrixInputs) -> Spans:
    plan = _plan(x.r, x.reset_state)
    spans = Spans(plan.matrices(x.r), plan.matrices(x.r))
    plan.run("summarize_forward", _dense_inputs(x)._replace(r=None), *spans)
    return spans


def summarize_backward(x: MatrixInputs, d_y: Tensor, transitions: Tensor) -> Spans:
    plan = _plan(x.r, x.reset_state)
    inputs = _dense_inputs(x)._replace(k=None, v=None, d_y=launch.dense(d_y, torch.bfloat16))
    plan.run("summarize_backward", inputs, offsets := plan.matrices(x.r), None)
    return Spans(offsets.flip(1), transitions.flip(1).mT)


class _Inputs(NamedTuple):
    """The tensors of `Inputs` in sequences.h, in its order."""

    r: Tensor | None
    w: Tensor
    k: Tensor | None
    v: Tensor | None
    a: Tensor
    b: Tensor
    d_y: Tensor | None
    resets: Tensor | None
    reset_state: Tensor | None


def _dense_inputs(x: MatrixInputs) -> _Inputs:
    tensors = (x.r, x.w, x.k, x.v, x.a, x.b, None, x.resets, x.reset_state)
    dtypes = (torch.bfloat16, torch.float32, *[torch.bfloat16] * 5, torch.bool, torch.float32)
    return _Inputs._make(
        None if t is None else launch.dense(t, dtype) for t, dtype in zip(tensors, dtypes, strict=True)
    )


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

    def run(self, kernel: str, inputs: _Inputs, *others: Tensor | None) -> None:
        sizes = (self.length, self.heads, self.spans, self.chunks_per_span)
        launch.run(
            self.program,
            f"wkv7_chunked_{kernel}",
            self.batch * self.spans * self.heads,
            _THREADS,
            (*inputs, *sizes, *others),
            shared_bytes=BACKWARD_SHARED_BYTES if kernel == "backward" else 0,
            work=self._work(kernel, inputs),
        )

    def link(self, first: Tensor | None, offsets: Tensor, transitions: Tensor, *, backward: bool) -> Tensor:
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

    def _work(self, kernel: str, inputs: _Inputs) -> launch.Work:
        chunks, all_heads = ceil_div(self.length, CHUNK_LENGTH), self.batch * self.heads
        recomputed = all_heads * (chunks // 2) if kernel == "backward" else 0
        resets_again = 0 if inputs.resets is None else self.batch * self.length * (self.heads - 1)
        return launch.Work(
            extra_bytes=recomputed * _RECOMPUTED_BYTES + resets_again,
            matrix_instructions=all_heads * chunks * _INSTRUCTIONS[kernel] + recomputed * _RECOMPUTING_INSTRUCTIONS,
        )


def _plan(r: Tensor, reset_state: Tensor | None) -> _Plan:
    """Cut each row into non-empty spans that begin where a state is saved."""
    batch, length, heads, _ = r.shape
    records = ceil_div(length, _RECORD_INTERVAL)
    records_per_span = ceil_div(records, span_count(r.shape, launch.card(r.device).multiprocessors))
    chunks_per_span = records_per_span * _RECORD_INTERVAL // CHUNK_LENGTH
    spans = ceil_div(records, records_per_span)
    return _Plan(batch, length, heads, spans, chunks_per_span, _PROGRAMS[reset_state is not None])


def _forward(
    plan: _Plan, inputs: _Inputs, state: Tensor, records: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the output, the final state and the spans' transitions, if there are spans."""
    starts, transitions = state, None
    if plan.spans > 1:
        offsets, transitions = plan.matrices(state), plan.matrices(state)
        plan.run("summarize_forward", inputs._replace(r=None), offsets, transitions)
        starts = plan.link(state, offsets, transitions, backward=False)
    y, final_state = inputs.a.new_empty(inputs.a.shape), state.new_empty(state.shape)
    plan.run("forward", inputs, starts, y, final_state, records)
    return y, final_state, transitions


class _Context(FunctionCtx):
    plan: _Plan
    saved_tensors: tuple[Tensor, ...]


class _Wkv7(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context,
        r: Tensor,
        w: Tensor,
        k: Tensor,
        v: Tensor,
        a: Tensor,
        b: Tensor,
        state: Tensor,
        resets: Tensor | None,
        reset_state: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        plan = ctx.plan = _plan(r, reset_state)
        records = state.new_empty((plan.batch, plan.heads, ceil_div(plan.length, _RECORD_INTERVAL), HEAD_SIZE**2))
        inputs = _Inputs(r, w, k, v, a, b, None, resets, reset_state)
        y, final_state, transitions = _forward(plan, inputs, state, records)
        ctx.save_for_backward(r, w, k, v, a, b, resets, reset_state, records, transitions)  # type: ignore[arg-type]
        ctx.set_materialize_grads(False)
        return y, final_state

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, d_y: Tensor | None, d_final_state: Tensor | None) -> tuple[Tensor | None, ...]:
        plan = ctx.plan
        r, w, k, v, a, b, resets, reset_state, records, transitions = ctx.saved_tensors
        d_y = torch.zeros_like(r) if d_y is None else launch.dense(d_y, torch.bfloat16)
        inputs = _Inputs(r, w, k, v, a, b, d_y, resets, reset_state)
        d_ends = None if d_final_state is None else launch.dense(d_final_state, torch.float32)
        if plan.spans > 1:
            offsets = plan.matrices(w)
            plan.run("summarize_backward", inputs._replace(k=None, v=None), offsets, None)
            d_ends = plan.link(d_ends, offsets, transitions, backward=True)
        gradients = [x.new_empty(x.shape) for x in (r, w, k, v, a, b)]
        d_state = w.new_empty((plan.batch, plan.heads, HEAD_SIZE, HEAD_SIZE))
        partial_sums = None if reset_state is None else plan.matrices(w)
        plan.run("backward", inputs, records, d_ends, *gradients, d_state, partial_sums)
        return *gradients, d_state, None, None if partial_sums is None else partial_sums.sum((0, 1))
