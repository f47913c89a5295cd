"""Check the hardware settings against this machine, before Lightning fails on them in its own words."""

from typing import Any

import torch
from lightning.pytorch.accelerators import Accelerator, CPUAccelerator, CUDAAccelerator, MPSAccelerator
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment

from infctx.config.precision import LIGHTNING_NAMES, read_precision
from infctx.errors import UserError
from infctx.ops.devices import DTYPES, automatic_device_type, choose_device, unseen_gpu, usable_precision

COMPUTE_DTYPES = {LIGHTNING_NAMES[name]: dtype for name, dtype in DTYPES.items()}


def choose_accelerator(accelerator: str | Accelerator) -> str | Accelerator:
    """Resolve `auto`, for which Lightning would take Apple's GPU or a card that torch cannot use."""
    if accelerator == "auto":
        return choose_device("auto").type
    if accelerator in ("gpu", "cuda") and device_type(accelerator) == "cpu":
        reason = "torch finds no GPU" if torch.version.cuda or torch.version.hip else "this torch is a CPU-only build"
        remedy = "Set it to 'cpu' or 'auto' to train on the CPU, or install a GPU driver and a torch build for it."
        raise UserError(f"trainer.accelerator is {accelerator!r}, but {reason}. {unseen_gpu() or remedy}")
    return accelerator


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
    precision, kind = read_precision(requested), device_type(accelerator)
    if kind in ("cpu", "cuda", "mps"):
        precision = usable_precision(precision, torch.device(kind))
    return LIGHTNING_NAMES[precision]


def device_type(accelerator: str | Accelerator) -> str:
    if isinstance(accelerator, Accelerator):
        kinds = {CPUAccelerator: "cpu", CUDAAccelerator: "cuda", MPSAccelerator: "mps"}
        return next((name for kind, name in kinds.items() if isinstance(accelerator, kind)), "other")
    if accelerator == "gpu" and MPSAccelerator.is_available():
        return "mps"
    return automatic_device_type() if accelerator in ("auto", "gpu", "cuda") else accelerator
