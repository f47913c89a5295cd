"""Run a formula's native code under autograd. It is csrc/cpu/fused.cpp on a CPU, and csrc/cuda/fused.cu on a GPU."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from infctx.ops import cpu_library, step_weights
from infctx.ops.cuda import launch
from infctx.ops.cuda.launch import ELEMENTS, ceil_div, dense
from infctx.ops.fused.formulas import Formula, Kind, LossRows, SoftmaxLoss, Tensors

_MAX_ARRAYS, _PER_ROW_ARRAYS = 8, 4

CPU_DTYPES = (torch.float32, torch.float64, torch.bfloat16)

# Fixed, so that the number of threads does not change the order of any sum.
_TILE_ROWS = 64
# Rows that lie a multiple of this many bytes apart compete for the same cache sets, which slows bf16 matmuls.
_CACHE_PERIOD = 4096

_LANES = 8
"""The channels of a thread: 16 bytes of a 16-bit array."""
_WARP = 32
_MAX_THREADS = 1024
_HEAD_THREADS, _LOSS_THREADS = 64, 512
_MAX_VOCABULARY = 2**24
_HEAD_SIZES = (8, 16, 32, 64, 128)

_THREADS_PER_MULTIPROCESSOR = 512
"""Enough loads in flight to keep the memory busy. Taller tiles mean fewer partial sums, so we ask for no more."""
_MIN_TILE_ROWS, _MAX_TILE_ROWS = 8, 64

_MAX_BLOCKS = 4
_SHARED_SUM_BYTES = 62 * 1024
"""The shared memory for partial sums on one multiprocessor. A T4 has 64 KB."""


class Call(NamedTuple):
    """The arguments of one launch. It mirrors `FusedCall` in csrc/fused/call.h."""

    samples: int
    length: int
    width: int
    tile_rows: int
    inputs: Tensors
    parameters: Tensors
    outputs: Tensors
    d_inputs: Tensors = ()
    partial_sums: Tensor | None = None
    per_row: Tensors = ()
    constants: tuple[float, float] = (0.0, 0.0)

    @property
    def tiles_per_sample(self) -> int:
        return ceil_div(self.length, self.tile_rows)

    def fields(self) -> list[Tensor | int | float | None]:
        fields: list[Tensor | int | float | None] = [*self[:4], self.tiles_per_sample]
        for arrays in (self.inputs, self.parameters, self.outputs, self.d_inputs):
            fields += (*arrays, *[None] * (_MAX_ARRAYS - len(arrays)))
        padding = [None] * (_PER_ROW_ARRAYS - len(self.per_row))
        return [*fields, self.partial_sums, *self.per_row, *padding, *map(float, self.constants)]


class Kernel:
    """The native code of one formula in one compute dtype."""

    row_padding = 0
    """How many unused entries to leave after each row of logits."""

    def __init__(self, formula: Formula, dtype: torch.dtype) -> None:
        self.formula, self.dtype, self.signature = formula, dtype, formula.signature()
        self.sum_dtype = Kind.FP32.dtype(dtype)
        self.input_dtypes = [kind.dtype(dtype) for kind in self.signature.inputs]
        self.output_dtypes = [kind.dtype(dtype) for kind in self.signature.outputs]
        self.half_inputs, self.half_outputs = (
            sum(1 << index for index, stored in enumerate(dtypes) if stored.itemsize == 2)
            for dtypes in (self.input_dtypes, self.output_dtypes)
        )

    def takes(self, tensor: Tensor) -> bool:
        """Tell whether the kernel can read this tensor's memory."""
        return True

    def tile_rows(self, rows: int, backward: bool) -> int:
        raise NotImplementedError

    def launch(self, call: Call, backward: bool) -> None:
        raise NotImplementedError

    def __call__(self, inputs: Tensors, parameters: Sequence[Tensor], resets: Tensor | None) -> Sequence[Tensor]:
        self._check(inputs, parameters, resets)
        inputs = [None if x is None else dense(x, dtype) for x, dtype in zip(inputs, self.input_dtypes, strict=True)]
        return _Fused.apply(self, None if resets is None else resets.contiguous(), *inputs, *parameters)

    def softmax_loss_(self, logits: Tensor, rows: LossRows, gives_gradient: bool) -> None:
        """Run `SoftmaxLoss` in place, one row to a tile. Each row may be followed by `row_padding` entries."""
        outputs, constants = (logits,) if gives_gradient else (), (rows.threshold, rows.l2wrap)
        count, width = len(logits), logits.stride(0) if self.row_padding else logits.shape[1]
        per_row = (*rows[:3], rows.l2wrap_weights)
        self.launch(Call(1, count, width, 1, (logits,), (), outputs, per_row=per_row, constants=constants), False)

    def new_call(
        self,
        shape: torch.Size,
        inputs: Tensors,
        parameters: Sequence[Tensor],
        outputs: Tensors,
        per_row: Tensors,
        d_inputs: Tensors = (),
    ) -> Call:
        """Return the arguments of a forward launch, or of a backward launch if there are `d_inputs`."""
        signature, (samples, length, width) = self.signature, shape
        tile_rows = self.tile_rows(samples * length, backward=bool(d_inputs))
        if not signature.shifts:
            samples, length = 1, samples * length
        if any(parameter.dtype != self.sum_dtype for parameter in parameters):  # Cast them all in two launches.
            parameters = torch.stack([parameter.reshape(-1) for parameter in parameters]).to(self.sum_dtype).unbind()
        arrays = (inputs, [dense(parameter, self.sum_dtype) for parameter in parameters], outputs, d_inputs)
        return Call(samples, length, width, tile_rows, *arrays, None, per_row, signature.constants)

    def _check(self, inputs: Tensors, parameters: Sequence[Tensor], resets: Tensor | None) -> None:
        """Check the shapes, since the native code would read past the end of a tensor that is too small."""
        assert inputs[0] is not None
        shape = (*inputs[0].shape[:2], self.formula.width)
        if not (
            all(
                x is None or x.shape == (shape[::2] if kind is Kind.STATE else shape)
                for x, kind in zip(inputs, self.signature.inputs, strict=True)
            )
            and [parameter.numel() for parameter in parameters] == [shape[2]] * self.signature.parameters
            and (resets is None or (resets.shape, resets.dtype) == (shape[:2], torch.bool))
        ):
            shapes = [list(x.shape) for x in (*inputs, *parameters, resets) if x is not None]
            raise ValueError(f"The shapes {shapes} do not fit {self.formula}")


def _empty(like: Tensor, shape: torch.Size, kind: Kind, dtype: torch.dtype) -> Tensor:
    return like.new_empty(shape[::2] if kind is Kind.STATE else shape, dtype=dtype)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, resets: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        formula, signature, first = kernel.formula, kernel.signature, tensors[0]
        inputs, parameters = tensors[: len(signature.inputs)], tensors[len(signature.inputs) :]
        passed_on, shape = formula.passed_on(inputs), first.shape
        written = [
            None if index in passed_on else _empty(first, shape, kind, dtype)
            for index, (kind, dtype) in enumerate(zip(signature.outputs, kernel.output_dtypes, strict=True))
        ]
        per_row = (resets, first.new_empty((*shape[:2], 2), dtype=kernel.sum_dtype)) if signature.shifts else ()
        kernel.launch(kernel.new_call(shape, inputs, parameters, written, per_row), backward=False)
        outputs = tuple(inputs[passed_on[index]] if y is None else y for index, y in enumerate(written))
        # Gradient checkpointing spends host time on each saved tensor. Sharded strategies rely on their being saved.
        saved_parameters = () if all(map(step_weights.accumulates, parameters)) else parameters
        ctx.kernel, ctx.shape, ctx.parameters = kernel, shape, parameters
        ctx.save_for_backward(*formula.kept(inputs, outputs), *per_row, *saved_parameters)
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        kernel: Kernel = ctx.kernel
        signature, saved, needs = kernel.signature, ctx.saved_tensors, ctx.needs_input_grad[2:]
        count, first = len(signature.inputs), d_outputs[0]
        per_row = saved[count : count + 2 * signature.shifts]
        parameters = saved[count + len(per_row) :] or ctx.parameters
        d_inputs = [
            _empty(first, ctx.shape, kind, dtype) if is_needed else None
            for kind, dtype, is_needed in zip(signature.inputs, kernel.input_dtypes, needs, strict=False)
        ]
        outputs = list(map(dense, d_outputs, kernel.output_dtypes))
        call = kernel.new_call(ctx.shape, saved[:count], parameters, outputs, per_row, d_inputs)
        if not any(needs[count:]):
            kernel.launch(call, backward=True)
            return None, None, *d_inputs, *[None] * len(parameters)
        sums = first.new_empty(
            (call.samples * call.tiles_per_sample, len(parameters), call.width), dtype=kernel.sum_dtype
        )
        kernel.launch(call._replace(partial_sums=sums), backward=True)
        totals = sums.sum(dim=0).to(parameters[0].dtype).unbind()
        d_parameters = [
            total.view_as(parameter) if is_needed else None
            for total, parameter, is_needed in zip(totals, parameters, needs[count:], strict=True)
        ]
        return None, None, *d_inputs, *step_weights.add_gradients(ctx.parameters, d_parameters)


class CpuKernel(Kernel):
    def __init__(self, formula: Formula, dtype: torch.dtype) -> None:
        """Load the C++ library, which raises BuildError if it cannot be built."""
        super().__init__(formula, dtype)
        self._function = getattr(cpu_library.load(), f"run_{type(formula).__name__}")
        group, is_double = self.signature.head_size or formula.width, dtype == torch.float64
        variant = (group, self.signature.parameters, *self.signature.options, self.half_inputs, self.half_outputs)
        self._variant = struct.pack("7q", *variant, is_double)
        if dtype == torch.bfloat16 and formula.width * dtype.itemsize % _CACHE_PERIOD == 0:
            self.row_padding = 160  # An odd number of cache lines.

    def takes(self, tensor: Tensor) -> bool:
        return type(tensor) in (Tensor, nn.Parameter)

    def tile_rows(self, rows: int, backward: bool) -> int:
        return _TILE_ROWS

    def launch(self, call: Call, backward: bool) -> None:
        *fields, first, second = call.fields()
        words = [field.data_ptr() if isinstance(field, Tensor) else field or 0 for field in fields]
        packed = struct.pack(f"{len(words)}q2d", *words, first, second)
        if not self._function(packed, self._variant, backward, torch.get_num_threads()):
            raise MemoryError(f"{self.formula} ran out of memory")


def unsupported_on_gpu(formula: Formula, dtype: torch.dtype) -> str | None:
    """Return why the formula has no CUDA kernel, or None if it has one."""
    signature = formula.signature()
    if dtype not in ELEMENTS:
        return f"it does not take {dtype}"
    if isinstance(formula, SoftmaxLoss):
        return f"it takes up to {_MAX_VOCABULARY:,} tokens" if formula.width > _MAX_VOCABULARY else None
    if formula.width % _LANES:
        return f"it takes widths that are multiples of {_LANES}"
    if signature.head_size not in (None, *_HEAD_SIZES):
        return f"it takes the head sizes {', '.join(map(str, _HEAD_SIZES))}"
    if signature.sums_rows and formula.width > _LANES * _MAX_THREADS:
        return f"it takes widths of up to {_LANES * _MAX_THREADS:,}"
    return None


class CudaKernel(Kernel):
    def __init__(self, formula: Formula, dtype: torch.dtype, multiprocessors: int) -> None:
        super().__init__(formula, dtype)
        signature = self.signature
        lanes = 1 if formula.width % _LANES else _LANES  # Only a vocabulary gets here with such a width.
        self._row_threads = formula.width // lanes
        self._card_threads = _THREADS_PER_MULTIPROCESSOR * multiprocessors
        if signature.sums_rows:
            most = _LOSS_THREADS if isinstance(formula, SoftmaxLoss) else _MAX_THREADS
            self._threads = min(most, ceil_div(self._row_threads, _WARP) * _WARP)
            self._blocks_per_tile, group_threads = 1, 0
        else:
            self._threads, self._blocks_per_tile = _HEAD_THREADS, ceil_div(self._row_threads, _HEAD_THREADS)
            group_threads = (signature.head_size or lanes) // lanes
        resident_blocks = max(1, min(_MAX_BLOCKS, _THREADS_PER_MULTIPROCESSOR // self._threads))
        sum_bytes = 4 * lanes * self._threads
        shared_sums = min(signature.parameters, _SHARED_SUM_BYTES // resident_blocks // sum_bytes) * signature.shifts
        self._shared_bytes = shared_sums * sum_bytes
        defines: dict[str, str | int] = {
            "FORMULA": type(formula).__name__,
            "ELEMENT": ELEMENTS[dtype],
            "THREADS": self._threads,
            "BLOCKS": resident_blocks,
            "LANES": lanes,
            "GROUP_THREADS": group_threads,
            "PARAMETERS": signature.parameters,
            "SHARED_SUMS": shared_sums,
            "OPTION_0": int(signature.options[0]),
            "OPTION_1": int(signature.options[1]),
            "HALF_INPUTS": self.half_inputs,
            "HALF_OUTPUTS": self.half_outputs,
        }
        self.program = launch.Program("cuda/fused.cu", tuple(defines.items()))

    def tile_rows(self, rows: int, backward: bool) -> int:
        if not (self.signature.shifts or (backward and self.signature.parameters)):
            return _MIN_TILE_ROWS  # These have no overhead per tile.
        return max(_MIN_TILE_ROWS, min(_MAX_TILE_ROWS, rows * self._row_threads // self._card_threads))

    def launch(self, call: Call, backward: bool) -> None:
        launch.run(
            self.program,
            "fused_backward" if backward else "fused_forward",
            call.samples * call.tiles_per_sample * self._blocks_per_tile,
            self._threads,
            call.fields(),
            shared_bytes=self._shared_bytes if backward else 0,
            work=launch.Work(self._bytes_read_again(call, backward)),
        )

    def _bytes_read_again(self, call: Call, backward: bool) -> int:
        if isinstance(self.formula, SoftmaxLoss):  # It reads a row for its maximum, its sum and its gradient.
            return (1 + len(call.outputs)) * call.length * call.width * self.dtype.itemsize
        if not self.signature.shifts:
            return 0
        # Where two tiles meet, each reads one row of the other's.
        shared = (*call.inputs[:2], *(call.outputs[2:] if backward else ()))
        row_bytes = call.width * sum(x.element_size() for x in shared if x is not None)
        return call.samples * (call.tiles_per_sample - 1) * row_bytes
