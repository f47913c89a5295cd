"""The training objective: the loss that the sweep backpropagates. Subclass `Objective` to change it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from infctx.bptt.segment import Segment
from infctx.ops.backends import Backend
from infctx.ops.cross_entropy import L2WRAP_STRENGTH, HeadLoss, head_cross_entropy

if TYPE_CHECKING:  # It needs numpy, and the sweep needs only torch.
    from infctx.bptt.examples import Example


class LossSums(NamedTuple):
    """Sums over trained tokens. They stay on the device, so that no segment has to wait for a copy to the host."""

    data: Tensor
    """The unweighted cross-entropy."""
    learned: Tensor
    """The objective's loss, after token weights and the loss threshold."""
    selected: Tensor
    """The number of tokens that contribute to `learned`."""


@dataclass(frozen=True)
class TrainedTokens:
    """The M trained tokens of one segment. Each tensor is [M] and on the model's device. M may be 0."""

    targets: Tensor
    """The token ids to predict."""
    weights: Tensor
    """The weights from `position_loss_bias` and `token_dropout_rate`, times those of `Objective.example_weights`."""
    l2wrap_weights: Tensor
    """The weights of the L2Wrap penalty: the same, but without the objective's factors."""
    segment: Segment
    backend: Backend

    @property
    def example_ids(self) -> Tensor:
        """The index of each token's example in the list that `Objective.example_weights` receives."""
        return self.segment.example_ids.to(self.targets.device)

    @property
    def target_indices(self) -> Tensor:
        """The index of each target in its document."""
        return self.segment.target_indices.to(self.targets.device)

    def weighted(self, factors: Tensor | float) -> "TrainedTokens":
        """Return a copy whose loss weights are multiplied by `factors`. The L2Wrap weights stay the same."""
        return replace(self, weights=self.weights * factors)


@dataclass(eq=False)
class Objective:
    """Next-token cross-entropy with RWKV's L2Wrap penalty. Override either method, or both, for another objective.

    A step minimizes the sum of `loss` over its segments, divided by its number of trained tokens on all ranks.
    For example, to give newlines half the weight:

        class FewerNewlines(Objective):
            def loss(self, hidden, head_weight, tokens):
                return super().loss(hidden, head_weight, tokens.weighted(torch.where(tokens.targets == 11, 0.5, 1)))
    """

    loss_threshold: float = 0.0
    """If positive, tokens whose cross-entropy is at most this are skipped."""
    l2wrap: float = L2WRAP_STRENGTH
    """The strength of the penalty on each token's largest logit."""

    def example_weights(
        self, examples: Sequence["Example"], score: Callable[[], Tensor]
    ) -> Tensor | Sequence[float] | None:
        """Return a loss weight for each of the step's examples, or None to weight them equally.

        Weights may be negative, and carry no gradient. Every rank receives all the examples and must return the same
        weights. `score()` returns each example's summed cross-entropy under the current model, at the cost of one
        forward pass without gradients; either all ranks call it or none. To minimize any function of those sums,
        such as the DPO loss, return its gradient with respect to them.
        """
        return None

    def loss(self, hidden: Tensor, head_weight: Tensor, tokens: TrainedTokens) -> HeadLoss | Tensor:
        """Return the summed loss of one segment, from the head's input [M, n_embd] and its weight [vocabulary, n_embd].

        An override may return any differentiable scalar, which is then logged as both train/loss and train/data_loss.
        Make it a sum over tokens, weighted by `tokens.weights`, so that it does not depend on where segments are cut.
        """
        return head_cross_entropy(
            hidden,
            head_weight,
            tokens.targets,
            tokens.weights,
            self.loss_threshold,
            self.l2wrap,
            backend=tokens.backend,
            l2wrap_weights=tokens.l2wrap_weights,
        )
