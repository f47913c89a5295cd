"""Adjust the loggers and callbacks under `trainer:` before the parser sees them."""

import logging
from typing import Any

from infctx.config.inherit import as_list, class_name
from infctx.errors import UserError

log = logging.getLogger(__name__)

UNPLACED = "."
"""wandb's default save_dir. A logger that has it is moved into the run folder, if there is one."""

_LOGGERS_THAT_NEED_A_FOLDER = ("CSVLogger", "TensorBoardLogger")
_DROPPED_WANDB_ARGUMENTS = ("magic",)
_CHECKPOINT_CALLBACK = "lightning.pytorch.callbacks.ModelCheckpoint"


def drop_obsolete_logger_arguments(trainer: dict[str, Any]) -> None:
    for logger in as_list(trainer.get("logger")):
        arguments = logger.get("init_args") if isinstance(logger, dict) else None
        for name in _DROPPED_WANDB_ARGUMENTS:
            if isinstance(arguments, dict) and name in arguments:
                del arguments[name]
                log.warning(f"trainer.logger.init_args.{name} has no effect: wandb has dropped it.")


def fit_to_flags(configs: list[dict[str, Any]], flags: list[str]) -> list[str]:
    """Complete the `configs` in place, and return the flags to go with them."""
    if configs and any(flag.startswith("--trainer.callbacks.init_args.") for flag in flags):
        _put_checkpoint_callback_last(configs)
    has_logger = False
    for trainer in (config.get("trainer", {}) for config in configs):
        for callback in as_list(trainer.get("callbacks")):
            _keep_the_latest(callback)
        if logger := trainer.get("logger"):
            if isinstance(logger, list):
                trainer["logger"] = [_with_folder(entry) for entry in logger]
            elif not has_logger:  # A single logger would take over the save_dir of an earlier file's.
                trainer["logger"] = _with_folder(logger)
            has_logger = True
    logger_flags = [flag.partition("=")[0] for flag in flags if flag.startswith("--trainer.logger")]
    if logger_flags and not has_logger and all(".init_args." in flag for flag in logger_flags):
        raise UserError(f"{logger_flags[0]} needs a logger in the config. Add one, or leave the flag out.")
    completed = []
    for flag in flags:
        name, _, value = flag.partition("=")
        completed.append(flag)
        if name == "--trainer.logger" and not has_logger and class_name(value) in _LOGGERS_THAT_NEED_A_FOLDER:
            completed.append(f"--trainer.logger.init_args.save_dir={UNPLACED}")
    return completed


def _keep_the_latest(callback: Any) -> None:
    """Lightning refuses to keep several checkpoints without a measure to rank them by."""
    arguments = callback.get("init_args") if isinstance(callback, dict) else None
    if class_name(callback) != "ModelCheckpoint" or not isinstance(arguments, dict) or arguments.get("monitor"):
        return
    if isinstance(count := arguments.get("save_top_k"), int) and count > 1:
        arguments |= {"monitor": "step", "mode": "max"}


def _with_folder(logger: Any) -> Any:
    if class_name(logger) not in _LOGGERS_THAT_NEED_A_FOLDER:
        return logger
    logger = logger if isinstance(logger, dict) else {"class_path": logger}
    arguments = logger.get("init_args") or {}
    return logger | {"init_args": {"save_dir": UNPLACED} | arguments} if isinstance(arguments, dict) else logger


def _put_checkpoint_callback_last(configs: list[dict[str, Any]]) -> None:
    """Make `--trainer.callbacks.init_args.*` reach the checkpoint callback: jsonargparse gives it to the last one."""
    config = next((config for config in reversed(configs) if "callbacks" in config.get("trainer", {})), configs[-1])
    trainer = config.setdefault("trainer", {})
    callbacks = as_list(trainer.get("callbacks"))

    def saves(callback: Any) -> bool:
        return class_name(callback).endswith("Checkpoint")

    if not any(map(saves, callbacks)):
        callbacks.append({"class_path": _CHECKPOINT_CALLBACK})
    trainer["callbacks"] = sorted(callbacks, key=saves)
