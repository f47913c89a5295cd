"""Whether a run fits: its memory on each device, and its checkpoints on disk."""

import math
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from infctx.check.machine import named_traits
from infctx.config.load import load_config
from infctx.config.precision import LIGHTNING_NAMES
from infctx.errors import UserError
from infctx.training.checkpoint.callback import CheckpointCallback
from infctx.training.checkpoint.series import Series
from infctx.training.hardware import Hardware
from infctx.training.lightning_compat import InfctxTrainer
from infctx.training.memory import MemoryEstimate, free_on
from infctx.training.optimizer import optimizer_class
from infctx.training.run import Run, RunSetup
from infctx.training.sizes import KEYS, Sizes, Workload, configured, dependent_options
from infctx.training.sizing import Overrides, as_flags, choose_sizes, memory_advice, with_lora, with_strategy
from infctx.training.starting_model import StartingModel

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


def _describe(change: "Change", ranks: int) -> str:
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


_USEFUL_TOKENS = 1024


class Change(NamedTuple):
    overrides: Overrides
    sizes: Sizes
    estimate: MemoryEstimate

    @property
    def flags(self) -> str:
        return as_flags(self.overrides)


def with_auto(run: RunSetup, room: float) -> Change | None:
    """Return the run with `auto` for each size that the result does not depend on, unless it has that already."""
    return _try(run, overrides, room) if (overrides := _free_sizes(run)) else None


def cheapest_changes(run: RunSetup, room: float) -> dict[str, Change]:
    """Return the cheapest change that keeps the result and, unless that one is free, the least that alters it."""
    free = _free_sizes(run)
    if change := _first_fit(run, [free] if free else [], room):
        return {"It fits with the same result": change}
    same_optimizer = (free | strategy for strategy in _strategies(run) if "model.optimizer" not in strategy)
    changes = {
        "It fits with the same result, but more slowly": _first_fit(run, same_optimizer, room),
        "It fits with ANOTHER result": _first_fit(run, (free | x for x in _methods(run)), room),
    }
    return {title: change for title, change in changes.items() if change}


def _free_sizes(run: RunSetup) -> Overrides:
    config, dependent = run.config, dependent_options(run.config)
    fixed = [size for size, value in configured(config).items() if value != "auto" and not dependent[size]]
    overrides: Overrides = {KEYS[size]: "auto" for size in fixed}
    if "microbatch_size" in fixed and config.trainer.target_batch_size < 1:
        overrides["trainer.accumulate_grad_batches"] = run.batch.requested  # The batch stays the same.
    options = config.model
    if not (options.bptt_learning or options.bptt_truncated_learning or options.bptt_learning_range > 0):
        overrides["model.bptt_learning"] = True
    return overrides


def _strategies(run: RunSetup) -> Iterator[Overrides]:
    """Yield the strategies in order of their traffic. A CPU's ranks share one memory, and have nowhere to offload."""
    if run.hardware.device.type == "cuda":
        sharding = ["deepspeed_stage_1", "fsdp"] if run.hardware.topology.world_size > 1 else []
        for name in (*sharding, "deepspeed_stage_2_offload", "deepspeed_stage_3_offload"):
            yield with_strategy(run.config.model, name)


def _methods(run: RunSetup) -> Iterator[Overrides]:
    """Yield ever more savings, each on top of the earlier ones."""
    options = run.config.model
    overrides: Overrides = {}
    if run.hardware.device.type == "cuda" and run.hardware.compute_dtype.itemsize > 2:
        yield (overrides := overrides | {"trainer.precision": "bf16"})
    yield from (overrides | strategy for strategy in _strategies(run) if "model.optimizer" in strategy)
    if run.start.addition_paths:
        return
    if not (options.uses_lora or options.tunes_state):
        yield (overrides := overrides | with_lora(options))
    yield overrides | {"model.quantization": "nf4"}


def _first_fit(run: RunSetup, candidates: Iterable[Overrides], room: float) -> Change | None:
    """Return the first change that fits with passes of a useful size, or else the first that fits at all."""
    cramped = None
    for overrides in candidates:
        with suppress(UserError):  # The config's other keys rule it out.
            if (change := _try(run, overrides, room)).estimate.total <= room:
                if change.sizes.microbatch_size * change.sizes.ctx_len >= _USEFUL_TOKENS:
                    return change
                cramped = cramped or change
    return cramped


def _try(run: RunSetup, overrides: Overrides, room: float) -> Change:
    config, hardware, start = load_config(run.config, overrides), run.hardware, run.start
    if "trainer.precision" in overrides:
        hardware = replace(hardware, precision=LIGHTNING_NAMES["bf16"])
    if "trainer.strategy" in overrides and (strategy := named_traits(config.trainer)):
        hardware = replace(hardware, strategy=strategy)
        optimizer_class(config.model, strategy.is_sharded, strategy.zero_stage)
    if overrides.keys() & {"model.lora_r", "model.quantization"}:
        spec = replace(run.spec, has_initial_state=False)
        start = StartingModel(replace(config.model, load_model=None), hardware.strategy, spec)
    changed = replace(run, config=config, hardware=hardware, start=start, resumed=None)
    return Change(overrides, *choose_sizes(Workload(changed), room))
