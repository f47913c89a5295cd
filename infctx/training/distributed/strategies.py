"""From `trainer.strategy` to a strategy that runs the sweep exactly."""

import os
import re
from functools import partial
from importlib.util import find_spec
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
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from infctx.errors import UserError, did_you_mean
from infctx.training.distributed.deepspeed import ZeroStrategy
from infctx.training.distributed.deepspeed_config import import_deepspeed

_NAMES = ("auto", "ddp", "fsdp", *(f"deepspeed_stage_{stage}" for stage in ("1", "2", "2_offload", "3", "3_offload")))


def require_deepspeed(on_cpu: bool) -> None:
    """Import it before Lightning does."""
    if (spec := find_spec("deepspeed")) is None or spec.origin is None:  # A plain folder of that name has no origin.
        raise UserError(
            "trainer.strategy needs DeepSpeed, which is not installed. In infctx's folder, run: "
            'pip install ".[deepspeed]"\nOr use ddp or fsdp, which train the same model without it.'
        )
    if on_cpu:  # DeepSpeed would take a GPU if there is one, and decides as it is imported.
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import_deepspeed()


def choose_strategy(strategy: str | Strategy, device_type: str, **zero_settings: Any) -> str | Strategy:
    """Lightning's own for one device and ddp. Its sharded ones only lend their settings to ours."""
    name = strategy if isinstance(strategy, str) else type(strategy).__name__
    if re.search("spawn|fork|notebook", getattr(strategy, "_start_method", name)):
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


def keep_ddp_on_default_stream(strategy: Strategy) -> None:
    """Lightning builds DDP on a side stream, for CUDA graphs. Each backward pass then warns, and waits for that stream.

    The instance is changed, since Lightning makes it from a name, or the user from a class path.
    """
    if isinstance(strategy, DDPStrategy) and type(strategy)._setup_model is DDPStrategy._setup_model:
        strategy._setup_model = partial(_wrap_in_ddp, strategy)  # type: ignore[method-assign]


def _wrap_in_ddp(strategy: DDPStrategy, model: nn.Module) -> DistributedDataParallel:
    return DistributedDataParallel(model, device_ids=strategy.determine_ddp_device_ids(), **strategy._ddp_kwargs)


def _cluster_settings(strategy: Any) -> dict[str, Any]:
    if isinstance(strategy, str):
        return {}
    names = ("cluster_environment", "parallel_devices", "process_group_backend")
    return {"timeout": strategy._timeout} | {name: getattr(strategy, name) for name in names}


def _check_fsdp_settings(strategy: FSDPStrategy) -> None:
    is_plain = not (
        strategy.cpu_offload.offload_params or strategy.mixed_precision or strategy.kwargs.keys() - {"use_orig_params"}
    )
    if not is_plain or strategy._activation_checkpointing_kwargs or strategy.sharding_strategy.name != "FULL_SHARD":
        raise UserError(
            "Of FSDPStrategy's arguments, infctx takes timeout and process_group_backend: it shards every block. "
            "For offloading use deepspeed_stage_3_offload, and for activation checkpointing model.grad_cp."
        )
