"""How many checkpoints a run keeps, and whether they fit."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infctx.training.memory import Needs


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


def disk_use(trainer: Any, needs: Needs, total_steps: int | None, steps_per_epoch: int | None) -> list[DiskUse]:
    """One for each checkpoint callback."""
    keeper, uses = trainer.checkpoint_keeper, []
    for saver in keeper.savers if keeper else []:
        each = needs.checkpoint_weights + needs.checkpoint_optimizer * (not saver.save_weights_only)
        saves = _saves(saver, trainer, total_steps, steps_per_epoch)
        # An old one goes only once the new one is whole, and last.ckpt is one more unless it is among those kept.
        extra = 1 + (saver.monitor not in (None, "step") or saver.save_top_k == 0)
        count = saves if saver.save_top_k < 0 else min(saves, saver.save_top_k + extra)
        folder = Path(saver.dirpath).expanduser().resolve()
        free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
        uses.append(DiskUse(folder, each, count, each * (count if math.isfinite(count) else 2), free))
    return uses


def _saves(saver: Any, trainer: Any, total_steps: int | None, steps_per_epoch: int | None) -> float:
    if total_steps is None or steps_per_epoch is None or saver._train_time_interval is not None:
        return math.inf
    steps = {total_steps}
    if interval := saver._every_n_train_steps:
        steps.update(range(interval, total_steps, interval))
    elif saver._every_n_epochs:
        check = trainer.val_check_interval if trainer.limit_val_batches else 1.0  # Lightning saves at each validation.
        interval = check if isinstance(check, int) else int(check * steps_per_epoch) if isinstance(check, float) else 0
        interval = max(1, interval or steps_per_epoch) * saver._every_n_epochs
        steps.update(range(interval, total_steps, interval))
    if saver is trainer.checkpoint_keeper.main and (own := trainer.checkpoint_keeper.save_steps):
        steps.update(step for step in range(1, total_steps) if own.includes(step, total_steps))
    return len(steps)
