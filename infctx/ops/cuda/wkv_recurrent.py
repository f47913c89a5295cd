"""Launch the CUDA kernels that compute WKV token by token in fp32, and allocate their workspaces.

The caller has checked shapes and dtypes. The arguments of each launch follow a struct in csrc/cuda.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from infctx.ops.cuda import launch
from infctx.ops.cuda.launch import ELEMENTS, Argument, Program, Work, ceil_div
from infctx.ops.wkv_base import Spans, WkvInputs

CHECKPOINT_INTERVAL = 16
HEAD_SIZE = 64

_SWEEP_THREADS = 2 * HEAD_SIZE
_WKV4_THREADS = 128
_SUM_CHANNELS, _SUM_THREADS = 32, 256
_SUM = Program("cuda/sum_shares.cu", (("CHANNELS", _SUM_CHANNELS), ("THREADS", _SUM_THREADS)))

# docs/kernels.md gives the reasoning behind these three.
_BLOCKS_PER_MULTIPROCESSOR = 4
_MIN_SPANS = 6
_MIN_CHUNKS_PER_SPAN = 4


@launch.outside_compiled_graphs
def wkv(x: WkvInputs) -> tuple[Tensor, Tensor]:
    y, final_state = _Wkv.apply(*x) if x.needs_gradient else _new_pass(x).forward(_Record())
    return y.to(x.output_dtype), final_state


def summarize(x: WkvInputs) -> Spans:
    return _MatrixPass(x).summarize()


def summarize_backward(x: WkvInputs, d_y: Tensor, transitions: Tensor | None) -> Spans:
    return _MatrixPass(x).summarize(d_y)


@functools.cache
def programs(operator: str, dtype: torch.dtype) -> tuple[Program, ...]:
    """Return the programs that "wkv4", "wkv6" or "wkv7" may launch for sequences of `dtype`."""
    shared = (("CHECKPOINT_INTERVAL", CHECKPOINT_INTERVAL), ("HEAD_SIZE", HEAD_SIZE), ("ELEMENT", ELEMENTS[dtype]))
    if operator == "wkv4":
        return Program("cuda/wkv4.cu", (*shared, ("THREADS", _WKV4_THREADS))), _SUM
    return Program("cuda/wkv_matrix.cu", (*shared, ("VERSION", int(operator[-1])))), _SUM


def span_count(shape: Sequence[int], multiprocessors: int) -> int:
    """Return how many spans to cut each sequence into, so that a few heads still fill the card."""
    batch, length, heads, *_ = shape
    to_fill = _BLOCKS_PER_MULTIPROCESSOR * multiprocessors // (batch * heads)
    spans = min(to_fill, ceil_div(length, CHECKPOINT_INTERVAL) // _MIN_CHUNKS_PER_SPAN)
    return spans if spans >= _MIN_SPANS else 1


def sum_shares(shares: Tensor, shape: Sequence[int]) -> Tensor:
    """Add up contiguous fp32 partial sums [..., *shape] over their leading axes, in a fixed order."""
    total = shares.new_empty(shape)
    channels = total.numel()
    arguments = (shares, total, shares.numel() // channels, channels)
    launch.run(_SUM, "sum_shares", ceil_div(channels, _SUM_CHANNELS), _SUM_THREADS, arguments)
    return total


class _Record(NamedTuple):
    """What a sweep saves for computing the gradients."""

    checkpoints: Tensor | None = None
    """[B, chunks, one state]: the state that enters each chunk."""
    feedback: Tensor | None = None
    """[B, T, H, N]: S a, in WKV7."""


class _Pass:
    """One call's inputs as the kernels read them. `backward` returns their gradients, each in its input's place."""

    def __init__(self, x: WkvInputs) -> None:
        self.element = x.sequence_dtype
        self.inputs = launch.dense_inputs(x, self.element)
        self.program = programs(x.operator, self.element)[0]
        self.batch, length, self.heads = x.k.shape[:3]
        self.chunks = ceil_div(length, CHECKPOINT_INTERVAL)
        self.sizes = (self.batch, length, self.heads, self.chunks, x.w.ndim <= 2)
        self.problem = (*self.sizes, self.inputs.resets)

    def floats(self, *shape: int) -> Tensor:
        # torch's allocator does not reuse this memory before this stream is done with it.
        return self.inputs.state.new_empty(shape)

    def sequence(self) -> Tensor:
        return self.inputs.k.new_empty(self.inputs.k.shape)

    def new_record(self) -> _Record:
        checkpoints = self.floats(self.batch, self.chunks, *self.inputs.state.shape[1:])
        return _Record(checkpoints, None if self.inputs.a is None else self.floats(*self.inputs.k.shape))


class _ChannelPass(_Pass):
    """The launches of WKV4, whose state is two numbers for each channel."""

    def forward(self, record: _Record) -> tuple[Tensor, Tensor]:
        y = self.sequence()
        return y, self._sweep("forward", self.inputs.state, (None, None), (record.checkpoints, y, *[None] * 4))

    def backward(self, record: _Record, d_y: Tensor, d_final_state: Tensor) -> WkvInputs:
        d_k, d_v, known = self.sequence(), self.sequence(), (record.checkpoints, d_y)
        sums = [self.floats(self.batch, self.chunks, self.heads) for _ in "wu"]
        d_state = self._sweep("backward", d_final_state, known, (*known, d_k, d_v, *sums))
        d_w, d_u = (sum_shares(shares, (self.heads,)) for shares in sums)
        return WkvInputs(d_k, d_v, d_w, d_state, u=d_u)

    def _sweep(
        self, direction: str, first: Tensor, to_summarize: Sequence[Argument], to_sweep: Sequence[Argument]
    ) -> Tensor:
        x, channels = self.inputs, self.batch * self.heads
        summaries, last = self.floats(channels, self.chunks, 4), self.floats(*first.shape)
        shared = (*self.problem, summaries, x.k, x.v, x.w, x.u)
        for kernel, threads, arguments, extra_bytes in (
            ("summarize", channels * self.chunks, (*shared, *to_summarize, *[None] * 4), 0),
            ("link", channels, (*self.sizes, None, summaries, first, last), 4 * summaries.numel()),
            ("sweep", channels * self.chunks, (*shared, *to_sweep), 0),
        ):
            blocks = ceil_div(threads, _WKV4_THREADS)
            launch.run(self.program, f"{kernel}_{direction}", blocks, _WKV4_THREADS, arguments, work=Work(extra_bytes))
        return last


class _MatrixPass(_Pass):
    """The launches of WKV6 and WKV7, whose state is a matrix for each head."""

    def forward(self, record: _Record) -> tuple[Tensor, Tensor]:
        x, y = self.inputs, self.sequence()
        walk = (x.k, x.b, x.a, x.v, x.reset_state)
        return y, self._sweep("forward", self._spans(), walk, x.r, y, x.state, record, None)

    def backward(self, record: _Record, d_y: Tensor, d_final_state: Tensor) -> WkvInputs:
        x, spans, d_record = self.inputs, self._spans(), self.new_record()
        d_r, d_k, d_v = self.sequence(), self.sequence(), self.sequence()
        d_a, d_b = (None, None) if x.a is None else (self.sequence(), self.sequence())
        reset_sums = None if x.reset_state is None else self.floats(self.batch, spans, *x.reset_state.shape)
        walk = (x.r, x.a, x.b, d_y, None)
        d_state = self._sweep("backward", spans, walk, x.k, d_v, d_final_state, d_record, reset_sums)

        by_chunk, head_shape = (self.batch, self.chunks, self.heads, HEAD_SIZE), (self.heads, HEAD_SIZE)
        d_w = self.floats(*(by_chunk if x.w.ndim == 2 else x.w.shape))
        u_sums = None if x.u is None else self.floats(*by_chunk)
        known = (x.r, x.k, x.v, x.a, x.b, d_y, x.w, x.u, x.reset_state, *record, *d_record)
        arguments = (*self.problem, *known, d_r, d_k, d_a, d_b, d_w, u_sums)
        launch.run(self.program, "key_gradients", self.batch * self.chunks * self.heads, HEAD_SIZE, arguments)

        d_w = sum_shares(d_w, head_shape) if x.w.ndim == 2 else d_w
        d_u = None if u_sums is None else sum_shares(u_sums, head_shape)
        d_reset_state = None if reset_sums is None else sum_shares(reset_sums, reset_sums.shape[2:])
        return WkvInputs(d_k, d_v, d_w, d_state, r=d_r, u=d_u, a=d_a, b=d_b, reset_state=d_reset_state)

    def summarize(self, d_y: Tensor | None = None) -> Spans:
        """Summarize every span: for the forward pass, or with `d_y` for the backward pass."""
        x, spans = self.inputs, self._spans()
        summaries = self.floats(self.batch, self.heads, spans, 2, HEAD_SIZE, HEAD_SIZE)
        kernel, roles = "summarize_forward", (x.k, x.b, x.a, x.v, x.reset_state)
        if d_y is not None:
            kernel, roles = "summarize_backward", (x.r, x.a, x.b, launch.dense(d_y, self.element), None)  # type: ignore[assignment]
        walk = (*self.problem, spans, spans, x.w, *roles, summaries)
        launch.run(self.program, kernel, self.batch * self.heads * spans, _SWEEP_THREADS, walk)
        return Spans(*summaries.transpose(1, 2).unbind(3))

    def _spans(self) -> int:
        k = self.inputs.k
        return min(span_count(k.shape, launch.card(k.device).multiprocessors), self.chunks)

    def _sweep(
        self,
        direction: str,
        spans: int,
        roles: Sequence[Tensor | None],
        read: Tensor | None,
        output: Tensor,
        first: Tensor,
        record: _Record,
        reset_sums: Tensor | None,
    ) -> Tensor:
        """Carry `first` through time and return the result. `roles` are `write` to `reset_matrix` of sweep.h."""
        matrices, last = self.batch * self.heads, self.floats(*first.shape)
        summaries = self.floats(matrices, spans - 1, 2, HEAD_SIZE, HEAD_SIZE) if spans > 1 else None
        walk, q_bytes = (*self.problem, spans, spans - 1, self.inputs.w, *roles, summaries), 0
        if summaries is not None:
            q_bytes = 2 * summaries.numel()  # Linking rewrites this half of them, and the sweep reads no more.
            last_span = sum(x.nbytes for x in (self.inputs.w, *roles) if x is not None and x.ndim == 4) // spans
            blocks = matrices * (spans - 1)
            launch.run(self.program, f"summarize_{direction}", blocks, _SWEEP_THREADS, walk, work=Work(-last_span))
            blocks = matrices * HEAD_SIZE // 4
            launch.run(self.program, "link_spans", blocks, HEAD_SIZE, (spans, first, summaries), work=Work(q_bytes))
        arguments = (*walk, self.inputs.u, read, output, first, last, *record, reset_sums)
        launch.run(self.program, f"sweep_{direction}", matrices * spans, _SWEEP_THREADS, arguments, work=Work(-q_bytes))
        return last


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]


class _Wkv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        kernels = _new_pass(WkvInputs._make(inputs))
        record = kernels.new_record()
        ctx.save_for_backward(*record, *inputs)  # type: ignore[arg-type]
        return kernels.forward(record)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, d_y: Tensor, d_final_state: Tensor) -> tuple[Tensor | None, ...]:
        checkpoints, feedback, *inputs = ctx.saved_tensors
        kernels = _new_pass(WkvInputs._make(inputs))
        d_y, d_final_state = launch.dense(d_y, kernels.element), launch.dense(d_final_state, torch.float32)
        return tuple(kernels.backward(_Record(checkpoints, feedback), d_y, d_final_state))


def _new_pass(x: WkvInputs) -> _ChannelPass | _MatrixPass:
    return (_ChannelPass if x.operator == "wkv4" else _MatrixPass)(x)
