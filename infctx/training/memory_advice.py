"""What to change when a run does not fit, cheapest first."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from infctx.config.load import Config
from infctx.config.model import ModelOptions
from infctx.errors import UserError
from infctx.ops.devices import is_out_of_memory
from infctx.training.distributed.deepspeed_config import sums_in_fp32
from infctx.training.hardware import Hardware
from infctx.training.muon import Muon
from infctx.training.optimizer import optimizer_class
from infctx.training.run import Batch
from infctx.training.sizes import KEYS, Sizes, dependent_options, free_keys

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
