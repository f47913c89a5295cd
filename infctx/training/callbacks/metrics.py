"""What a run logs, under the names that RWKV-infctx-trainer's dashboards use."""

import math
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.types import STEP_OUTPUT

from infctx.bptt.objective import LossSums
from infctx.bptt.plan import Counts
from infctx.bptt.preference import Scores
from infctx.data.store.prepared import PreparedData
from infctx.errors import UserError, did_you_mean
from infctx.ops.host_memory import peak_memory
from infctx.training.checkpoint.resume import RunRecord
from infctx.training.flops import TokenFlops, peak_flops
from infctx.training.lightning_compat import InfctxTrainer
from infctx.training.module import RWKVModule
from infctx.training.preference import METRICS, preference_metrics
from infctx.training.reports import StepReport, ValidationReport

_ENTRY_LOSS = "validation/entry_loss/"


class Metrics(Callback):
    """Logs each step and each validation. It comes before the user's callbacks, so that they can read its metrics."""

    def __init__(self) -> None:
        self._speed = SpeedMeter()
        self._validation = ValidationTotals()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = RWKVModule.of(pl_module).run
        self._speed = SpeedMeter(run.start.token_flops, cluster_peak(trainer.strategy, run.hardware.compute_dtype))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: object, batch_idx: int
    ) -> None:
        module, report = RWKVModule.of(pl_module), StepReport.in_outputs(outputs)
        sums, counts = report.own_sums, report.plan.own
        if module.options.consolidated_logging or report.plan.topology.sequence_size > 1:
            sums, counts = report.total_sums, report.plan.total
        metrics = (
            loss_metrics(sums, counts)
            | position_metrics(module.record, report.step, batch_idx, trainer.global_rank)
            | self._speed.end_step(report, trainer.global_rank, module.run.hardware.device)
            | optimizer_metrics(module.run.schedules.followed.rate(report.step), report.gradient_norm)
        )
        if report.preference:
            metrics |= preference_metrics("train", [report.preference], module.options)
            metrics["train/learn_loss"] = metrics["train/loss"]
        with trainer.precision_plugin.train_step_context():  # A run in fp64 logs in fp64.
            module.log_dict(metrics, batch_size=1)
        InfctxTrainer.of(trainer).epoch_loop.set_logged_step(report.step)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation = ValidationTotals()

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, *_: object, **__: object
    ) -> None:
        report = ValidationReport.in_outputs(outputs)
        self._validation.add(report.total_sums, report.plan.total)
        if report.preference:
            self._validation.preference.append(report.preference)
        data = RWKVModule.of(pl_module).run.data
        if isinstance(data, PreparedData) and (entries := data.test_entries):
            for example, loss in zip(report.plan.examples, report.example_losses.tolist(), strict=True):
                name = " ".join(entries[example.row].split())  # A line break would split the log's header.
                self._validation.entry_losses[name] += loss
                self._validation.entry_tokens[name] += int(example.trained.sum())

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module, metrics = RWKVModule.of(pl_module), self._validation.metrics()
        if self._validation.preference:  # All at once, so that KTO's baseline does not depend on the batches.
            metrics |= preference_metrics("validation", self._validation.preference, module.options)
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
    zero, none = torch.zeros(()), Counts(0, 0, 0)
    known = {
        *loss_metrics(LossSums(zero, zero, zero), none),
        *position_metrics(RunRecord(0, 0, 0, None, "", ""), 0, 0, 0),
        *optimizer_metrics(0, 0),
        *ValidationTotals(rows=1, trained=1).metrics(),
        *("step", "epoch"),
        *(f"{stage}/{name}" for stage in ("train", "validation") for name in METRICS if tunes_preferences),
    }
    for callback in callbacks:
        name = getattr(callback, "monitor", None)
        if name is not None and name not in known and not name.startswith(("perf/", "lr-", _ENTRY_LOSS)):
            suggestion = did_you_mean(name, known) or " Try step, train/loss or validation/loss."
            raise UserError(f"{type(callback).__name__} has the monitor {name!r}, which is never logged.{suggestion}")


def optimizer_metrics(learning_rate: float, gradient_norm: float) -> dict[str, float]:
    return {"trainer/learning_rate": learning_rate, "train/grad_norm": gradient_norm}


def loss_metrics(sums: LossSums, counts: Counts) -> dict[str, float]:
    trained, rows = max(1, counts.trained), max(1, counts.rows)
    return {
        "train/loss": sums.learned.item() / trained,
        "train/learn_loss": sums.learned.item() / trained,
        "train/data_loss": sums.data.item() / trained,
        "train/learn_tokens": sums.selected.item() / rows,
        "train/data_ctxlen": counts.tokens / rows,
    }


def position_metrics(record: RunRecord, step: int, step_in_epoch: int, rank: int) -> dict[str, float]:
    counters = {
        "global_step": step,
        "trainer/global_step": step,
        "batchidx": step_in_epoch,
        "substep": record.samples,
        "global_rank": rank,
        "train/tok": record.tokens,
        "train/skipped_rows": record.rows_without_target,
        "train/cut_tokens": record.cut_tokens,
        "train/skipped_steps": record.skipped_steps,
    }
    return {name: float(value) for name, value in counters.items()}


def cluster_peak(strategy: Strategy, dtype: torch.dtype) -> float | None:
    """Return the sum of all GPUs' peak FLOPs per second, or None unless each is known. Call it on all ranks."""
    device = strategy.root_device
    own = peak_flops(_card_name(device), dtype)
    total = float(strategy.reduce(torch.tensor(own or math.nan, device=device), reduce_op="sum"))
    return None if math.isnan(total) else total


def _card_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


class SpeedMeter:
    """Measures tokens per second, for the last step and since this process began to train, pauses included."""

    def __init__(self, token_flops: TokenFlops | None = None, peak: float | None = None) -> None:
        self._token_flops, self._peak = token_flops, peak
        self._run_start = time.perf_counter()
        self._own_tokens = self._all_tokens = 0

    def end_step(self, report: StepReport, rank: int, device: torch.device) -> dict[str, float]:
        """Count a finished step, and return its metrics."""
        now, total = time.perf_counter(), report.plan.total
        seconds, own_tokens = now - report.start_time, report.plan.own.tokens // report.plan.topology.sequence_size
        self._own_tokens += own_tokens
        self._all_tokens += total.tokens
        metrics = {} if (peak := peak_memory(device)) is None else {"perf/peak_memory_gb": peak / 1e9}
        for name, in_step, in_run in (
            (f"perf/{{}}.gpu.{rank}", own_tokens, self._own_tokens),
            ("perf/cluster/{}", total.tokens, self._all_tokens),
        ):
            metrics[name.format("kTokens_per_sec_step")] = in_step / 1000 / seconds
            metrics[name.format("kTokens_per_sec")] = in_run / 1000 / (now - self._run_start)
            metrics[name.format("kTokens_total")] = in_run / 1000
        if self._token_flops and self._peak:
            flops = self._token_flops.total(total.tokens, total.state_only, total.trained)
            metrics["perf/mfu"] = flops / seconds / self._peak
        return metrics


@dataclass
class ValidationTotals:
    """The sums over one validation. Every trained token weighs the same, however the rows fall into batches."""

    weighted_loss: float = 0.0
    data_loss: float = 0.0
    rows: int = 0
    tokens: int = 0
    trained: int = 0
    entry_losses: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """The cross-entropy of each datapack entry's rows."""
    entry_tokens: Counter[str] = field(default_factory=Counter)
    preference: list[Scores] = field(default_factory=list)

    def add(self, sums: LossSums, counts: Counts) -> None:
        self.weighted_loss += sums.learned.item()
        self.data_loss += sums.data.item()
        self.rows += counts.rows
        self.tokens += counts.tokens
        self.trained += counts.trained

    def metrics(self) -> dict[str, float]:
        return {
            "validation/loss": self.weighted_loss / self.trained,
            "validation/data_loss": self.data_loss / self.trained,
            "validation/data_ctxlen": self.tokens / self.rows,
            **{f"{_ENTRY_LOSS}{name}": loss / self.entry_tokens[name] for name, loss in self.entry_losses.items()},
        }
