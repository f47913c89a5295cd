"""What a run logs, under the names that RWKV-infctx-trainer's dashboards use."""

import math
import time
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.strategies import Strategy

from infctx.bptt.plan import Counts, StepPlan
from infctx.bptt.sweep import LossSums
from infctx.errors import UserError, did_you_mean
from infctx.ops.host_memory import peak_memory
from infctx.training.checkpoint.resume import RunRecord
from infctx.training.flops import TokenFlops, peak_flops


def check_monitors(callbacks: list[Any]) -> None:
    """Lightning looks for a monitored name only when it first wants it, which may be hours into the run."""
    if not all(type(callback).__module__.startswith(("lightning.", "infctx.")) for callback in callbacks):
        return  # A user's own callback may log anything.
    zero, none = torch.zeros(()), Counts(0, 0, 0)
    known = {
        *loss_metrics(LossSums(zero, zero, zero), none),
        *position_metrics(RunRecord(0, 0, 0, None, "", ""), 0, 0, 0),
        *optimizer_metrics(0, 0),
        *ValidationTotals(rows=1, trained=1).metrics(),
        *("step", "epoch"),
    }
    for callback in callbacks:
        name = getattr(callback, "monitor", None)
        if name is not None and name not in known and not name.startswith(("perf/", "lr-")):
            suggestion = did_you_mean(name, known) or " Try step, train/loss or validation/loss."
            raise UserError(f"{type(callback).__name__} has the monitor {name!r}, which is never logged.{suggestion}")


def optimizer_metrics(rate: float, gradient_norm: float) -> dict[str, float]:
    return {"trainer/learning_rate": rate, "train/grad_norm": gradient_norm}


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
    """On all ranks: return the sum of their cards' peak FLOPs per second, or None unless each is known."""
    device = strategy.root_device
    own = peak_flops(_card_name(device), dtype)
    total = float(strategy.reduce(torch.tensor(own or math.nan, device=device), reduce_op="sum"))
    return None if math.isnan(total) else total


def _card_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


class SpeedMeter:
    """Tokens per second: of the last step alone, and since this process began to train, pauses included."""

    def __init__(self, token_flops: TokenFlops, peak: float | None) -> None:
        self._token_flops, self._peak = token_flops, peak
        self._run_start = self._step_start = time.perf_counter()
        self._own_tokens = self._all_tokens = 0

    def start_step(self) -> None:
        self._step_start = time.perf_counter()

    def end_step(self, plan: StepPlan) -> None:
        self._step_end, self._plan = time.perf_counter(), plan
        self._own_tokens += plan.own.tokens
        self._all_tokens += plan.total.tokens

    def metrics(self, rank: int, device: torch.device) -> dict[str, float]:
        metrics = {} if (peak := peak_memory(device)) is None else {"perf/peak_memory_gb": peak / 1e9}
        for name, in_step, in_run in (
            (f"perf/{{}}.gpu.{rank}", self._plan.own.tokens, self._own_tokens),
            ("perf/cluster/{}", self._plan.total.tokens, self._all_tokens),
        ):
            metrics[name.format("kTokens_per_sec_step")] = in_step / 1000 / (self._step_end - self._step_start)
            metrics[name.format("kTokens_per_sec")] = in_run / 1000 / (self._step_end - self._run_start)
            metrics[name.format("kTokens_total")] = in_run / 1000
        if self._peak:
            total = self._plan.total
            flops = self._token_flops.total(total.tokens, total.state_only, total.trained)
            metrics["perf/mfu"] = flops / (self._step_end - self._step_start) / self._peak
        return metrics


@dataclass
class ValidationTotals:
    """Every trained token weighs the same, however the rows fall into batches."""

    weighted_loss: float = 0.0
    data_loss: float = 0.0
    rows: int = 0
    tokens: int = 0
    trained: int = 0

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
        }
