"""The steps to save at that Lightning's `every_n_train_steps` cannot express."""

import math
from dataclasses import dataclass
from itertools import pairwise

from infctx.errors import UserError
from infctx.training.schedule import steps_in_share


@dataclass(frozen=True)
class SaveSteps:
    tiers: list[tuple[int, int]]
    """Every so many steps, until that step. The last tier goes on for as long as the run."""
    ratio: float | None

    def __post_init__(self) -> None:
        ends = [0, *(until for _, until in self.tiers)]
        if any(every < 1 for every, _ in self.tiers) or any(first >= second for first, second in pairwise(ends)):
            raise UserError(
                f"trainer.checkpoint_tiers is {[list(tier) for tier in self.tiers]}; it must be pairs of "
                "[every so many steps, until this step] with rising ends, such as [[2, 10], [10, 100]]."
            )
        if self.ratio is not None and not 0 < self.ratio <= 1:
            raise UserError(f"trainer.checkpoint_ratio is {self.ratio}; it must be a share of the run, such as 0.1.")

    def __bool__(self) -> bool:
        return bool(self.tiers or self.ratio)

    def includes(self, step: int, total_steps: int | None) -> bool:
        if self.ratio:
            steps = self.ratio * steps_in_share(1, total_steps, "trainer.checkpoint_ratio")
            if steps and math.floor(round(step / steps, 9)) > math.floor(round((step - 1) / steps, 9)):
                return True
        intervals = [every for every, until in self.tiers if step <= until] or [every for every, _ in self.tiers[-1:]]
        return bool(intervals) and step % intervals[0] == 0
