"""The gates and norms around the matrix products. The C++ form of each is one pass, and keeps only its inputs.

Tensors are [B, T, C], and parameters have C entries. `heads` is (their number, their size).
"""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from infctx.ops import cpu_library

HEAD_NORM_EPSILON = 64e-5
_LEAST_KEY_LENGTH = 1e-12

Heads = tuple[int, int]


def sigmoid_gate(x: Tensor, gate: Tensor, backend: str) -> Tensor:
    if cpu_library.can_fuse(backend, x, gate):
        return _native(_Formula("sigmoid_gate"), [x, gate], [])[0]
    return gate.sigmoid() * x


def head_norm(y: Tensor, weight: Tensor, bias: Tensor, heads: Heads) -> Tensor:
    """Group normalisation with one group per head."""
    normed = F.layer_norm(y.unflatten(-1, heads), heads[1:], eps=HEAD_NORM_EPSILON).flatten(-2)
    return torch.addcmul(bias, normed, weight).to(weight.dtype)


def silu_gated_norm(y: Tensor, weight: Tensor, bias: Tensor, heads: Heads, gate: Tensor, backend: str) -> Tensor:
    if cpu_library.can_fuse(backend, y, gate, weight, bias):
        return _native(_Formula("silu_gated_norm", 1, heads[1], HEAD_NORM_EPSILON), [y, gate], [weight, bias])[0]
    return head_norm(y, weight, bias, heads) * F.silu(gate)


def gated_norm_with_bonus(
    y: Tensor, weight: Tensor, bias: Tensor, heads: Heads, gate: Tensor, bonus: Sequence[Tensor], backend: str
) -> Tensor:
    """RWKV-7's output. `bonus` is r, k, v and the parameter r_k: what a token reads of its own value."""
    r, k, v, r_k = bonus
    if cpu_library.can_fuse(backend, y, gate, weight, bias, *bonus):
        formula = _Formula("gated_norm_with_bonus", 1, heads[1], HEAD_NORM_EPSILON)
        return _native(formula, [y, gate, r, k, v], [weight, bias, r_k])[0]
    own_value = ((r * k).unflatten(-1, heads) * r_k).sum(dim=-1, keepdim=True) * v.unflatten(-1, heads)
    return (head_norm(y, weight, bias, heads) + own_value.flatten(-2)) * gate


def erase_keys(
    k: Tensor, rate_logit: Tensor, a0: Tensor, k_k: Tensor, k_a: Tensor, heads: Heads, backend: str
) -> Sequence[Tensor]:
    """WKV7's k, a and b."""
    if cpu_library.can_fuse(backend, k, rate_logit, a0, k_k, k_a):
        return _native(_Formula("erase_keys", 3, heads[1], _LEAST_KEY_LENGTH), [k, rate_logit], [a0, k_k, k_a])
    rate = (a0 + rate_logit).sigmoid()
    unit = F.normalize((k * k_k).unflatten(-1, heads), dim=-1, eps=_LEAST_KEY_LENGTH).flatten(-2)
    return torch.addcmul(k, k, (rate - 1) * k_a), -unit, unit * rate


def sigmoid_blend(start: Tensor, end: Tensor, logit: Tensor, bias: Tensor, backend: str) -> Tensor:
    if cpu_library.can_fuse(backend, start, end, logit, bias):
        return _native(_Formula("sigmoid_blend"), [start, end, logit], [bias])[0]
    return torch.addcmul(start, end - start, (bias + logit).sigmoid())


def varying_blends(
    x: Tensor, towards: Tensor, bases: Sequence[Tensor], offsets: Sequence[Tensor], backend: str
) -> Sequence[Tensor]:
    """`x + towards * (base + offset)` for each pair."""
    pairs = list(zip(bases, offsets, strict=True))
    if cpu_library.can_fuse(backend, x, towards, *bases, *offsets):
        return _native(_Formula("varying_blends", len(pairs)), [x, towards, *offsets], bases)
    return [torch.addcmul(x, towards, base + offset) for base, offset in pairs]


class _Formula(NamedTuple):
    name: str
    outputs: int = 1
    head_size: int | None = None
    epsilon: float = 0.0


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("rows", "width", "head_size", "parameter_count", "is_double", "threads")),
        ("epsilon", ctypes.c_double),
        *((name, ctypes.c_void_p) for name in ("inputs", "parameters", "outputs", "d_inputs", "d_parameter_shares")),
    )


def _native(formula: _Formula, inputs: Sequence[Tensor], parameters: Sequence[Tensor]) -> Sequence[Tensor]:
    width = inputs[0].shape[-1]
    if any(x.shape != inputs[0].shape for x in inputs) or width % (formula.head_size or width):
        raise ValueError(f"The shapes {[list(x.shape) for x in inputs]} do not fit {formula}")
    table = torch.stack([row.reshape(width) for row in parameters]) if parameters else inputs[0].new_empty(0, width)
    return _NativeGating.apply(formula, table, *inputs)


def _call(formula: _Formula, saved: Sequence[Tensor], outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    """`saved` and `gradients` start with the parameters' table. Forward has no gradients."""
    table, x = saved[:2]
    arrays = [
        (ctypes.c_void_p * len(part))(*map(Tensor.data_ptr, part)) for part in (saved[1:], outputs, gradients[1:])
    ]
    call = _Call(
        x.numel() // x.shape[-1],
        x.shape[-1],
        formula.head_size or x.shape[-1],
        len(table),
        x.dtype == torch.float64,
        torch.get_num_threads(),
        formula.epsilon,
        ctypes.addressof(arrays[0]),
        table.data_ptr(),
        ctypes.addressof(arrays[1]),
        *((ctypes.addressof(arrays[2]), gradients[0].data_ptr()) if gradients else ()),
    )
    getattr(cpu_library.load(), formula.name)(ctypes.byref(call))


class _NativeGating(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: _Formula, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.formula, dense = formula, [tensor.contiguous() for tensor in tensors]
        ctx.save_for_backward(*dense)
        outputs = tuple(dense[1].new_empty(dense[1].shape) for _ in range(formula.outputs))
        _call(formula, dense, outputs, ())
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        table, *inputs = saved = ctx.saved_tensors
        shares = table.new_zeros(-(-inputs[0].shape[:-1].numel() // cpu_library.TASK_ROWS), *table.shape)
        d_inputs = [x.new_empty(x.shape) for x in inputs]
        _call(ctx.formula, saved, [gradient.contiguous() for gradient in d_outputs], [shares, *d_inputs])
        return None, shares.sum(dim=0), *d_inputs
