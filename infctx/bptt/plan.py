"""The plan of one optimizer step on one rank."""

from collections.abc import Sequence
from dataclasses import dataclass

from infctx.bptt.examples import Example
from infctx.bptt.layout import lay_out, shard_examples
from infctx.bptt.segment import Segment
from infctx.config.model import ModelOptions


@dataclass(frozen=True)
class Counts:
    rows: int
    tokens: int
    """The tokens that the model reads."""
    trained: int
    state_only: int = 0
    """The leading tokens that only build the state."""

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Counts":
        trained = sum(int(example.trained.sum()) for example in examples)
        return cls(len(examples), sum(map(len, examples)), trained, sum(example.burn_in for example in examples))


@dataclass(frozen=True)
class StepPlan:
    segments: Sequence[Segment]
    own: Counts
    total: Counts
    """Over all ranks. Each rank plans the whole step, so that none has to ask the others."""
    loss_factor: float
    """Turns this rank's summed loss into its part of the step's mean, given that ranks average their gradients."""


def plan_step(
    examples: Sequence[Example], options: ModelOptions, lanes: int = 1, rank: int = 0, ranks: int = 1
) -> StepPlan:
    own = shard_examples(examples, ranks)[rank]
    if options.bptt_learning:
        segments = lay_out(own, options.ctx_len, lanes, options.bptt_truncated_learning)
    else:
        segments = lay_out(own, max([options.ctx_len, *map(len, own)]), lanes)
    total = Counts.of(examples)
    return StepPlan(segments, Counts.of(own), total, ranks / max(1, total.trained))
