"""Resolve `auto`: take the fastest sizes that fit by the estimate, try them, and agree on them with the other ranks."""

import copy
import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from lightning.pytorch.strategies import Strategy
from torch import Tensor

from infctx.bptt.examples import make_example
from infctx.bptt.plan import lay_out
from infctx.bptt.sweep import Sweep
from infctx.config.load import Config
from infctx.config.model import ModelOptions
from infctx.errors import UserError
from infctx.model.matrices import matrices
from infctx.model.quantized import QuantizedLinear
from infctx.model.rwkv import RWKV
from infctx.ops.devices import is_out_of_memory
from infctx.ops.host_memory import trim_heap
from infctx.training.distributed.deepspeed_config import sums_in_fp32
from infctx.training.hardware import Hardware
from infctx.training.memory import MemoryEstimate, MemoryEstimator, free_on, upper_bound
from infctx.training.optimizer import Muon, optimizer_class
from infctx.training.run import Batch, RunSetup
from infctx.training.sizes import KEYS, Sizes, Workload, configured, dependent_options, free_keys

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


def passes_trial(model: RWKV, hardware: Hardware, shape: tuple[int, int], grad_cp: bool, held_bytes: float) -> bool:
    """Run a forward and a backward pass like those of the empty `model`, with `held_bytes` taken by other things."""
    try:
        _run(model, hardware, shape, grad_cp, held_bytes)
        fits = True
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        fits = False
    release_memory(hardware.device)
    return fits


def release_memory(device: torch.device) -> None:
    """Give back what a failed or finished pass has held, and leave its peak out of the GPU's statistics."""
    gc.collect()
    trim_heap()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def _run(model: RWKV, hardware: Hardware, shape: tuple[int, int], grad_cp: bool, held_bytes: float) -> None:
    stand_in, (rows, width) = _stand_in(model, hardware), shape
    stand_in.grad_cp = grad_cp
    own = {tensor.data_ptr(): tensor.nbytes for tensor in (*stand_in.parameters(), *stand_in.buffers())}
    ballast = torch.empty(max(0, int(held_bytes) - sum(own.values())), dtype=torch.uint8, device=hardware.device)
    example = make_example(np.zeros(width + 1, np.int64), np.ones(width + 1, bool))
    assert example is not None
    with torch.autocast(hardware.device.type, hardware.compute_dtype, enabled=hardware.autocasts):
        Sweep(stand_in, dropout_seed=0).train(lay_out([example] * rows, width, rows), 1.0)
    del ballast


def _stand_in(model: RWKV, hardware: Hardware) -> RWKV:
    stand_in, narrow = copy.deepcopy(model), hardware.compute_dtype
    wide, matrix_names = torch.float32 if hardware.autocasts else narrow, matrices(model).keys()

    @cache
    def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=hardware.device)

    shapes = {name: tensor.shape for name, tensor in stand_in.state_dict().items()}
    tensors = {name: zeros(shape, narrow if name in matrix_names else wide) for name, shape in shapes.items()}
    stand_in.load_state_dict(tensors, assign=True)
    for layer in stand_in.modules():
        if isinstance(layer, QuantizedLinear):
            layer.load_matrix(zeros(tuple(layer.shape), narrow))
    for parameter in stand_in.parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(_drop_gradient)
    return stand_in


def _drop_gradient(parameter: Tensor) -> None:
    parameter.grad = None


Overrides = dict[str, object]
"""Values by dotted key."""


@contextmanager
def advising_on_memory(config: Config, hardware: Hardware, sizes_in_use: Callable[[], Sizes]) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        cause = ". ".join(str(error).strip().partition("\n")[0].split(". ")[:3]).rstrip(".") or "on the host"
        raise UserError(f"Out of memory ({cause}).\n{memory_advice(config, hardware, sizes_in_use())}") from error


def memory_advice(config: Config, hardware: Hardware, sizes: Sizes) -> str:
    groups = {
        "These do not change the result:": _free_remedies(config, hardware, sizes),
        "Then:": _costly_remedies(config, hardware, sizes),
    }
    lines = ["Try these in order. `infctx check` with the same arguments estimates the memory."]
    for title, remedies in groups.items():
        lines += [title, *(f"  {remedy}" for remedy in remedies)] if remedies else []
    return "\n".join(lines)


def _flags(config: Config, hardware: Hardware, sizes: Sizes, **change: int) -> str:
    """Return the flags for a change of sizes. They also fix those on `auto`, which would take up the freed memory."""
    values, trainer = {key: getattr(sizes, key) for key in free_keys(config)} | change, config.trainer
    flags = [f"--{KEYS[size]}={str(value).lower()}" for size, value in values.items()]
    has_target = trainer.target_batch_size > 0 or trainer.target_batch_tokens
    if not has_target and values.get("microbatch_size") not in (None, trainer.samples_per_microbatch):
        # The samples of a step would otherwise change too.
        flags.append(f"--trainer.target_batch_size={Batch.of(trainer, hardware.topology).samples_per_step}")
        if trainer.accumulate_grad_batches > 1:
            flags.append("--trainer.accumulate_grad_batches=1")
    return " ".join(flags)


def with_lora(options: ModelOptions) -> Overrides:
    """Return the changes that train LoRA in place of the whole model, at the learning rate of its recipe."""
    return {"model.lora_r": 16, "model.lr_init": 1e-5 if options.preference_rows else 2e-4} | _without_muon(options)


def with_strategy(options: ModelOptions, name: str) -> Overrides:
    return {"trainer.strategy": name} | (_without_muon(options) if name.startswith("deepspeed") else {})


def as_flags(overrides: Overrides) -> str:
    return " ".join(f"--{key}={str(value).lower()}" for key, value in overrides.items())


def _without_muon(options: ModelOptions) -> Overrides:
    return {"model.optimizer": "adamw"} if optimizer_class(options) is Muon else {}


def _free_remedies(config: Config, hardware: Hardware, sizes: Sizes) -> list[str]:
    remedies, options, flags_for = [], config.model, partial(_flags, config, hardware, sizes)
    if (config.trainer.val_microbatch_size or 0) > sizes.microbatch_size:
        remedies.append(f"--trainer.val_microbatch_size={sizes.microbatch_size}, if it happened in validation")
    if sizes.microbatch_size > 1:
        remedies.append(f"{flags_for(microbatch_size=sizes.microbatch_size // 2)}, and so on down to 1")
    if not options.bptt_learning:
        flags = ["--model.bptt_learning=true"]
        if options.bptt_learning_range > 0:
            flags.append("--model.bptt_learning_range=-1")
        if options.bptt_truncated_learning:
            flags.append("--model.bptt_truncated_learning=false")
        remedies.append(f"{' '.join(flags)}, so that a long sample is not in memory all at once")
    if sizes.ctx_len > 1 and not dependent_options(config)["ctx_len"]:
        remedies.append(f"{flags_for(ctx_len=sizes.ctx_len // 2)}, or lower: longer samples keep their exact gradient")
    if not sizes.grad_cp:
        remedies.append(f"{flags_for(grad_cp=True)}, for up to a third more time")
    return remedies


def _costly_remedies(config: Config, hardware: Hardware, sizes: Sizes) -> list[str]:
    remedies, options, strategy = [], config.model, hardware.strategy
    is_16_bit = hardware.compute_dtype.itemsize == 2
    if hardware.device.type == "cuda" and not is_16_bit:
        remedies.append("--trainer.precision=bf16 halves a frozen model and most activations, and is faster")
    if sizes.ctx_len > 1 and (keys := dependent_options(config)["ctx_len"]):
        remedies.append(f"--model.ctx_len={sizes.ctx_len // 2}. With {' and '.join(keys)} set, this CHANGES the result")
    if not (options.uses_lora or options.tunes_state):
        remedies.append(f"{as_flags(with_lora(options))}: LoRA trains small matrices beside a frozen model")
    elif options.quantization != "nf4":
        remedies.append("--model.quantization=nf4 keeps the frozen model in 4 bits, at some cost in quality")
    if hardware.device.type == "cpu":
        return [*remedies, "Use fewer trainer.devices." if len(hardware.local_devices) > 1 else "Use a smaller model."]
    if hardware.topology.world_size > 1 and not strategy.is_sharded:
        remedies.append("--trainer.strategy=fsdp shards the model over the devices: slower, with the same result")
    offloads_gradient = strategy.offloads_optimizer and strategy.zero_stage == 3  # Stage 2 keeps its sum on the GPU.
    if is_16_bit and sums_in_fp32(strategy.deepspeed_config) and not offloads_gradient:
        remedies.append("--trainer.grad_accum_dtype=16-bit shrinks the gradient's sum, which then loses small terms")
    if not offloads_gradient:
        stage = 3 if strategy.offloads_optimizer or strategy.zero_stage == 3 else 2
        flags = as_flags(with_strategy(options, f"deepspeed_stage_{stage}_offload"))
        remedies.append(f"{flags} uses the host's memory, and is slower")
    return remedies
