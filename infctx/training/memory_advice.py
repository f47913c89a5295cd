"""What to change when a run does not fit, cheapest first."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from infctx.errors import UserError
from infctx.ops.devices import is_out_of_memory
from infctx.ops.host_memory import free_memory, resident_memory
from infctx.training.distributed.deepspeed import ZeroStrategy
from infctx.training.distributed.deepspeed_config import sums_in_fp32
from infctx.training.memory import estimate_memory

log = logging.getLogger(__name__)

# More than any run needs for a parameter, and for a channel of a token in a layer.
_MOST_BYTES = 32, 400


@contextmanager
def advising_on_memory(module: Any, trainer: Any) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        cause = ". ".join(str(error).strip().partition("\n")[0].split(". ")[:3]).rstrip(".") or "on the host"
        raise UserError(f"Out of memory ({cause}).\n{memory_advice(module, trainer)}") from error


def warn_if_short_of_memory(module: Any, trainer: Any, datamodule: Any) -> None:
    """For a CPU, where the system kills a process that does not fit without letting it say a word."""
    if trainer.strategy.root_device.type != "cpu" or not trainer.is_global_zero or (free := free_memory()) is None:
        return
    spec, options = module.model.spec, module.options
    width = options.ctx_len if options.bptt_learning else datamodule.longest_row or options.ctx_len
    counts = (
        module.tuning.trainable + module.tuning.frozen,
        trainer.microbatch_size * width * spec.n_embd * spec.n_layer,
    )
    if trainer.num_devices * sum(map(int.__mul__, counts, _MOST_BYTES)) < free / 2:
        return
    held = resident_memory()
    needed = trainer.num_devices * estimate_memory(module, trainer, datamodule).total
    if needed > free + held:
        log.warning(
            f"This run needs about {needed / 1e9:.1f} GB of memory and {free / 1e9:.1f} GB are free, so the system may "
            f"kill it.\n{memory_advice(module, trainer)}"
        )


def memory_advice(module: Any, trainer: Any) -> str:
    groups = {
        "These do not change the result:": _free_remedies(module.options, trainer),
        "Then:": _costly_remedies(module.options, trainer),
    }
    lines = ["Try these in order. `infctx check` with the same arguments estimates the memory."]
    for title, remedies in groups.items():
        lines += [title, *(f"  {remedy}" for remedy in remedies)] if remedies else []
    return "\n".join(lines)


def _defined_by_ctx_len(options: Any) -> list[str]:
    is_set = {
        "bptt_learning_range": options.bptt_learning_range > 0,
        "bptt_truncated_learning": options.bptt_truncated_learning,
        "ctx_len_cutoffs": options.ctx_len_cutoffs,
    }
    return [f"model.{key}" for key, value in is_set.items() if value]


def _free_remedies(options: Any, trainer: Any) -> list[str]:
    remedies = []
    if trainer.val_microbatch_size > trainer.microbatch_size:
        remedies.append(f"--trainer.val_microbatch_size={trainer.microbatch_size}, if it happened in validation")
    if trainer.microbatch_size > 1:
        # Without target_batch_size, the samples of a step would halve too.
        batch = f" --trainer.target_batch_size={trainer.samples_per_step}" * (trainer.target_batch_size < 1)
        batch += " --trainer.accumulate_grad_batches=1" * (trainer.accumulation > 1)
        remedies.append(f"--trainer.microbatch_size={trainer.microbatch_size // 2}{batch}, and so on down to 1")
    if not options.bptt_learning:
        idle = " --model.bptt_learning_range=-1" * (options.bptt_learning_range > 0)
        idle += " --model.bptt_truncated_learning=false" * options.bptt_truncated_learning
        remedies.append(f"--model.bptt_learning=true{idle}, so that a long sample is not in memory all at once")
    if options.ctx_len > 1 and not _defined_by_ctx_len(options):
        remedies.append(f"--model.ctx_len={options.ctx_len // 2}, or lower: longer samples keep their exact gradient")
    if not options.grad_cp:
        remedies.append("--model.grad_cp=true, for up to a third more time")
    return remedies


def _costly_remedies(options: Any, trainer: Any) -> list[str]:
    remedies, strategy = [], trainer.strategy
    is_16_bit = trainer.compute_dtype.itemsize == 2
    if strategy.root_device.type == "cuda" and not is_16_bit:
        remedies.append("--trainer.precision=bf16 halves a frozen model and most activations, and is faster")
    if options.ctx_len > 1 and (keys := _defined_by_ctx_len(options)):
        remedies.append(
            f"--model.ctx_len={options.ctx_len // 2}. With {' and '.join(keys)} set, this CHANGES the result"
        )
    if not (options.uses_lora or options.tunes_state):
        remedies.append("--model.lora_r=16 --model.lr_init=2e-4: LoRA trains small matrices beside a frozen model")
    elif options.quantization != "nf4":
        remedies.append("--model.quantization=nf4 keeps the frozen model in 4 bits, at some cost in quality")
    if strategy.root_device.type == "cpu":
        return [*remedies, "Use fewer trainer.devices." if trainer.num_devices > 1 else "Use a smaller model."]
    if trainer.world_size > 1 and not hasattr(strategy, "shard"):
        remedies.append("--trainer.strategy=fsdp shares the model out over the devices: slower, with the same result")
    if is_16_bit and hasattr(strategy, "stage") and sums_in_fp32(strategy.config) and not _offloads_gradient(strategy):
        remedies.append("--trainer.grad_accum_dtype=16-bit shrinks the gradient's sum, which then loses small terms")
    stage = 3 if getattr(strategy, "offloads", False) or getattr(strategy, "stage", 0) == 3 else 2
    if getattr(strategy, "strategy_name", "") != "deepspeed_stage_3_offload":
        remedies.append(f"--trainer.strategy=deepspeed_stage_{stage}_offload uses the host's memory, and is slower")
    return remedies


def _offloads_gradient(strategy: ZeroStrategy) -> bool:
    """Stage 2 keeps an fp32 sum on the GPU even when it offloads."""
    return strategy.offloads and strategy.stage == 3
