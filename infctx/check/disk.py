"""How many checkpoints a run keeps, and whether they fit."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from infctx.training.checkpoint.series import Series
from infctx.training.memory import MemoryEstimate
from infctx.training.trainer import InfctxTrainer


@dataclass(frozen=True)
class DiskUse:
    folder: Path
    each: float
    """The bytes of one checkpoint."""
    count: float
    """The most that exist at once. Infinite if nothing bounds it."""
    needed: float
    """For as many as are known of, and at least two."""
    free: int


def disk_use(
    trainer: InfctxTrainer, needs: MemoryEstimate, total_steps: int | None, steps_per_epoch: int | None
) -> list[DiskUse]:
    """One for each series of checkpoints."""
    keeper, uses = trainer.checkpoint_keeper, []
    for series in keeper.series if keeper else []:
        settings, folder = series.settings, series.directory
        each = needs.checkpoint_weights + needs.checkpoint_optimizer * (not settings.save_weights_only)
        saves = _saves(series, trainer, total_steps, steps_per_epoch)
        # An old one goes only once the new one is whole, and last.ckpt is one more unless it is among those kept.
        extra = 1 + (not settings.keeps_latest or settings.save_top_k == 0)
        count = saves if settings.save_top_k < 0 else min(saves, settings.save_top_k + extra)
        free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
        uses.append(DiskUse(folder, each, count, each * (count if math.isfinite(count) else 2), free))
    return uses


def _saves(series: Series, trainer: InfctxTrainer, total_steps: int | None, steps_per_epoch: int | None) -> float:
    settings, keeper = series.settings, trainer.checkpoint_keeper
    if total_steps is None or steps_per_epoch is None or settings.train_time_interval is not None:
        return math.inf
    steps = {total_steps}
    if interval := settings.every_n_train_steps:
        steps.update(range(interval, total_steps, interval))
    elif settings.epoch_interval:
        # A save by epochs follows each validation.
        check = getattr(trainer, "val_check_interval", None) if trainer.limit_val_batches else 1.0
        interval = check if isinstance(check, int) else int(check * steps_per_epoch) if isinstance(check, float) else 0
        interval = max(1, interval or steps_per_epoch) * settings.epoch_interval
        steps.update(range(interval, total_steps, interval))
    if keeper and series is keeper.main and keeper.save_steps:
        steps.update(step for step in range(1, total_steps) if keeper.save_steps.includes(step, total_steps))
    return len(steps)
