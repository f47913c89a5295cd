"""The callback that saves a run, as its `ModelCheckpoint` entries specify and once more at its end."""

import logging
import math
import os
import shlex
import time
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint

from infctx.errors import UserError
from infctx.training.callbacks.stock import why_stopped
from infctx.training.checkpoint import storage
from infctx.training.checkpoint.directory import RunDirectories
from infctx.training.checkpoint.series import DIRPATH_KEY, SaveSettings, SaveSteps, Series, real_path, restore_rankings
from infctx.training.lightning_compat import InfctxTrainer, align_loops, checks_at_epoch_end
from infctx.training.module import RWKVModule
from infctx.training.schedule import DECAY_CHECKPOINT

log = logging.getLogger(__name__)

_Targets = dict[Path, bool]
"""The paths that a step is saved to, each with its `weights_only` flag."""


class CheckpointCallback(Checkpoint):
    """Writes each step once and hard-links it under its other names. Rank 0 decides what to save and broadcasts it."""

    def __init__(self, entries: list[SaveSettings], save_steps: SaveSteps, stoppers: list[EarlyStopping]) -> None:
        main = min(entries, key=lambda entry: (entry.save_weights_only, not entry.keeps_latest))
        self._best_series = [Series(entry) for entry in _early_stopping_entries(stoppers, entries, main)]
        self.series = [*map(Series, entries), *self._best_series]
        self.main = self.series[entries.index(main)]
        """The series that saves the final step. Preferably, it keeps the latest steps with their optimizer state."""
        self.save_steps, self._stoppers = save_steps, stoppers
        self.directories = RunDirectories(self.series)
        self.saved_step: int | None = None
        """The latest step that this run can resume from. It is None until training starts."""
        self.is_saving = False
        self.resume_directory: Path | None = None
        """The directory that auto-resume searches."""
        self._total_steps: int | None = None
        self._decay_start: int | None = None
        """The step at which a wsd schedule begins its decay. Its checkpoint is kept, for the run to be extended."""
        self._epoch = self._first_step = 0
        self._validated_step: int | None = None
        self._pending_validation: dict[str, float] | None = None
        """The step's metrics while its validation is pending. A run that resumes from such a step validates first."""
        self._timed_saves: dict[Series, float] = {}
        self._written: _Targets = {}
        self._written_step, self._written_outcome = 0, ""

    @staticmethod
    def of(trainer: InfctxTrainer) -> "CheckpointCallback | None":
        """Return the trainer's checkpoint callback, or None if the run saves nothing."""
        return next((callback for callback in trainer.callbacks if isinstance(callback, CheckpointCallback)), None)

    @property
    def directory(self) -> str | None:
        """Where the final checkpoint goes. Without a `dirpath`, it is not known until the run is set up."""
        return None if self.main.dirpath is None else str(self.main.dirpath)

    @property
    def best_model_path(self) -> str:
        """Mirrors `ModelCheckpoint`'s attribute, for callbacks that read `trainer.checkpoint_callback`."""
        return (self.best or self.main).best_model_path

    @property
    def best(self) -> Series | None:
        """A non-empty series that ranks by a metric. The one that ranks by early stopping's metric is preferred."""
        watched = [stopper.monitor for stopper in self._stoppers]
        ranked = [series for series in self.series if series.kept and not series.settings.keeps_latest]
        return min(
            ranked, key=lambda series: (series not in self._best_series, series.monitor not in watched), default=None
        )

    @property
    def _decay_path(self) -> Path:
        return self.main.directory / DECAY_CHECKPOINT.format(self._decay_start)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.place(trainer)

    def place(self, trainer: Trainer) -> None:
        """Give Lightning's default directory to each series that has none."""
        for series in self.series:
            if series.dirpath is None:
                series.dirpath = real_path(trainer.strategy.broadcast(_default_dirpath(trainer)))

    def state_dict(self) -> dict[str, object]:
        rankings = [series.state() for series in self.series]
        state: dict[str, object] = {"series": rankings, "unvalidated": self._pending_validation}
        if any(map(why_stopped, self._stoppers)) and (best := self.best):  # The run's directory then means this one.
            state["result"] = os.path.relpath(best.best_model_path, self.main.directory)
        return state

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and self.directories.contain(trainer.ckpt_path):
            run, state = RWKVModule.of(pl_module).run, checkpoint["callbacks"].get(self.state_key, {})
            restore_rankings(self.series, state.get("series"), checkpoint)
            if state.get("unvalidated") and run.validates:
                self._pending_validation = state["unvalidated"]
                InfctxTrainer.of(trainer).epoch_loop.starts_with_validation = True
                align_loops(checkpoint, run.steps_per_epoch, before_validation=True)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = RWKVModule.of(pl_module).run
        self._total_steps, self._decay_start = run.total_steps, run.schedules.followed.decay_start or None
        for series in self.series:
            if series is not self.main and series.save_last and series.dirpath == self.main.dirpath:
                series.save_last, self.main.save_last = False, True  # Its last.ckpt might be weights-only.
        if trainer.is_global_zero:
            self.directories.check(run)  # Some have only now been placed.
            self.directories.claim()
            if run.resumed and self.directories.contain(trainer.ckpt_path):
                needs_last = self.main.save_last or run.resumed.step == self._total_steps or trainer.should_stop
                self.directories.repair(self.main.last_path, run.resumed.path, run.resumed.step, needs_last)
        if run.hardware.strategy.is_sharded and trainer.num_nodes > 1:
            self.directories.require_shared(trainer.strategy)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_step = self.saved_step = trainer.global_step
        self._timed_saves = dict.fromkeys(self.series, time.monotonic())
        if trainer.is_global_zero:
            self.directories.archive_conflicting(RWKVModule.of(pl_module).run)
            if trainer.global_step == self._decay_start and not os.path.lexists(self._decay_path):
                storage.duplicate(Path(str(trainer.ckpt_path)), self._decay_path)
            # Once last.ckpt exists, every save must update it, or it would be mistaken for the latest step.
            self.main.save_last |= os.path.lexists(self.main.last_path)
        if self._pending_validation:
            self._reopen_step(trainer, self._pending_validation)
        trainer.strategy.barrier()

    def _reopen_step(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        """Let the coming validation rank the resumed step, and rewrite its checkpoint."""
        step = trainer.global_step
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        self._epoch, self._first_step, self._written_step = trainer.current_epoch, step - 1, step
        if trainer.is_global_zero:
            resumed = Path(str(trainer.ckpt_path))
            paths = (resumed.parent.resolve() / resumed.name, self.main.last_path)
            self._written = {path: False for path in paths if path.parent in self.directories.paths and path.exists()}

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        step, due = trainer.global_step, []
        self._epoch = trainer.current_epoch  # By the end of the run, Lightning has moved on to the next.
        is_ranked = any(series.ranks_by_validation for series in self.series)
        needs_validation = self._stoppers or is_ranked or step == self._total_steps
        self._pending_validation = None
        if needs_validation and InfctxTrainer.of(trainer).epoch_loop.validates_next:
            self._pending_validation = {name: float(value) for name, value in trainer.callback_metrics.items()}
        for series in self.series:
            steps, interval = series.settings.every_n_train_steps, series.settings.train_time_interval
            is_due = series is self.main and self.save_steps.includes(step, self._total_steps)
            if interval is not None:
                elapsed = time.monotonic() - self._timed_saves[series]
                is_due |= trainer.strategy.broadcast(elapsed >= interval.total_seconds())
            if is_due or (steps and step % steps == 0):
                due.append(series)
        if due or step == self._decay_start:
            self._save(trainer, due, also_last=step == self._decay_start)
            self._timed_saves |= dict.fromkeys(due, time.monotonic())
        if step == self._decay_start:
            log.info(f"The learning rate decays from here. To extend the run later, resume from {self._decay_path}")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._validated_step = trainer.global_step
            # The validation counts as pending until early stopping, or else the epoch's save, has seen it.
            decides_later = [checks_at_epoch_end(stopper) for stopper in self._stoppers]
            if not any(decides_later or [_saves_at_epoch_end(self.main.settings, trainer) and trainer.is_last_batch]):
                self._pending_validation = None
            waiting = [series for series in self.series if series.awaits_validation]
            self._save(trainer, [*waiting, *self._due_by_epoch(trainer, at_epoch_end=False)])

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pending_validation = None
        self._save(trainer, self._due_by_epoch(trainer, at_epoch_end=True))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.main.save_last = True
        self._save(trainer, [self.main], also_last=True)

    def save_stopped(self, trainer: Trainer) -> None:
        """Save a stopped run so that it can resume, even if its entries ask for weights only. Call it on all ranks."""
        if self.saved_step is not None:
            self.main.save_last = True
            self._save(trainer, [] if self.main.settings.save_weights_only else [self.main], is_stopped=True)

    def paths_after_failure(self, step: int, has_diverged: bool) -> list[Path]:
        """Return the paths that a failed run saves to. A diverged model does not overwrite last.ckpt."""
        own = self.main.directory / f"stopped-at-step={step}.ckpt"
        if has_diverged:
            return [own]
        is_named = any(series.settings.save_on_exception for series in self.series)
        return [own, self.main.last_path] if is_named else [self.main.last_path]

    def how_to_resume(self, trainer: Trainer) -> str:
        is_unchanged = trainer.ckpt_path and not self.directories.has_saved
        if is_unchanged or (self.resume_directory and self.resume_directory.resolve() == self.main.directory):
            return "To resume, run the same command again."
        return f"To resume, run the same command with:\n  --auto-resume-ckpt-dir {shlex.quote(str(self.directory))}"

    def teardown(self, *_: object, **__: object) -> None:
        self.directories.release()

    on_exception = teardown

    def _due_by_epoch(self, trainer: Trainer, at_epoch_end: bool) -> list[Series]:
        return [
            series
            for series in self.series
            if (epochs := series.settings.epoch_interval)
            and (trainer.current_epoch + 1) % epochs == 0
            and _saves_at_epoch_end(series.settings, trainer) == at_epoch_end
        ]

    def _save(self, trainer: Trainer, due: list[Series], also_last: bool = False, is_stopped: bool = False) -> None:
        """Save this step for the series that are due. Call it on all ranks; only rank 0's `due` counts."""
        step = trainer.global_step
        if step == self._first_step:
            return
        if step != self._written_step:
            self._written, self._written_step = {}, step
        named = self._rank(trainer, due) if trainer.is_global_zero else {}
        targets = self._written | named
        for series in self.series if also_last else due:
            if series.save_last:
                targets[series.last_path] = series.settings.save_weights_only
        if step == self._decay_start:
            targets[self._decay_path] = False
        if is_stopped:
            targets[self.main.last_path] = False

        # One full and one weights-only file are written, unless they exist. The other paths are links to them.
        existing = {kind: path for path, kind in self._written.items() if targets[path] == kind}
        sources = {kind: path for path, kind in reversed(targets.items())} | existing
        # They are rewritten if this step's validation has changed the run's best step, or how it would resume.
        is_finite = math.isfinite(trainer.callback_metrics.get("validation/loss", 0))
        outcome = repr([is_finite, self._pending_validation is None, *(one.state_dict() for one in self._stoppers)])
        if named or outcome != self._written_outcome:
            existing = {}
        to_write = trainer.strategy.broadcast({kind: sources[kind] for kind in sorted(sources.keys() - existing)})

        self.is_saving = True
        for weights_only, path in to_write.items():
            trainer.save_checkpoint(path, weights_only=weights_only)
        if False in to_write:
            self.saved_step = step
        if trainer.is_global_zero and (to_write or targets != self._written):
            for path, kind in targets.items():
                if path != sources[kind] and (kind in to_write or self._written.get(path) != kind):
                    storage.duplicate(sources[kind], path)
            self._written, self._written_outcome = targets, outcome
            self._after_save(trainer, due)
        self.is_saving = False

    def _rank(self, trainer: Trainer, due: list[Series]) -> _Targets:
        """Return the paths under which the due series keep this step."""
        step, is_validated = trainer.global_step, self._validated_step == trainer.global_step
        metrics = trainer.callback_metrics | {"epoch": torch.tensor(self._epoch), "step": torch.tensor(step)}
        named: _Targets = {}
        for series in due:
            if series.ranked_step == step or series.save_top_k == 0:
                continue
            monitor, path = series.monitor or "step", None
            series.awaits_validation = monitor not in metrics or (series.ranks_by_validation and not is_validated)
            if not series.awaits_validation:
                series.ranked_step = step
                if 0 < series.save_top_k <= len(series.kept):
                    self.directories.drop_damaged(series)
                path = series.admit(float(metrics[monitor]), metrics, taken=named)
                if series.settings.verbose:
                    outcome = f"saved as {path}" if path else f"not among the best {series.save_top_k}"
                    log.info(f"Step {step:,}, with {monitor} {series.current_score:.5g}, is {outcome}.")
            elif is_validated and series.settings.epoch_interval:
                raise UserError(
                    f"ModelCheckpoint has the monitor {monitor!r}, which is never logged. "
                    f"Choose one of {', '.join(sorted(metrics))}."
                )
            if path:
                named[path] = series.settings.save_weights_only
            elif series is self.main:  # A crash must not lose every step since the best one.
                series.save_last = True
        return named

    def _after_save(self, trainer: Trainer, due: list[Series]) -> None:
        """Delete the checkpoints that this step has pushed out of the rankings, and tell the loggers."""
        self.directories.record_saved(self._written)
        for series in due:
            for name in series.surplus:
                del series.kept[name]
                is_shared = any(other.dirpath == series.dirpath and name in other.kept for other in self.series)
                if not is_shared and series.directory / name not in self._written:
                    storage.remove(series.directory / name)
            for logger in trainer.loggers:
                logger.after_save_checkpoint(cast(ModelCheckpoint, series))


def _early_stopping_entries(
    stoppers: list[EarlyStopping], entries: list[SaveSettings], main: SaveSettings
) -> list[SaveSettings]:
    """Add an entry that keeps early stopping's best step, unless one already ranks every validation by its metric."""
    if not stoppers:
        return []
    monitor, mode, weights_only = stoppers[0].monitor, stoppers[0].mode, main.save_weights_only
    for entry in entries:
        ranks_every_validation = entry.epoch_interval == 1 and not entry.save_on_train_epoch_end
        if (entry.monitor, entry.mode) == (monitor, mode) and entry.save_top_k and ranks_every_validation:
            return []
    return [SaveSettings(main.dirpath, "best-{epoch}-{step}", monitor, mode, save_weights_only=weights_only)]


def _saves_at_epoch_end(settings: SaveSettings, trainer: Trainer) -> bool:
    """Return whether `every_n_epochs` saves at the end of the epoch, rather than after each validation."""
    if not RWKVModule.of(trainer.lightning_module).run.validates:
        return True
    if settings.save_on_train_epoch_end is not None:
        return settings.save_on_train_epoch_end
    return trainer.check_val_every_n_epoch == 1 and InfctxTrainer.of(trainer).validation_interval == 1.0


def _default_dirpath(trainer: Trainer) -> Path:
    """Return Lightning's default for `dirpath`."""
    if not (logger := trainer.logger):
        return Path(trainer.default_root_dir, "checkpoints")
    root = str(logger.save_dir or trainer.default_root_dir)
    if "://" in root:
        raise UserError(
            f"Checkpoints cannot go beside the logs in {root!r}. Set {DIRPATH_KEY} to a local or mounted directory."
        )
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return Path(root, str(logger.name), version, "checkpoints")
