"""Which checkpoint a command resumes from, and whether it belongs to this config."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infctx.errors import UserError
from infctx.training.checkpoint import resume
from infctx.training.checkpoint.listing import list_checkpoints
from infctx.training.checkpoint.series import LAST_NAME
from infctx.weights.integrity import DamagedFileError
from infctx.weights.read import find_file, read_checkpoint

if TYPE_CHECKING:
    from infctx.training.datamodule import RWKVDataModule
    from infctx.training.module import RWKVModule
    from infctx.training.trainer import InfctxTrainer

log = logging.getLogger(__name__)


class Resumption:
    """Its checks run before Lightning starts, so a run that is refused has written nothing."""

    def __init__(self, trainer: "InfctxTrainer", module: "RWKVModule", datamodule: "RWKVDataModule") -> None:
        self._trainer, self._module, self._datamodule = trainer, module, datamodule
        datamodule.trainer = trainer  # Lightning would attach it only after the checks.
        self.path: Path | None = None
        self._trained: tuple[resume.RunRecord, int] | None = None

    def choose(self, ckpt_path: str | None, auto_resume: str | bool | None, second_last: bool) -> None:
        """A checkpoint that auto-resume finds is later than a `ckpt_path` that the run began with."""
        setting = str(auto_resume or False)
        # A trial of a few steps would find nothing left to train.
        if setting.lower() != "false" and not self._trainer.is_trial:
            is_own = setting.lower() in ("auto", "true")
            directory = self._own_directory("--auto-resume-ckpt-dir auto") if is_own else Path(setting).expanduser()
            self._trainer.resume_directory = directory
            self.path, damaged = find_checkpoint(directory, second_last)
            if keeper := self._trainer.checkpoint_keeper:
                keeper.directories.passed_over = damaged
            if self.path is None:
                log.info(f"There is no checkpoint in {directory} yet.")
        if self.path is None and ckpt_path:
            self.path = find_file(self._own_directory("ckpt_path: last") if ckpt_path == "last" else ckpt_path)

    def open(self, trains: bool) -> dict[str, Any]:
        """Return the chosen checkpoint, once it is known to fit the model."""
        assert self.path is not None
        checkpoint = read_checkpoint(self.path)
        saved = resume.RunRecord.saved_in(checkpoint)
        self._module.check_checkpoint(checkpoint, self.path)
        if trains:
            resume.require_optimizer_state(checkpoint, self.path)
            self._trained = saved, checkpoint["global_step"]
        if trains or saved.tuning:
            resume.check_same_start(saved, self._module.base, self._module.start_fingerprint(), self.path)
        self._datamodule.resume_on(saved.data_fingerprint, trains=trains)
        return checkpoint

    def check_data(self) -> None:
        """Call this once the data is loaded."""
        if self._trained is None:
            return
        (saved, step), trainer, datamodule = self._trained, self._trainer, self._datamodule
        rows, streams = datamodule.rows_per_epoch, datamodule.options.streaming
        samples = resume.SampleOrder(
            datamodule.data.fingerprint, None if streams else rows, trainer.samples_per_step, datamodule.shuffles
        )
        resume.check_same_samples(saved, samples, step, trainer.total_steps(rows), self.path)

    def _own_directory(self, needed_by: str) -> Path:
        keeper = self._trainer.checkpoint_keeper
        if keeper is None or keeper.folder is None:
            raise UserError(
                f"{needed_by} needs a checkpoint folder. Set run_name, or trainer.callbacks.init_args.dirpath."
            )
        return Path(keeper.folder)


def find_checkpoint(directory: Path, second_last: bool = False) -> tuple[Path | None, list[Path]]:
    """Return the whole checkpoint with the highest step, or the next highest, and the damaged ones on the way."""
    if directory.is_file():
        raise UserError(f"--auto-resume-ckpt-dir is {str(directory)!r}, a file. Name its folder, or use --ckpt_path.")
    listing = list_checkpoints(directory)
    steps, damaged = listing.steps, {path: _damage(fault, directory) for path, fault in listing.faults.items()}
    passed_step = max(steps.values(), default=None) if second_last and not damaged else None
    # Where a step has two names, the one that is not last.ckpt wins, as nothing will replace it.
    order = sorted(steps, key=lambda path: (steps[path] == passed_step, -steps[path], path.name == LAST_NAME))
    weights_only = None
    for path in order:
        try:
            if "optimizer_states" not in read_checkpoint(path, tensors=False) and not path.is_dir():
                weights_only = weights_only or path
                continue
            step = read_checkpoint(path)["global_step"]
        except UserError as fault:
            damaged[path] = _damage(fault, directory)
            continue
        for damage in damaged.values():
            log.warning(f"{damage}\nIt is passed over: the newest whole checkpoint is {path.name}, of step {step:,}.")
        return path, list(damaged)
    if damaged:
        raise UserError(
            f"{next(iter(damaged.values()))}\nNo checkpoint in {str(directory)!r} can be resumed. "
            "Restore one from a copy or, to start afresh, move them all out of that folder."
        )
    return weights_only, []  # Opening it tells the user why it will not do.


def _damage(fault: UserError, directory: Path) -> DamagedFileError:
    """Any other fault ends the search: passing over a later release's checkpoint would lose its steps."""
    if not isinstance(fault, DamagedFileError):
        raise UserError(f"{fault}\nOr move it out of {str(directory)!r}, to go on from what else is there.") from fault
    return fault
