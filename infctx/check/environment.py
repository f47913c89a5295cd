"""Describe this machine's software, CPU, GPUs and compilers."""

import os
import platform
import subprocess
from importlib.metadata import PackageNotFoundError, version

import torch

from infctx.files import cache_directory
from infctx.native_build import BuildError
from infctx.ops import cpu_library
from infctx.ops.cuda import compiler
from infctx.ops.devices import explain_unusable_gpu
from infctx.ops.host_memory import free_memory

_PACKAGES = ("infctx", "torch", "lightning", "deepspeed", "bitsandbytes", "fla-core", "wandb")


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
