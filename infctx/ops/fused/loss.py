"""Softmax, cross-entropy and L2Wrap over the vocabulary, in place."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from infctx.ops.fused.formula import Formula, Kind, Signature


class LossRows(NamedTuple):
    """The inputs and outputs that go with logits [M, V]. Each tensor is [M] and dense; floats are at least fp32."""

    targets: Tensor
    weights: Tensor
    """Set to zero where the loss does not exceed a positive `threshold`."""
    losses: Tensor
    """Filled with the plain cross-entropy."""
    threshold: float
    l2wrap: float
    l2wrap_weights: Tensor | None = None
    """Each row's weight in the L2Wrap penalty; by default the absolute value of `weights`."""

    def chunk(self, rows: slice) -> "LossRows":
        return LossRows._make(field[rows] if isinstance(field, Tensor) else field for field in self)


@dataclass(frozen=True)
class SoftmaxLoss(Formula):
    """Fills in `LossRows`, and overwrites the logits with their gradient.

    That is the gradient of `weight * loss + l2wrap_weight * l2wrap / 2 * max(logits)^2`.
    """

    def signature(self) -> Signature:
        return Signature((Kind.COMPUTE,), (Kind.COMPUTE,), sums_rows=True)

    def unfused_(self, logits: Tensor, rows: LossRows, gives_gradient: bool) -> None:
        wide, target, scale = logits.to(rows.losses.dtype), rows.targets[:, None], rows.weights[:, None]
        target_logit = wide.gather(1, target)
        largest, largest_at = wide.max(dim=1, keepdim=True)
        total = wide.sub_(largest).exp_().sum(dim=1, keepdim=True)
        rows.losses.copy_((total.log() + (largest - target_logit)).squeeze(1))
        l2wrap_weights = rows.weights.abs() if rows.l2wrap_weights is None else rows.l2wrap_weights
        if rows.threshold > 0:
            rows.weights.mul_(selected := rows.losses > rows.threshold)
            l2wrap_weights = l2wrap_weights * selected
        if gives_gradient:
            wide.mul_(scale / total).scatter_add_(1, target, -scale)
            logits.copy_(wide.scatter_add_(1, largest_at, rows.l2wrap * largest * l2wrap_weights[:, None]))
