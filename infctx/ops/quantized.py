"""Frozen matrices in 8 or 4 bits, through bitsandbytes.

Only the weights are rounded. LLM.int8() would round the activations too, by a rule that depends on what else is in the
batch, and its gradient is an approximation.
"""

import functools
import logging
import sys
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from infctx.errors import UserError
from infctx.ops.matmul import linear

Quantization = Literal["int8", "nf4"]

_NF4_BLOCK = 64
_INT8_LEVELS = 127


class Quantized(NamedTuple):
    kind: Quantization
    shape: tuple[int, int]
    codes: Tensor
    scales: Tensor


def require_bitsandbytes() -> None:
    if find_spec("bitsandbytes") is None:
        raise UserError("model.quantization needs bitsandbytes, which is not installed. Run: pip install bitsandbytes")


@functools.cache
def _library() -> Any:
    # On a CPU it would ask the Hugging Face hub for a kernel that is not used here, and complain without it.
    is_hidden = sys.modules.setdefault("kernels", None) is None  # type: ignore[arg-type]
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        import bitsandbytes.functional
    finally:
        if is_hidden:
            del sys.modules["kernels"]
    return bitsandbytes.functional


def quantize(weight: Tensor, kind: Quantization) -> Quantized:
    rows, columns = weight.shape
    if kind == "int8":
        codes, scales, _ = _library().int8_vectorwise_quant(weight.to(torch.float32).half())
        return Quantized(kind, (rows, columns), codes, scales)
    # One block to a row: the CPU kernel gives wrong values for rows that end within a block.
    blocks = F.pad(weight.flatten().float(), (0, -weight.numel() % _NF4_BLOCK)).view(-1, _NF4_BLOCK)
    codes, state = _library().quantize_4bit(blocks, blocksize=_NF4_BLOCK, quant_type=kind)
    return Quantized(kind, (rows, columns), codes, state.absmax)


def dequantize(weight: Quantized, dtype: torch.dtype) -> Tensor:
    library, (rows, columns) = _library(), weight.shape
    if weight.kind == "int8":
        # On a GPU this is one pass, in fp32 and rounded once. bitsandbytes would go through two fp32 matrices.
        steps = weight.scales.float()[:, None] / _INT8_LEVELS
        return torch.mul(weight.codes, steps, out=weight.codes.new_empty(rows, columns, dtype=dtype))
    shape = torch.Size([len(weight.scales), _NF4_BLOCK])
    unpacked = torch.float32 if dtype == torch.float64 else dtype
    state = library.QuantState(weight.scales, shape, blocksize=_NF4_BLOCK, quant_type=weight.kind, dtype=unpacked)
    return library.dequantize_4bit(weight.codes, state).flatten()[: rows * columns].view(rows, columns).to(dtype)


def quantized_linear(x: Tensor, weight: Quantized) -> Tensor:
    """Return `x @ weight.T`. `x` must be in the compute dtype."""
    return _QuantizedLinear.apply(x, weight)


class _QuantizedLinear(torch.autograd.Function):
    """Dequantizes the matrix again in backward, since keeping it would undo the memory saving."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Quantized) -> Tensor:
        ctx.weight = weight
        return linear(x, dequantize(weight, x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return linear(gradient, dequantize(ctx.weight, gradient.dtype).T), None
