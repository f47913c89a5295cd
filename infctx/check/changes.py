"""Find the cheapest change with which a run fits, by estimating each in turn."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from infctx.check.machine import named_traits
from infctx.config.load import load_config
from infctx.config.precision import LIGHTNING_NAMES
from infctx.errors import UserError
from infctx.training.memory import MemoryEstimate
from infctx.training.memory_advice import Overrides, as_flags, with_lora, with_strategy
from infctx.training.optimizer import optimizer_class
from infctx.training.run import RunSetup
from infctx.training.sizes import KEYS, Sizes, Workload, configured, dependent_options
from infctx.training.sizing import choose_sizes
from infctx.training.starting_model import StartingModel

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
