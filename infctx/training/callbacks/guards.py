"""Count and report skipped rows and steps, and end a run that has stopped learning."""

import logging
import math

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT

from infctx.errors import UserError
from infctx.training.checkpoint.resume import RunRecord
from infctx.training.datamodule import StepBatch
from infctx.training.module import RWKVModule
from infctx.training.reports import StepReport

log = logging.getLogger(__name__)

_ADVICE = "Lower model.lr_init or set trainer.gradient_clip_val, and resume from an earlier checkpoint."
_FP16_ADVICE = "The model may overflow in fp16, whatever the learning rate. Try --trainer.precision=32 first.\n"
_LISTED_ROWS = 64
_VANISHING_NORM = 1e-6
_MOST_FAINT_STEPS = 50
_LEARNED_LOSS = 0.01


class StepGuard(Callback):
    """Counts the rows and steps that were skipped, and ends a run after too many steps that are not finite."""

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: StepBatch, batch_idx: int
    ) -> None:
        module, report = RWKVModule.of(pl_module), StepReport.in_outputs(outputs)
        record, step, loss = module.record, report.step + 1, report.total_sums.data.item()
        if (skipped_rows := report.rows_without_target) and skipped_rows == record.rows_without_target:  # The first.
            log.warning(
                f"Step {step} skips {skipped_rows} of its rows: the length warm-up, the BPTT range or the cutoffs "
                "leave them no trained token. Such rows are counted as train/skipped_rows."
            )
        if math.isfinite(report.gradient_norm):
            record.nonfinite_in_a_row = 0
            return
        record.skipped_steps += 1
        if report.loss_scale is not None and math.isfinite(loss):
            log.warning(
                f"Step {step} overflowed in fp16 at the loss scale {report.loss_scale:g}, "
                f"so it is skipped ({record.skipped_steps:,} so far) and the scale lowered. A few are normal."
            )
            return
        record.nonfinite_in_a_row += 1
        rows = ", ".join(str(sample.row) for sample in batch.samples[:_LISTED_ROWS])
        more = f" and {len(batch.samples) - _LISTED_ROWS:,} more" if len(batch.samples) > _LISTED_ROWS else ""
        fault = "gradient is not finite" if math.isfinite(loss) else f"loss is {loss}"
        log.warning(f"Step {step} is SKIPPED, because its {fault} (training rows {rows}{more}).")
        if record.nonfinite_in_a_row >= module.run.config.trainer.max_nonfinite_steps:
            overflow = _FP16_ADVICE if trainer.precision == "16-mixed" else ""
            raise UserError(
                f"The run stops at step {step}: {record.nonfinite_in_a_row} step(s) in a row had a loss or gradient "
                f"that is not finite (trainer.max_nonfinite_steps). None reached the weights.\n{overflow}{_ADVICE}"
            )


class StateGradientGuard(Callback):
    """Ends a run that tunes only the initial state, if the loss does not depend on that state."""

    _vanishing_steps = 0

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object, **__: object) -> None:
        options = RWKVModule.of(pl_module).options
        if not options.tunes_state or options.uses_lora:
            return
        names = ("grad_norm", "loss" if options.preference_rows else "data_loss")
        norm, loss = (float(trainer.callback_metrics[f"train/{name}"]) for name in names)
        self._vanishing_steps = self._vanishing_steps + 1 if norm < _VANISHING_NORM and loss > _LEARNED_LOSS else 0
        cause = "this model forgets its state before the first trained token. Shorten the prompts, or use model.lora_r."
        if self._vanishing_steps >= _MOST_FAINT_STEPS:
            raise UserError(f"The state has had almost no gradient for {self._vanishing_steps} steps: {cause}")
        if self._vanishing_steps and trainer.global_step == 1:
            log.warning(f"The state's gradient is only {norm:.0e}, so it will HARDLY LEARN: {cause}")


def require_some_update(record: RunRecord, steps: int) -> None:
    if steps and record.skipped_steps == steps:
        raise UserError(f"All {steps:,} step(s) of this run were skipped, so the model has learned nothing.")
    if record.rows_without_target and not record.tokens:
        raise UserError(
            "No row of this run kept a trained token, so the model has learned nothing. "
            "Raise or remove model.ctx_len_cutoffs, the length warm-up or model.bptt_learning_range."
        )


def require_finite_validation(record: RunRecord, precision: str, has_trained: bool) -> None:
    """Fail a run whose last validation loss is not finite. Call it when the run is over and saved."""
    if record.validation_loss is None or math.isfinite(record.validation_loss):
        return
    overflow = _FP16_ADVICE if precision == "16-mixed" else ""
    advice = f"The checkpoints are kept. {_ADVICE}" if has_trained else "Use an earlier checkpoint."
    raise UserError(f"The validation loss is {record.validation_loss}: the model has diverged.\n{overflow}{advice}")
