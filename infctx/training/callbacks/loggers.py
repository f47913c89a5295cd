"""Start the loggers, make sure that one writes metrics.csv, and record the run's id and settings with them.

A log that cannot be written is an error when a run starts, and only a warning once it trains.
"""

import csv
import itertools
import json
import logging
import os
import secrets
import shlex
import sys
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import partial, wraps
from pathlib import Path
from typing import Any

import yaml
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter
from lightning.pytorch.loggers.logger import DummyLogger

from infctx.config.yaml_text import dump_config
from infctx.errors import UserError, first_line
from infctx.files import atomic_file, require_writable
from infctx.training.lightning_compat import InfctxTrainer, set_wandb_arguments, wandb_arguments

log = logging.getLogger(__name__)

_METHODS = ("log_metrics", "log_hyperparams", "log_graph", "log_text", "after_save_checkpoint", "save", "finalize")
# A call that fails slowly, as on a dead network, is skipped for this many times as long as it took.
_PAUSE_FACTOR = 20
_REMEDY = "Set run_dir, trainer.default_root_dir or the logger's save_dir to a directory that can be written to."
# Not config.yaml: with wandb the file lands in the working directory, where that may be the user's.
_CONFIG_NAME = "resolved-config"
_KEYS_WITH_CREDENTIALS = ("storage_options", "source_dataset_params", "autoTokenizer")
_started_wandb_runs: list[Any] = []


class RunId(Callback):
    """Keeps the run's id in each checkpoint, and writes it to run-id.json beside the logs for `infctx plot`.

    The id has a file of its own so that every column of metrics.csv stays numeric. `starts` identifies, by its time,
    each call of `fit` that led to the current weights. The last one is this call.
    """

    def __init__(self, run_name: str | None, checkpoint_dir: str | None, saved: Mapping[str, Any]) -> None:
        self._run_name, self._checkpoint_dir = run_name, checkpoint_dir
        self._id = saved.get("id") or secrets.token_hex(8)
        self._starts = [*saved.get("starts", []), datetime.now(UTC).isoformat(timespec="microseconds")]

    def state_dict(self) -> dict[str, object]:
        return {"id": self._id, "run_name": self._run_name, "starts": self._starts}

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
        require_writable(directory, "logs", _REMEDY)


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
        if isinstance(logger, CSVLogger) and isinstance(experiment, ExperimentWriter) and "://" not in logger.log_dir:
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


def _save_whole_rows(writer: ExperimentWriter) -> None:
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


class ResolvedConfig(Callback):
    """Saves the settings beside the logs, and gives them to the loggers."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._text = dump_config(settings | {"overwrite_checkpoints": False})  # A rerun must not delete checkpoints.
        self.log_dir: str | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        directory = self.log_dir = InfctxTrainer.of(trainer).log_directory()
        if not trainer.is_global_zero:
            return
        try:
            _save_config(self._text, directory, stage)
        except OSError as error:
            raise UserError(f"Cannot save the run's config in {directory!r}: {error.strerror or error}.") from error
        for logger in trainer.loggers:
            logger.log_hyperparams(_without_nulls(yaml.safe_load(self._text)))


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in settings.items() if value is not None}
    return {key: _without_nulls(value) if isinstance(value, dict) else value for key, value in given.items()}


def _save_config(text: str, directory: str, stage: str) -> None:
    """Write the file. Where runs share a log directory, an earlier file that differs gets the next free number."""
    files, content = get_filesystem(directory), text.encode()
    stem = os.path.join(directory, _CONFIG_NAME)
    if stage != "fit" and files.exists(f"{stem}.yaml"):
        stem += f"-{getattr(stage, 'value', stage)}"
    path = f"{stem}.yaml"
    if files.exists(path):
        if (earlier := files.cat_file(path)) == content:
            return
        kept = next(name for number in itertools.count(1) if not files.exists(name := f"{stem}.{number}.yaml"))
        files.pipe_file(kept, earlier)  # `mv` would read a directory such as run[1] as a pattern.
        log.info(f"The settings differ from those in the earlier {path}, which is kept as {kept}.")
    files.makedirs(directory, exist_ok=True)
    files.pipe_file(path, content)
    log.debug(f"Saved the run's config as {path}")


class WandbRun(Callback):
    """Starts the wandb run, and keeps its id in each checkpoint."""

    def __init__(self, trainer: Trainer, run_name: str | None, saved: Mapping[str, Any]) -> None:
        """`saved` is the state to continue. Lightning calls `load_state_dict` too late, once wandb has started."""
        self._logger = next((logger for logger in trainer.loggers if isinstance(logger, WandbLogger)), None)
        self._run_name, self._resumed_id = run_name, saved.get("id")
        if self._logger:
            _start_wandb(self._logger, run_name, self._resumed_id)

    def state_dict(self) -> dict[str, object]:
        """Return the id. A run that resumes without wandb passes on the one that it found."""
        run_id = self._logger.version if self._logger else self._resumed_id
        return {"id": run_id, "run_name": self._run_name} if run_id else {}


def _start_wandb(logger: WandbLogger, run_name: str | None, resumed_id: str | None) -> None:
    """If wandb refuses the checkpoint's run, start a new one. If it cannot be reached, log offline."""
    arguments = wandb_arguments(logger)
    if run_name and not (arguments["name"] or os.getenv("WANDB_NAME")):
        arguments["name"] = run_name
    is_chosen = any(arguments.get(key) for key in ("id", "fork_from", "resume_from")) or os.getenv("WANDB_RUN_ID")
    if continues := resumed_id and not is_chosen and arguments["resume"] not in ("never", False):
        arguments |= {"id": resumed_id, "resume": arguments["resume"] or "allow"}
        log.info(f"Continuing the wandb run {resumed_id}.")
    while _started_wandb_runs:  # The logger would otherwise write into an earlier call's run.
        _started_wandb_runs.pop().finish()
    if (error := _try_start(logger, arguments)) is None:
        return
    reason = first_line(error)
    if continues and _try_start(logger, arguments | {"id": None, "resume": None}) is None:
        log.warning(f"The wandb run {resumed_id} cannot be continued, so a new one starts. {reason}")
    elif _try_start(logger, arguments | {"mode": "offline"}) is None:
        log.warning(
            f"wandb did not start online, so it logs offline. {reason}\n"
            f"To upload the log later, run: wandb sync {shlex.quote(os.path.dirname(logger.experiment.dir))}"
        )
    else:
        raise UserError(f"wandb cannot start: {reason}\nFix the WandbLogger in trainer.logger, or remove it.")


def _try_start(logger: WandbLogger, arguments: dict[str, Any]) -> Exception | None:
    set_wandb_arguments(logger, arguments)
    command_line = sys.argv
    if any(key in argument for argument in command_line for key in _KEYS_WITH_CREDENTIALS):
        sys.argv = command_line[:1]  # wandb records it as it starts.
    try:
        _started_wandb_runs.append(logger.experiment)
    except Exception as error:  # wandb's own classes, and those of the libraries that check its settings.
        return error
    finally:
        sys.argv = command_line
    return None
