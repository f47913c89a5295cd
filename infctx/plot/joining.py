"""Which logs are stretches of one run, and that run's curves.

Starts that share a folder may be one run or many, and two runs with one seed even have the same token counts. So a
stretch continues another only if nothing in the logs speaks against that, and either the other saved its checkpoints
where this one looked for them, or both are one wandb run, or a step that both ran had the same loss.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from infctx.plot.finding import with_earlier
from infctx.plot.logs import KILOTOKENS_PER_SECOND, LOSS, METRICS, TOKENS, Curve, Curves
from infctx.plot.stretch import Stretch

_SAME_LOSS = 1e-6
_OTHER_WEIGHTS_LOSS = 0.02  # Other hardware or precision changes a step's loss by less.


@dataclass(frozen=True)
class Run:
    stretches: tuple[Stretch, ...]

    @property
    def latest(self) -> Stretch:
        return self.stretches[-1]

    @cached_property
    def curves(self) -> Curves:
        """Whatever was logged after the checkpoint that a later stretch began from gives way to that stretch."""
        return {name: self._joined(name) for name in METRICS}

    def _joined(self, name: str) -> Curve:
        parts, end = [], math.inf
        for stretch in reversed(self.stretches):
            curve = stretch.curves[name]
            parts.append(curve[curve.steps < end])
            end = min(end, stretch.first_step, *curve.steps[:1])
        steps, values = zip(*((part.steps, part.values) for part in reversed(parts)), strict=True)
        return Curve(np.concatenate(steps), np.concatenate(values))


def runs_of(chosen: Sequence[Stretch]) -> list[Run]:
    """Each with its history, even if only its later logs were chosen, in the order in which they were named."""
    chosen = _without_copies(chosen)
    runs: dict[Stretch, Run] = {}
    for stretch in sorted(_without_copies(with_earlier(chosen)), key=lambda stretch: stretch.order):
        neighbours = [run for run in runs.values() if run.latest.home == stretch.home]
        past = _continued_by(stretch, neighbours) if stretch.is_resumed else None
        runs[stretch] = Run((*(past.stretches if past else ()), stretch))
    named = [runs[stretch] for stretch in chosen]
    return [run for run in named if not any(_replaces(other, run) for other in named)]


def forced_into_one(chosen: Sequence[Stretch]) -> Run:
    return Run(tuple(_without_copies(chosen)))


def _without_copies(stretches: Sequence[Stretch]) -> list[Stretch]:
    """Two loggers of one run write to two folders. No two starts take exactly the same time for their first step."""
    unique: dict[object, Stretch] = {}
    for stretch in stretches:
        first = [np.float32(stretch.curves[name].at(stretch.first_step)) for name in (LOSS, KILOTOKENS_PER_SECOND)]
        unique.setdefault((stretch.first_step, *first) if np.isfinite(first).all() else stretch, stretch)
    return list(unique.values())


def _continued_by(stretch: Stretch, earlier: list[Run]) -> Run | None:
    possible = [run for run in reversed(earlier) if _could_continue(stretch, run)]
    for run in possible:
        if _is_one_wandb_run(stretch, run):
            return run
    for folder in stretch.settings.resumes_from:
        for run in possible:
            if run.latest.settings.saves_in(folder):
                return run
    return next((run for run in possible if _loss_difference(stretch, run) <= _SAME_LOSS), None)


def _is_one_wandb_run(stretch: Stretch, run: Run) -> bool:
    return stretch.wandb_id is not None and stretch.wandb_id == run.latest.wandb_id


def _could_continue(stretch: Stretch, run: Run) -> bool:
    """The checkpoint's step is not logged: it is one of the `log_interval` steps before the stretch's first."""
    earliest, latest = stretch.first_step - stretch.log_interval, stretch.first_step - 1
    seeds = {stretch.settings.seed, run.latest.settings.seed} - {None}
    # A step is saved before it is logged, so a killed run's log may lack it. wandb's, written late, may lack more.
    has_gap = run.latest.last_step + run.latest.log_interval < earliest and not _is_one_wandb_run(stretch, run)
    if len(seeds) > 1 or has_gap:
        return False
    if run.stretches[0].first_step > stretch.first_step:
        return False
    tokens, (least, most) = run.curves[TOKENS], stretch.inherited_tokens
    if (tokens.values[tokens.steps <= earliest] > most).any() or (tokens.values[tokens.steps >= latest] < least).any():
        return False
    return not _loss_difference(stretch, run) > _OTHER_WEIGHTS_LOSS


def _loss_difference(stretch: Stretch, run: Run) -> float:
    """Relative, in the first step after the checkpoint; NaN unless both logged that step, and on the same rows."""
    step = stretch.first_step
    (own_loss, own_tokens), (loss, tokens) = (
        (curves[LOSS].at(step), curves[TOKENS].at(step)) for curves in (stretch.curves, run.curves)
    )
    if stretch.log_interval > 1 or own_tokens != tokens or not loss:
        return math.nan
    return abs(own_loss / loss - 1)


def _replaces(later: Run, run: Run) -> bool:
    """Going back to a checkpoint gives up the steps after it, unless it is to try other settings in another folder."""
    if len(later.stretches) < 2 or later.latest.order <= run.latest.order:
        return False
    if run.latest in later.stretches:
        successor = later.stretches[later.stretches.index(run.latest) + 1]
    elif later.stretches[-2] in run.stretches:  # Both went on from that stretch.
        successor = later.latest
    else:
        return False
    own, theirs = successor.settings, run.latest.settings
    is_branch = own.recipe and theirs.recipe and own.recipe != theirs.recipe and not own.saves_in(*theirs.saves_to)
    return run.latest.last_step < successor.first_step or not is_branch
