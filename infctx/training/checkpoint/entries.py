"""Take the `ModelCheckpoint` entries out of a config's callbacks, as settings for our own checkpoint callback."""

import logging
import pkgutil
from dataclasses import fields, replace

from jsonargparse import Namespace
from lightning.pytorch.callbacks import ModelCheckpoint

from infctx.config.inherit import as_list
from infctx.config.top_level import RunOptions
from infctx.errors import UserError
from infctx.training.checkpoint.settings import SaveSettings

log = logging.getLogger(__name__)


def keep_every_tier(trainer: Namespace) -> None:
    """For a config that states no `save_top_k`: Lightning's default would delete all of the chosen steps but one."""
    if trainer.checkpoint_tiers or trainer.checkpoint_ratio:
        for entry in as_list(trainer.callbacks):
            if _class_of(entry) is ModelCheckpoint and entry.init_args.monitor in (None, "step"):
                entry.init_args.save_top_k = -1


def take_save_settings(trainer: Namespace, run: RunOptions) -> list[SaveSettings]:
    """Remove the entries from `trainer.callbacks`. A run that has none gets the default, unless saving is off."""
    entries, others = [], []
    for entry in as_list(trainer.callbacks):
        kind = _class_of(entry)
        if kind is ModelCheckpoint:
            entries.append(_settings(entry, run))
        elif not issubclass(kind, ModelCheckpoint):
            others.append(entry)
        elif not trainer.fast_dev_run:
            entries.append(_settings_beside(entry, run))
            others.append(entry)
    trainer.callbacks = others
    is_off = trainer.enable_checkpointing is False or trainer.barebones
    has_tiers = trainer.checkpoint_tiers or trainer.checkpoint_ratio
    if is_off and (entries or has_tiers):
        key = "barebones" if trainer.barebones else "enable_checkpointing"
        wish = "callbacks has a ModelCheckpoint" if entries else "checkpoint_tiers or checkpoint_ratio is set"
        raise UserError(f"trainer.{key} turns checkpoints off, but trainer.{wish}. Remove one of the two.")
    if is_off or trainer.fast_dev_run:
        return []
    default = SaveSettings(_default_directory(run))
    return entries or [replace(default, save_top_k=-1, every_n_epochs=0) if has_tiers else default]


def _class_of(entry: Namespace) -> type:
    found = pkgutil.resolve_name(entry.class_path)
    return found if isinstance(found, type) else object


def _settings(entry: Namespace, run: RunOptions) -> SaveSettings:
    given = entry.get("init_args", Namespace())
    arguments = {field.name: given[field.name] for field in fields(SaveSettings) if field.name in given}
    arguments["dirpath"] = arguments.get("dirpath") or _default_directory(run)
    if not arguments.get("monitor") and arguments.get("save_top_k", 1) > 1:
        arguments |= {"monitor": "step", "mode": "max"}
    settings = SaveSettings(**arguments)
    if (settings.monitor, settings.mode) == ("step", "min") and settings.save_top_k > 0:
        log.info("With the monitor step, the latest checkpoints are kept, although the mode is not max.")
    return settings


def _settings_beside(entry: Namespace, run: RunOptions) -> SaveSettings:
    """A user's subclass runs as Lightning runs it. Our callback writes last.ckpt in its place."""
    settings = _settings(entry, run)
    if settings.train_time_interval is not None:
        raise UserError(
            f"{entry.class_path} would never save: Lightning ignores train_time_interval under manual optimization. "
            "Use every_n_train_steps, or ModelCheckpoint itself."
        )
    for key, value in {"dirpath": settings.dirpath, "save_last": False, "save_on_exception": False}.items():
        if key in entry.get("init_args", Namespace()):
            entry.init_args[key] = value
    return replace(settings, save_top_k=0)


def _default_directory(run: RunOptions) -> str | None:
    return None if run.folder is None else str(run.folder / "checkpoints")
