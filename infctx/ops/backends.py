"""The WKV kernels with their limits, and the choice of a model's kernels.

Kernels are tried in a fixed order, and on a GPU each must pass its self-check.
"""

import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from infctx.errors import UserError, did_you_mean
from infctx.native_build import BuildError
from infctx.ops import chunked, cpu_library, fla_kernels, matmul, native, reference, selfcheck
from infctx.ops.cuda import launch, wkv7_chunked, wkv_recurrent
from infctx.ops.fused.formulas import Formula, Kind, LossRows, SoftmaxLoss, Tensors
from infctx.ops.fused.kernels import CPU_DTYPES, CpuKernel, CudaKernel, Kernel, unsupported_on_gpu
from infctx.ops.matmul import linear
from infctx.ops.wkv_base import Operator

logger = logging.getLogger(__name__)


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
    implementation: ModuleType
    """Its function `wkv` maps `WkvInputs` to the output and the final state."""
    unsupported: Callable[[WkvTask], str | None] = lambda task: None
    """Returns why the kernel does not support a task, or None if it does."""
    tolerances: Mapping[torch.dtype, float] | None = None
    """The relative L2 errors that the self-check allows, by a result's dtype. None skips the self-check."""

    def fault(self, task: WkvTask) -> str | None:
        """Build the kernel and run its self-check. Return why it cannot be used, or None if it can."""
        if (reason := self.unsupported(task)) or self.tolerances is None:
            return reason
        if self.name == "fla":
            logger.warning("Triton is compiling and tuning fla's kernels. The first time, that takes some minutes.")
        return selfcheck.wkv_fault(self.implementation.wkv, *task, self.tolerances)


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


BACKENDS = ("auto", "cuda", *WKV_KERNELS)
_UNFUSED = ("torch", "reference")
_EXCLUDED_REASON = "another rank cannot use it"


class Request(NamedTuple):
    """What a model needs, and what its user asked for."""

    operator: Operator
    device: torch.device
    head_size: int
    dtype: torch.dtype = torch.float32
    """The compute dtype."""
    wkv: str = "auto"
    formulas: tuple[Formula, ...] = ()
    """The formulas to run as fused kernels."""
    trained_state: bool = False
    excluded: frozenset[str] = frozenset()
    """The names of kernels that another rank cannot use."""


@dataclass(frozen=True, eq=False)
class Backend:
    """The kernels for one model, device and compute dtype."""

    dtype: torch.dtype
    wkv: WkvKernel = WKV_KERNELS["torch"]
    fused: Mapping[Formula, Kernel] = field(default_factory=dict)
    """Any other formula runs in its PyTorch form."""
    passed_over: Mapping[str, str] = field(default_factory=dict)
    """The preferred kernels that cannot be used, by name, each with the reason."""

    def run(
        self, formula: Formula, inputs: Tensors, parameters: Sequence[Tensor] = (), resets: Tensor | None = None
    ) -> Sequence[Tensor]:
        if kernel := self._kernel(formula, inputs[0]):
            return kernel(inputs, parameters, resets)
        outputs = formula.unfused(inputs, parameters, resets)
        return [y.to(kind.dtype(self.dtype)) for y, kind in zip(outputs, formula.signature().outputs, strict=True)]

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """Return `hidden @ weight.T`, laid out for `softmax_loss_`. It has no gradient."""
        vocab_size = len(weight)
        kernel = self._loss_kernel(vocab_size, hidden)
        if not (kernel and kernel.row_padding):
            return linear(hidden, weight).contiguous()
        padded = hidden.new_empty(len(hidden), vocab_size + kernel.row_padding)
        return torch.mm(hidden, weight.T, out=padded[:, :vocab_size])

    def softmax_loss_(self, logits: Tensor, rows: LossRows, gives_gradient: bool) -> None:
        kernel = self._loss_kernel(logits.shape[1], logits)
        (kernel.softmax_loss_ if kernel else SoftmaxLoss(logits.shape[1]).unfused_)(logits, rows, gives_gradient)

    def _loss_kernel(self, vocab_size: int, like: Tensor) -> Kernel | None:
        return self._kernel(SoftmaxLoss(vocab_size), like) if like.dtype == self.dtype else None

    def _kernel(self, formula: Formula, first: Tensor | None) -> Kernel | None:
        # torch.compile fuses the PyTorch form by itself.
        kernel = None if torch.compiler.is_compiling() else self.fused.get(formula)
        return kernel if kernel and first is not None and kernel.takes(first) else None

    def __str__(self) -> str:
        wanted = len(self.fused) + len(self.passed_over.keys() - WKV_KERNELS.keys())
        fused = "all" if len(self.fused) == wanted else f"{len(self.fused)} of {wanted}"
        return f"WKV backend {self.wkv.name}, {fused if self.fused else 'no'} fused kernels"


@functools.cache
def choose_backend(request: Request) -> Backend:
    """Build and check the kernels for a request. Each one that cannot be used falls back by itself, with a warning."""
    if request.wkv not in BACKENDS:
        raise UserError(
            f"Unknown WKV backend {request.wkv!r}.{did_you_mean(request.wkv, BACKENDS)} "
            f"Choose from {', '.join(BACKENDS)}."
        )
    wkv, wkv_faults = _choose_wkv(request)
    fused, fused_faults = _choose_fused(request)
    on_gpu = launch.serves(request.device)
    if on_gpu and request.dtype.itemsize == 2:
        matmul.can_accumulate_in_fp32(request.device, request.dtype)  # Ask now: the first call waits for the GPU.
    if wkv_faults and not on_gpu:
        _warn_once(f"Using the slower PyTorch form of the kernels, since {_reasons(wkv_faults)[0]}.")
    elif wkv_faults:
        alarm = "" if wkv.name.startswith("cuda") else "THE CUDA KERNELS FOR WKV ARE NOT IN USE. "
        speed = ", which is SLOW" if wkv.name == "torch" else ""
        _warn_once("\n  ".join([f"{alarm}WKV falls back to {wkv.name!r}{speed}.", *_reasons(wkv_faults)]))
    if fused_faults and on_gpu:
        _warn_once("\n  ".join(["Fused kernels fall back to their slower PyTorch forms.", *_reasons(fused_faults)]))
    return Backend(request.dtype, wkv, fused, wkv_faults | fused_faults)


def explain_backend(requested: str, backend: Backend, device: torch.device) -> str:
    """Describe a backend and why it was chosen. `choose_backend` has already warned of any fallback."""
    reasons = {
        "cpp": "the C++ kernels are the fastest on a CPU",
        "cuda_chunked": "WKV runs on tensor cores, and each kernel passed its self-check on this GPU",
        "cuda_recurrent": "each kernel passed its self-check on this GPU",
        "fla": "WKV runs on flash-linear-attention's kernels, since ours cannot be used (see the note above)",
    }
    cause = "the native kernels cannot be used (see the note above)"
    if device.type not in ("cpu", "cuda"):
        cause = f"there are no native kernels for {device.type}"
    reason = reasons.get(backend.wkv.name, f"WKV runs in the SLOW PyTorch form, since {cause}")
    return f"{backend}, as model.wkv_backend asks" if requested != "auto" else f"{backend}: {reason}"


def _choose_wkv(request: Request) -> tuple[WkvKernel, dict[str, str]]:
    dtype = Kind.UNBOUNDED.dtype(request.dtype) if request.operator == "wkv6" else request.dtype
    task = WkvTask(request.operator, request.device, request.head_size, dtype, request.trained_state)
    faults: dict[str, str] = {}
    for name in _wkv_order(request.wkv, task):
        is_excluded = name in request.excluded and name != request.wkv
        if not (fault := _wkv_fault(name, task) or (_EXCLUDED_REASON if is_excluded else None)):
            return WKV_KERNELS[name], faults
        faults[name] = fault
    raise UserError(f"The WKV backend {request.wkv!r} cannot be used: {fault}. Fix that, or choose 'auto'.")


def _wkv_order(requested: str, task: WkvTask) -> list[str]:
    """Return the WKV kernels to try, fastest first. Nothing is timed, so that runs are reproducible."""
    if requested not in ("auto", "cuda"):
        return [requested]
    ours = ["cuda_recurrent"] if WKV_KERNELS["cuda_chunked"].unsupported(task) else ["cuda_chunked", "cuda_recurrent"]
    if requested == "cuda":
        return ours
    if launch.serves(task.device):
        return [*ours, "fla", "torch"]
    return ["cpp", "torch"] if task.device.type == "cpu" else ["torch"]


@functools.cache
def _wkv_fault(name: str, task: WkvTask) -> str | None:
    return WKV_KERNELS[name].fault(task)


def _choose_fused(request: Request) -> tuple[dict[Formula, Kernel], dict[str, str]]:
    device, dtype = request.device, request.dtype
    on_gpu = launch.serves(device) and request.wkv != "cpp"
    kernels: dict[Formula, Kernel] = {}
    faults: dict[str, str] = {}
    if request.wkv not in _UNFUSED and (on_gpu or (device.type == "cpu" and dtype in CPU_DTYPES)):
        for formula in request.formulas:
            outcome = _cuda_kernel(formula, dtype, device) if on_gpu else _cpu_kernel(formula, dtype)
            if isinstance(outcome, str) or str(formula) in request.excluded:
                faults[str(formula)] = outcome if isinstance(outcome, str) else _EXCLUDED_REASON
            else:
                kernels[formula] = outcome
    return kernels, faults


def _cpu_kernel(formula: Formula, dtype: torch.dtype) -> Kernel | str:
    try:
        return CpuKernel(formula, dtype)
    except BuildError as error:
        return str(error)


@functools.cache
def _cuda_kernel(formula: Formula, dtype: torch.dtype, device: torch.device) -> Kernel | str:
    """Return the kernel, or why it cannot be used."""
    if reason := cuda_disabled() or unsupported_on_gpu(formula, dtype):
        return reason
    kernel = CudaKernel(formula, dtype, launch.card(device).multiprocessors)
    return selfcheck.fused_fault(kernel, device) or kernel


def _reasons(faults: Mapping[str, str]) -> list[str]:
    return [
        f"{', '.join(repr(name) for name in faults if faults[name] == reason)} cannot be used: {reason}"
        for reason in dict.fromkeys(faults.values())
    ]


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def forget_choices() -> None:
    """Clear the caches, so that the next request builds and checks its kernels again."""
    for cached in (choose_backend, _wkv_fault, _cuda_kernel, _warn_once):
        cached.cache_clear()
