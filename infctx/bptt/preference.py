"""The preference losses DPO, ORPO, SimPO and KTO.

Each is a function of the answers' log-probabilities. Its gradient is therefore that of cross-entropy with one signed
weight for each answer, which the sweep computes exactly at any length.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from infctx.bptt.examples import Example, documents, make_example
from infctx.bptt.objective import Objective, TrainedTokens
from infctx.config.preference import PreferenceOptions
from infctx.data.types import Sample
from infctx.ops.cross_entropy import HeadLoss

_CERTAIN = -1e-12
"""The highest mean log-probability that ORPO counts. At 0 the odds are infinite."""


class Answers(NamedTuple):
    """The examples in R rows of preference data."""

    examples: list[Example]
    """Row by row, the chosen answer and then the rejected one. A row for KTO has only one of them."""
    lengths: Tensor
    """[R, 2]: the tokens in the chosen and the rejected answer, or 0 for one that is absent."""
    mismatched: list[Example]
    """For KTO, each row's prompt with another row's answer. These are scored and never trained."""

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "Answers":
        rows = [[make_example(each.tokens, each.mask, row=row.row) for each in documents([row])] for row in samples]
        lengths = [[int(example.trained.sum()) if example else 0 for example in row[:2]] for row in rows]
        examples = [example for row in rows for example in row[:2] if example]
        return cls(examples, torch.tensor(lengths), [example for row in rows for example in row[2:] if example])

    def log_probs(self, losses: Tensor, mismatched_losses: Tensor) -> Tensor:
        """Arrange the summed cross-entropies of `examples` and of `mismatched` as `Scores.policy` has them."""
        table = torch.zeros(len(self.lengths), 3, dtype=torch.float64)
        table[:, :2][self.lengths > 0] = -losses
        table[: len(mismatched_losses), 2] = -mismatched_losses
        return table


class Scores(NamedTuple):
    """All that a preference loss needs to know of R rows, on the CPU."""

    policy: Tensor
    """[R, 3]: the log-probabilities of the chosen, the rejected and the mismatched answer. An absent one has 0."""
    reference: Tensor
    """[R, 3]: the same under the model at step 0, or zeros if the objective has no reference."""
    lengths: Tensor
    """[R, 2]: as in `Answers`."""


def preference_loss(scores: Scores, options: PreferenceOptions) -> tuple[Tensor, Tensor]:
    """Return the mean loss of the rows, and each row's margin, which is positive if the model agrees with the row."""
    beta, ratios = options.beta, scores.policy - scores.reference
    if options.objective == "dpo":
        margins = beta * (ratios[:, 0] - ratios[:, 1])
        return -F.logsigmoid(margins).mean(), margins
    if options.objective == "kto":
        is_desirable, kl = scores.lengths[:, 0] > 0, ratios[:, 2].mean().clamp(min=0).detach()
        margins = beta * torch.where(is_desirable, ratios[:, 0] - kl, kl - ratios[:, 1])
        losses = torch.sigmoid(-margins)
        return torch.where(is_desirable, losses, options.kto_undesirable_weight * losses).mean(), margins
    means = scores.policy[:, :2] / scores.lengths
    if options.objective == "simpo":
        margins = beta * (means[:, 0] - means[:, 1])
        return -F.logsigmoid(margins - options.simpo_margin).mean(), margins
    log_odds = means - torch.log(-torch.expm1(means.clamp(max=_CERTAIN)))
    margins = log_odds[:, 0] - log_odds[:, 1]
    return -(means[:, 0] + beta * F.logsigmoid(margins)).mean(), margins


class PreferenceStep(Objective):
    """The objective of one step, whose examples are `answers.examples`."""

    def __init__(
        self, options: PreferenceOptions, answers: Answers, reference: Tensor, mismatched_losses: Tensor
    ) -> None:
        super().__init__()
        self.answers, self._options, self._mismatched_losses = answers, options, mismatched_losses
        self.scores = Scores(reference, reference, answers.lengths)
        """The policy is the current model's once `example_weights` has run."""
        self._scale = 1.0

    def example_weights(self, examples: Sequence[Example], score: Callable[[], Tensor]) -> Tensor:
        policy = self.answers.log_probs(score(), self._mismatched_losses)
        self.scores = self.scores._replace(policy=policy)
        leaf = policy.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(preference_loss(self.scores._replace(policy=leaf), self._options)[0], leaf)
        # The step divides by its number of trained tokens, and this loss is a mean over rows already.
        weights = -gradient[:, :2][self.answers.lengths > 0] * self.answers.lengths.sum()
        self._scale = max(1.0, weights.abs().max().item())
        return weights

    def loss(self, hidden: Tensor, head_weight: Tensor, tokens: TrainedTokens) -> HeadLoss:
        """Keep the weights at most 1 within the head. Those of long answers would overflow its matmuls in fp16."""
        scaled = replace(tokens.weighted(1 / self._scale), l2wrap_weights=tokens.l2wrap_weights / self._scale)
        result = super().loss(hidden, head_weight, scaled)
        assert isinstance(result, HeadLoss)
        return result._replace(loss=result.loss * self._scale)
