"""Resolve `auto`: take the fastest sizes that fit by the estimate, try them, and agree on them with the other ranks."""

import logging
from typing import NamedTuple

import torch
from lightning.pytorch.strategies import Strategy

from infctx.training.memory import MemoryEstimate, MemoryEstimator, free_on, upper_bound
from infctx.training.memory_advice import memory_advice
from infctx.training.run import RunSetup
from infctx.training.sizes import Sizes, Workload, configured, free_keys
from infctx.training.trial import passes_trial

log = logging.getLogger(__name__)

_HEADROOM = 0.25
"""The fraction of the activations that is left free besides. They are the uncertain part of the estimate."""
_SHARDED_HEADROOM = 0.1
"""The same for the rest of a sharded run, whose buffers the trial pass does not see, and which cannot redo a step."""
_SURE_FRACTION = 0.5
"""A run that needs less than this fraction of the free memory gets no trial pass."""


class Choice(NamedTuple):
    sizes: Sizes
    keeps_weight_copies: bool


def choose_sizes(workload: Workload, room: float) -> tuple[Sizes, MemoryEstimate]:
    """Return the fastest sizes that fit in `room` bytes, or else the smallest, with their estimate."""
    estimator = MemoryEstimator(workload, room)
    if kept := _resumed_sizes(workload.run):
        estimate = estimator.estimate(kept)
        if estimate.total <= room or workload.smaller(kept) is None:
            return kept, estimate
        log.warning(f"The checkpoint's passes of {kept} do not fit in the memory that is free now.")
    estimates, is_sharded = {}, workload.run.hardware.strategy.is_sharded
    for sizes in workload.ranked:
        estimate = estimates[sizes] = estimator.estimate(sizes)
        headroom = _HEADROOM * estimate.device["activations"] + is_sharded * _SHARDED_HEADROOM * estimate.held
        if estimate.total + headroom <= room:
            return sizes, estimate
    return min(estimates.items(), key=lambda entry: entry[1].total)


def agree_on_sizes(workload: Workload, strategy: Strategy) -> Choice:
    """Return the sizes for this run. Call it on all ranks, once they have agreed on the kernels."""
    run, hardware = workload.run, workload.run.hardware

    def over_ranks(value: float, operation: str) -> float:
        return float(strategy.reduce(torch.tensor(float(value), device=hardware.device), reduce_op=operation))

    room = over_ranks(free_on(hardware.device, len(hardware.local_devices)), "min")
    sizes = (_resumed_sizes(run) or workload.ranked[0]) if run.trains else Sizes().within(run.config)
    choice, estimate = Choice(sizes, hardware.may_keep_weight_copies), None
    if upper_bound(workload, sizes) > _SURE_FRACTION * room:
        if run.trains:
            sizes, estimate = choose_sizes(workload, room)
        else:
            estimate = MemoryEstimator(workload, room).estimate(sizes)
        choice = Choice(sizes, estimate.keeps_weight_copies)
    needed = estimate.total if estimate and run.trains else 0
    choice, needed = strategy.broadcast((choice, needed))
    sizes = choice.sizes

    if needed > room and hardware.device.type == "cpu":  # There, running out of memory gives no message.
        log.warning(
            f"This run needs about {needed / 1e9:.1f} GB of memory for each device and has {room / 1e9:.1f} GB, so the "
            f"system may kill it.\n{memory_advice(run.config, hardware, sizes)}"
        )
    elif needed > _SURE_FRACTION * room:
        estimator = MemoryEstimator(workload, room)
        while True:
            smaller, shape = workload.smaller(sizes), workload.fullest_segment(sizes)
            held = estimator.estimate(sizes).held
            fails = smaller is not None and not passes_trial(run.start.model, hardware, shape, sizes.grad_cp, held)
            if not over_ranks(fails, "max"):
                break
            log.info(f"A trial pass of {sizes} ran out of memory.")
            sizes = smaller or sizes
            choice = Choice(sizes, estimator.estimate(sizes).keeps_weight_copies)
    return choice


def sizing_conditions(run: RunSetup) -> str:
    """Describe what a choice depends on. A resumed run keeps its sizes while this stays the same."""
    hardware = run.hardware
    is_real_gpu = hardware.device.type == "cuda" and not hardware.planned_memory
    device = torch.cuda.get_device_name(hardware.device) if is_real_gpu else hardware.device.type
    settings = ", ".join(f"{key} {value}" for key, value in configured(run.config).items())
    return f"{hardware.topology.world_size} x {device}, {hardware.strategy.name}, {hardware.precision}, {settings}"


def _resumed_sizes(run: RunSetup) -> Sizes | None:
    """Return the checkpoint's sizes, since others would round differently."""
    if run.resumed is None or not free_keys(run.config):
        return None
    record = run.resumed.record
    if record.sizing_conditions not in (None, sizing_conditions(run)):
        return None
    return Sizes(*record.sizes or ()).within(run.config)  # A checkpoint without any is from a run with the defaults.
