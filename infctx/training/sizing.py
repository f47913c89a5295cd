"""Fit a run to its memory: choose the sizes that are `auto`, try them, and say what to change if none are enough."""

import copy
import gc
import logging
from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from lightning.pytorch.strategies import Strategy
from torch import Tensor

from infctx.bptt.examples import make_example
from infctx.bptt.plan import lay_out
from infctx.bptt.sweep import Sweep
from infctx.config.load import Config
from infctx.config.model import ModelOptions
from infctx.model.adapters import QuantizedLinear
from infctx.model.building import matrices
from infctx.model.rwkv import RWKV
from infctx.ops.devices import is_out_of_memory
from infctx.ops.host_memory import trim_heap
from infctx.training.distributed.deepspeed_config import sums_in_fp32
from infctx.training.hardware import Hardware
from infctx.training.memory import MemoryEstimate, MemoryEstimator, free_on, upper_bound
from infctx.training.optimizer import Muon, optimizer_class
from infctx.training.run import Batch, RunSetup
from infctx.training.workload import KEYS, Sizes, Workload, configured, dependent_options, free_keys

log = logging.getLogger(__name__)

Overrides = dict[str, object]
"""Values by dotted key."""

_HEADROOM = 0.25
"""The fraction of the activations that is left free besides. They are the uncertain part of the estimate."""
_SHARDED_HEADROOM = 0.1
"""The same for the rest of a sharded run, whose buffers the trial pass does not see, and which cannot redo a step."""
_SURE_FRACTION = 0.5
"""A run that needs less than this fraction of the free memory gets no trial pass."""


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


def agree_on_sizes(workload: Workload, strategy: Strategy) -> tuple[Sizes, bool]:
    """Return the sizes and whether to keep weight copies. Call it on all ranks, once they agree on the kernels."""
    run, hardware = workload.run, workload.run.hardware

    def over_ranks(value: float, operation: str) -> float:
        return float(strategy.reduce(torch.tensor(float(value), device=hardware.device), reduce_op=operation))

    room = over_ranks(free_on(hardware.device, len(hardware.local_devices)), "min")
    sizes, keeps_copies, needed = _resumed_sizes(run) or workload.ranked[0], hardware.may_keep_weight_copies, 0.0
    if upper_bound(workload, sizes) > _SURE_FRACTION * room:
        sizes, estimate = choose_sizes(workload, room)
        keeps_copies, needed = estimate.keeps_weight_copies, estimate.total if run.trains else 0
    sizes, keeps_copies, needed = strategy.broadcast((sizes, keeps_copies, needed))

    if needed > room and hardware.device.type == "cpu":  # There, running out of memory gives no message.
        log.warning(
            f"This run needs about {needed / 1e9:.1f} GB of memory for each device and has {room / 1e9:.1f} GB, so the "
            f"system may kill it.\n{memory_advice(run.config, hardware, sizes)}"
        )
    elif needed > _SURE_FRACTION * room:
        estimator = MemoryEstimator(workload, room)
        while smaller := strategy.broadcast(workload.smaller(sizes)):
            if not over_ranks(not passes_trial(workload, sizes, estimator.estimate(sizes).held), "max"):
                break
            log.info(f"A trial pass of {sizes} ran out of memory.")
            sizes, keeps_copies = smaller, estimator.estimate(smaller).keeps_weight_copies
    return sizes, keeps_copies


def sizing_conditions(run: RunSetup) -> str:
    """Describe what a choice depends on. A resumed run keeps its sizes while this stays the same."""
    hardware = run.hardware
    is_real_gpu = hardware.device.type == "cuda" and not hardware.planned_memory
    device = torch.cuda.get_device_name(hardware.device) if is_real_gpu else hardware.device.type
    settings = ", ".join(f"{key} {value}" for key, value in configured(run.config).items())
    return f"{hardware.topology.world_size} x {device}, {hardware.strategy.name}, {hardware.precision}, {settings}"


def _resumed_sizes(run: RunSetup) -> Sizes | None:
    """Return the checkpoint's sizes, since others would round differently. Format 1 has none, and had the defaults."""
    record = run.resumed.record if run.resumed and run.trains and free_keys(run.config) else None
    if record and record.sizing_conditions in (None, sizing_conditions(run)):
        return Sizes(*record.sizes or ()).within(run.config)
    return None


def passes_trial(workload: Workload, sizes: Sizes, held_bytes: float) -> bool:
    """Return whether the fullest segment's forward and backward passes fit beside `held_bytes` of other tensors.

    They run before the model is loaded, on a copy whose layers share one set of zeros. So the trial works under every
    strategy, needs no other rank, and touches nothing that training uses.
    """
    try:
        _run_trial(workload, sizes, held_bytes)
        fits = True
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        fits = False
    release_memory(workload.run.hardware.device)
    return fits


def release_memory(device: torch.device) -> None:
    """Free what a failed or finished pass has held, and leave its peak out of the GPU's statistics."""
    gc.collect()
    trim_heap()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def _run_trial(workload: Workload, sizes: Sizes, held_bytes: float) -> None:
    hardware, (rows, width) = workload.run.hardware, workload.fullest_segment(sizes)
    model = _copy_with_shared_zeros(workload.run.start.model, hardware)
    model.grad_cp = sizes.grad_cp
    own = {tensor.data_ptr(): tensor.nbytes for tensor in (*model.parameters(), *model.buffers())}
    ballast = torch.empty(max(0, int(held_bytes) - sum(own.values())), dtype=torch.uint8, device=hardware.device)
    example = make_example(np.zeros(width + 1, np.int64), np.ones(width + 1, bool))
    assert example is not None
    with torch.autocast(hardware.device.type, hardware.compute_dtype, enabled=hardware.autocasts):
        Sweep(model, dropout_seed=0).train(lay_out([example] * rows, width, rows), 1.0)
    del ballast


def _copy_with_shared_zeros(empty: RWKV, hardware: Hardware) -> RWKV:
    model, dtypes = copy.deepcopy(empty), dict.fromkeys(matrices(empty), hardware.compute_dtype)
    other_dtype = torch.float32 if hardware.autocasts else hardware.compute_dtype

    @cache
    def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=hardware.device)

    tensors = {name: zeros(meta.shape, dtypes.get(name, other_dtype)) for name, meta in model.state_dict().items()}
    model.load_state_dict(tensors, assign=True)
    for layer in model.modules():
        if isinstance(layer, QuantizedLinear):
            layer.load_matrix(zeros(tuple(layer.shape), hardware.compute_dtype))
    for parameter in model.parameters():
        if parameter.requires_grad:  # The ballast already counts the gradients.
            parameter.register_post_accumulate_grad_hook(lambda tensor: setattr(tensor, "grad", None))
    return model


def memory_advice(config: Config, hardware: Hardware, sizes: Sizes) -> str:
    """List what to change when a run does not fit, cheapest first."""
    lines = ["Try these in order. `infctx check` with the same arguments estimates the memory."]
    if free := [f"  {remedy}" for remedy in _free_remedies(config, hardware, sizes)]:
        lines += ["These do not change the result:", *free]
    if costly := [f"  {remedy}" for remedy in _costly_remedies(config, hardware, sizes)]:
        lines += ["Then:", *costly]
    return "\n".join(lines)


def as_flags(overrides: Overrides) -> str:
    return " ".join(f"--{key}={str(value).lower()}" for key, value in overrides.items())


def with_lora(options: ModelOptions) -> Overrides:
    """Return the changes that train LoRA in place of the whole model, at the learning rate of its recipe."""
    return {"model.lora_r": 16, "model.lr_init": 1e-5 if options.preference_rows else 2e-4} | _without_muon(options)


def with_strategy(options: ModelOptions, name: str) -> Overrides:
    return {"trainer.strategy": name} | (_without_muon(options) if name.startswith("deepspeed") else {})


def _without_muon(options: ModelOptions) -> Overrides:
    return {"model.optimizer": "adamw"} if optimizer_class(options) is Muon else {}


def _free_remedies(config: Config, hardware: Hardware, sizes: Sizes) -> Iterator[str]:
    options, trainer = config.model, config.trainer

    def flags(**change: int) -> str:
        """Also fix the sizes that are `auto`, which would take up the freed memory, and keep the batch size."""
        values = {size: getattr(sizes, size) for size in free_keys(config)} | change
        overrides: Overrides = {KEYS[size]: value for size, value in values.items()}
        has_target = trainer.target_batch_size > 0 or trainer.target_batch_tokens
        if not has_target and values.get("microbatch_size") not in (None, trainer.samples_per_microbatch):
            overrides["trainer.target_batch_size"] = Batch.of(trainer, hardware.topology).samples_per_step
            if trainer.accumulate_grad_batches > 1:
                overrides["trainer.accumulate_grad_batches"] = 1
        return as_flags(overrides)

    if (trainer.val_microbatch_size or 0) > sizes.microbatch_size:
        yield f"--trainer.val_microbatch_size={sizes.microbatch_size}, if it happened in validation"
    if sizes.microbatch_size > 1:
        yield f"{flags(microbatch_size=sizes.microbatch_size // 2)}, and so on down to 1"
    if not options.bptt_learning:
        exact: Overrides = {"model.bptt_learning": True}
        if options.bptt_learning_range > 0:
            exact["model.bptt_learning_range"] = -1
        if options.bptt_truncated_learning:
            exact["model.bptt_truncated_learning"] = False
        yield f"{as_flags(exact)}, so that a long sample is not in memory all at once"
    if sizes.ctx_len > 1 and not dependent_options(config)["ctx_len"]:
        yield f"{flags(ctx_len=sizes.ctx_len // 2)}, or lower: longer samples keep their exact gradient"
    if not sizes.grad_cp:
        yield f"{flags(grad_cp=True)}, for up to a third more time"


def _costly_remedies(config: Config, hardware: Hardware, sizes: Sizes) -> Iterator[str]:
    options, strategy, is_16_bit = config.model, hardware.strategy, hardware.compute_dtype.itemsize == 2
    if hardware.device.type == "cuda" and not is_16_bit:
        yield "--trainer.precision=bf16 halves a frozen model and most activations, and is faster"
    if sizes.ctx_len > 1 and (keys := dependent_options(config)["ctx_len"]):
        yield f"--model.ctx_len={sizes.ctx_len // 2}. With {' and '.join(keys)} set, this CHANGES the result"
    if not (options.uses_lora or options.tunes_state):
        yield f"{as_flags(with_lora(options))}: LoRA trains small matrices beside a frozen model"
    elif options.quantization != "nf4":
        yield "--model.quantization=nf4 keeps the frozen model in 4 bits, at some cost in quality"
    if hardware.device.type == "cpu":
        yield "Use fewer trainer.devices." if len(hardware.local_devices) > 1 else "Use a smaller model."
    elif not (strategy.offloads_optimizer and strategy.zero_stage == 3):  # That leaves no gradient on the GPU.
        if hardware.topology.world_size > 1 and not strategy.is_sharded:
            yield "--trainer.strategy=fsdp shards the model over the devices: slower, with the same result"
        if is_16_bit and sums_in_fp32(strategy.deepspeed_config):
            yield "--trainer.grad_accum_dtype=16-bit shrinks the gradient's sum, which then loses small terms"
        stage = 3 if strategy.offloads_optimizer or strategy.zero_stage == 3 else 2
        flags = as_flags(with_strategy(options, f"deepspeed_stage_{stage}_offload"))
        yield f"{flags} uses the host's memory, and is slower"
