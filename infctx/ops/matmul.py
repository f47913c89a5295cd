"""Matmuls with a weight. They run in the compute dtype, and accumulate the weight's gradient in fp32."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from infctx.ops import onednn, step_weights


def compute_dtype(weight: Tensor) -> torch.dtype:
    """Return the dtype of a matmul with `weight` under the current autocast."""
    device, dtype = weight.device.type, weight.dtype
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) and dtype != torch.float64 else dtype


def cpu_has_bf16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_tile"))


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T`, in the compute dtype."""
    return onednn.linear(x, weight) if onednn.suits(x, weight) else _multiply(x, weight, transposed=True)


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight`, in the compute dtype."""
    return _multiply(x, weight, transposed=False)


def cast(weight: Tensor) -> Tensor:
    """Cast the weight to the compute dtype. Its gradient flows back through the cast."""
    dtype = compute_dtype(weight)
    if weight.dtype == dtype:
        return weight
    if torch.compiler.is_compiling():
        return weight.to(dtype)
    is_trained = torch.is_grad_enabled() and weight.requires_grad
    return _Cast.apply(weight, dtype) if is_trained else step_weights.rounded(weight, dtype)


def embed(tokens: Tensor, weight: Tensor) -> Tensor:
    return _Embed.apply(tokens, weight) if step_weights.accumulates(weight) else F.embedding(tokens, weight)


def add_matmul_(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """Add `left @ right` to `total`, or return it in `dtype` if `total` is None. That may be fp32 for 16-bit inputs."""
    if dtype == left.dtype:
        return left @ right if total is None else total.addmm_(left, right)
    if not can_accumulate_in_fp32(left.device, left.dtype):
        return (left @ right).to(dtype) if total is None else total.add_(left @ right)
    if total is None:
        return torch.mm(left, right, out_dtype=dtype)
    return torch.addmm(total, left, right, out_dtype=dtype, out=total)


@functools.cache
def can_accumulate_in_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Test whether a 16-bit matmul can accumulate into an fp32 matrix here. It can on NVIDIA GPUs, not on a CPU."""
    left, total = torch.full((16, 16), 1 + 2**-7, dtype=dtype, device=device), torch.ones(16, 16, device=device)
    try:
        with torch.autocast(device.type, enabled=False):
            torch.addmm(total, left, left, out_dtype=torch.float32, out=total)
            alone = torch.mm(left, left, out_dtype=torch.float32)
    except RuntimeError:
        return False
    exact = 16 * (1 + 2**-7) ** 2  # Neither 16-bit format holds this.
    return bool((alone == exact).all() and (total == 1 + exact).all())


def _multiply(x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
    dtype = compute_dtype(weight)
    x = x if x.dtype == dtype else x.to(dtype)
    if torch.compiler.is_compiling() or not _needs_own_backward(weight):
        operand = cast(weight)
        return F.linear(x, operand) if transposed else x @ operand
    operand = step_weights.rounded(weight, dtype)
    # Save before computing: gradient checkpointing stops at a block's last save, and so skips its last matmul.
    y = _Matmul.apply(x, weight, operand, transposed)
    torch.matmul(x.detach(), operand.t() if transposed else operand, out=y.detach())
    return y


def _needs_own_backward(weight: Tensor) -> bool:
    """Tell whether backward must add to `.grad` in place, or give an fp32 gradient for FSDP's 16-bit weight."""
    if not (torch.is_grad_enabled() and weight.requires_grad):
        return False
    return step_weights.accumulates(weight) or (weight.is_leaf and weight.grad_dtype not in (None, weight.dtype))


class _Matmul(torch.autograd.Function):
    """The autograd node of a matmul with `operand`, the cast weight. The caller fills the output."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, operand: Tensor, transposed: bool) -> Tensor:
        ctx.weight, ctx.transposed = weight, transposed
        # Gradient checkpointing spends host time on each saved tensor, and could not free a copy that the step keeps.
        ctx.save_for_backward(x, None if step_weights.keeps_copy(weight) else operand)
        return x.new_empty((*x.shape[:-1], operand.shape[0 if transposed else 1]))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, operand), weight = ctx.saved_tensors, ctx.weight
        operand = step_weights.rounded(weight, x.dtype) if operand is None else operand
        so_far = step_weights.gradient_so_far(weight)
        left, right = (gradient, x) if ctx.transposed else (x, gradient)
        total = add_matmul_(so_far, left.flatten(0, -2).t(), right.flatten(0, -2), weight.grad_dtype)
        d_x = gradient @ (operand if ctx.transposed else operand.t()) if ctx.needs_input_grad[0] else None
        return d_x, total if so_far is None else None, None, None


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return step_weights.rounded(weight, dtype).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None  # Autograd casts it to the weight's dtype.


class _Embed(torch.autograd.Function):
    """An embedding whose backward updates only the tokens' rows. torch's allocates and adds a whole matrix."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(tokens)
        return F.embedding(tokens, weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None]:
        tokens, rows = ctx.saved_tensors[0].flatten(), gradient.flatten(0, -2)
        so_far = step_weights.gradient_so_far(ctx.weight)
        total = torch.zeros_like(ctx.weight) if so_far is None else so_far
        # Use the operation that is deterministic on this device.
        if total.is_cuda:
            total.index_put_((tokens,), rows, accumulate=True)
        else:
            total.index_add_(0, tokens, rows)
        return None, total if so_far is None else None
