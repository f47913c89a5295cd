"""The machine that `check` reports on: this one, or a planned one, which needs neither a GPU nor DeepSpeed here."""

import os
import platform
import re
import subprocess
from dataclasses import dataclass, replace
from importlib.metadata import PackageNotFoundError, version

import torch

from infctx.config.load import Config
from infctx.config.trainer import LIGHTNING_NAMES, TrainerOptions, read_precision
from infctx.files import cache_directory
from infctx.native_build import BuildError
from infctx.ops import cpu_library
from infctx.ops.cuda import compiler
from infctx.ops.devices import explain_unusable_gpu
from infctx.ops.host_memory import free_memory
from infctx.training.distributed.deepspeed_config import zero_traits
from infctx.training.hardware import Hardware, StrategyTraits

_ZERO_NAME = re.compile(r"deepspeed_stage_(1|[23](?:_offload)?)")
_PACKAGES = ("infctx", "torch", "lightning", "deepspeed", "bitsandbytes", "fla-core", "wandb")


@dataclass(frozen=True)
class PlannedMachine:
    gpu_memory: float
    """The GB of each GPU."""
    gpus: int | None = None
    """The GPUs in each node. None leaves that to `trainer.devices`, where `auto` counts as 1."""

    def stand_in(self, config: Config) -> Config:
        """Return a config with as many CPU ranks, for which a trainer can be built here."""
        options = config.trainer
        gpus = self.gpus or _count(options.devices)
        options = replace(options, accelerator="cpu", devices=gpus, precision=32)
        if _ZERO_NAME.fullmatch(str(options.strategy)):
            options = replace(options, strategy="ddp", grad_accum_dtype="fp32")
        return replace(config, trainer=options)

    def hardware(self, options: TrainerOptions, stand_in: Hardware) -> Hardware:
        devices = tuple(torch.device("cuda", index) for index in range(len(stand_in.local_devices)))
        return Hardware(
            devices[0],
            devices,
            LIGHTNING_NAMES[read_precision(options.precision)],
            stand_in.topology,
            named_traits(options) or stand_in.strategy,
            planned_memory=1e9 * self.gpu_memory,
        )


def named_traits(options: TrainerOptions) -> StrategyTraits | None:
    """Return what the estimate needs to know of a sharded strategy that is given by name, with Lightning's defaults."""
    if options.strategy == "fsdp":
        return StrategyTraits("fsdp", is_sharded=True)
    if not (match := _ZERO_NAME.fullmatch(str(options.strategy))):
        return None
    stage, offloads = int(match[1][0]), match[1].endswith("offload")
    zero: dict[str, object] = {"stage": stage, "reduce_bucket_size": 2e8, "overlap_comm": stage > 1}
    if offloads:
        zero |= {key: {"device": "cpu"} for key in ["offload_optimizer", "offload_param"][: stage - 1]}
    sums = {"data_types": {"grad_accum_dtype": "fp32"}, "communication_data_type": "fp32"}
    return zero_traits({"zero_optimization": zero} | (sums if options.grad_accum_dtype == "fp32" else {}))


def _count(devices: list[int] | int | str) -> int:
    """Count the GPUs in any of Lightning's spellings: 2, "2", [0, 3] or "0,3"."""
    if isinstance(devices, list) or "," in str(devices):
        return len(re.findall(r"\d+", str(devices)))
    return int(devices) if str(devices).isdigit() else 1


def describe_environment() -> dict[str, str]:
    free = "" if (memory := free_memory()) is None else f", {memory / 1e9:.1f} GB of memory free"
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    cards = ", ".join(f"{gpu.name} ({gpu.total_memory / 1e9:.0f} GB)" for gpu in gpus)
    no_gpu = "torch finds none" if torch.version.cuda or torch.version.hip else "none: this torch is a CPU-only build"
    lines = {
        "Software": ", ".join([f"Python {platform.python_version()}", *filter(None, map(_installed, _PACKAGES))]),
        "CPU": f"{os.cpu_count()} cores, {platform.machine()}, {torch.backends.cpu.get_cpu_capability()}{free}",
        "GPUs": explain_unusable_gpu() or cards or no_gpu,
        "Compiler": _compiler(),
    }
    if gpus and not torch.version.hip:
        lines["CUDA compiler"] = _cuda_compiler(gpus[0].major, gpus[0].minor)
    return lines | {"Cache": str(cache_directory())}


def _installed(package: str) -> str | None:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return None


def _cuda_compiler(major: int, minor: int) -> str:
    try:
        return f"NVRTC {compiler.version()}, for {compiler.architecture_for((major, minor))}"
    except BuildError as error:
        return str(error)


def _compiler() -> str:
    try:
        command = cpu_library.recipe("", openmp=True).compiler
        result = subprocess.run([*command, "--version"], stdin=subprocess.DEVNULL, capture_output=True, text=True)
        return f"{command[0]}: {result.stdout.splitlines()[0]}"
    except (BuildError, OSError) as error:
        return str(error)
    except IndexError:
        return f"{command[0]} does not tell its version"
