"""The output head fused with cross-entropy, computed in chunks of rows so that the full logits are never stored."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from infctx.ops import step_weights
from infctx.ops.backends import Backend
from infctx.ops.fused.formulas import LossRows
from infctx.ops.matmul import add_matmul_, can_accumulate_in_fp32, compute_dtype, linear

L2WRAP_STRENGTH = 1e-4

# A GPU needs taller matmuls than a CPU to stay busy. A CPU pays for each chunk's addition to the head's gradient.
_CPU_CHUNK_BYTES = 2**27
_GPU_CHUNK_LOGITS = 2**27
# The loss scale cannot help a sum that overflows before it is applied, so sums in fp16 stay short.
_MAX_FP16_ROWS = 256


class HeadLoss(NamedTuple):
    loss: Tensor
    """The weighted sum over the selected tokens. Only this carries a gradient."""
    token_losses: Tensor
    """[M]: each token's plain cross-entropy."""
    selected: Tensor
    """How many tokens took part in `loss`."""


def rows_per_chunk(vocab_size: int, on_cpu: bool, dtype: torch.dtype) -> int:
    return max(1, (_CPU_CHUNK_BYTES // dtype.itemsize if on_cpu else _GPU_CHUNK_LOGITS) // vocab_size)


def head_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    token_weights: Tensor,
    loss_threshold: float = 0.0,
    l2wrap: float = L2WRAP_STRENGTH,
    chunk_rows: int | None = None,
    backend: Backend | None = None,
    l2wrap_weights: Tensor | None = None,
) -> HeadLoss:
    """Compute the weighted cross-entropy of `hidden @ weight.T` ([M, C] and [V, C]) against `targets` [M].

    `token_weights` [M] may be negative. If `loss_threshold` is positive, tokens whose loss is at most that are skipped.
    The gradient, but not the loss, includes RWKV's L2Wrap penalty `l2wrap / 2 * max(logits)^2` for each token, times
    `l2wrap_weights` [M]. These default to the absolute token weights, so a negative weight never reverses the penalty.
    With M = 0 the loss is zero and so is the gradient of `weight`, which sharded strategies need to receive.
    """
    device = hidden.device.type
    dtype = compute_dtype(weight)
    if chunk_rows is None:
        chunk_rows = rows_per_chunk(len(weight), device == "cpu", dtype)
    if dtype == torch.float16 and not can_accumulate_in_fp32(hidden.device, dtype):
        chunk_rows = min(chunk_rows, _MAX_FP16_ROWS)
    operand = step_weights.rounded(weight, dtype)
    if not torch.is_grad_enabled():
        hidden, weight = hidden.detach(), weight.detach()
    token_weights = token_weights.to(torch.promote_types(dtype, torch.float32), copy=True)
    if l2wrap_weights is not None:
        l2wrap_weights = l2wrap_weights.to(token_weights.dtype).contiguous()
    shapes = [tuple(tensor.shape) for tensor in (targets, token_weights, l2wrap_weights) if tensor is not None]
    if set(shapes) != {(len(hidden),)}:
        raise ValueError(f"{len(hidden)} rows need as many targets and weights, not {shapes}")
    losses = torch.empty_like(token_weights)
    rows = LossRows(targets.long().contiguous(), token_weights, losses, loss_threshold, l2wrap, l2wrap_weights)
    with torch.autocast(device, enabled=False):
        outputs = _HeadCrossEntropy.apply(hidden, weight, operand, rows, chunk_rows, backend or Backend(dtype))
    return HeadLoss(*outputs)


class _HeadCrossEntropy(torch.autograd.Function):
    """Computes the gradients during the forward pass, while each chunk's logits exist."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, operand: Tensor, rows: LossRows, chunk_rows: int, backend: Backend
    ) -> tuple[Tensor, Tensor, Tensor]:
        sum_dtype, (needs_hidden, needs_weight) = rows.losses.dtype, ctx.needs_input_grad[:2]
        grad_hidden = torch.empty_like(hidden, dtype=sum_dtype) if needs_hidden else None
        grad_weight = torch.zeros_like(weight, dtype=sum_dtype) if needs_weight and not len(hidden) else None
        hidden = hidden.to(operand.dtype)

        for start in range(0, len(hidden), chunk_rows):
            part = slice(start, start + chunk_rows)
            logits = backend.logits(hidden[part], operand)
            backend.softmax_loss_(grad_logits := logits, rows.chunk(part), needs_hidden or needs_weight)
            if grad_hidden is not None:
                grad_hidden[part] = linear(grad_logits, operand.T)
            if needs_weight:
                grad_weight = add_matmul_(grad_weight, grad_logits.T, hidden[part], sum_dtype)
            del logits, grad_logits  # Free them before the next chunk's logits are allocated.

        ctx.weight, ctx.gradients = weight, (grad_hidden, grad_weight)
        selected = rows.weights.count_nonzero()
        ctx.mark_non_differentiable(rows.losses, selected)
        return (rows.losses * rows.weights).sum(), rows.losses, selected

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        # The gradients are scaled in place and then released, which saves a second matrix the size of the head.
        if ctx.gradients is None:
            raise RuntimeError("head_cross_entropy allows one backward pass for each forward pass")
        (grad_hidden, grad_weight), ctx.gradients = ctx.gradients, None
        if grad_weight is not None and (so_far := step_weights.gradient_so_far(ctx.weight)) is not None:
            so_far.addcmul_(grad_weight, grad_loss)
            grad_weight = None
        return *(None if x is None else x.mul_(grad_loss) for x in (grad_hidden, grad_weight)), *[None] * 4
