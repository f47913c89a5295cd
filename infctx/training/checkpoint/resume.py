"""Open the checkpoint that a run resumes from, and check that the run is still the same."""

import logging
from dataclasses import fields
from pathlib import Path
from typing import Any

from torch import Tensor

from infctx.console import counted
from infctx.errors import Mismatch, UserError, report_mismatch
from infctx.training.distributed.step import OptimizerState
from infctx.training.optimizer import saved_learning_rate
from infctx.training.run import ResumedCheckpoint, Run, RunRecord
from infctx.training.starting_model import StartingModel, Tuning
from infctx.weights.lazy import LazyTensor
from infctx.weights.read import CHECKPOINT_KEY, read_checkpoint, weights_in

log = logging.getLogger(__name__)

_NEW_RUN = "start a new run: set another run_name or dirpath, and no ckpt_path"
_FROM_ITS_WEIGHTS = f"export the checkpoint, give that as model.load_model, and {_NEW_RUN}"
_DATA_REMEDY = f"To resume, put the data and its keys back as they were. To train on the new data, {_FROM_ITS_WEIGHTS}."


def open_checkpoint(path: Path, start: StartingModel, trains: bool) -> ResumedCheckpoint:
    """Read the checkpoint that a run starts from, and make all the checks that need no data."""
    checkpoint = read_checkpoint(path)
    check_same_parameters(checkpoint, start.tuning, path)
    saved = checkpoint[CHECKPOINT_KEY]  # The fields that an earlier format lacks take their defaults.
    record = RunRecord(**{entry.name: saved[entry.name] for entry in fields(RunRecord) if entry.name in saved})
    subject, options = f"The checkpoint {str(path)!r}", start.tuning.options
    if trains and "optimizer_states" not in checkpoint:
        raise UserError(
            f"{subject} was saved with save_weights_only, so it lacks the optimizer's state. "
            "To train from its weights, give it as model.load_model instead of ckpt_path."
        )
    if trains or record.tuning:
        _check_same_start(record, start, subject)
    if trains:
        _check_same_optimizer(checkpoint["optimizer_states"][0], record.optimizer, start, subject)
    if record.objective != options.objective and (trains or options.needs_reference):
        raise UserError(
            f"{subject} was trained with model.objective {record.objective}, and this run has {options.objective}. "
            f"Undo the change. Or, to start from its weights, {_FROM_ITS_WEIGHTS}."
        )
    ids = {key: state for key, state in checkpoint.get("callbacks", {}).items() if key in ("WandbRun", "RunId")}
    learning_rate = saved_learning_rate(checkpoint.get("optimizer_states", []))
    return ResumedCheckpoint(path, checkpoint["global_step"], record, learning_rate, ids)


def _check_same_start(saved: RunRecord, start: StartingModel, subject: str) -> None:
    """Refuse a config whose starting weights are not the run's: the checkpoint would silently replace them."""
    if not start.fingerprint.matches(saved.base_fingerprint):
        relation = "holds only what was added to" if saved.tuning else "began from"
        report_mismatch(
            Mismatch.BASE_MODEL,
            f"{subject} {relation} {saved.base_model}, and model.load_model is another model.",
            f"To resume, set model.load_model to the model that the run began from. To train the other, {_NEW_RUN}.",
        )
    if start.additions_fingerprint and saved.start_fingerprint not in (None, start.additions_fingerprint):
        report_mismatch(
            Mismatch.BASE_MODEL,
            f"{subject} did not begin from this model.load_adapter or model.load_state.",
            f"To resume, set the key back to what it was. To train from the new file, {_NEW_RUN}.",
        )


def _check_same_optimizer(saved: dict[str, Any], theirs: str, start: StartingModel, subject: str) -> None:
    if theirs != (own := start.optimizer_class.__name__):
        is_named = theirs in ("AdamW", "Muon")
        remedy = f"add --model.optimizer={theirs.lower()}" if is_named else f"set model.optimizer back to {theirs}"
        fact = f"{subject} was trained with {theirs}, so {own} would start without its state."
        report_mismatch(Mismatch.OPTIMIZER, fact, f"To resume as if the run had never stopped, {remedy}")
    before = set(_names_in_groups(saved) or saved["state"])  # A sharded checkpoint has no groups.
    now = {name for name, parameter in start.model.named_parameters() if parameter.requires_grad}
    if before and (changed := before ^ now):
        name = min(changed)
        report_mismatch(
            Mismatch.OPTIMIZER,
            f"{subject} was trained with {name} {'frozen' if name in now else 'not frozen'}, unlike this run. "
            f"The optimizer's state would be dropped or missing for {counted(len(changed), 'tensor')}.",
            "To resume the same run, set model.freeze_layers and model.freeze_patterns back to what they were.",
        )


def optimizer_state(saved: dict[str, Any]) -> OptimizerState:
    """Return a saved optimizer's state by parameter name. A file indexes it by number, with the names in the groups."""
    names = _names_in_groups(saved)
    return {
        names[key] if isinstance(key, int) else key: {
            name: LazyTensor.of(value) if isinstance(value, Tensor) and value.dim() else value
            for name, value in state.items()
        }
        for key, state in saved["state"].items()
    }


def _names_in_groups(saved: dict[str, Any]) -> list[str]:
    return [name for group in saved.get("param_groups", []) for name in group["param_names"]]


def check_same_parameters(checkpoint: dict[str, Any], tuning: Tuning, path: object) -> None:
    """Refuse a checkpoint of another fine-tuning method, or with other tensors than this run saves."""
    subject = f"The checkpoint {str(path)!r}"
    theirs, own = checkpoint[CHECKPOINT_KEY].get("tuning") or {}, tuning.record() or {}
    if bool(theirs) != bool(own):
        raise UserError(
            f"{subject} is {'' if theirs else 'not '}of an adapter or state tuning, and this run "
            f"is{' not' if theirs else ''}. To start from its weights, export it and give that as model.load_model."
        )
    for key, value in own.items():
        if (saved := theirs.get(key, 0)) != value:  # Earlier records lack the later methods' keys.
            raise UserError(
                f"{subject} was trained with model.{key} {saved}, and this run has {value}. "
                "Undo the change, or start a new run from an export of the checkpoint."
            )
    shapes = {key: tuple(stored.shape) for key, stored in weights_in(checkpoint, path).stored.items()}
    for key in sorted(shapes | tuning.shapes):
        if shapes.get(key) != tuning.shapes.get(key):
            raise UserError(
                f"{subject} is of another model than this config's: {key} is "
                f"{shapes.get(key, 'absent')} in one and {tuning.shapes.get(key, 'absent')} in the other."
            )


def check_same_reference(run: Run, resumed: ResumedCheckpoint) -> None:
    """Refuse data that the reference model has not scored. That model is gone, so `allow_mismatch` cannot help."""
    if run.config.model.needs_reference and resumed.record.data_fingerprint != run.data.fingerprint:
        raise UserError(
            f"The data has changed since the checkpoint {str(resumed.path)!r} was saved, which holds the reference's "
            f"scores for the old rows only. {_DATA_REMEDY}"
        )


def check_same_samples(run: Run, resumed: ResumedCheckpoint, total_steps: int | None) -> None:
    """Refuse a change that would repeat or skip rows. A stream resumes by sample count, and saved data by step."""
    saved, now, step, path = resumed.record, run.batch, resumed.step, resumed.path
    if (saved.train_rows, saved.data_fingerprint) != (run.train_rows, run.data.fingerprint):
        fact, remedy = f"The data has changed since the checkpoint {str(path)!r} was saved.", _DATA_REMEDY
    elif saved.shuffles not in (None, run.shuffles):
        fact = f"The checkpoint {str(path)!r} was trained on {'shuffled rows' if saved.shuffles else 'rows in order'}."
        remedy = f"To resume in the same order, add --data.dataloader_shuffle_training={str(saved.shuffles).lower()}."
    elif (saved.samples_per_step, saved.tokens_per_step) != (now.samples_per_step, now.tokens_per_step):
        before, after = (
            f"{batch.tokens_per_step:,} tokens" if batch.tokens_per_step else f"{batch.samples_per_step:,} samples"
            for batch in (saved, now)
        )
        fact = f"The checkpoint was trained with {before} a step, and this run has {after}."
        if run.train_rows is None:
            log.info(f"{fact} The stream continues after its first {saved.samples:,} samples.")
            return
        fact += " Some rows would be repeated or skipped."
        flags = f"--trainer.target_batch_size={saved.samples_per_step or -1} --trainer.accumulate_grad_batches=1"
        if saved.tokens_per_step or now.tokens_per_step:
            flags += f" --trainer.target_batch_tokens={saved.tokens_per_step or 'null'}"
        remedy = f"To resume, add {flags}\nTo save memory, lower trainer.microbatch_size."
    else:
        return
    report_mismatch(Mismatch.RESUME_DATA, fact, remedy)
    if total_steps is not None and step >= total_steps:
        raise UserError(
            f"{fact} The run now has {total_steps:,} steps, and the checkpoint is at step {step:,}.\n"
            "Undo the change, lengthen the run, or start a new one with the checkpoint as model.load_model."
        )
