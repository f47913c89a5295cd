"""The head and the loss in one step, a few rows at a time, so that the full logits never exist."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from infctx.ops.products import linear, product_dtype
from infctx.ops.softmax import scaled_softmax_

L2WRAP_STRENGTH = 1e-4

# Logits per chunk. A GPU needs taller products than a CPU to stay busy.
_CPU_CHUNK = 2**25
_GPU_CHUNK = 2**27
# The loss scale cannot help a sum that overflows before it is applied, so fp16 sums stay short.
_MAX_FP16_ROWS = 256


class HeadLoss(NamedTuple):
    loss: Tensor
    """The weighted sum over the selected tokens. Only this carries a gradient."""
    token_losses: Tensor
    """[M]: each token's plain cross-entropy."""
    selected: Tensor
    """How many tokens took part in `loss`."""


def rows_per_chunk(vocab_size: int, on_cpu: bool) -> int:
    return max(1, (_CPU_CHUNK if on_cpu else _GPU_CHUNK) // vocab_size)


def head_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    token_weights: Tensor,
    loss_threshold: float = 0.0,
    l2wrap: float = L2WRAP_STRENGTH,
    chunk_rows: int | None = None,
    backend: str = "torch",
) -> HeadLoss:
    """The cross-entropy of `hidden @ weight.T` ([M, C] and [V, C]) against `targets` [M].

    A token is selected if its weight is not zero and its loss exceeds a positive `loss_threshold`. Each selected token
    also gets the gradient of `l2wrap / 2 * (its largest logit)^2`, which does not show in the loss.
    With M = 0 the loss is zero and so is the gradient of `weight`, which sharded strategies need to receive.
    """
    device = hidden.device.type
    dtype = product_dtype(weight)
    if chunk_rows is None:
        chunk_rows = rows_per_chunk(len(weight), device == "cpu")
    if dtype == torch.float16:
        chunk_rows = min(chunk_rows, _MAX_FP16_ROWS)
    if not torch.is_grad_enabled():
        hidden, weight = hidden.detach(), weight.detach()
    with torch.autocast(device, enabled=False):
        outputs = _HeadCrossEntropy.apply(
            hidden, weight, targets, token_weights, loss_threshold, l2wrap, chunk_rows, dtype, backend
        )
    return HeadLoss(*outputs)


class _HeadCrossEntropy(torch.autograd.Function):
    """The gradients are worked out in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        token_weights: Tensor,
        loss_threshold: float,
        l2wrap: float,
        chunk_rows: int,
        dtype: torch.dtype,
        backend: str,
    ) -> tuple[Tensor, Tensor, Tensor]:
        wide = torch.promote_types(dtype, torch.float32)
        grad_hidden = torch.empty_like(hidden, dtype=wide) if ctx.needs_input_grad[0] else None
        grad_weight = torch.zeros_like(weight, dtype=wide) if ctx.needs_input_grad[1] else None
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        token_weights = token_weights.to(wide, copy=True)
        losses = torch.empty_like(token_weights)

        for start in range(0, len(hidden), chunk_rows):
            rows = slice(start, start + chunk_rows)
            target = targets[rows, None]
            logits, scale = linear(hidden[rows], weight).to(wide), token_weights[rows, None]
            target_logit = logits.gather(1, target)
            largest, largest_at, total = scaled_softmax_(grad_logits := logits, scale, backend)
            losses[rows] = (total.log() + (largest - target_logit)).squeeze(1)
            if loss_threshold > 0:
                is_selected = losses[rows, None] > loss_threshold
                scale *= is_selected
                grad_logits *= is_selected
            if grad_hidden is None and grad_weight is None:
                del logits, grad_logits
                continue

            grad_logits.scatter_add_(1, target, -scale).scatter_add_(1, largest_at, l2wrap * largest * scale)
            grad_logits = grad_logits.to(dtype)
            if grad_hidden is not None:
                grad_hidden[rows] = linear(grad_logits, weight.T)
            if grad_weight is not None and dtype == wide:
                grad_weight.addmm_(grad_logits.T, hidden[rows])
            elif grad_weight is not None:
                grad_weight += grad_logits.T @ hidden[rows]
            del logits, grad_logits  # Or they would still be there when the next chunk's are made.

        ctx.gradients = (grad_hidden, grad_weight)
        selected = token_weights.count_nonzero()
        ctx.mark_non_differentiable(losses, selected)
        return (losses * token_weights).sum(), losses, selected

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        # Scaled in place and let go of, which saves a second matrix the size of the head.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            raise RuntimeError("head_cross_entropy allows one backward pass for each forward pass")
        return *(None if gradient is None else gradient.mul_(grad_loss) for gradient in gradients), *[None] * 7
