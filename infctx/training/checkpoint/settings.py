"""What one `ModelCheckpoint` entry of a config asks for."""

from dataclasses import dataclass, fields
from datetime import timedelta
from functools import cached_property
from pathlib import Path

from lightning.pytorch.callbacks import ModelCheckpoint

from infctx.config.top_level import REMOTE_ADVICE
from infctx.errors import UserError


@dataclass(frozen=True)
class SaveSettings:
    """The fields are `ModelCheckpoint`'s arguments, with its defaults."""

    dirpath: str | Path | None = None
    filename: str | None = None
    monitor: str | None = None
    mode: str = "min"
    save_top_k: int = 1
    save_last: bool | str | None = None
    save_weights_only: bool = False
    save_on_exception: bool = False
    every_n_train_steps: int | None = None
    train_time_interval: timedelta | None = None
    every_n_epochs: int | None = None
    save_on_train_epoch_end: bool | None = None
    auto_insert_metric_name: bool = True
    enable_version_counter: bool = True
    verbose: bool = False

    def __post_init__(self) -> None:
        if "://" in str(self.dirpath or "").removeprefix("file://"):
            raise UserError(
                f"trainer.callbacks.init_args.dirpath is {self.dirpath!r}, but checkpoints need atomic renames. "
                + REMOTE_ADVICE
            )
        try:
            self.stock.format_checkpoint_name({})
        except (ValueError, KeyError, IndexError) as error:
            raise UserError(
                f"trainer.callbacks.init_args.filename is {self.filename!r}, which cannot be filled in ({error}). "
                "Write it like '{epoch}-{step:06d}-{validation/loss:.2f}'."
            ) from error

    @cached_property
    def stock(self) -> ModelCheckpoint:
        """Lightning's callback, which validates the settings and formats file names. It never runs."""
        arguments = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "dirpath"}
        return ModelCheckpoint(**arguments)

    @property
    def keeps_latest(self) -> bool:
        """Whether checkpoints are ranked by their step, whatever the mode, rather than by a metric."""
        return self.monitor in (None, "step")

    @property
    def epoch_interval(self) -> int:
        """Save every N epochs, or never if 0."""
        return self.stock.every_n_epochs or 0
