"""Turn `trainer.strategy` into a strategy that runs the sweep exactly."""

import re
from typing import Any

from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
    Strategy,
    StrategyRegistry,
)

from infctx.errors import UserError, did_you_mean
from infctx.training.distributed.deepspeed import ZeroStrategy, require_deepspeed
from infctx.training.distributed.sharded import ShardedStrategy
from infctx.training.hardware import StrategyTraits
from infctx.training.lightning_compat import checkpoints_activations, start_method_of, timeout_of

_NAMES = ("auto", "ddp", "fsdp", *(f"deepspeed_stage_{stage}" for stage in ("1", "2", "2_offload", "3", "3_offload")))


def choose_strategy(strategy: str | Strategy, device_type: str, **zero_settings: Any) -> str | Strategy:
    """Keep Lightning's strategy for one device and ddp. Replace its DeepSpeed and FSDP ones, keeping their settings."""
    name = strategy if isinstance(strategy, str) else type(strategy).__name__
    if re.search("spawn|fork|notebook", start_method_of(strategy)):
        raise UserError("trainer.strategy starts its ranks by spawning or forking, which is not supported. Use 'ddp'.")
    if name.startswith("deepspeed") and name in StrategyRegistry:
        require_deepspeed(device_type == "cpu")
        strategy = StrategyRegistry.get(name)
    if isinstance(strategy, DeepSpeedStrategy):
        return ZeroStrategy(strategy, **zero_settings, **_cluster_settings(strategy))
    if strategy == "fsdp" or isinstance(strategy, FSDPStrategy):
        from infctx.training.distributed.fsdp import FsdpStrategy

        if isinstance(strategy, FSDPStrategy):
            _check_fsdp_settings(strategy)
        return FsdpStrategy(**_cluster_settings(strategy))
    if isinstance(strategy, SingleDeviceStrategy | DDPStrategy):
        return strategy
    is_known = name == "auto" or (name in StrategyRegistry and name.startswith(("ddp", "single_device")))
    if isinstance(strategy, ModelParallelStrategy) or not is_known:
        advice = did_you_mean(name, _NAMES) if name not in StrategyRegistry else ""
        raise UserError(f"trainer.strategy is {name!r}; it must be one of {', '.join(_NAMES)}.{advice}")
    return strategy


def traits_of(strategy: Strategy | str) -> StrategyTraits:
    return strategy.traits if isinstance(strategy, ShardedStrategy) else StrategyTraits()


def _cluster_settings(strategy: Strategy | str) -> dict[str, Any]:
    if isinstance(strategy, str):
        return {}
    names = ("cluster_environment", "parallel_devices", "process_group_backend")
    return {"timeout": timeout_of(strategy)} | {name: getattr(strategy, name) for name in names}


def _check_fsdp_settings(strategy: FSDPStrategy) -> None:
    is_plain = not (
        strategy.cpu_offload.offload_params or strategy.mixed_precision or strategy.kwargs.keys() - {"use_orig_params"}
    )
    if not is_plain or checkpoints_activations(strategy) or strategy.sharding_strategy.name != "FULL_SHARD":
        raise UserError(
            "Of FSDPStrategy's arguments, infctx takes timeout and process_group_backend: it shards every block. "
            "For offloading use deepspeed_stage_3_offload, and for gradient checkpointing model.grad_cp."
        )
