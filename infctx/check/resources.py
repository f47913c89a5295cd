"""Whether a run fits in memory and its checkpoints on disk, and the cheapest change with which it would."""

import math
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from textwrap import indent

import torch

from infctx.check.machine import named_traits
from infctx.config.load import load_config
from infctx.config.trainer import LIGHTNING_NAMES
from infctx.errors import UserError
from infctx.training.checkpoint.callback import CheckpointCallback
from infctx.training.checkpoint.series import Series
from infctx.training.hardware import Hardware
from infctx.training.lightning_compat import InfctxTrainer
from infctx.training.memory import MemoryEstimate, free_on
from infctx.training.optimizer import check_optimizer
from infctx.training.run import Run, RunSetup
from infctx.training.sizing import Overrides, as_flags, choose_sizes, memory_advice, with_lora, with_strategy
from infctx.training.starting_model import StartingModel
from infctx.training.workload import KEYS, Sizes, Workload, configured, dependent_options

_TIGHT = 0.85
_USEFUL_TOKENS = 1024
"""A change that only fits with smaller passes than this is a last resort."""


def room_on(hardware: Hardware) -> float:
    """Return the memory that each device may use."""
    devices = hardware.local_devices
    return hardware.planned_memory or min(free_on(device, len(devices)) for device in set(devices))


def check_memory(
    run: RunSetup, room: float, sizes: Sizes, estimate: MemoryEstimate
) -> tuple[dict[str, str], list[str]]:
    """Return the lines to show, by label, and the problems."""
    hardware, ranks = run.hardware, len(run.hardware.local_devices)
    lines, problems = {"Memory": _describe_use(estimate.device, 1, "for each device", room)}, []
    if estimate.total > room:
        advice = _cheapest_changes(run, room)
        advice = advice or f"No usual change is enough by itself.\n{memory_advice(run.config, hardware, sizes)}"
        problems.append(f"Each device needs about {_size(estimate.total)}, and has {_size(room)}.\n{advice}")
    if estimate.host:
        host_room = math.inf if hardware.planned_memory else ranks * free_on(torch.device("cpu"), ranks)
        lines["Host memory"] = _describe_use(estimate.host, ranks, "for the machine", host_room)
        if (needed := ranks * sum(estimate.host.values())) > host_room:
            problems.append(
                f"The host needs about {_size(needed)} of memory, and {_size(host_room)} are free.\n"
                "Use a strategy without offload, or lower model.boundary_memory_gb."
            )
        if estimate.total <= room and (auto := _with_auto(run)):
            auto_sizes, _, text = _try(run, auto, room)
            lines["With auto"] = text if auto_sizes != sizes else ""
    return lines, problems


def _describe_use(parts: dict[str, float], count: int, place: str, room: float) -> str:
    total = count * sum(parts.values())
    shown = (f"{part} {_size(count * size)}" for part, size in parts.items() if size >= 5e6)
    verdict = "" if room == math.inf else f", of {_size(room)} free{' (TIGHT)' if _TIGHT < total / room <= 1 else ''}"
    return f"{_size(total)} {place}{verdict}\n{', '.join(shown)}"


def _cheapest_changes(run: RunSetup, room: float) -> str:
    """Describe the cheapest change that keeps the result and, unless that one is free, the least that alters it."""
    auto = _with_auto(run)
    if auto and (change := _first_fit(run, [auto], room)):
        return f"It fits with the same result:\n{change}"
    same_optimizer = (auto | strategy for strategy in _strategies(run) if "model.optimizer" not in strategy)
    changes = {
        "the same result, but more slowly": _first_fit(run, same_optimizer, room),
        "ANOTHER result": _first_fit(run, (auto | method for method in _methods(run)), room),
    }
    return "\n".join(f"It fits with {title}:\n{change}" for title, change in changes.items() if change)


def _with_auto(run: RunSetup) -> Overrides:
    """Return the changes that leave to `auto` each size that the result does not depend on."""
    config, options, dependent = run.config, run.config.model, dependent_options(run.config)
    fixed = [size for size, value in configured(config).items() if value != "auto" and not dependent[size]]
    overrides: Overrides = {KEYS[size]: "auto" for size in fixed}
    if "microbatch_size" in fixed and config.trainer.target_batch_size < 1:
        overrides["trainer.accumulate_grad_batches"] = run.batch.requested  # The batch stays the same.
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
    if not run.start.addition_paths:
        if not (options.uses_lora or options.tunes_state):
            yield (overrides := overrides | with_lora(options))
        yield overrides | {"model.quantization": "nf4"}


def _first_fit(run: RunSetup, candidates: Iterable[Overrides], room: float) -> str:
    """Describe the first change that fits with passes of a useful size, or else the first that fits at all."""
    cramped = ""
    for overrides in candidates:
        with suppress(UserError):  # The config's other keys rule it out.
            sizes, needed, text = _try(run, overrides, room)
            if needed <= room and sizes.microbatch_size * sizes.ctx_len >= _USEFUL_TOKENS:
                return indent(text, "  ")
            if needed <= room and not cramped:
                cramped = indent(text, "  ")
    return cramped


def _try(run: RunSetup, overrides: Overrides, room: float) -> tuple[Sizes, float, str]:
    """Return the sizes of the changed run, the memory that it needs on each device, and a description."""
    config, hardware, start = load_config(run.config, overrides), run.hardware, run.start
    if "trainer.precision" in overrides:
        hardware = replace(hardware, precision=LIGHTNING_NAMES["bf16"])
    if "trainer.strategy" in overrides and (strategy := named_traits(config.trainer)):
        hardware = replace(hardware, strategy=strategy)
        check_optimizer(start.model, config.model, strategy)
    if overrides.keys() & {"model.lora_r", "model.quantization"}:
        spec = replace(run.spec, has_initial_state=False)
        start = StartingModel(replace(config.model, load_model=None), hardware.strategy, spec)
    changed = replace(run, config=config, hardware=hardware, start=start, resumed=None)
    sizes, estimate = choose_sizes(Workload(changed), room)
    text = f"{as_flags(overrides)}\ngives {sizes}, in {_size(estimate.total)} for each device"
    if estimate.host:
        text += f" and {_size(len(hardware.local_devices) * sum(estimate.host.values()))} on the host"
    return sizes, estimate.total, text


def check_disk(run: RunSetup, trainer: InfctxTrainer, estimate: MemoryEstimate) -> tuple[str, list[str]]:
    """Return a line for each series of checkpoints, and the problem if there is one."""
    if (checkpoints := CheckpointCallback.of(trainer)) is None:
        return "no checkpoint will be saved", []
    lines, problems, needed = [], [], dict.fromkeys((series.directory for series in checkpoints.series), 0.0)
    for series in checkpoints.series:
        each = estimate.checkpoint_weights + estimate.checkpoint_optimizer * (not series.settings.save_weights_only)
        count, free = _most_checkpoints(series, checkpoints, run, trainer), _free_in(series.directory)
        needed[series.directory] += each * (count if math.isfinite(count) else 2)
        kept = f"up to {count:,} at a time = {_size(each * count)}" if math.isfinite(count) else "ALL are kept"
        if not run.hardware.planned_memory:  # Otherwise this disk is not the one that will be used.
            kept += "" if math.isfinite(count) else f": room for {free // each:,.0f}"
            kept += f", of {_size(free)} free"
        lines.append(f"checkpoints of {_size(each)}, {kept}")
    for directory, size in needed.items():
        if not run.hardware.planned_memory and size > (free := _free_in(directory)) + _held_in(directory):
            problems.append(
                f"The checkpoints need {_size(size)}, and {_size(free)} are free for {str(directory)!r}. "
                "Keep fewer (the callback's save_top_k), or set its dirpath or run_dir to a larger disk."
            )
    return "\n".join(lines), problems[:1]


def _most_checkpoints(series: Series, checkpoints: CheckpointCallback, run: RunSetup, trainer: InfctxTrainer) -> float:
    """Return how many checkpoints of a series exist at once at most, which may be infinite."""
    settings, is_main, saves = series.settings, series is checkpoints.main, math.inf
    if isinstance(run, Run) and (total := run.total_steps) is not None and settings.train_time_interval is None:
        interval = settings.every_n_train_steps or settings.epoch_interval * _steps_between_validations(run, trainer)
        steps = set(range(interval, total, interval) if interval else ())
        if is_main and checkpoints.save_steps:
            steps.update(step for step in range(1, total) if checkpoints.save_steps.includes(step, total))
        saves = len(steps) + 1
    if settings.save_top_k >= 0:
        # The oldest is deleted only after the new one is written. last.ckpt adds one unless it is among those kept.
        saves = min(saves, settings.save_top_k + 1 + (not settings.keeps_latest or settings.save_top_k == 0))
    keeps_decay_start = is_main and isinstance(run, Run) and run.schedules.followed.decay_start > 0
    return saves + keeps_decay_start


def _steps_between_validations(run: Run, trainer: InfctxTrainer) -> int:
    """A save by epochs follows each validation."""
    interval = (trainer.limit_val_batches and trainer.validation_interval) or 1.0
    return interval if isinstance(interval, int) else int(interval * run.steps_per_epoch) or run.steps_per_epoch


def _free_in(directory: Path) -> int:
    return shutil.disk_usage(next(path for path in (directory, *directory.parents) if path.exists())).free


def _held_in(directory: Path) -> int:
    """Return the bytes of the checkpoints that this run resumes from or replaces. Hard links count once."""
    files = [file.stat() for entry in directory.glob("*.ckpt") for file in (entry, *entry.rglob("*")) if file.is_file()]
    return sum({file.st_ino: file.st_size for file in files}.values())


def _size(size: float) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e8 else f"{size / 1e6:,.1f} MB"
