"""How the schedules of a resumed run go on from where they were, when its length or their settings have changed."""

import math
from dataclasses import asdict, dataclass, replace
from typing import TypedDict

from infctx.config.model import ModelOptions
from infctx.errors import UserError
from infctx.training.schedule import LengthWarmup, Schedule, make_length_warmup, make_schedule

_Fields = dict[str, float | str]


class SavedSchedules(TypedDict):
    configured: _Fields
    followed: _Fields
    length_ratio: float
    length_steps: int


@dataclass(frozen=True)
class Schedules:
    configured: Schedule
    """What the config gives for a run that starts at step 0."""
    followed: Schedule
    """What this run follows."""
    length: LengthWarmup | None
    length_ratio: float
    horizon: int | None
    """The run's last step, if it has one."""

    @classmethod
    def of(cls, options: ModelOptions, steps_per_epoch: int, total: int | None, longest: int | None) -> "Schedules":
        rate, length = make_schedule(options, steps_per_epoch, total), make_length_warmup(options, longest, total)
        return cls(rate, rate, length, options.seq_len_warmup_ratio, total)

    def saved(self) -> SavedSchedules:
        return {
            "configured": asdict(self.configured),
            "followed": asdict(self.followed),
            "length_ratio": self.length_ratio,
            "length_steps": self.length.steps if self.length else 0,
        }

    def resumed(self, saved: SavedSchedules, step: int) -> "Schedules":
        """Return the schedules for a run that goes on after `step` from a checkpoint that holds `saved`."""
        was_configured, followed = _schedule(saved["configured"]), _schedule(saved["followed"])
        new, rate, length = self.configured, followed.rate(step), self.length
        if length and saved["length_ratio"] == self.length_ratio and saved["length_steps"]:
            length = replace(length, steps=saved["length_steps"])
        # Once the decay is over, lr_final is the rate itself.
        has_settled = step >= followed.warmup_steps and rate == followed.final != was_configured.peak
        has_new_final = new.final != was_configured.final and new.final != new.peak
        if new == was_configured:
            schedule = followed
        elif new.peak != was_configured.peak:
            schedule = new
        elif has_settled and has_new_final and new.final > rate:
            schedule = self._going_on(new.final, step)
        elif step < followed.warmup_steps:
            end = new.warmup_steps if step < new.warmup_steps else followed.warmup_steps
            schedule = replace(new, warmup_steps=end, first_step=step, warmup_start=rate / new.peak if rate else 0)
        else:
            schedule = self._going_on(rate, step)
        return replace(self, followed=schedule, length=length)

    def resumed_at_rate(self, rate: float, step: int) -> "Schedules":
        """As `resumed`, for a checkpoint of format 1, which holds the rate but not the settings behind it."""
        new = self.configured
        is_unchanged, is_reachable = math.isclose(rate, new.rate(step), rel_tol=1e-9), new.final <= rate <= new.peak
        return replace(self, followed=self._going_on(rate, step)) if is_reachable and not is_unchanged else self

    def _going_on(self, rate: float, step: int) -> Schedule:
        """Return the configured decay, without a warm-up, scaled so that it has `rate` at `step`."""
        new = replace(self.configured, warmup_steps=min(step, self.configured.warmup_steps), first_step=step)
        if rate == 0 < new.peak and step < (self.horizon or math.inf) and self.configured.rate(step) > 0:
            raise UserError(
                f"The learning rate had decayed to 0 by step {step:,}, so further steps would teach nothing.\n"
                f"Give them a rate, as with --model.lr_final={new.peak / 10:g}, or change model.lr_init."
            )
        if new.shape == "exponential":
            return replace(new, peak=rate, final=min(rate, new.final))
        if new.remaining(step) == 0:  # The decay's end has been moved to a step that is past.
            new = replace(new, decay_end=self.horizon or 2 * step)
        if new.final == new.peak or new.remaining(step) == 0:
            return replace(new, peak=rate, final=rate)
        return replace(new, peak=new.final + (rate - new.final) / new.remaining(step))


def _schedule(fields: _Fields) -> Schedule:
    return Schedule(**fields)  # type: ignore[arg-type]
