"""Start the loggers, make sure that one writes metrics.csv, and record the run's id and settings with them.

A log that cannot be written is an error when a run starts, and only a warning once it trains.
"""

import csv
import json
import logging
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import partial, wraps
from pathlib import Path
from typing import Any

from lightning.fabric.loggers.csv_logs import _ExperimentWriter
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger

from infctx.errors import UserError, first_line
from infctx.files import atomic_file
from infctx.training.lightning_compat import InfctxTrainer

log = logging.getLogger(__name__)

_METHODS = ("log_metrics", "log_hyperparams", "log_graph", "log_text", "after_save_checkpoint", "save", "finalize")
# A call that fails slowly, as on a dead network, is skipped for this many times as long as it took.
_PAUSE_FACTOR = 20
_REMEDY = "Set run_dir, trainer.default_root_dir or the logger's save_dir to a directory that can be written to."


class RunId(Callback):
    """Keeps the run's id in each checkpoint, and writes it to run-id.json beside the logs for `infctx plot`.

    The id has a file of its own so that every column of metrics.csv stays numeric. `starts` identifies, by its time,
    each call of `fit` that led to the current weights. The last one is this call.
    """

    def __init__(self, run_name: str | None, checkpoint_dir: str | None) -> None:
        self._run_name, self._checkpoint_dir = run_name, checkpoint_dir
        self._id = secrets.token_hex(8)
        self._starts = [datetime.now(UTC).isoformat(timespec="microseconds")]

    def state_dict(self) -> dict[str, object]:
        return {"id": self._id, "run_name": self._run_name, "starts": self._starts}

    def continue_from(self, callback_states: Mapping[str, Any]) -> None:
        """Take over the checkpoint's id. Under another run_name this run is a branch, and keeps its own."""
        saved = callback_states.get(self.state_key)
        if saved and saved["run_name"] == self._run_name:
            self._id, self._starts = saved["id"], [*saved["starts"], self._starts[-1]]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        record = self.state_dict() | {"resumed_at": trainer.global_step, "checkpoint_dir": self._checkpoint_dir}
        for logger in trainer.loggers:
            if isinstance(logger, CSVLogger | TensorBoardLogger):
                path = os.path.join(logger.log_dir, "run-id.json")
                try:
                    get_filesystem(path).pipe_file(path, json.dumps(record, indent=2).encode())
                except OSError as error:
                    log.warning(f"Cannot write {path!r}, so `infctx plot` will need --join. {first_line(error)}")


def check_log_directories(trainer: InfctxTrainer) -> None:
    """Check that each local log directory can be written to, without creating it."""
    if trainer.fast_dev_run:
        return
    names = [logger.root_dir or logger.save_dir for logger in trainer.loggers]
    if not (names and names[0]) or _lacks_csv_logger(trainer):  # The saved config or metrics.csv then goes here.
        names.append(trainer.default_root_dir)
    for directory in (Path(name).expanduser() for name in names if name and "://" not in name):
        try:
            nearest = next(path for path in (directory, *directory.parents) if path.exists())
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise UserError(f"Cannot write logs to {str(directory)!r}: {error.strerror}. {_REMEDY}") from error


def start_loggers(trainer: Trainer) -> None:
    """Add a CSVLogger if there are only other loggers, start them all, and turn their later failures into warnings."""
    loggers = list(trainer.loggers)
    if _lacks_csv_logger(trainer):
        added = CSVLogger(trainer.default_root_dir)
        trainer.loggers = [*loggers, added]  # The first logger decides where the saved config and checkpoints go.
        loggers.insert(0, added)  # It warns unless its directory is empty when it starts.
        # A logger takes the next free version_N when first asked. Ask now, so that TensorBoard takes the same one.
        _ = [logger.log_dir for logger in loggers]
    for logger in loggers:
        try:
            experiment = getattr(logger, "experiment", None)
        except Exception as error:  # Each tracking service has errors of its own.
            remedy = _REMEDY if isinstance(error, OSError) and error.filename else "Fix or remove it in trainer.logger."
            raise UserError(f"{type(logger).__name__} cannot start: {first_line(error)}\n{remedy}") from error
        if isinstance(logger, CSVLogger) and isinstance(experiment, _ExperimentWriter) and "://" not in logger.log_dir:
            experiment.save = partial(_save_whole_rows, experiment)  # type: ignore[method-assign]
        _tolerate_failures(logger)


def _lacks_csv_logger(trainer: Trainer) -> bool:
    """`logger: false` and barebones leave no logger, and fast_dev_run leaves a dummy. Those runs log nothing."""
    return bool(trainer.loggers) and not any(isinstance(one, CSVLogger | DummyLogger) for one in trainer.loggers)


def _tolerate_failures(logger: Logger) -> None:
    """Wrap the logger's methods so that a failure gives one warning and does not end the run."""
    name, has_warned = type(logger).__name__, False

    def guarded(method: Callable[..., object]) -> Callable[..., None]:
        paused_until = 0.0

        @wraps(method)
        def call(*args: object, **kwargs: object) -> None:
            nonlocal paused_until, has_warned
            if (start := time.monotonic()) < paused_until:
                return
            try:
                method(*args, **kwargs)
            except Exception as error:
                paused_until = start + _PAUSE_FACTOR * (time.monotonic() - start)
                if not has_warned:
                    log.warning(f"{name} failed, so its log may have gaps. The run continues. {first_line(error)}")
                has_warned = True

        return call

    for method_name in _METHODS:
        if method := getattr(logger, method_name, None):
            setattr(logger, method_name, guarded(method))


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
        with atomic_file(path) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
            table = csv.DictWriter(file, columns)
            table.writeheader()
            if path.exists():
                with path.open(newline="", encoding="utf-8") as earlier:
                    table.writerows(csv.DictReader(earlier))
            table.writerows(writer.metrics)
    writer.metrics, writer.metrics_keys = [], columns
