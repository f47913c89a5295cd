"""What a checkpoint records of a run, and how a run takes it up again."""

import logging
import random
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from infctx.errors import UserError
from infctx.model.rwkv import RWKV
from infctx.training.schedule_resume import SavedSchedules
from infctx.training.updates import OptimizerState
from infctx.weights.fingerprint import Fingerprint
from infctx.weights.folders import is_checkpoint_folder
from infctx.weights.read import CHECKPOINT_KEY, CHECKPOINT_VERSION, read_checkpoint
from infctx.weights.stored import Stored, Weights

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
    nonfinite_in_a_row: int = 0
    cut_tokens: int = 0
    tuning: dict[str, Any] | None = None
    """Set if the checkpoint holds only what LoRA or state tuning adds to `base_model`."""
    optimizer: str = "AdamW"
    other_inputs: list[str] = field(default_factory=list)
    """The adapter and the state that the run began with, which an export must not replace."""
    schedules: SavedSchedules | None = None
    defaults: dict[str, float] | None = None
    """The optimizer's `Defaults` that the run began with."""
    usage: dict[str, Any] | None = None
    """The tokenizer and the template, as `TokenizerMetadata.to_json` gives them."""
    validation_loss: float | None = None
    """The latest one. If it is not finite, the run has failed."""

    def save_into(self, checkpoint: dict[str, Any], model: RWKV) -> None:
        checkpoint[CHECKPOINT_KEY] = {
            "format_version": CHECKPOINT_VERSION,
            "model": asdict(model.spec),
            "random_state": _random_state(),
            **asdict(self),
        }

    def resume_from(
        self, checkpoint: dict[str, Any], steps_per_epoch: int, total_steps: int | None, base: Fingerprint
    ) -> None:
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
        if self.tuning:  # The model may have moved since.
            saved = saved | {"base_model": self.base_model}
        elif not base.matches(saved["base_fingerprint"]):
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
            "nonfinite_in_a_row",
            "cut_tokens",
        ):
            setattr(self, name, saved.get(name, 0))
        self.validation_loss = saved.get("validation_loss")


def _random_state() -> dict[str, Any]:
    """Training itself draws from the seed and the step alone. These are for a user's callbacks."""
    kind, keys, *rest = np.random.get_state()
    return {"python": random.getstate(), "numpy": (kind, keys.tolist(), *rest), "torch": torch.get_rng_state()}  # type: ignore[attr-defined]


def restore_random_state(checkpoint: dict[str, Any]) -> None:
    if state := checkpoint[CHECKPOINT_KEY].get("random_state"):
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"].clone())


def optimizer_state(checkpoint: dict[str, Any], own_names: list[str], own_optimizer: str) -> OptimizerState:
    """A file's parameters are numbered. Where it does not name them too, they are in the order of `own_names`."""
    saved, optimizer = checkpoint["optimizer_states"][0], checkpoint[CHECKPOINT_KEY].get("optimizer", "AdamW")
    if optimizer != own_optimizer:
        log.warning(f"The checkpoint was trained with {optimizer}, so {own_optimizer} starts without its state.")
        return {}
    names = [name for group in saved.get("param_groups", []) for name in group.get("param_names", [])] or own_names
    states = {
        names[key] if isinstance(key, int) else key: {
            name: Stored.of(value) if isinstance(value, Tensor) and value.dim() else value
            for name, value in state.items()
        }
        for key, state in saved["state"].items()
    }
    if any(states.values()) and (changed := states.keys() ^ set(own_names)):
        log.warning(f"{len(changed)} tensors, such as {min(changed)}, were frozen or thawed since the checkpoint.")
    return states


def check_same_tuning(saved: dict[str, Any], tuning: dict[str, Any] | None, base: Fingerprint, path: object) -> None:
    theirs = saved.get("tuning")
    if bool(theirs) != bool(tuning):
        raise UserError(
            f"The checkpoint {str(path)!r} is {'' if theirs else 'not '}of LoRA or state tuning, and this run is"
            f"{' not' if theirs else ''}. To start from its weights, export it and give that as model.load_model."
        )
    for key, value in (tuning or {}).items():
        if theirs and theirs[key] != value:
            raise UserError(
                f"The checkpoint {str(path)!r} was trained with model.{key} {theirs[key]}, and this run has {value}. "
                "Undo the change, or start a new run from an export of the checkpoint."
            )
    if theirs and not base.matches(saved["base_fingerprint"]):
        raise UserError(
            f"The checkpoint {str(path)!r} holds only what was added to {saved['base_model']}, "
            "and model.load_model is another model. Name the one that the run started from."
        )


def check_same_model(weights: Weights, loaded: dict[str, tuple[int, ...]], path: object) -> None:
    saved = {key: tuple(stored.shape) for key, stored in weights.stored.items()}
    if differing := sorted(key for key in saved.keys() | loaded.keys() if saved.get(key) != loaded.get(key)):
        key = differing[0]
        raise UserError(
            f"The checkpoint {str(path)!r} is of another model than this config's: {key} is "
            f"{saved.get(key, 'absent')} in one and {loaded.get(key, 'absent')} in the other."
        )


def require_optimizer_state(checkpoint: dict[str, Any], path: object) -> None:
    if "optimizer_states" not in checkpoint:
        raise UserError(
            f"The checkpoint {str(path)!r} was saved with save_weights_only, so it lacks the optimizer's state. "
            "To train on from its weights, give it as model.load_model instead of ckpt_path."
        )


def align_loops(checkpoint: dict[str, Any], steps_per_epoch: int) -> None:
    """Derive Lightning's epoch and batch counters from the step count, as the order of the rows is.

    The saved ones depend on the hook that saved them: a run that stopped in mid-epoch counts that epoch as done.
    """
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


def steps_saved_in(folder: Path, resumable: bool = False) -> tuple[dict[Path, int], list[UserError]]:
    """The step of each checkpoint that can be read, and what is wrong with the others."""
    steps, faults = {}, []
    for path in sorted(folder.glob("*.ckpt")):
        try:
            if path.is_dir() and not is_checkpoint_folder(path):
                raise UserError(f"The checkpoint {str(path)!r} is incomplete: it has no file `latest`.")
            checkpoint = read_checkpoint(path, tensors=False)
            if not resumable or path.is_dir() or "optimizer_states" in checkpoint:
                steps[path] = checkpoint["global_step"]
        except UserError as fault:
            faults.append(fault)
    return steps, faults


def find_checkpoint(folder: Path, second_last: bool = False) -> Path | None:
    """The checkpoint in `folder` with the highest step, or the next highest if there is one. None if it holds none."""
    if folder.is_file():
        raise UserError(f"--auto-resume-ckpt-dir is {str(folder)!r}, a file. Name its folder, or use --ckpt_path.")
    saved, faults = steps_saved_in(folder, resumable=True)
    saved = saved or steps_saved_in(folder)[0]  # So that the user hears why they will not do.
    for fault in faults:
        # Passing over it might lose its steps, or a later release's whole run.
        if not (saved and second_last):
            raise UserError(f"{fault}\nOr move it out of {str(folder)!r}, to go on from what else is there.")
        log.warning(f"{fault} It is passed over.")
    # Where a step has two files, the one that is not last.ckpt wins, as nothing will replace it.
    by_step = {step: path for path, step in sorted(saved.items(), key=lambda item: item[0].stem != "last")}
    steps = sorted(by_step)[-2 if second_last and not faults else -1 :]
    return by_step[steps[0]] if steps else None
