"""One progress bar for the whole run, in optimizer steps, or the losses as plain lines."""

import math
import sys
import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from infctx.training.module import RWKVModule

_FORMAT = "{desc} {n_fmt}/{total_fmt} |{bar}| {elapsed}, {remaining} left{postfix}"
_ENDLESS_FORMAT = "{desc} {n_fmt} | {elapsed}{postfix}"
_SECONDS_BETWEEN_LOG_LINES = 10


class StepProgressBar(ProgressBar):
    """Shows the loss, the learning rate, the speed and the time left. Without a terminal it prints occasional lines."""

    def __init__(self) -> None:
        super().__init__()
        self.is_enabled = True
        self._training: tqdm | None = None
        self._validation: tqdm | None = None
        self._validation_line = _ValidationLine()

    def enable(self) -> None:
        self.is_enabled = True

    def disable(self) -> None:
        self.is_enabled = False

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        tqdm.write(sep.join(map(str, args)), file=sys.stdout)
        sys.stdout.flush()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._training is None and self.is_enabled:
            self._training = _bar(
                "Step", RWKVModule.of(pl_module).run.total_steps, initial=trainer.global_step, leave=True
            )

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._training is not None:
            self._training.set_postfix_str(_step_summary(trainer), refresh=False)
            self._training.update()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.is_enabled and sys.stdout.isatty():
            batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
            self._validation = _bar("Validation", int(sum(batches)), initial=0, leave=False)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if self._validation is not None:
            self._validation.update()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._validation is not None:
            self._validation.close()
        if self.is_enabled and trainer.state.fn == "fit":
            self.print(self._validation_line(trainer))

    def on_train_end(self, *_: Any, **__: Any) -> None:
        for bar in (self._validation, self._training):
            if bar is not None:
                bar.close()
        self._validation = self._training = None

    def on_exception(self, *_: Any, **__: Any) -> None:
        self.on_train_end()


class LossLines(Callback):
    """Prints the losses where there is no `StepProgressBar`: of the first and last step, and now and then between."""

    def __init__(self) -> None:
        self._printed_at = -math.inf
        self._unprinted: str | None = None
        self._validation_line = _ValidationLine()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object, **__: object) -> None:
        total_steps = RWKVModule.of(pl_module).run.total_steps
        total = "" if total_steps is None else f"/{total_steps}"
        self._unprinted = f"Step {trainer.global_step}{total}: {_step_summary(trainer)}"
        if time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_LOG_LINES:
            self._print_step(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._print_step(trainer)
            _print_line(trainer, self._validation_line(trainer))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._print_step(trainer)

    def _print_step(self, trainer: Trainer) -> None:
        if self._unprinted:
            _print_line(trainer, self._unprinted)
            self._printed_at, self._unprinted = time.monotonic(), None


def _print_line(trainer: Trainer, line: str) -> None:
    if trainer.is_global_zero:
        tqdm.write(line, file=sys.stdout)  # Above the bar, if the config has another.
        sys.stdout.flush()


def _step_summary(trainer: Trainer) -> str:
    logged = trainer.callback_metrics
    return (
        f"loss {logged['train/loss']:.3f}{_accuracy(trainer, 'train')}, lr {logged['trainer/learning_rate']:.2e}, "
        f"{1000 * logged['perf/cluster/kTokens_per_sec_step']:,.0f} tok/s"
    )


class _ValidationLine:
    def __init__(self) -> None:
        self._before_training = math.inf

    def __call__(self, trainer: Trainer) -> str:
        when = "before training" if trainer.sanity_checking else f"after step {trainer.global_step:,}"
        loss = round(float(trainer.callback_metrics["validation/loss"]), 4)
        if trainer.sanity_checking and trainer.num_sanity_val_steps == math.inf:  # A part would not be comparable.
            self._before_training = loss
        verdict = " (worse than before training)" if loss > self._before_training else ""
        return f"Validation loss {when}: {loss:.4f}{verdict}{_accuracy(trainer, 'validation')}"


def _accuracy(trainer: Trainer, stage: str) -> str:
    """Only preference tuning has one."""
    accuracy = trainer.callback_metrics.get(f"{stage}/accuracy")
    return "" if accuracy is None else f", accuracy {accuracy:.1%}"


class _LineBar(tqdm):
    """A bar for log files and notebook cells, where a carriage return does not redraw."""

    @staticmethod
    def status_printer(file: Any) -> Any:
        last_line = ""

        def print_if_new(line: str) -> None:
            nonlocal last_line
            if line and line != last_line:
                print(line, file=file, flush=True)
                last_line = line

        return print_if_new

    def clear(self, nolock: bool = False) -> None:
        pass


def _bar(name: str, total: int | None, initial: int, leave: bool) -> tqdm:
    bar_format = _ENDLESS_FORMAT if total is None else _FORMAT
    settings = {"desc": name, "total": total, "initial": initial, "leave": leave, "file": sys.stdout, "miniters": 1}
    if sys.stdout.isatty():
        return tqdm(**settings, bar_format=bar_format, dynamic_ncols=True, smoothing=0.05)
    return _LineBar(**settings, bar_format=bar_format.replace("{bar}|", ""), mininterval=_SECONDS_BETWEEN_LOG_LINES)
