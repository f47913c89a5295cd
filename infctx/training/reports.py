"""What the module's steps report to callbacks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor

from infctx.bptt.objective import LossSums
from infctx.bptt.plan import StepPlan
from infctx.bptt.preference import Scores


class _Report:
    """What a step returns, and what callbacks find under "report" in their `outputs`."""

    @classmethod
    def in_outputs(cls, outputs: STEP_OUTPUT) -> Self:
        assert isinstance(outputs, Mapping)
        return outputs["report"]


@dataclass
class StepReport(_Report):
    step: int
    """The number of steps before this one."""
    start_time: float
    plan: StepPlan
    own_sums: LossSums
    total_sums: LossSums
    gradient_norm: float
    """The norm before clipping. If it is not finite, the step was skipped."""
    loss_scale: float | None
    """The step's fp16 loss scale, or None if it cannot be lowered."""
    rows_without_target: int
    preference: Scores | None = None


@dataclass
class ValidationReport(_Report):
    total_sums: LossSums
    plan: StepPlan
    example_losses: Tensor
    """The summed cross-entropy of each of `plan.examples`."""
    preference: Scores | None = None
