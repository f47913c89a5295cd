"""Run a formula's native code under autograd. A subclass adds how to launch it on one kind of device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from infctx.ops import step_weights
from infctx.ops.cuda.launch import dense
from infctx.ops.fused.formula import Formula, Kind, Tensors
from infctx.ops.fused.loss import LossRows

_MAX_ARRAYS, _PER_ROW_ARRAYS = 8, 4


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
        return -(-self.length // self.tile_rows)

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
        self.wide = Kind.FP32.dtype(dtype)
        self.input_dtypes = [kind.dtype(dtype) for kind in self.signature.inputs]
        self.output_dtypes = [kind.dtype(dtype) for kind in self.signature.outputs]
        self.narrow_inputs, self.narrow_outputs = (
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
        if any(parameter.dtype != self.wide for parameter in parameters):  # Cast them all in two launches.
            parameters = torch.stack([parameter.reshape(-1) for parameter in parameters]).to(self.wide).unbind()
        arrays = (inputs, [dense(parameter, self.wide) for parameter in parameters], outputs, d_inputs)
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
        per_row = (resets, first.new_empty((*shape[:2], 2), dtype=kernel.wide)) if signature.shifts else ()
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
        sums = first.new_empty((call.samples * call.tiles_per_sample, len(parameters), call.width), dtype=kernel.wide)
        kernel.launch(call._replace(partial_sums=sums), backward=True)
        totals = sums.sum(dim=0).to(parameters[0].dtype).unbind()
        d_parameters = [
            total.view_as(parameter) if is_needed else None
            for total, parameter, is_needed in zip(totals, parameters, needs[count:], strict=True)
        ]
        return None, None, *d_inputs, *step_weights.add_gradients(ctx.parameters, d_parameters)
