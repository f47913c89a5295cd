"""One training run is one wandb run, however often it is stopped and resumed."""

import logging
import os
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger

log = logging.getLogger(__name__)


class WandbRun(Callback):
    """Names the wandb run, and keeps its id in each checkpoint."""

    def __init__(self, trainer: Trainer, run_name: str | None) -> None:
        self._logger = next((logger for logger in trainer.loggers if isinstance(logger, WandbLogger)), None)
        self._run_name = run_name
        self._resumed_id: str | None = None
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
        log.info(f"Continuing the wandb run {saved['id']}.")
