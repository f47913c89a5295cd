"""One progress bar for the whole run, in optimizer steps."""

import sys
from typing import Any

from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

_FORMAT = "{desc} {n_fmt}/{total_fmt} |{bar}| {elapsed}, {remaining} left{postfix}"
_ENDLESS_FORMAT = "{desc} {n_fmt} | {elapsed}{postfix}"
_SECONDS_BETWEEN_LOG_LINES = 10


class StepProgressBar(ProgressBar):
    """Shows the loss, the rate, tokens per second and the time left. Off a terminal it prints a line now and then."""

    def __init__(self) -> None:
        super().__init__()
        self.is_enabled = True
        self._training: tqdm | None = None
        self._validation: tqdm | None = None

    def enable(self) -> None:
        self.is_enabled = True

    def disable(self) -> None:
        self.is_enabled = False

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        tqdm.write(sep.join(map(str, args)), file=sys.stdout)
        sys.stdout.flush()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._training is None and self.is_enabled:
            self._training = _bar("Step", pl_module.total_steps, initial=trainer.global_step, leave=True)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._training is not None:
            logged = trainer.callback_metrics
            self._training.set_postfix_str(
                f"loss {logged['train/loss']:.3f}, lr {logged['trainer/learning_rate']:.2e}, "
                f"{1000 * logged['perf/cluster/kTokens_per_sec_step']:,.0f} tok/s",
                refresh=False,
            )
            self._training.update()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self.is_enabled and sys.stdout.isatty():
            batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
            self._validation = _bar("Validation", sum(batches), initial=0, leave=False)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if self._validation is not None:
            self._validation.update()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._validation is not None:
            self._validation.close()
        if self.is_enabled and trainer.state.fn == "fit":
            loss = trainer.callback_metrics["validation/loss"]
            self.print(f"Validation loss after step {trainer.global_step:,}: {loss:.4f}")

    def on_train_end(self, *_: Any, **__: Any) -> None:
        for bar in (self._validation, self._training):
            if bar is not None:
                bar.close()
        self._validation = self._training = None

    def on_exception(self, *_: Any, **__: Any) -> None:
        self.on_train_end()


class _LineBar(tqdm):
    """For log files and notebook cells, where a carriage return does not redraw."""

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
