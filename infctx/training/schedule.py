"""The learning rate and length warm-up schedules, and how a resumed run continues them when its settings change."""

import logging
import math
import shlex
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TypedDict

from infctx.config.model import ModelOptions
from infctx.console import counted
from infctx.errors import Mismatch, UserError, report_mismatch

log = logging.getLogger(__name__)

_ENDLESS_RUN_DECAY_EPOCHS = 10
DECAY_CHECKPOINT = "decay-start-step={}.ckpt"
"""The name of the checkpoint that a wsd run keeps, to be extended from."""
_Fields = dict[str, float | str]


@dataclass(frozen=True)
class Schedule:
    """Linear warm-up to `peak`, decay that reaches `final` at step `decay_end`, then constant.

    The shape "wsd" holds `peak` until step `decay_start`, and then decays linearly.
    The shape "exponential" has no `decay_end`. It multiplies by `factor` after each epoch, down to `final`.
    """

    peak: float
    final: float
    warmup_steps: int
    decay_end: float
    shape: str
    factor: float = 1.0
    steps_per_epoch: int = 1
    first_step: int = 0
    """Where the warm-up and the count of epochs begin. It is above 0 if a resumed run has changed its schedule."""
    warmup_start: float = 0.2
    """The fraction of `peak` at `first_step`."""
    decay_start: int = 0

    def lr_at(self, step: int) -> float:
        """Return the learning rate of the update that follows `step` finished ones."""
        if step < self.warmup_steps:
            climb = (1 - self.warmup_start) * (step - self.first_step) / (self.warmup_steps - self.first_step)
            return self.peak * (self.warmup_start + climb)
        if self.shape == "exponential":
            epochs = step // self.steps_per_epoch - self.first_step // self.steps_per_epoch
            return max(self.final, self.peak * self.factor**epochs)
        if self.holds(step):  # The sum below could differ from it in the last bit.
            return self.peak
        return self.final + (self.peak - self.final) * self.remaining(step)

    def holds(self, step: int) -> bool:
        """Tell whether this is a wsd schedule whose decay has not lowered the learning rate by this step."""
        return self.shape == "wsd" and step <= self.decay_start and step < self.decay_end

    def remaining(self, step: int) -> float:
        """Return the fraction of the decay that is still to come, for a step after the warm-up."""
        if step >= self.decay_end:
            return 0.0
        start = max(self.warmup_steps, self.decay_start)
        progress = max(0, step - start) / (self.decay_end - start)
        return 1 - progress if self.shape in ("linear", "wsd") else (1 + math.cos(math.pi * progress)) / 2

    def describe(self, step: int = 0) -> str:
        """Describe the learning rate from this step on."""
        is_warming, lr = step < self.warmup_steps, self.lr_at(step)
        if step == 0:
            warmup = f" after {counted(self.warmup_steps, 'warm-up step')}" if is_warming else ""
            start = f"{self.peak:g}{warmup}"
        elif is_warming:
            start = f"{lr:g} now, {self.peak:g} after {counted(self.warmup_steps - step, 'more warm-up step')}"
        else:
            start = f"{lr:g} now"
        if self.final == (self.peak if is_warming else lr):
            return f"{start}, constant"
        if self.shape == "exponential":
            return f"{start}, times {self.factor:g} after each epoch{f', down to {self.final:g}' if self.final else ''}"
        if self.decay_end <= self.warmup_steps:
            return f"{start}, with no time for a decay"
        change = "decay" if self.final < self.peak else "RISE"
        if self.holds(step):
            start += f", held until step {self.decay_start:,}"
        shape = "linear" if self.shape == "wsd" else self.shape
        return f"{start}, {shape} {change} to {self.final:g} at step {math.ceil(self.decay_end):,}"


_NO_LEARNING = Schedule(0.0, 0.0, 0, 0, "constant")


@dataclass(frozen=True)
class LengthWarmup:
    start: int
    full: int
    steps: int

    def limit(self, step: int) -> int | None:
        """Return the most tokens of a sample that this step trains on, or None for all."""
        return self.start + (self.full - self.start) * step // self.steps if step < self.steps else None

    def __str__(self) -> str:
        return f"samples are cut to {self.start:,} tokens at first, rising to {self.full:,} over {self.steps:,} steps"


def steps_in_fraction(fraction: float, total_steps: int | None, key: str) -> int:
    if total_steps is None:
        raise UserError(
            f"{key} is a fraction of the run, and this run has no end. Set trainer.max_steps or max_epochs."
        )
    return math.ceil(round(fraction * total_steps, 6))


def check_learning_rate(options: ModelOptions) -> None:
    """Refuse a learning rate that no run can use. This needs no data, so it can come first."""
    if options.lr_init < 0:
        fault = "is not set, and training needs it" if options.lr_init == -1 else f"is {options.lr_init:g}, below 0"
        raise UserError(f"model.lr_init {fault}. Try 6e-4 for a small new model, or 1e-5 to fine-tune a large one.")
    if options.state_lr and options.lr_init == 0:
        raise UserError("model.state_lr follows the schedule of model.lr_init, which is 0. Set that above 0.")
    skips_decay = options.lr_period == 0 and options.lr_type != "exponential"
    if options.lr_final > options.lr_init and options.lr_type != "constant" and not skips_decay:
        report_mismatch(
            Mismatch.LR_FINAL,
            f"The learning rate would RISE, from model.lr_init {options.lr_init:g} to "
            f"model.lr_final {options.lr_final:g}.",
            f"If you lowered lr_init, lower lr_final too, as with --model.lr_final={options.lr_init / 10:g}",
        )


def make_schedule(options: ModelOptions, steps_per_epoch: int, total_steps: int | None) -> Schedule:
    warmup_steps = max(0, options.warmup_steps)
    if options.warmup_ratio:
        warmup_steps = steps_in_fraction(options.warmup_ratio, total_steps, "model.warmup_ratio")
    if options.lr_init == 0 >= options.lr_final:
        log.warning("model.lr_init is 0, so the model will not change.")
    if total_steps is not None and warmup_steps >= total_steps > 0:
        log.warning(
            f"The run ends after {counted(total_steps, 'step')}, within its {warmup_steps:,} model.warmup_steps."
        )
    used = {
        "constant": (),
        "exponential": ("lr_final", "lr_gamma"),
        "wsd": ("lr_final", "lr_period", "lr_decay_ratio"),
    }.get(options.lr_type, ("lr_final", "lr_period"))
    for key in ("lr_final", "lr_period", "lr_gamma", "lr_decay_ratio"):
        if key not in used and getattr(options, key) != getattr(ModelOptions, key):
            log.warning(f"model.{key} has no effect with model.lr_type {options.lr_type}.")

    final = options.lr_init if options.lr_final < 0 or options.lr_type == "constant" else options.lr_final
    if options.lr_type == "exponential":
        if total_steps is not None and total_steps <= steps_per_epoch:
            log.warning(
                "model.lr_type exponential lowers the learning rate after each epoch, and this run has only one."
            )
        floor = max(0, options.lr_final)
        return Schedule(options.lr_init, floor, warmup_steps, 0, "exponential", options.lr_gamma, steps_per_epoch)
    decay_end, decay_start = _decay_end(options, steps_per_epoch, total_steps), 0
    if options.lr_type == "wsd" and decay_end:
        length = None if total_steps is None and options.lr_period < 0 else math.ceil(decay_end)
        decay_steps = steps_in_fraction(options.lr_decay_ratio, length, "The decay of model.lr_type wsd")
        final, decay_start = max(0.0, options.lr_final), max(warmup_steps, math.ceil(decay_end) - decay_steps)
    if options.lr_period > 0 and decay_end <= warmup_steps and final != options.lr_init:
        raise UserError(
            f"model.lr_period ends the decay at step {decay_end:g}, but model.warmup_steps is {warmup_steps}. "
            "Shorten the warm-up or lengthen the period."
        )
    if options.lr_final < 0 == final < options.lr_init and 0 < decay_end <= (total_steps or math.inf) - 1:
        raise UserError(
            f"model.lr_period ends the decay of wsd at step {math.ceil(decay_end):,}, where the learning rate is 0, so "
            "the run's later steps would teach nothing.\n"
            f"Raise model.lr_period, end the run there with --trainer.max_steps={math.ceil(decay_end)}, or go on at a "
            f"low learning rate, as with --model.lr_final={options.lr_init / 10:g}"
        )
    peak = final if options.lr_period == 0 else options.lr_init
    return Schedule(peak, final, warmup_steps, decay_end, options.lr_type, decay_start=decay_start)


def _decay_end(options: ModelOptions, steps_per_epoch: int, total_steps: int | None) -> float:
    if options.lr_period < 0:
        return _ENDLESS_RUN_DECAY_EPOCHS * steps_per_epoch if total_steps is None else total_steps
    if options.lr_period_type == "run":
        return steps_in_fraction(options.lr_period, total_steps, "model.lr_period")
    return options.lr_period * (steps_per_epoch if options.lr_period_type == "epoch" else 1)


def make_length_warmup(options: ModelOptions, longest: int | None, total_steps: int | None) -> LengthWarmup | None:
    """Return the length warm-up, if there is one. `longest` is the longest sample's length, if that is known."""
    if not options.seq_len_warmup_ratio:
        return None
    full = options.seq_len_warmup_max or longest
    if full is None:
        raise UserError("The longest sample of this stream is not known. Set model.seq_len_warmup_max to its length.")
    if options.seq_len_warmup_min >= full:
        log.warning(f"model.seq_len_warmup_min is no less than the full length, {full:,}, so nothing is warmed up.")
        return None
    steps = steps_in_fraction(options.seq_len_warmup_ratio, total_steps, "model.seq_len_warmup_ratio")
    return LengthWarmup(options.seq_len_warmup_min, full, steps)


class SavedSchedules(TypedDict):
    configured: _Fields
    followed: _Fields
    length_ratio: float
    length_steps: int


@dataclass(frozen=True)
class Schedules:
    """A run's learning rate and length warm-up. The defaults are those of a run that only validates."""

    configured: Schedule = _NO_LEARNING
    """What the config gives for a run that starts at step 0."""
    followed: Schedule = _NO_LEARNING
    """What this run follows."""
    length: LengthWarmup | None = None
    length_ratio: float = 0.0
    horizon: int | None = 0
    """The run's last step, if it has one."""

    @classmethod
    def of(cls, options: ModelOptions, steps_per_epoch: int, total: int | None, longest: int | None) -> "Schedules":
        lr, length = make_schedule(options, steps_per_epoch, total), make_length_warmup(options, longest, total)
        return cls(lr, lr, length, options.seq_len_warmup_ratio, total)

    def saved(self) -> SavedSchedules:
        return {
            "configured": asdict(self.configured),
            "followed": asdict(self.followed),
            "length_ratio": self.length_ratio,
            "length_steps": self.length.steps if self.length else 0,
        }

    def resumed(self, saved: SavedSchedules, step: int, directory: Path) -> "Schedules":
        """Return the schedules for a run that resumes after `step` from a checkpoint in `directory`."""
        was_configured, followed = _schedule(saved["configured"]), _schedule(saved["followed"])
        new, lr, length = self.configured, followed.lr_at(step), self.length
        if length and saved["length_ratio"] == self.length_ratio and saved["length_steps"]:
            length = replace(length, steps=saved["length_steps"])
        # Once the decay is over, lr_final is the current learning rate.
        has_decayed = step >= followed.warmup_steps and lr == followed.final != was_configured.peak
        has_new_final = new.final != was_configured.final and new.final != new.peak
        is_in_wsd_decay = followed.shape == "wsd" and step > followed.decay_start > 0
        if new == was_configured:
            schedule = followed
        elif new.peak != was_configured.peak:
            schedule = new
        elif is_in_wsd_decay and new.decay_start > max(was_configured.decay_start, followed.decay_start):
            raise _extended_within_decay(followed, step, directory)
        elif has_decayed and has_new_final and new.final > lr:
            schedule = self._continued(new.final, step)
        elif step < followed.warmup_steps:
            end = new.warmup_steps if step < new.warmup_steps else followed.warmup_steps
            schedule = replace(new, warmup_steps=end, first_step=step, warmup_start=lr / new.peak if lr else 0)
        else:
            schedule = self._continued(lr, step, followed.decay_start if is_in_wsd_decay else None)
        return replace(self, followed=schedule, length=length)

    def resumed_at_lr(self, lr: float, step: int) -> "Schedules":
        """Like `resumed`, for checkpoint format 1, which holds the learning rate but not its settings."""
        new = self.configured
        is_unchanged, is_reachable = math.isclose(lr, new.lr_at(step), rel_tol=1e-9), new.final <= lr <= new.peak
        return replace(self, followed=self._continued(lr, step)) if is_reachable and not is_unchanged else self

    def _continued(self, lr: float, step: int, decay_start: int | None = None) -> Schedule:
        """Return the configured decay, without a warm-up, scaled so that it has `lr` at `step`.

        A wsd decay begins no earlier than `step`, unless it began at `decay_start` already.
        """
        new = replace(self.configured, warmup_steps=min(step, self.configured.warmup_steps), first_step=step)
        if lr == 0 < new.peak and step < (self.horizon or math.inf) and self.configured.lr_at(step) > 0:
            raise UserError(
                f"The learning rate had decayed to 0 by step {step:,}, so further steps would teach nothing.\n"
                f"Give them a learning rate, as with --model.lr_final={new.peak / 10:g}, or change model.lr_init."
            )
        if new.shape == "exponential":
            return replace(new, peak=lr, final=min(lr, new.final))
        if new.shape == "wsd":
            new = replace(new, decay_start=decay_start or max(step, new.decay_start))
        if new.remaining(step) == 0:  # The decay's end has been moved to a step that is past.
            new = replace(new, decay_end=self.horizon or 2 * step)
        if new.final == new.peak or new.remaining(step) == 0:
            return replace(new, peak=lr, final=lr)
        if new.holds(step):
            return replace(new, peak=lr)
        return replace(new, peak=new.final + (lr - new.final) / new.remaining(step))


def _extended_within_decay(followed: Schedule, step: int, directory: Path) -> UserError:
    checkpoint = directory / DECAY_CHECKPOINT.format(followed.decay_start)
    # Without an lr_final, linear would never decay. A learning rate that is 0 already needs a new one.
    final = followed.final if followed.lr_at(step) else followed.peak / 10
    return UserError(
        f"This run is now planned to hold its learning rate for longer, but its decay began at step "
        f"{followed.decay_start:,}, and the checkpoint is at step {step:,}.\n"
        "To extend the run from where the decay began, start it once with:\n"
        f"  --auto-resume-ckpt-dir=false --ckpt_path={shlex.quote(str(checkpoint))}\n"
        f"To go on from step {step:,} at a low learning rate instead, add "
        f"--model.lr_type=linear --model.lr_final={final:g}"
    )


def _schedule(fields: _Fields) -> Schedule:
    return Schedule(**fields)  # type: ignore[arg-type]
