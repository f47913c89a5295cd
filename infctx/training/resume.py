"""What a checkpoint records of a run, and how a run takes it up again."""

import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import nn

from infctx.errors import UserError
from infctx.weights.read import CHECKPOINT_KEY, CHECKPOINT_VERSION, read_checkpoint

log = logging.getLogger(__name__)


@dataclass
class RunRecord:
    """With the step count, the seed gives the order of the rows and every random draw."""

    seed: int
    samples_per_step: int
    train_rows: int | None
    """None for a stream, whose position is `samples`."""
    data_fingerprint: str | None
    base_model: str
    base_fingerprint: str
    samples: int = 0
    tokens: int = 0
    rows_without_target: int = 0
    skipped_steps: int = 0

    def save_into(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[CHECKPOINT_KEY] = {"format_version": CHECKPOINT_VERSION, **asdict(self)}

    def resume_from(self, checkpoint: dict[str, Any], steps_per_epoch: int, total_steps: int | None) -> None:
        saved, step = checkpoint[CHECKPOINT_KEY], checkpoint["global_step"]
        changes = []
        if saved["samples_per_step"] != self.samples_per_step:
            changes.append(
                f"The checkpoint was trained with {saved['samples_per_step']:,} samples a step, "
                f"and this run has {self.samples_per_step:,}."
            )
        if (saved["train_rows"], saved["data_fingerprint"]) != (self.train_rows, self.data_fingerprint):
            changes.append("The data has changed since the checkpoint was saved.")
        if changes and total_steps is not None and step >= total_steps:
            raise UserError(
                f"{' '.join(changes)} The run now has {total_steps:,} steps, and the checkpoint is at step {step:,}.\n"
                "Undo the change, lengthen the run, or start a new one with the checkpoint as model.load_model."
            )
        if changes and self.train_rows is None:
            log.warning(f"{' '.join(changes)} The stream goes on after its first {saved['samples']:,} samples.")
        elif changes:
            epoch, position = divmod(step, steps_per_epoch)
            log.warning(
                f"{' '.join(changes)} Step {step + 1:,} now starts {position * self.samples_per_step:,} rows into "
                f"epoch {epoch + 1}, so some rows may be repeated or skipped."
            )
        if saved["base_fingerprint"] != self.base_fingerprint:
            log.warning(
                f"The weights in model.load_model are NOT used: the checkpoint, which began as {saved['base_model']}, "
                "replaces them. To train that model instead, start a new run in another checkpoint folder."
            )
        for name in (
            "seed",
            "base_model",
            "base_fingerprint",
            "samples",
            "tokens",
            "rows_without_target",
            "skipped_steps",
        ):
            setattr(self, name, saved[name])


def check_same_model(checkpoint: dict[str, Any], module: nn.Module, path: object) -> None:
    saved = {key: tuple(tensor.shape) for key, tensor in checkpoint["state_dict"].items()}
    loaded = {key: tuple(tensor.shape) for key, tensor in module.state_dict().items()}
    if differing := sorted(key for key in saved.keys() | loaded.keys() if saved.get(key) != loaded.get(key)):
        key = differing[0]
        raise UserError(
            f"The checkpoint {str(path)!r} is of another model than model.load_model: {key.removeprefix('model.')} is "
            f"{saved.get(key, 'absent')} in one and {loaded.get(key, 'absent')} in the other."
        )


def align_loops(checkpoint: dict[str, Any], steps_per_epoch: int, path: object) -> None:
    """Derive Lightning's epoch and batch counters from the step count, as the order of the rows is.

    The saved ones depend on the hook that saved them: a run that stopped in mid-epoch counts that epoch as done.
    """
    if "optimizer_states" not in checkpoint:
        raise UserError(
            f"The checkpoint {str(path)!r} was saved with save_weights_only, so it lacks the optimizer's state. "
            "To train on from its weights, give it as model.load_model instead of ckpt_path."
        )
    step = checkpoint["global_step"]
    epoch, position = divmod(step, steps_per_epoch)

    def counters(begun: int, finished: int) -> dict[str, int]:
        return {"ready": begun, "started": begun, "processed": finished, "completed": finished}

    epochs = counters(epoch + (position > 0), epoch)
    fit_loop = checkpoint["loops"]["fit_loop"]
    fit_loop["epoch_progress"] = {"total": epochs, "current": epochs}
    fit_loop["epoch_loop.batch_progress"] = {
        "total": counters(step, step),
        "current": counters(position, position),
        "is_last_batch": False,
    }
    no_batches = counters(0, 0)
    fit_loop["epoch_loop.val_loop.batch_progress"] = {
        "total": no_batches,
        "current": no_batches,
        "is_last_batch": False,
    }


def steps_saved_in(folder: Path) -> dict[Path, int]:
    return {path: read_checkpoint(path)["global_step"] for path in sorted(folder.glob("*.ckpt"))}


def find_checkpoint(folder: Path, second_last: bool = False) -> Path | None:
    """The checkpoint in `folder` with the highest step, or the next highest if there is one. None if it holds none."""
    if folder.is_file():
        raise UserError(f"--auto-resume-ckpt-dir is {str(folder)!r}, a file. Name its folder, or use --ckpt_path.")
    # Where a step has two files, the one that is not last.ckpt wins, as nothing will replace it.
    by_step = {
        step: path for path, step in sorted(steps_saved_in(folder).items(), key=lambda item: item[0].stem != "last")
    }
    steps = sorted(by_step)[-2 if second_last else -1 :]
    return by_step[steps[0]] if steps else None
