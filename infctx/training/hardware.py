"""Check the hardware settings against this machine, before Lightning fails on them in its own words."""

import logging
from typing import Any

import torch
from lightning.pytorch.accelerators import Accelerator, CPUAccelerator, CUDAAccelerator, MPSAccelerator
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment

from infctx.errors import UserError
from infctx.ops.matmul import cpu_has_bf16
from infctx.options.precision import LIGHTNING_NAMES, read_precision

log = logging.getLogger(__name__)

PRODUCT_DTYPES = {
    "bf16-mixed": torch.bfloat16,
    "16-mixed": torch.float16,
    "32-true": torch.float32,
    "64-true": torch.float64,
}


def check_accelerator(accelerator: str | Accelerator) -> None:
    if accelerator in ("gpu", "cuda") and device_type(accelerator) == "cpu":
        reason = "torch finds no GPU" if torch.version.cuda or torch.version.hip else "this torch is a CPU-only build"
        raise UserError(
            f"trainer.accelerator is {accelerator!r}, but {reason}. "
            "Set it to 'cpu' or 'auto' to train on the CPU, or install a GPU driver and a torch build for it."
        )


def check_processes(environment: ClusterEnvironment, wanted: int) -> None:
    """Too few would wait for ever, or leave GPUs idle. Too many would each train alone, into the same files."""
    if not isinstance(environment, LightningEnvironment) and (started := environment.world_size()) != wanted:
        launcher = type(environment).__name__.removesuffix("Environment").replace("TorchElastic", "torchrun")
        raise UserError(
            f"{launcher} started {started} process(es), but trainer.devices x trainer.num_nodes is {wanted}. "
            "Start one process for each device (with srun: --ntasks-per-node), or change those keys."
        )


def choose_precision(requested: int | str | None, accelerator: str | Accelerator) -> Any:
    """Lightning's name for the precision that the run will use."""
    precision = LIGHTNING_NAMES[read_precision(requested)]
    if device_type(accelerator) == "cpu":
        if precision == "bf16-mixed" and not cpu_has_bf16():
            log.warning("This CPU has no bf16 instructions, and imitating them is many times slower: using fp32.")
            return "32-true"
        if precision == "16-mixed":
            log.warning("trainer.precision 16 is for GPUs: using fp32.")
            return "32-true"
    on_gpu = device_type(accelerator) == "cuda"
    if precision == "bf16-mixed" and on_gpu and not torch.cuda.is_bf16_supported(including_emulation=False):
        log.warning("This GPU has no bf16 instructions: using fp32. trainer.precision 16 would be faster.")
        return "32-true"
    return precision


def device_type(accelerator: str | Accelerator) -> str:
    if isinstance(accelerator, Accelerator):
        return "cpu" if isinstance(accelerator, CPUAccelerator) else "other"
    if accelerator in ("auto", "gpu", "cuda"):
        if CUDAAccelerator.is_available():
            return "cuda"
        return "mps" if accelerator != "cuda" and MPSAccelerator.is_available() else "cpu"
    return accelerator
