"""Saving checkpoints: atomically, at the end of every run, and never over another run's."""

import logging
import os
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import _is_local_file_protocol
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from infctx.errors import UserError
from infctx.training.resume import steps_saved_in
from infctx.weights.read import read_checkpoint
from infctx.weights.write import save_atomically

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
        if _is_local_file_protocol(path):
            save_atomically(checkpoint, Path(path))
        else:
            super().save_checkpoint(checkpoint, path, storage_options)

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if _is_local_file_protocol(path):
            # Not mapped: the optimizer would keep using the pages of a file that the run goes on to replace.
            return read_checkpoint(Path(path), mapped=False)
        return super().load_checkpoint(path, *args, **kwargs)


class CheckpointKeeper(Callback):
    """Does for a run's `ModelCheckpoint` callbacks what they leave undone under manual optimization."""

    def __init__(self, savers: list[ModelCheckpoint]) -> None:
        self.savers = savers
        self._timed_saves: dict[int, float] = {}
        self._epoch = 0

    @property
    def folder(self) -> str | None:
        """Where the final checkpoint goes. Without a `dirpath`, it is not known until the run is set up."""
        return None if self.savers[0].dirpath is None else str(self.savers[0].dirpath)

    @property
    def last_path(self) -> str:
        return _last_path(self.savers[0])

    def check_folders(self, resumed_from: str | Path | None) -> None:
        for saver in self.savers:
            if saver.dirpath is not None and _is_local_file_protocol(saver.dirpath):
                _check_folder(Path(saver.dirpath), resumed_from)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for message in _NEEDLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for saver in self.savers:  # One that follows a logger's save_dir would take a ~ literally.
            saver.dirpath = os.path.expanduser(str(saver.dirpath))
        self.check_folders(trainer.ckpt_path)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for index, saver in enumerate(self.savers):
            self._timed_saves[index] = time.monotonic()
            # Unless told that the file is its own, a saver writes last-v1.ckpt and leaves last.ckpt stale.
            saver.last_model_path = _last_path(saver)
            if trainer.ckpt_path and trainer.is_global_zero and _is_local_file_protocol(str(saver.dirpath)):
                _set_later_steps_aside(Path(str(saver.dirpath)), trainer.global_step)
        trainer.strategy.barrier()
        if self.savers[0].file_exists(self.last_path, trainer):
            _keep_last(self.savers[0])

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._epoch = trainer.current_epoch  # By the end of the run, Lightning has moved on to the next.
        for index, saver in enumerate(self.savers):
            if saver._train_time_interval is not None:
                elapsed = time.monotonic() - self._timed_saves[index]
                if trainer.strategy.broadcast(elapsed >= saver._train_time_interval.total_seconds()):
                    self._save(saver, trainer)
                    self._timed_saves[index] = time.monotonic()
            elif saver._every_n_train_steps and trainer.global_step % saver._every_n_train_steps == 0:
                self._save(saver, trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saver = self.savers[0]
        if not saver.save_last and saver._last_global_step_saved == trainer.global_step:
            _keep_last(saver)
            saver._save_last_checkpoint(trainer, saver._monitor_candidates(trainer))
        _keep_last(saver)
        self._save(saver, trainer)

    def _save(self, saver: ModelCheckpoint, trainer: Trainer) -> None:
        """Save this step, unless that is done: under its own name if it is among the best, and as last.ckpt."""
        if saver._last_global_step_saved == trainer.global_step:
            return
        metrics = saver._monitor_candidates(trainer) | {"epoch": torch.tensor(self._epoch)}
        if saver.monitor is None or saver.monitor in metrics:
            saver._save_topk_checkpoint(trainer, metrics)
        else:  # Before the first validation there is nothing to rank by, and the saver would save nothing at all.
            _keep_last(saver)
        if saver.save_last == "link" and saver._last_global_step_saved != trainer.global_step:
            saver._save_checkpoint(trainer, _last_path(saver))  # A link would lead to an older step.
        else:
            saver._save_last_checkpoint(trainer, metrics)


def _keep_last(saver: ModelCheckpoint) -> None:
    """Once there is a last.ckpt, every later save must renew it, or it would pass for the latest step."""
    saver.save_last = saver.save_last or True


def _set_later_steps_aside(folder: Path, step: int) -> None:
    """A run that goes back to an earlier step must neither replace the later ones nor be taken for them."""
    if later := [path for path, saved in steps_saved_in(folder).items() if saved > step]:
        aside = Path(tempfile.mkdtemp(prefix=f"set-aside-after-step-{step}-", dir=folder))
        for path in later:
            path.rename(aside / path.name)
        log.warning(f"The checkpoints after step {step:,} were moved to {aside}. Delete it if you do not need them.")


def _last_path(saver: ModelCheckpoint) -> str:
    return saver.format_checkpoint_name({}, saver.CHECKPOINT_NAME_LAST)


def _check_folder(folder: Path, resumed_from: str | Path | None) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"Cannot write checkpoints to {str(folder)!r}: {error.strerror}. "
            "Change trainer.callbacks.init_args.dirpath."
        ) from error
    is_resumed_here = resumed_from is not None and folder.resolve() in Path(resumed_from).resolve().parents
    if not is_resumed_here and any(folder.glob("*.ckpt")):
        raise UserError(
            f"{str(folder)!r} holds the checkpoints of an earlier run.\n"
            f"To go on with that run, add --auto-resume-ckpt-dir auto. For a new run, move or delete them, "
            "or set another trainer.callbacks.init_args.dirpath."
        )
