"""Whether a run fits: its memory on each device, and its checkpoints on disk."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from infctx.check.changes import Change, cheapest_changes, with_auto
from infctx.training.checkpoint.callback import CheckpointCallback
from infctx.training.checkpoint.series import Series
from infctx.training.hardware import Hardware
from infctx.training.lightning_compat import InfctxTrainer
from infctx.training.memory import MemoryEstimate, free_on
from infctx.training.memory_advice import memory_advice
from infctx.training.run import Run, RunSetup
from infctx.training.sizes import Sizes

_TIGHT = 0.85


@dataclass(frozen=True)
class DiskUse:
    directory: Path
    each: float
    """The bytes of one checkpoint."""
    count: float
    """The maximum number of checkpoints that exist at once, which may be infinite."""
    needed: float
    """The bytes of `count` checkpoints, or of two if the count is unbounded."""
    free: int


def room_on(hardware: Hardware) -> float:
    """Return the memory that each device may use."""
    devices = hardware.local_devices
    return hardware.planned_memory or min(free_on(device, len(devices)) for device in set(devices))


def check_memory(run: RunSetup, sizes: Sizes, estimate: MemoryEstimate) -> tuple[dict[str, str], list[str]]:
    """Return the lines to show, by label, and the problems."""
    hardware, room, ranks = run.hardware, room_on(run.hardware), len(run.hardware.local_devices)
    lines, problems = {"Memory": _describe_use(estimate.device, 1, "for each device", room)}, []
    if estimate.total > room:
        changes = (
            f"{title}:\n  {change.flags}\n  {_describe(change, ranks)}"
            for title, change in cheapest_changes(run, room).items()
        )
        advice = (
            "\n".join(changes) or f"No usual change is enough by itself.\n{memory_advice(run.config, hardware, sizes)}"
        )
        problems.append(f"Each device needs about {_size(estimate.total)}, and has {_size(room)}.\n{advice}")
    if estimate.host:
        needed = ranks * sum(estimate.host.values())
        host_room = math.inf if hardware.planned_memory else ranks * free_on(torch.device("cpu"), ranks)
        lines["Host memory"] = _describe_use(estimate.host, ranks, "for the machine", host_room)
        if needed > host_room:
            problems.append(
                f"The host needs about {_size(needed)} of memory, and {_size(host_room)} are free.\n"
                "Use a strategy without offload, or lower model.boundary_memory_gb."
            )
        if estimate.total <= room and (change := with_auto(run, room)) and change.sizes != sizes:
            lines["With auto"] = f"{change.flags}\n{_describe(change, ranks)}"
    return lines, problems


def _describe_use(parts: dict[str, float], count: int, place: str, room: float) -> str:
    total = count * sum(parts.values())
    shown = (f"{part} {_size(count * size)}" for part, size in parts.items() if size >= 5e6)
    verdict = "" if room == math.inf else f", of {_size(room)} free{' (TIGHT)' if _TIGHT < total / room <= 1 else ''}"
    return f"{_size(total)} {place}{verdict}\n{', '.join(shown)}"


def _describe(change: Change, ranks: int) -> str:
    host = f" and {_size(ranks * sum(change.estimate.host.values()))} on the host" if change.estimate.host else ""
    return f"gives {change.sizes}, in {_size(change.estimate.total)} for each device{host}"


def check_disk(run: RunSetup, trainer: InfctxTrainer, estimate: MemoryEstimate) -> tuple[dict[str, str], list[str]]:
    """Return the line to show, by its label, and the problem if there is one."""
    uses, lines, problems = _disk_uses(run, trainer, estimate), [], []
    for use in uses:
        count = f"up to {use.count:,} at a time" if math.isfinite(use.count) else "ALL are kept"
        total = f" = {_size(use.needed)}" if math.isfinite(use.count) else ""
        if run.hardware.planned_memory:  # This disk is not the one that will be used.
            lines.append(f"checkpoints of {_size(use.each)}, {count}{total}")
            continue
        total = total or f": room for {use.free // use.each:,.0f}"
        lines.append(f"checkpoints of {_size(use.each)}, {count}{total}, of {_size(use.free)} free")
        needed = sum(other.needed for other in uses if other.directory == use.directory)
        if needed > use.free + _held_in(use.directory):
            problems.append(
                f"The checkpoints need {_size(needed)}, and {_size(use.free)} are free for {str(use.directory)!r}. "
                "Keep fewer (the callback's save_top_k), or set its dirpath or run_dir to a larger disk."
            )
    return {"Disk": "\n".join(lines) or "no checkpoint will be saved"}, problems[:1]


def _disk_uses(run: RunSetup, trainer: InfctxTrainer, estimate: MemoryEstimate) -> list[DiskUse]:
    """Return the disk use of each series of checkpoints."""
    checkpoints, uses = CheckpointCallback.of(trainer), []
    for series in checkpoints.series if checkpoints else []:
        settings, directory = series.settings, series.directory
        each = estimate.checkpoint_weights + estimate.checkpoint_optimizer * (not settings.save_weights_only)
        saves = _count_saves(series, run, trainer)
        # The oldest is deleted only after the new one is written. last.ckpt adds one unless it is among those kept.
        extra = 1 + (not settings.keeps_latest or settings.save_top_k == 0)
        count = saves if settings.save_top_k < 0 else min(saves, settings.save_top_k + extra)
        if checkpoints and series is checkpoints.main and isinstance(run, Run) and run.schedules.followed.decay_start:
            count += 1  # The checkpoint at which the decay starts is kept.
        free = shutil.disk_usage(next(path for path in (directory, *directory.parents) if path.exists())).free
        uses.append(DiskUse(directory, each, count, each * (count if math.isfinite(count) else 2), free))
    return uses


def _count_saves(series: Series, run: RunSetup, trainer: InfctxTrainer) -> float:
    settings, checkpoints = series.settings, CheckpointCallback.of(trainer)
    if not isinstance(run, Run) or run.total_steps is None or settings.train_time_interval is not None:
        return math.inf
    total_steps, steps_per_epoch = run.total_steps, run.steps_per_epoch
    steps = {total_steps}
    if interval := settings.every_n_train_steps:
        steps.update(range(interval, total_steps, interval))
    elif settings.epoch_interval:
        # A save by epochs follows each validation.
        check = trainer.validation_interval if trainer.limit_val_batches else 1.0
        interval = check if isinstance(check, int) else int(check * steps_per_epoch) if isinstance(check, float) else 0
        interval = max(1, interval or steps_per_epoch) * settings.epoch_interval
        steps.update(range(interval, total_steps, interval))
    if checkpoints and series is checkpoints.main and checkpoints.save_steps:
        steps.update(step for step in range(1, total_steps) if checkpoints.save_steps.includes(step, total_steps))
    return len(steps)


def _held_in(directory: Path) -> int:
    """Return the bytes of the checkpoints that this run resumes from or replaces. Hard links count once."""
    files = [file.stat() for entry in directory.glob("*.ckpt") for file in (entry, *entry.rglob("*")) if file.is_file()]
    return sum({file.st_ino: file.st_size for file in files}.values())


def _size(size: float) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e8 else f"{size / 1e6:,.1f} MB"
