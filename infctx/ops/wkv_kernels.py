"""The implementations of the WKV operators, each with its limits."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from infctx.native_build import BuildError
from infctx.ops import chunked, cpu_library, fla_kernels, native, reference, selfcheck
from infctx.ops.cuda import launch, wkv7_chunked, wkv_recurrent

logger = logging.getLogger(__name__)

Operator = Literal["wkv4", "wkv6", "wkv7"]


class WkvTask(NamedTuple):
    """What a kernel is asked to run."""

    operator: Operator
    device: torch.device
    head_size: int
    dtype: torch.dtype
    """The dtype of the sequences."""
    trained_state: bool = False


@dataclass(frozen=True, eq=False)
class WkvKernel:
    name: str
    implementation: object
    """A module with a function for each operator that it supports."""
    unsupported: Callable[[WkvTask], str | None] = lambda task: None
    """Returns why the kernel does not support a task, or None if it does."""
    tolerances: Mapping[torch.dtype, float] | None = None
    """The relative L2 errors that the self-check allows, by a result's dtype. None skips the self-check."""

    def function(self, operator: Operator) -> selfcheck.Wkv:
        return getattr(self.implementation, operator)

    def fault(self, task: WkvTask) -> str | None:
        """Build the kernel and run its self-check. Return why it cannot be used, or None if it can."""
        if (reason := self.unsupported(task)) or self.tolerances is None:
            return reason
        if self.name == "fla":
            logger.warning("Triton is compiling and tuning fla's kernels. The first time, that takes some minutes.")
        return selfcheck.wkv_fault(self.function(task.operator), *task, self.tolerances)


def cuda_disabled() -> str | None:
    return "RWKV_NO_CUDA is set" if os.environ.get("RWKV_NO_CUDA", "").lower() in ("1", "true", "yes") else None


def _cpp_limit(task: WkvTask) -> str | None:
    if task.device.type != "cpu":
        return f"it runs on a CPU only, not on {task.device.type!r}"
    try:
        cpu_library.load()
    except BuildError as error:
        return str(error)
    return None


def _gpu_limit(task: WkvTask) -> str | None:
    if not launch.serves(task.device):
        return f"it runs on a GPU only, not on {task.device.type!r}"
    return f"it does not take {task.dtype}" if task.dtype == torch.float64 else None


def _fla_limit(task: WkvTask) -> str | None:
    if reason := _gpu_limit(task):
        return reason
    if task.operator == "wkv4" or task.head_size < fla_kernels.SMALLEST_HEAD_SIZE:
        return f"it takes RWKV-5 and later, with a head size of {fla_kernels.SMALLEST_HEAD_SIZE} or more"
    return fla_kernels.unavailable()


def _recurrent_limit(task: WkvTask) -> str | None:
    if reason := _gpu_limit(task) or cuda_disabled():
        return reason
    if task.operator != "wkv4" and task.head_size != wkv_recurrent.HEAD_SIZE:
        return f"it takes a head size of {wkv_recurrent.HEAD_SIZE}, and this model has {task.head_size}"
    return None


def _chunked_limit(task: WkvTask) -> str | None:
    if reason := _gpu_limit(task) or cuda_disabled():
        return reason
    if (task.operator, task.head_size, task.dtype) != ("wkv7", wkv7_chunked.HEAD_SIZE, torch.bfloat16):
        return f"it takes RWKV-7 in bf16, with a head size of {wkv7_chunked.HEAD_SIZE}"
    if launch.card(task.device).capability < wkv7_chunked.MIN_CAPABILITY:
        return "it needs bf16 tensor cores, which came with Ampere"
    return None


_CUDA_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-4, torch.bfloat16: 2e-3}
_TF32_TOLERANCES = {torch.float32: 1e-2, torch.float16: 1e-2, torch.bfloat16: 2e-2}

WKV_KERNELS = {
    kernel.name: kernel
    for kernel in (
        WkvKernel("cuda_chunked", wkv7_chunked, _chunked_limit, _CUDA_TOLERANCES),
        WkvKernel("cuda_recurrent", wkv_recurrent, _recurrent_limit, _CUDA_TOLERANCES),
        WkvKernel("fla", fla_kernels, _fla_limit, _TF32_TOLERANCES),
        WkvKernel("cpp", native, _cpp_limit),
        WkvKernel("torch", chunked),
        WkvKernel("reference", reference),
    )
}
