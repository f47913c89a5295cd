"""The devices, ranks and strategy of a run, and checks of the hardware settings against this machine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch.accelerators import Accelerator, MPSAccelerator
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment

from infctx.bptt.plan import Topology
from infctx.config.trainer import LIGHTNING_NAMES, read_precision
from infctx.errors import UserError
from infctx.ops.devices import DTYPES, automatic_device_type, choose_device, explain_unusable_gpu, usable_precision

COMPUTE_DTYPES = {LIGHTNING_NAMES[name]: dtype for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class StrategyTraits:
    """The properties of a strategy that other code depends on. The defaults describe one device and DDP."""

    name: str = "ddp"
    is_sharded: bool = False
    """Whether the weights, the gradients or the optimizer's state are split over the ranks."""
    zero_stage: int = 0
    """DeepSpeed's ZeRO stage, or 0 without DeepSpeed."""
    offloads_optimizer: bool = False
    wants_cpu_adam: bool = False
    deepspeed_config: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    """This rank's device."""
    local_devices: tuple[torch.device, ...]
    """The devices of all ranks on this machine."""
    precision: str
    """Lightning's name for the precision that the run uses, which may differ from the config's."""
    topology: Topology = field(default_factory=Topology)
    """The ranks as purely data-parallel. A step may regroup them for sequence parallelism."""
    strategy: StrategyTraits = field(default_factory=StrategyTraits)
    planned_memory: float | None = None
    """The bytes of each GPU, if this describes a machine that `check` plans for and not this one."""

    @property
    def compute_dtype(self) -> torch.dtype:
        return COMPUTE_DTYPES[self.precision]

    @property
    def autocasts(self) -> bool:
        """Whether matmuls run in 16 bits on fp32 weights. DeepSpeed rounds the whole model instead."""
        return self.compute_dtype.itemsize == 2 and not self.strategy.zero_stage

    @property
    def may_keep_weight_copies(self) -> bool:
        """Whether autocast casts whole matrices to 16 bits, so that copies could be kept for a step."""
        return self.compute_dtype.itemsize == 2 and not self.strategy.is_sharded


@contextmanager
def environment_variables(**values: str) -> Iterator[None]:
    """Set environment variables within the block."""
    earlier = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in earlier.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def choose_accelerator(accelerator: str | Accelerator) -> str | Accelerator:
    """Resolve `auto`, for which Lightning would take Apple's GPU or a GPU that torch cannot use."""
    if accelerator == "auto":
        return choose_device("auto").type
    if accelerator in ("gpu", "cuda") and device_type(accelerator) == "cpu":
        reason = "torch finds no GPU" if torch.version.cuda or torch.version.hip else "this torch is a CPU-only build"
        remedy = "Set it to 'cpu' or 'auto' to train on the CPU, or install a GPU driver and a torch build for it."
        raise UserError(f"trainer.accelerator is {accelerator!r}, but {reason}. {explain_unusable_gpu() or remedy}")
    return accelerator


def check_processes(environment: ClusterEnvironment, wanted: int) -> None:
    """Check the launcher's process count. Too few would hang, and too many would each train alone into one place."""
    if not isinstance(environment, LightningEnvironment) and (started := environment.world_size()) != wanted:
        launcher = type(environment).__name__.removesuffix("Environment").replace("TorchElastic", "torchrun")
        raise UserError(
            f"{launcher} started {started} process(es), but trainer.devices x trainer.num_nodes is {wanted}. "
            "Start one process for each device (with srun: --ntasks-per-node), or change those keys."
        )


def choose_precision(requested: int | str | None, accelerator: str | Accelerator) -> str:
    """Return Lightning's name for the precision that the run will use."""
    precision, kind = read_precision(requested), device_type(accelerator)
    if kind in ("cpu", "cuda", "mps"):
        precision = usable_precision(precision, torch.device(kind))
    return LIGHTNING_NAMES[precision]


def device_type(accelerator: str | Accelerator) -> str:
    if isinstance(accelerator, Accelerator):
        return accelerator.name()
    if accelerator == "gpu" and MPSAccelerator.is_available():
        return "mps"
    return automatic_device_type() if accelerator in ("auto", "gpu", "cuda") else accelerator
