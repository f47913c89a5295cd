"""One progress bar for the whole run, in optimizer steps, or the same as plain lines."""

import math
import sys
import time

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from infctx.training.module import RWKVModule

_FORMAT = "{desc} {n_fmt}/{total_fmt} |{bar}| {elapsed}, {remaining} left{postfix}"
_ENDLESS_FORMAT = "{desc} {n_fmt} | {elapsed}{postfix}"
_SECONDS_BETWEEN_LINES = 10


class LossLines(Callback):
    """Prints each validation, the first and the last step, and now and then a step between them."""

    is_enabled = True
    _unprinted: str | None = None
    _start_time = _printed_at = -math.inf
    _loss_before_training = math.inf

    def print(self, *args: object, sep: str = " ", **_: object) -> None:
        if self.is_enabled:
            tqdm.write(sep.join(map(str, args)), file=sys.stdout)  # Above any bar.
            sys.stdout.flush()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self.is_enabled &= trainer.is_global_zero

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_time = time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object, **__: object) -> None:
        run, step, elapsed = RWKVModule.of(pl_module).run, trainer.global_step, time.monotonic() - self._start_time
        position, times = f"{step}", f"{tqdm.format_interval(elapsed)} elapsed"
        if total := run.total_steps:
            position += f"/{total}"
            times += f", {tqdm.format_interval(elapsed / (step - run.first_step) * (total - step))} left"
        self._unprinted = f"Step {position}: {_step_summary(trainer)}, {times}"
        if time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_LINES:
            self._print_step()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            return
        when = "before training" if trainer.sanity_checking else f"after step {trainer.global_step:,}"
        loss = round(float(trainer.callback_metrics["validation/loss"]), 4)
        if trainer.sanity_checking and trainer.num_sanity_val_steps == math.inf:  # A part would not be comparable.
            self._loss_before_training = loss
        verdict = " (worse than before training)" if loss > self._loss_before_training else ""
        self._print_step()
        self.print(f"Validation loss {when}: {loss:.4f}{verdict}{_accuracy(trainer, 'validation')}")

    def on_train_end(self, *_: object, **__: object) -> None:
        self._print_step()

    def _print_step(self) -> None:
        if self._unprinted:
            self.print(self._unprinted)
            self._printed_at, self._unprinted = time.monotonic(), None


class StepProgressBar(LossLines, ProgressBar):
    """Draws the steps as a bar in a terminal. A log file or a notebook cell cannot redraw one, and gets the lines."""

    _training: tqdm | None = None
    _validation: tqdm | None = None

    def enable(self) -> None:
        self.is_enabled = True

    def disable(self) -> None:
        self.is_enabled = False

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: object, **__: object) -> None:
        if self._training is None:
            self._training = self._bar("Step", RWKVModule.of(pl_module).run.total_steps, trainer.global_step, True)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object, **__: object) -> None:
        if self._training is None:
            super().on_train_batch_end(trainer, pl_module)
        else:
            self._training.set_postfix_str(_step_summary(trainer), refresh=False)
            self._training.update()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        self._validation = self._bar("Validation", int(sum(batches)), initial=0, leave=False)

    def on_validation_batch_end(self, *_: object, **__: object) -> None:
        if self._validation is not None:
            self._validation.update()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._validation is not None:
            self._validation.close()
        super().on_validation_end(trainer, pl_module)

    def on_train_end(self, *_: object, **__: object) -> None:
        super().on_train_end()
        for bar in (self._validation, self._training):
            if bar is not None:
                bar.close()

    on_exception = on_train_end

    def _bar(self, name: str, total: int | None, initial: int, leave: bool) -> tqdm | None:
        if not (self.is_enabled and sys.stdout.isatty()):
            return None
        bar_format = _ENDLESS_FORMAT if total is None else _FORMAT
        style = {"bar_format": bar_format, "dynamic_ncols": True, "smoothing": 0.05, "miniters": 1}
        return tqdm(desc=name, total=total, initial=initial, leave=leave, file=sys.stdout, **style)


def _step_summary(trainer: Trainer) -> str:
    logged = trainer.callback_metrics
    return (
        f"loss {logged['train/loss']:.3f}{_accuracy(trainer, 'train')}, lr {logged['trainer/learning_rate']:.2e}, "
        f"{1000 * logged['perf/cluster/kTokens_per_sec_step']:,.0f} tok/s"
    )


def _accuracy(trainer: Trainer, stage: str) -> str:
    """Format the accuracy, which only preference tuning has."""
    accuracy = trainer.callback_metrics.get(f"{stage}/accuracy")
    return "" if accuracy is None else f", accuracy {accuracy:.1%}"
