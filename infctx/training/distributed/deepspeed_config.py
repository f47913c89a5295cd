"""Build DeepSpeed's config from a named strategy or the user's JSON, adding the settings that exact training needs."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning.pytorch.strategies import DeepSpeedStrategy

from infctx.errors import UserError
from infctx.training.hardware import StrategyTraits

log = logging.getLogger(__name__)

# infctx's own config overrides these keys, so that a run gives the same result under every strategy.
_DECIDED_BY = {
    "optimizer": "the keys under model:",
    "scheduler": "model.lr_init and the keys after it",
    "train_batch_size": "trainer.target_batch_size",
    "gradient_accumulation_steps": "trainer.target_batch_size",
    "train_micro_batch_size_per_gpu": "trainer.microbatch_size",
    "gradient_clipping": "trainer.gradient_clip_val",
    "amp": "trainer.precision",
    "torch_autocast": "trainer.precision",
    "checkpoint": "the checkpoint callback",
    "prescale_gradients": "infctx",
    "managed_gradient_accumulation": "infctx",
}
_REFUSED = ("elasticity", "pipeline", "tensor_parallel", "compression_training", "sparse_gradients")
_REFUSED_IN_ZERO = (
    "zero_quantized_weights",
    "zero_quantized_nontrainable_weights",
    "zero_quantized_gradients",
    "elastic_checkpoint",
    "zenflow",
)


def check_json(config: object) -> None:
    """Check a config file here, since Lightning's error would not name it."""
    if isinstance(config, str | Path):
        try:
            json.loads(Path(config).read_text(encoding="utf-8"))
        except OSError as error:
            raise UserError(f"Cannot read the DeepSpeed config {str(config)!r}: {error.strerror}.") from error
        except ValueError as error:
            raise UserError(f"The DeepSpeed config {str(config)!r} is not valid JSON: {error}.") from error


def zero_config(stock: DeepSpeedStrategy, precision: str, clip_norm: float, fp32_accumulation: bool) -> dict[str, Any]:
    """Return the engine's config, from the one that Lightning's strategy has made or read."""
    if precision == "64-true":
        raise UserError("DeepSpeed has no 64-bit training. Set trainer.precision to 32, or use ddp or fsdp.")
    config = _without_auto(stock.config)
    zero = config.get("zero_optimization")
    if not isinstance(zero, dict) or zero.get("stage") not in (1, 2, 3):
        raise UserError("The DeepSpeed config needs a zero_optimization.stage of 1, 2 or 3. For none, use ddp.")
    if refused := next(_unsupported(config, zero), None):
        raise UserError(f"The DeepSpeed settings ask for {refused}, which infctx does not support. Remove it.")
    if "gradient_clipping" in config and not clip_norm:
        clip_norm = config.pop("gradient_clipping")
    ours = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1, "gradient_clipping": clip_norm}
    ignored = {key: owner for key, owner in _DECIDED_BY.items() if key in config and config.pop(key) != ours.get(key)}
    for key, is_used in (("bf16", precision == "bf16-mixed"), ("fp16", precision == "16-mixed")):
        if config.setdefault(key, {}).get("enabled", is_used) != is_used:
            ignored[f"{key}.enabled"] = "trainer.precision"
        config[key]["enabled"] = is_used
    if any(config.pop("activation_checkpointing", {}).values()):
        ignored["activation_checkpointing"] = "model.grad_cp"
    for key, owner in ignored.items():
        log.warning(f"{key} in the DeepSpeed config has no effect: {owner} decides that.")

    scaling = ("loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis", "min_loss_scale")
    config["fp16"] = {name: getattr(stock, name) for name in scaling} | config["fp16"]
    # Without the first, a non-finite gradient is applied. Without the second, stage 1 adds earlier segments again.
    config["bf16"] |= {"check_grad_overflow": True, "immediate_grad_update": True}
    if fp32_accumulation:
        config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
        config.setdefault("communication_data_type", "fp32")
    zero["compute_grad_norm"] = True
    if zero["stage"] == 1:  # It would reduce the gradient after every segment.
        zero["overlap_comm"] = False
    return config | ours | {"zero_allow_untested_optimizer": True}


def zero_traits(config: dict[str, Any]) -> StrategyTraits:
    stage, offloads = config["zero_optimization"]["stage"], _offloads_optimizer(config)
    name = f"deepspeed_stage_{stage}{'_offload' if offloads else ''}"
    wants_cpu_adam = offloads and config.get("zero_force_ds_cpu_optimizer", True)
    return StrategyTraits(name, True, stage, offloads, wants_cpu_adam, config)


def _offloads_optimizer(config: dict[str, Any]) -> bool:
    zero = config["zero_optimization"]
    return bool(zero.get("cpu_offload")) or (zero.get("offload_optimizer") or {}).get("device") == "cpu"


def sums_in_fp32(config: dict[str, Any]) -> bool:
    return bool(config.get("data_types", {}).get("grad_accum_dtype") == "fp32")


def bucket_bytes(config: dict[str, Any], trained_sizes: list[int], itemsize: int, on_cpu: bool) -> float:
    """Estimate the buffers through which gradients are reduced, given the weights' bytes per entry."""
    zero, largest = config["zero_optimization"], max(trained_sizes)
    bucket = float(zero.get("reduce_bucket_size", 5e8))
    filled = min(bucket, sum(trained_sizes))
    if zero["stage"] != 2:
        return (4 if sums_in_fp32(config) else itemsize) * filled
    # Buckets are allocated whole, but on a CPU the pages that are never written take no memory.
    buckets = (2 if zero.get("overlap_comm") else 1) * (filled if on_cpu else bucket)
    in_flight = max(filled, largest)  # It is flattened, and then converted for the all-reduce.
    oversized_copy = largest if largest > bucket else 0
    offload_scratch = largest if _offloads_optimizer(config) else 0
    converted = 4 * in_flight if itemsize == 2 and config.get("communication_data_type") == "fp32" else 0
    return itemsize * (buckets + in_flight + oversized_copy + offload_scratch) + converted


def _without_auto(settings: Any) -> Any:
    """Return a copy without the "auto" values that configs for the Hugging Face Trainer have."""
    if not isinstance(settings, dict):
        return settings
    return {key: _without_auto(value) for key, value in settings.items() if value != "auto"}


def _unsupported(config: dict[str, Any], zero: dict[str, Any]) -> Iterator[str]:
    """Yield the settings that change the result, or the layout of the shards."""
    yield from filter(config.get, _REFUSED)
    yield from filter(zero.get, _REFUSED_IN_ZERO)
    if zero.get("mics_shard_size", -1) > 0:
        yield "mics_shard_size"
    yield from (key for key in config.get("bf16", {}) | config.get("fp16", {}) if "master_weights" in key)
    for key in ("offload_optimizer", "offload_param"):
        offload = zero.get(key) or {}
        if offload.get("device") == "nvme":
            yield f"{key} to NVMe"
        if offload.get("super_offload"):
            yield f"{key}.super_offload"
        if offload.get("ratio", 1) != 1:
            yield f"{key}.ratio"
