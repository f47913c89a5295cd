"""A log that cannot be written is an error when a run starts, and only a warning once it trains."""

import csv
import logging
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path

from lightning.fabric.loggers.csv_logs import _ExperimentWriter
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, Logger

from infctx.errors import UserError, first_line
from infctx.weights.write import staged_file

log = logging.getLogger(__name__)

_METHODS = ("log_metrics", "log_hyperparams", "log_graph", "log_text", "after_save_checkpoint", "save", "finalize")
# A call that fails slowly, as on a dead network, is left alone for this many times as long as it took.
_PAUSE_FACTOR = 20
_REMEDY = "Set run_dir, trainer.default_root_dir or the logger's save_dir to a folder that can be written to."


def check_log_folders(trainer: Trainer) -> None:
    """Try each local folder that the run will log to, and leave nothing there."""
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        return
    folders = [logger.root_dir or logger.save_dir for logger in trainer.loggers]
    if not (folders and folders[0]):  # The saved config then goes here.
        folders.append(trainer.default_root_dir)
    for folder in (Path(name).expanduser() for name in folders if name and "://" not in name):
        try:
            nearest = next(path for path in (folder, *folder.parents) if path.exists())
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise UserError(f"Cannot write logs to {str(folder)!r}: {error.strerror}. {_REMEDY}") from error


def start_loggers(trainer: Trainer) -> None:
    """Start each logger, and keep its later failures from reaching the run."""
    for logger in trainer.loggers:
        try:
            experiment = getattr(logger, "experiment", None)
        except Exception as error:  # Each tracking service has errors of its own.
            remedy = _REMEDY if isinstance(error, OSError) and error.filename else "Fix or remove it in trainer.logger."
            raise UserError(f"{type(logger).__name__} cannot start: {first_line(error)}\n{remedy}") from error
        if isinstance(logger, CSVLogger) and isinstance(experiment, _ExperimentWriter) and "://" not in logger.log_dir:
            experiment.save = partial(_save_whole_rows, experiment)  # type: ignore[method-assign]
        _Guard(logger).install()


class _Guard:
    def __init__(self, logger: Logger) -> None:
        self._logger = logger
        self._has_warned = False

    def install(self) -> None:
        for name in _METHODS:
            if method := getattr(self._logger, name, None):
                setattr(self._logger, name, self._guarded(method))

    def _guarded(self, method: Callable[..., object]) -> Callable[..., None]:
        paused_until = 0.0

        @wraps(method)
        def call(*args: object, **kwargs: object) -> None:
            nonlocal paused_until
            if (start := time.monotonic()) < paused_until:
                return
            try:
                method(*args, **kwargs)
            except Exception as error:
                paused_until = start + _PAUSE_FACTOR * (time.monotonic() - start)
                self._warn(error)

        return call

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            name = type(self._logger).__name__
            log.warning(f"{name} failed, so its log may have gaps. The run goes on. {first_line(error)}")
        self._has_warned = True


def _save_whole_rows(writer: _ExperimentWriter) -> None:
    """Write the pending rows, or keep them for the next try. On a full disk, Lightning would empty the file."""
    if not writer.metrics:
        return
    path = Path(writer.metrics_file_path).expanduser()
    columns = sorted(set(writer.metrics_keys).union(*writer.metrics))
    if columns == writer.metrics_keys and path.exists():
        size = path.stat().st_size
        try:
            with path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, columns).writerows(writer.metrics)
        except OSError:
            os.truncate(path, size)
            raise
    else:
        with staged_file(path) as staged, staged.open("w", newline="", encoding="utf-8") as file:
            table = csv.DictWriter(file, columns)
            table.writeheader()
            if path.exists():
                with path.open(newline="", encoding="utf-8") as earlier:
                    table.writerows(csv.DictReader(earlier))
            table.writerows(writer.metrics)
    writer.metrics, writer.metrics_keys = [], columns
