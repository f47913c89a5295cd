"""Log a run's metrics, under RWKV-infctx-trainer's names, and end a run if they show that it learns nothing."""

import logging
import math
import time
from collections import Counter, defaultdict

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT

from infctx.bptt.preference import Scores
from infctx.data.store.prepared import PreparedData
from infctx.errors import UserError, did_you_mean
from infctx.ops.host_memory import peak_memory
from infctx.training.datamodule import StepBatch
from infctx.training.flops import peak_flops
from infctx.training.lightning_compat import InfctxTrainer
from infctx.training.module import RWKVModule
from infctx.training.passes import StepReport, ValidationReport
from infctx.training.preference import METRICS, preference_metrics
from infctx.training.run import Run, RunRecord

log = logging.getLogger(__name__)

_ENTRY_LOSS = "validation/entry_loss/"
_ADVICE = "Lower model.lr_init or set trainer.gradient_clip_val, and resume from an earlier checkpoint."
_FP16_ADVICE = "The model may overflow in fp16, whatever the learning rate. Try --trainer.precision=32 first.\n"
_LISTED_ROWS = 64
_VANISHING_NORM = 1e-6
_MOST_FAINT_STEPS = 50
_LEARNED_LOSS = 0.01


class Metrics(Callback):
    """Logs each step and each validation. It comes before the user's callbacks, so that they can read its metrics."""

    def __init__(self) -> None:
        self._peak_flops = math.nan
        """The sum of all GPUs' peaks, or NaN unless each is known."""
        self._start_time = 0.0
        self._tokens: Counter[str] = Counter()
        # Each mean, like KTO's baseline, is taken over the whole validation, so as not to depend on the batches.
        self._totals: defaultdict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()
        self._scores: list[Scores] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        hardware = RWKVModule.of(pl_module).run.hardware
        name = torch.cuda.get_device_name(hardware.device) if hardware.device.type == "cuda" else hardware.device.type
        own_peak = torch.tensor(peak_flops(name, hardware.compute_dtype) or math.nan, device=hardware.device)
        self._peak_flops = float(trainer.strategy.reduce(own_peak, reduce_op="sum"))
        self._start_time = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: object, batch_idx: int
    ) -> None:
        module, report = RWKVModule.of(pl_module), StepReport.in_outputs(outputs)
        record, sums, counts = module.record, report.own_sums, report.plan.own
        if module.options.consolidated_logging or report.plan.topology.sequence_size > 1:
            sums, counts = report.total_sums, report.plan.total
        trained, rows = max(1, counts.trained), max(1, counts.rows)
        metrics = {
            "train/loss": sums.learned.item() / trained,
            "train/data_loss": sums.data.item() / trained,
            "train/learn_tokens": sums.selected.item() / rows,
            "train/data_ctxlen": counts.tokens / rows,
            "global_step": report.step,
            "trainer/global_step": report.step,
            "batchidx": batch_idx,
            "substep": record.samples,
            "global_rank": trainer.global_rank,
            "train/tok": record.tokens,
            "train/skipped_rows": record.rows_without_target,
            "train/cut_tokens": record.cut_tokens,
            "train/skipped_steps": record.skipped_steps,
            "trainer/learning_rate": module.run.schedules.followed.lr_at(report.step),
            "train/grad_norm": report.gradient_norm,
            **self._speed(module.run, report, trainer.global_rank),
        }
        if report.preference:
            metrics |= preference_metrics("train", [report.preference], module.options)
        metrics["train/learn_loss"] = metrics["train/loss"]
        with trainer.precision_plugin.train_step_context():  # A run in fp64 logs in fp64.
            module.log_dict({name: float(value) for name, value in metrics.items()}, batch_size=1)
        InfctxTrainer.of(trainer).epoch_loop.set_logged_step(report.step)

    def _speed(self, run: Run, report: StepReport, rank: int) -> dict[str, float]:
        """Measure tokens per second, for this step and since this process began to train, pauses included."""
        now, plan, total = time.perf_counter(), report.plan, report.plan.total
        seconds, own_tokens = now - report.start_time, plan.own.tokens // plan.topology.sequence_size
        metrics = {} if (peak := peak_memory(run.hardware.device)) is None else {"perf/peak_memory_gb": peak / 1e9}
        for name, tokens in ((f"perf/{{}}.gpu.{rank}", own_tokens), ("perf/cluster/{}", total.tokens)):
            self._tokens[name] += tokens
            metrics[name.format("kTokens_per_sec_step")] = tokens / 1000 / seconds
            metrics[name.format("kTokens_per_sec")] = self._tokens[name] / 1000 / (now - self._start_time)
            metrics[name.format("kTokens_total")] = self._tokens[name] / 1000
        if not math.isnan(self._peak_flops):
            flops = run.start.token_flops.total(total.tokens, total.state_only, total.trained)
            metrics["perf/mfu"] = flops / seconds / self._peak_flops
        return metrics

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._totals, self._counts, self._scores = defaultdict(float), Counter(), []

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, *_: object, **__: object
    ) -> None:
        report, data = ValidationReport.in_outputs(outputs), RWKVModule.of(pl_module).run.data
        sums, counts = report.total_sums, report.plan.total
        self._add("validation/loss", sums.learned.item(), counts.trained)
        self._add("validation/data_loss", sums.data.item(), counts.trained)
        self._add("validation/data_ctxlen", counts.tokens, counts.rows)
        if report.preference:
            self._scores.append(report.preference)
        if isinstance(data, PreparedData) and (entries := data.test_entries):
            for example, loss in zip(report.plan.examples, report.example_losses.tolist(), strict=True):
                name = " ".join(entries[example.row].split())  # A line break would split the log's header.
                self._add(_ENTRY_LOSS + name, loss, int(example.trained.sum()))

    def _add(self, name: str, total: float, count: int) -> None:
        self._totals[name] += total
        self._counts[name] += count

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = RWKVModule.of(pl_module)
        metrics = {name: total / self._counts[name] for name, total in self._totals.items()}
        if self._scores:
            metrics |= preference_metrics("validation", self._scores, module.options)
        if not trainer.sanity_checking:
            module.record.validation_loss = metrics["validation/loss"]
        elif module.run.validates_at_start:
            for logger in trainer.loggers:  # Lightning logs nothing before training, whose first row is step 0.
                logger.log_metrics(metrics | {"epoch": 0}, step=-1)
        # The totals are the same on all ranks already; `sync_dist` only keeps Lightning from advising it.
        pl_module.log_dict(metrics, sync_dist=True)


def check_monitors(callbacks: list[Callback], tunes_preferences: bool = False) -> None:
    """Refuse a monitor that is never logged. Lightning would notice only when it needs it, which may take hours."""
    if not all(type(callback).__module__.startswith(("lightning.", "infctx.")) for callback in callbacks):
        return  # A user's own callback may log anything.
    of_both_stages = ("loss", "data_loss", "data_ctxlen", *(METRICS if tunes_preferences else ()))
    of_training = ("learn_loss", "learn_tokens", "tok", "skipped_rows", "cut_tokens", "skipped_steps", "grad_norm")
    known = {"step", "epoch", "global_step", "batchidx", "substep", "global_rank"}
    known |= {"trainer/global_step", "trainer/learning_rate", *(f"train/{name}" for name in of_training)}
    known |= {f"{stage}/{name}" for stage in ("train", "validation") for name in of_both_stages}
    for callback in callbacks:
        name = getattr(callback, "monitor", None)
        if name is not None and name not in known and not name.startswith(("perf/", "lr-", _ENTRY_LOSS)):
            suggestion = did_you_mean(name, known) or " Try step, train/loss or validation/loss."
            raise UserError(f"{type(callback).__name__} has the monitor {name!r}, which is never logged.{suggestion}")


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
