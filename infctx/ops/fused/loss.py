"""Softmax, cross-entropy and L2Wrap over the vocabulary, in place."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from infctx.ops.fused.formula import Formula, Kind, Signature


class LossRows(NamedTuple):
    """What goes with logits [M, V]. The tensors are [M], dense, and the last two fp32 at the least."""

    targets: Tensor
    weights: Tensor
    """Set to zero where the loss does not exceed a positive `threshold`."""
    losses: Tensor
    """Filled with the plain cross-entropy."""
    threshold: float
    l2wrap: float


@dataclass(frozen=True)
class SoftmaxLoss(Formula):
    """Fills in `LossRows`, and replaces the logits by the gradient of weight * (loss + l2wrap / 2 * largest^2)."""

    def signature(self) -> Signature:
        return Signature((Kind.NARROW,), (Kind.NARROW,), sums_rows=True)

    def unfused_(self, logits: Tensor, rows: LossRows, gives_gradient: bool) -> None:
        wide, target, scale = logits.to(rows.losses.dtype), rows.targets[:, None], rows.weights[:, None]
        target_logit = wide.gather(1, target)
        largest, largest_at = wide.max(dim=1, keepdim=True)
        total = wide.sub_(largest).exp_().sum(dim=1, keepdim=True)
        rows.losses.copy_((total.log() + (largest - target_logit)).squeeze(1))
        if rows.threshold > 0:
            rows.weights.mul_(rows.losses > rows.threshold)
        if gives_gradient:
            wide.mul_(scale / total).scatter_add_(1, target, -scale)
            logits.copy_(wide.scatter_add_(1, largest_at, rows.l2wrap * largest * scale))
