"""One training run is one wandb run, however often it is stopped and resumed."""

import logging
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger

from infctx.errors import UserError, first_line

log = logging.getLogger(__name__)

_KEYS_WITH_CREDENTIALS = ("storage_options", "source_dataset_params", "autoTokenizer")


class WandbRun(Callback):
    """Names the wandb run, and keeps its id in each checkpoint."""

    def __init__(self, trainer: Trainer, run_name: str | None) -> None:
        self._logger = next((logger for logger in trainer.loggers if isinstance(logger, WandbLogger)), None)
        self._run_name = run_name
        self._resumed_id: str | None = None
        self._continues = False
        if self._logger and run_name and not (self._logger._wandb_init["name"] or os.environ.get("WANDB_NAME")):
            self._logger._name = self._logger._wandb_init["name"] = run_name

    def state_dict(self) -> dict[str, Any]:
        """A stretch of the run without wandb passes the id on."""
        run_id = self._logger.version if self._logger else self._resumed_id
        return {"id": run_id, "run_name": self._run_name} if run_id else {}

    def continue_from(self, checkpoint: dict[str, Any]) -> None:
        """Not `load_state_dict`, which Lightning calls only once wandb has started."""
        saved = checkpoint.get("callbacks", {}).get(self.state_key)
        if not saved or saved["run_name"] != self._run_name:  # Under another name it is a branch, with its own curves.
            return
        self._resumed_id = saved["id"]
        if self._logger is None:
            return
        arguments = self._logger._wandb_init
        is_chosen = any(arguments.get(key) for key in ("id", "fork_from", "resume_from")) or os.getenv("WANDB_RUN_ID")
        if is_chosen or arguments["resume"] in ("never", False):
            return
        self._logger._id = arguments["id"] = saved["id"]
        arguments["resume"] = arguments["resume"] or "allow"
        self._continues = True
        log.info(f"Continuing the wandb run {saved['id']}.")

    def start(self) -> None:
        """Start wandb. If it refuses the checkpoint's run, start a new one; if it cannot be reached, log offline."""
        if self._logger is None or (error := _try_start(self._logger)) is None:
            return
        reason = first_line(error)
        if self._continues and _try_start(self._logger, id=None, resume=None) is None:
            log.warning(f"The wandb run {self._resumed_id} cannot be continued, so a new one starts. {reason}")
        elif _try_start(self._logger, mode="offline") is None:
            folder = os.path.dirname(self._logger.experiment.dir)
            log.warning(
                f"wandb did not start online, so it logs offline. {reason}\n"
                f"To upload the log later, run: wandb sync {shlex.quote(folder)}"
            )
        else:
            raise UserError(f"wandb cannot start: {reason}\nFix the WandbLogger in trainer.logger, or remove it.")


def _try_start(logger: WandbLogger, **changes: str | None) -> Exception | None:
    arguments = logger._wandb_init
    logger._wandb_init = arguments | changes
    try:
        with _hiding_credentials():
            _ = logger.experiment
    except Exception as error:  # wandb's own classes, and those of the libraries that check its settings.
        logger._wandb_init = arguments
        return error
    return None


@contextmanager
def _hiding_credentials() -> Iterator[None]:
    """wandb records the command line as it starts, so it must not see one that holds credentials."""
    arguments = sys.argv
    if any(key in argument for argument in arguments for key in _KEYS_WITH_CREDENTIALS):
        sys.argv = arguments[:1]
    try:
        yield
    finally:
        sys.argv = arguments
