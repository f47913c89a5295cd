"""Check the hardware settings against this machine, before Lightning fails on them in its own words."""

import logging
import re
from typing import Any

import torch
from lightning.pytorch.accelerators import Accelerator, CPUAccelerator, CUDAAccelerator, MPSAccelerator
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy, Strategy

from infctx.errors import UserError

log = logging.getLogger(__name__)

_PRECISIONS = {"bf16": "bf16-mixed", "16": "16-mixed", "32": "32-true", "64": "64-true"}
PRODUCT_DTYPES = {
    "bf16-mixed": torch.bfloat16,
    "16-mixed": torch.float16,
    "32-true": torch.float32,
    "64-true": torch.float64,
}


def check_accelerator(accelerator: str | Accelerator) -> None:
    if accelerator in ("gpu", "cuda") and _device_type(accelerator) == "cpu":
        reason = "torch finds no GPU" if torch.version.cuda or torch.version.hip else "this torch is a CPU-only build"
        raise UserError(
            f"trainer.accelerator is {accelerator!r}, but {reason}. "
            "Set it to 'cpu' or 'auto' to train on the CPU, or install a GPU driver and a torch build for it."
        )


def check_strategy(strategy: str | Strategy) -> None:
    if re.search(
        "spawn|fork|notebook", strategy if isinstance(strategy, str) else getattr(strategy, "_start_method", "")
    ):
        raise UserError("trainer.strategy starts its ranks by spawning or forking, which is not supported. Use 'ddp'.")
    if isinstance(strategy, str):
        supported = not strategy.startswith(("deepspeed", "fsdp", "xla"))
    else:
        supported = isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
        supported = supported and not isinstance(strategy, DeepSpeedStrategy)
    if not supported:
        name = strategy if isinstance(strategy, str) else type(strategy).__name__
        raise UserError(
            f"trainer.strategy is {name!r}, and sharded strategies are not supported yet. "
            "Use 'auto' or 'ddp', which train the same model but keep all of it on each device."
        )


def choose_precision(requested: int | str | None, accelerator: str | Accelerator) -> Any:
    """Lightning's name for the precision that the run will use."""
    name = "bf16" if requested is None else str(requested)
    precision = _PRECISIONS.get(name, name)
    if precision not in _PRECISIONS.values():
        why = " Weights of 16 bits would round small updates away." if name.endswith("16-true") else ""
        raise UserError(f"trainer.precision is {requested!r}; it must be one of {', '.join(_PRECISIONS)}.{why}")
    if _device_type(accelerator) == "cpu":
        if precision == "bf16-mixed" and not cpu_has_bf16():
            log.warning("This CPU has no bf16 instructions, and imitating them is many times slower: using fp32.")
            return "32-true"
        if precision == "16-mixed":
            log.warning("trainer.precision 16 is for GPUs: using fp32.")
            return "32-true"
    on_gpu = _device_type(accelerator) == "cuda"
    if precision == "bf16-mixed" and on_gpu and not torch.cuda.is_bf16_supported(including_emulation=False):
        log.warning("This GPU has no bf16 instructions: using fp32. trainer.precision 16 would be faster.")
        return "32-true"
    return precision


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def _device_type(accelerator: str | Accelerator) -> str:
    if isinstance(accelerator, Accelerator):
        return "cpu" if isinstance(accelerator, CPUAccelerator) else "other"
    if accelerator in ("auto", "gpu", "cuda"):
        if CUDAAccelerator.is_available():
            return "cuda"
        return "mps" if accelerator != "cuda" and MPSAccelerator.is_available() else "cpu"
    return accelerator
