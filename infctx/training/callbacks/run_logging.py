"""Record a run's settings as a config that repeats it, and keep one wandb run however often the run resumes."""

import itertools
import logging
import os
import shlex
import sys
from typing import Any

import yaml
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger

from infctx.config.yaml_text import dump_config
from infctx.errors import UserError, first_line
from infctx.training.lightning_compat import InfctxTrainer, set_wandb_arguments, wandb_arguments

log = logging.getLogger(__name__)

# Not config.yaml: with wandb the file lands in the working directory, where that may be the user's.
_NAME = "resolved-config"
_KEYS_WITH_CREDENTIALS = ("storage_options", "source_dataset_params", "autoTokenizer")
_started_wandb_runs: list[Any] = []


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
            _save(self._text, directory, stage)
        except OSError as error:
            raise UserError(f"Cannot save the run's config in {directory!r}: {error.strerror or error}.") from error
        for logger in trainer.loggers:
            logger.log_hyperparams(_without_nulls(yaml.safe_load(self._text)))


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in settings.items() if value is not None}
    return {key: _without_nulls(value) if isinstance(value, dict) else value for key, value in given.items()}


def _save(text: str, directory: str, stage: str) -> None:
    """Write the file. Where runs share a log directory, an earlier file that differs gets the next free number."""
    files, content = get_filesystem(directory), text.encode()
    stem = os.path.join(directory, _NAME)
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
    """Names the wandb run, and keeps its id in each checkpoint."""

    def __init__(self, trainer: Trainer, run_name: str | None) -> None:
        self._logger = next((logger for logger in trainer.loggers if isinstance(logger, WandbLogger)), None)
        self._run_name = run_name
        self._resumed_id: str | None = None
        self._continues = False
        if self._logger and run_name and not (wandb_arguments(self._logger)["name"] or os.environ.get("WANDB_NAME")):
            set_wandb_arguments(self._logger, wandb_arguments(self._logger) | {"name": run_name})

    def state_dict(self) -> dict[str, object]:
        """Return the id. A run that resumes without wandb passes on the one that it found."""
        run_id = self._logger.version if self._logger else self._resumed_id
        return {"id": run_id, "run_name": self._run_name} if run_id else {}

    def continue_from(self, callback_states: dict[str, Any]) -> None:
        """Take over the checkpoint's wandb run. Lightning calls `load_state_dict` too late, once wandb has started."""
        saved = callback_states.get(self.state_key)
        if not saved or saved["run_name"] != self._run_name:  # Under another name it is a branch, with its own curves.
            return
        self._resumed_id = saved["id"]
        if self._logger is None:
            return
        arguments = wandb_arguments(self._logger)
        is_chosen = any(arguments.get(key) for key in ("id", "fork_from", "resume_from")) or os.getenv("WANDB_RUN_ID")
        if is_chosen or arguments["resume"] in ("never", False):
            return
        set_wandb_arguments(self._logger, arguments | {"id": saved["id"], "resume": arguments["resume"] or "allow"})
        self._continues = True
        log.info(f"Continuing the wandb run {saved['id']}.")

    def start(self) -> None:
        """Start wandb. If it refuses the checkpoint's run, start a new one; if it cannot be reached, log offline."""
        if self._logger is None:
            return
        while _started_wandb_runs:  # The logger would otherwise write into an earlier call's run.
            _started_wandb_runs.pop().finish()
        if (error := _try_start(self._logger)) is None:
            return
        reason = first_line(error)
        if self._continues and _try_start(self._logger, id=None, resume=None) is None:
            log.warning(f"The wandb run {self._resumed_id} cannot be continued, so a new one starts. {reason}")
        elif _try_start(self._logger, mode="offline") is None:
            directory = os.path.dirname(self._logger.experiment.dir)
            log.warning(
                f"wandb did not start online, so it logs offline. {reason}\n"
                f"To upload the log later, run: wandb sync {shlex.quote(directory)}"
            )
        else:
            raise UserError(f"wandb cannot start: {reason}\nFix the WandbLogger in trainer.logger, or remove it.")


def _try_start(logger: WandbLogger, **changes: str | None) -> Exception | None:
    arguments, command_line = wandb_arguments(logger), sys.argv
    set_wandb_arguments(logger, arguments | changes)
    if any(key in argument for argument in command_line for key in _KEYS_WITH_CREDENTIALS):
        sys.argv = command_line[:1]  # wandb records it as it starts.
    try:
        _started_wandb_runs.append(logger.experiment)
    except Exception as error:  # wandb's own classes, and those of the libraries that check its settings.
        set_wandb_arguments(logger, arguments)
        return error
    finally:
        sys.argv = command_line
    return None
