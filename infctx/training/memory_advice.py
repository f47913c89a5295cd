"""What to change when a run does not fit, cheapest first."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from infctx.config.load import Config
from infctx.config.model import ModelOptions
from infctx.errors import UserError
from infctx.ops.devices import is_out_of_memory
from infctx.ops.host_memory import free_memory, resident_memory
from infctx.training.distributed.deepspeed_config import sums_in_fp32
from infctx.training.hardware import Hardware
from infctx.training.memory import estimate_memory
from infctx.training.run import Batch, RunSetup

log = logging.getLogger(__name__)

# Upper bounds on the bytes per parameter, and per channel of a token in a layer.
_MAX_PARAMETER_BYTES, _MAX_CHANNEL_BYTES = 32, 400


@contextmanager
def advising_on_memory(config: Config, hardware: Hardware) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        cause = ". ".join(str(error).strip().partition("\n")[0].split(". ")[:3]).rstrip(".") or "on the host"
        raise UserError(f"Out of memory ({cause}).\n{memory_advice(config, hardware)}") from error


def warn_if_short_of_memory(run: RunSetup) -> None:
    """Warn ahead on a CPU, where the system kills a process that does not fit without any message."""
    if run.hardware.device.type != "cpu" or (free := free_memory()) is None:
        return
    spec, options, tuning, ranks = run.spec, run.config.model, run.start.tuning, len(run.hardware.local_devices)
    width = options.ctx_len if options.bptt_learning else run.longest_row or options.ctx_len
    channels = run.batch.microbatch_size * width * spec.n_embd * spec.n_layer
    if ranks * ((tuning.trainable + tuning.frozen) * _MAX_PARAMETER_BYTES + channels * _MAX_CHANNEL_BYTES) < free / 2:
        return
    held = resident_memory()
    needed = ranks * estimate_memory(run).total
    if needed > free + held:
        log.warning(
            f"This run needs about {needed / 1e9:.1f} GB of memory and {free / 1e9:.1f} GB are free, so the system may "
            f"kill it.\n{memory_advice(run.config, run.hardware)}"
        )


def memory_advice(config: Config, hardware: Hardware) -> str:
    groups = {
        "These do not change the result:": _free_remedies(config, hardware),
        "Then:": _costly_remedies(config.model, hardware),
    }
    lines = ["Try these in order. `infctx check` with the same arguments estimates the memory."]
    for title, remedies in groups.items():
        lines += [title, *(f"  {remedy}" for remedy in remedies)] if remedies else []
    return "\n".join(lines)


def _defined_by_ctx_len(options: ModelOptions) -> list[str]:
    is_set = {
        "bptt_learning_range": options.bptt_learning_range > 0,
        "bptt_truncated_learning": options.bptt_truncated_learning,
        "ctx_len_cutoffs": options.ctx_len_cutoffs,
    }
    return [f"model.{key}" for key, value in is_set.items() if value]


def _free_remedies(config: Config, hardware: Hardware) -> list[str]:
    remedies, options, batch = [], config.model, Batch.of(config.trainer, hardware.topology)
    if batch.val_microbatch_size > batch.microbatch_size:
        remedies.append(f"--trainer.val_microbatch_size={batch.microbatch_size}, if it happened in validation")
    if batch.microbatch_size > 1:
        flags = [f"--trainer.microbatch_size={batch.microbatch_size // 2}"]
        if config.trainer.target_batch_size < 1:  # The samples of a step would otherwise halve too.
            flags.append(f"--trainer.target_batch_size={batch.samples_per_step}")
        if config.trainer.accumulate_grad_batches > 1:
            flags.append("--trainer.accumulate_grad_batches=1")
        remedies.append(f"{' '.join(flags)}, and so on down to 1")
    if not options.bptt_learning:
        flags = ["--model.bptt_learning=true"]
        if options.bptt_learning_range > 0:
            flags.append("--model.bptt_learning_range=-1")
        if options.bptt_truncated_learning:
            flags.append("--model.bptt_truncated_learning=false")
        remedies.append(f"{' '.join(flags)}, so that a long sample is not in memory all at once")
    if options.ctx_len > 1 and not _defined_by_ctx_len(options):
        remedies.append(f"--model.ctx_len={options.ctx_len // 2}, or lower: longer samples keep their exact gradient")
    if not options.grad_cp:
        remedies.append("--model.grad_cp=true, for up to a third more time")
    return remedies


def _costly_remedies(options: ModelOptions, hardware: Hardware) -> list[str]:
    remedies, strategy = [], hardware.strategy
    is_16_bit = hardware.compute_dtype.itemsize == 2
    if hardware.device.type == "cuda" and not is_16_bit:
        remedies.append("--trainer.precision=bf16 halves a frozen model and most activations, and is faster")
    if options.ctx_len > 1 and (keys := _defined_by_ctx_len(options)):
        remedies.append(
            f"--model.ctx_len={options.ctx_len // 2}. With {' and '.join(keys)} set, this CHANGES the result"
        )
    if not (options.uses_lora or options.tunes_state):
        remedies.append("--model.lora_r=16 --model.lr_init=2e-4: LoRA trains small matrices beside a frozen model")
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
        remedies.append(f"--trainer.strategy=deepspeed_stage_{stage}_offload uses the host's memory, and is slower")
    return remedies
