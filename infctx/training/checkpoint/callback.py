"""Saving checkpoints: atomically, at the end of every run, and never over another run's."""

import logging
import os
import time
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import _is_local_file_protocol
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from infctx.errors import UserError
from infctx.training.checkpoint import storage
from infctx.training.checkpoint.directory import (
    BEING_REPLACED,
    bring_back,
    catch_up,
    check_folder,
    claimed,
    is_resumed_in,
    remove_set_aside,
    require_shared,
    set_aside,
    set_later_steps_aside,
)
from infctx.training.checkpoint.save_steps import SaveSteps
from infctx.weights.read import find_file, read_checkpoint
from infctx.weights.write import save_durably, staging_path, writing

log = logging.getLogger(__name__)

_NEEDLESS_WARNINGS = (
    "Using ModelCheckpoint with manual optimization",  # The state after the update is the one that we want.
    "Checkpoint directory .* exists and is not empty",  # That is either a resumed run or an error of our own.
    "The dirpath has changed",  # Changed settings for saving do not affect the training that is resumed.
    r"Be aware that when using `ckpt_path`.*: \[.ModelCheckpoint",
)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning stages a file in the temporary folder, and the move from there is not atomic across file systems."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        staged = staging_path(path := Path(path))
        try:
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                save_durably(checkpoint, staged)
            storage.publish(staged, path)
        finally:
            storage.discard(staged)

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Never through Lightning's own loader, which runs any code that a file names."""
        return read_checkpoint(find_file(path))

    def remove_checkpoint(self, path: str | Path) -> None:
        storage.remove(Path(path))


class CheckpointKeeper(Callback):
    """Does for a run's `ModelCheckpoint` callbacks what they leave undone under manual optimization."""

    def __init__(self, savers: list[ModelCheckpoint], save_steps: SaveSteps) -> None:
        self.savers, self.save_steps = savers, save_steps
        self.main = min(savers, key=lambda saver: (saver.save_weights_only, saver.monitor not in (None, "step")))
        """The one that saves the end of the run: if possible, one that keeps the latest steps for resuming."""
        self.overwrites = False
        """Whether this run replaces the checkpoints that it finds, once it has saved one of its own."""
        self.has_saved = False
        self._timed_saves: dict[int, float] = {}
        self._epoch = self._first_step = self._validated_step = 0
        self._awaiting_validation: set[int] = set()
        self._claims = ExitStack()
        self._replaced: list[Path] = []
        for saver in savers:
            _adjust(saver)

    @property
    def folder(self) -> str | None:
        """Where the final checkpoint goes. Without a `dirpath`, it is not known until the run is set up."""
        return None if self.main.dirpath is None else str(self.main.dirpath)

    @property
    def last_path(self) -> str:
        return _last_path(self.main)

    def is_last_path(self, path: str | Path) -> bool:
        return str(path) in map(_last_path, self.savers)

    def check_folders(self, resumed_from: str | Path | None, base_model: str) -> None:
        for folder in self._folders():
            check_folder(folder, self._is_resumed_here(resumed_from), base_model, self.overwrites)

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        for message in _NEEDLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)
        for saver in self.savers:
            if (saver.monitor, saver.mode) == ("step", "min") and saver.save_top_k > 0:
                log.warning("The checkpoints of the EARLIEST steps are kept. For the latest, set their mode to max.")
            if saver is self.main and self.save_steps and saver.save_top_k == 1:
                log.warning("Only ONE checkpoint is kept. For more, set the callback's save_top_k: -1 keeps all.")
            if saver.save_on_exception and trainer.world_size > 1:
                log.warning("save_on_exception has no effect on several devices: saving needs every rank.")
                saver.save_on_exception = False

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._total_steps = pl_module.total_steps
        self.save_steps.includes(1, self._total_steps)
        for saver in self.savers:  # One that follows a logger's save_dir would take a ~ literally.
            saver.dirpath = os.path.expanduser(str(saver.dirpath))
        for saver in self.savers:
            if saver is not self.main and saver.save_last and _last_path(saver) == self.last_path:
                saver.save_last, self.main.save_last = False, True  # It might put weights alone in its place.
        if trainer.is_global_zero:
            for start in filter(None, (pl_module.options.load_model, pl_module.options.load_state)):
                self.check_folders(trainer.ckpt_path, start)
        for folder in self._folders():
            if trainer.is_global_zero:
                self._claims.enter_context(claimed(folder))
                storage.remove_leftovers(folder)
            if pl_module.is_sharded and trainer.num_nodes > 1:
                require_shared(folder, trainer.strategy)
        if trainer.is_global_zero and self._is_resumed_here(trainer.ckpt_path):
            is_due = bool(self.main.save_last) or pl_module.resumed_step == self._total_steps
            catch_up(Path(self.last_path), Path(trainer.ckpt_path), pl_module.resumed_step, is_due)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_step = trainer.global_step
        for index, saver in enumerate(self.savers):
            self._timed_saves[index] = time.monotonic()
            # Unless told that the file is its own, a saver writes last-v1.ckpt and leaves last.ckpt stale.
            saver.last_model_path = _last_path(saver)
        for folder in self._folders() if trainer.is_global_zero else []:
            if self.overwrites and not self._is_resumed_here(trainer.ckpt_path):
                self._replaced += set_aside(list(folder.glob("*.ckpt")), BEING_REPLACED)
            elif trainer.ckpt_path:
                set_later_steps_aside(folder, trainer.global_step)
        trainer.strategy.barrier()
        # Once there is a last.ckpt, every later save must renew it, or it would pass for the latest step.
        if self.main.file_exists(self.last_path, trainer):
            self.main.save_last = True

    def after_save(self) -> None:
        self.has_saved = True
        while self._replaced:
            remove_set_aside(self._replaced.pop())

    def teardown(self, *_: Any, **__: Any) -> None:
        while self._replaced:
            bring_back(self._replaced.pop())
        self._claims.close()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self.teardown()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._epoch = trainer.current_epoch  # By the end of the run, Lightning has moved on to the next.
        if self.save_steps.includes(trainer.global_step, self._total_steps):
            self._save(self.main, trainer)
        for index, saver in enumerate(self.savers):
            if saver._train_time_interval is not None:
                elapsed = time.monotonic() - self._timed_saves[index]
                if trainer.strategy.broadcast(elapsed >= saver._train_time_interval.total_seconds()):
                    self._save(saver, trainer)
                    self._timed_saves[index] = time.monotonic()
            elif saver._every_n_train_steps and trainer.global_step % saver._every_n_train_steps == 0:
                self._save(saver, trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validated_step = trainer.global_step
        for saver in self.savers:
            if id(saver) in self._awaiting_validation:
                saver._last_global_step_saved = -1
                self._save(saver, trainer)
        self._awaiting_validation.clear()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.save_end(trainer, is_finished=True)

    def save_end(self, trainer: Trainer, is_finished: bool) -> None:
        saver, step = self.main, trainer.global_step
        if step == self._first_step:
            return
        has_last = saver.save_last and saver._last_global_step_saved == step
        saver.save_last = True
        if saver.save_weights_only and not is_finished:
            trainer.save_checkpoint(self.last_path, weights_only=False)
        elif saver._last_global_step_saved != step:
            self._save(saver, trainer)
        elif not has_last:
            saver._save_last_checkpoint(trainer, saver._monitor_candidates(trainer))

    def _save(self, saver: ModelCheckpoint, trainer: Trainer) -> None:
        """Save this step, unless that is done: under its own name if it is among the best, and as last.ckpt."""
        if saver._last_global_step_saved == trainer.global_step:
            return
        metrics = saver._monitor_candidates(trainer) | {"epoch": torch.tensor(self._epoch)}
        is_outdated = str(saver.monitor).startswith("validation/") and self._validated_step != trainer.global_step
        if saver.monitor is None or (saver.monitor in metrics and not is_outdated):
            saver._save_topk_checkpoint(trainer, metrics)
        else:  # There is nothing to rank this step by yet. Lightning would take the last validation's figure.
            self._awaiting_validation.add(id(saver))
            saver._last_global_step_saved = trainer.global_step
            saver.save_last = saver.save_last or saver is self.main
        saver._save_last_checkpoint(trainer, metrics)

    def _folders(self) -> list[Path]:
        paths = dict.fromkeys(str(saver.dirpath) for saver in self.savers if saver.dirpath is not None)
        if remote := [path for path in paths if not _is_local_file_protocol(path)]:
            raise UserError(
                f"Checkpoints cannot go to {remote[0]!r}: they need atomic renames. Set "
                "trainer.callbacks.init_args.dirpath to a local or mounted folder, and copy them from there."
            )
        return list(map(Path, paths))

    def _is_resumed_here(self, checkpoint: str | Path | None) -> bool:
        return any(is_resumed_in(folder, checkpoint) for folder in self._folders())


def _adjust(saver: Any) -> None:
    name = saver._format_checkpoint_name
    # A symbolic link would dangle while its target is replaced. last.ckpt is a hard link in any case.
    saver.save_last = bool(saver.save_last)
    # A name with train/loss in it would make a subfolder, where nothing looks for checkpoints.
    saver._format_checkpoint_name = lambda *args, **kwargs: name(*args, **kwargs).replace("/", "_")
    # Lightning spares the one that a run resumed from, so every interruption would leave one more.
    saver._should_remove_checkpoint = lambda _, old, new: Path(old).parent == Path(new).parent and old != new


def _last_path(saver: ModelCheckpoint) -> str:
    return saver.format_checkpoint_name({}, saver.CHECKPOINT_NAME_LAST)
