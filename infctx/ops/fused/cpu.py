"""Run the fused kernels on a CPU, through csrc/cpu/fused.cpp."""

import struct

import torch
from torch import Tensor, nn

from infctx.ops import cpu_library
from infctx.ops.fused.formula import Formula
from infctx.ops.fused.kernel import Call, Kernel

DTYPES = (torch.float32, torch.float64, torch.bfloat16)

# Fixed, so that the number of threads does not change the order of any sum.
_TILE_ROWS = 64
# Rows that lie a multiple of this many bytes apart compete for the same cache sets, which slows bf16 matmuls.
_CACHE_PERIOD = 4096


class CpuKernel(Kernel):
    def __init__(self, formula: Formula, dtype: torch.dtype) -> None:
        """Load the C++ library, which raises BuildError if it cannot be built."""
        super().__init__(formula, dtype)
        self._function = getattr(cpu_library.load(), f"run_{type(formula).__name__}")
        group, is_double = self.signature.head_size or formula.width, dtype == torch.float64
        variant = (group, self.signature.parameters, *self.signature.options, self.narrow_inputs, self.narrow_outputs)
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
