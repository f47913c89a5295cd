"""Each run's record of its settings: one file that needs no other, and that runs as a config."""

import itertools
import logging
import os

import yaml
from jsonargparse import ArgumentParser, Namespace
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, LightningModule, Trainer

from infctx.errors import UserError

log = logging.getLogger(__name__)

# Not config.yaml: with wandb the file lands in the working directory, where that may be the user's.
_NAME = "resolved-config"


class ResolvedConfig(Callback):
    """Saves the settings beside the logs, and gives them to the loggers."""

    def __init__(self, parser: ArgumentParser, settings: Namespace) -> None:
        self._parser, self._settings = parser, settings

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder = os.path.expanduser(trainer.log_dir or trainer.default_root_dir)  # All ranks must ask for log_dir.
        if not trainer.is_global_zero:
            return
        settings = self._settings.clone()
        settings.overwrite_checkpoints = False  # A rerun must not delete checkpoints.
        try:
            _save(self._parser.dump(settings, skip_none=False), folder, stage)
        except OSError as error:
            raise UserError(f"Cannot save the run's config in {folder!r}: {error.strerror or error}.") from error
        for logger in trainer.loggers:
            logger.log_hyperparams(yaml.safe_load(self._parser.dump(settings)))


def _save(text: str, folder: str, stage: str) -> None:
    """Where runs share a log folder, an earlier record that differs gets the next free number."""
    files, content = get_filesystem(folder), text.encode()
    stem = os.path.join(folder, _NAME)
    if stage != "fit" and files.exists(f"{stem}.yaml"):
        stem += f"-{getattr(stage, 'value', stage)}"
    path = f"{stem}.yaml"
    if files.exists(path):
        if (earlier := files.cat_file(path)) == content:
            return
        kept = next(name for number in itertools.count(1) if not files.exists(name := f"{stem}.{number}.yaml"))
        files.pipe_file(kept, earlier)  # `mv` would read a folder such as run[1] as a pattern.
        log.info(f"The settings differ from those in the earlier {path}, which is kept as {kept}.")
    files.makedirs(folder, exist_ok=True)
    files.pipe_file(path, content)
    log.debug(f"Saved the run's config as {path}")
