"""Run the fused kernels on an NVIDIA GPU: choose a formula's variant of csrc/cuda/fused.cu, and size its grid."""

import torch

from infctx.ops.cuda import launch
from infctx.ops.cuda.launch import ELEMENTS, ceil_div
from infctx.ops.fused.formula import Formula
from infctx.ops.fused.kernel import Call, Kernel
from infctx.ops.fused.loss import SoftmaxLoss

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


def unsupported(formula: Formula, dtype: torch.dtype) -> str | None:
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
            "NARROW_INPUTS": self.narrow_inputs,
            "NARROW_OUTPUTS": self.narrow_outputs,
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
