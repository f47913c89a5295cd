"""Which code runs a WKV operator: the fastest that builds and, on a GPU, agrees with the PyTorch form."""

import functools
import itertools
import logging
import os
from dataclasses import replace
from typing import Any, Literal

import torch

from infctx.errors import UserError, did_you_mean, first_line
from infctx.ops import chunked, cpu_library, fla_kernels, native, reference
from infctx.ops.build import BuildError
from infctx.ops.comparison import OPERATORS, make_trial, worst_difference
from infctx.ops.cuda import launch, wkv_recurrent

logger = logging.getLogger(__name__)

Operator = Literal["wkv4", "wkv6", "wkv7"]

IMPLEMENTATIONS: dict[str, Any] = {
    "cpp": native.Kernels("cpp"),
    "cuda": wkv_recurrent,
    "fla": fla_kernels,
    "torch": chunked,
    "reference": reference,
}
BACKENDS = ("auto", *IMPLEMENTATIONS)

# Relative L2 errors, by the dtype of the result: the state is fp32 whatever the sequences are. fla multiplies in TF32.
TOLERANCES = {
    "cuda": {torch.float32: 1e-4, torch.float16: 5e-4, torch.bfloat16: 2e-3},
    "fla": {torch.float32: 1e-2, torch.float16: 1e-2, torch.bfloat16: 2e-2},
}
# Long enough to be cut into spans, and with a ragged end.
_TRIAL_LENGTH = 403


@functools.cache
def choose_backend(
    requested: str, operator: Operator, device: torch.device, head_size: int, dtype: torch.dtype = torch.float32
) -> str:
    """The name of the backend that will run sequences of `dtype`. Kernels are built and checked here, on first use."""
    if requested not in BACKENDS:
        raise UserError(
            f"Unknown WKV backend {requested!r}.{did_you_mean(requested, BACKENDS)} Choose from {', '.join(BACKENDS)}."
        )
    if requested != "auto":
        if obstacle := _obstacle(requested, operator, device, head_size, dtype):
            raise UserError(f"The WKV backend {requested!r} cannot be used: {obstacle}. Mend that, or choose 'auto'.")
        return requested

    obstacles = []
    for name in (
        *(("cuda", "fla") if launch.serves(device) else ("cpp",) if device.type == "cpu" else ()),
        "torch",
    ):
        if (obstacle := _obstacle(name, operator, device, head_size, dtype)) is None:
            break
        obstacles.append(f"{name!r} cannot be used: {obstacle}")
    if obstacles and device.type == "cpu" and not launch.serves(device):
        _warn_once(f"Using the slower PyTorch form of WKV, since {obstacles[0]}.")
    elif obstacles:
        speed = ", which is SLOW" if name == "torch" else ""
        _warn_once("\n  ".join([f"THE CUDA KERNELS ARE NOT IN USE. WKV falls back to {name!r}{speed}.", *obstacles]))
    return name


def explain_backend(requested: str, chosen: str, device: torch.device) -> str:
    """Why `choose_backend` gave this answer. It has logged what ruled out any faster one."""
    if requested != "auto":
        return f"{chosen}, as model.wkv_backend asks"
    reasons = {
        "cpp": "the C++ kernels, which are the fastest on a CPU",
        "cuda": "the CUDA kernels, which agreed with the PyTorch form in a trial on this GPU",
        "fla": "flash-linear-attention's kernels, since ours cannot be used (see the note above)",
    }
    cause = "the native kernels cannot be used (see the note above)"
    if device.type not in ("cpu", "cuda"):
        cause = f"there are no native kernels for {device.type}"
    return f"{chosen}: {reasons.get(chosen, f'the SLOW PyTorch form, since {cause}')}"


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)


@functools.cache
def _obstacle(name: str, operator: Operator, device: torch.device, head_size: int, dtype: torch.dtype) -> str | None:
    """Why the backend cannot run this; None if it can."""
    try:
        if name == "cpp":
            if device.type != "cpu":
                return f"it runs on a CPU only, not on {device.type!r}"
            cpu_library.load()
        if name not in TOLERANCES:
            return None
        if not launch.serves(device):
            return f"it runs on a GPU only, not on {device.type!r}"
        if dtype not in TOLERANCES[name]:
            return f"it does not take {dtype}"
        if name == "fla":
            if operator == "wkv4" or head_size < fla_kernels.SMALLEST_HEAD_SIZE:
                return f"it takes RWKV-5 and later, with a head size of {fla_kernels.SMALLEST_HEAD_SIZE} or more"
            return fla_kernels.unavailable() or _disagreement(name, operator, device, head_size, dtype)
        if os.environ.get("RWKV_NO_CUDA", "").lower() in ("1", "true", "yes"):
            return "RWKV_NO_CUDA is set"
        if operator != "wkv4" and head_size != wkv_recurrent.HEAD_SIZE:
            return f"it takes a head size of {wkv_recurrent.HEAD_SIZE}, and this model has {head_size}"
        for program in wkv_recurrent.programs(operator, dtype):
            launch.load(program, device)
    except BuildError as error:
        return str(error)
    return _disagreement(name, operator, device, head_size, dtype)


def _disagreement(
    name: str, operator: Operator, device: torch.device, head_size: int, dtype: torch.dtype
) -> str | None:
    """Compare with the PyTorch form, whatever mode the caller is in, and with no effect on its random numbers."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        generations = [generation for generation, its_operator in OPERATORS.items() if its_operator == operator]
        for generation, has_reset in itertools.product(generations, (True, False)):
            trial = make_trial(generation, (2, _TRIAL_LENGTH, 2, max(head_size, 8)), dtype, reset_rate=0, device=device)
            # Slow decays and at most one reset, or a fault in passing the state on would have faded before it is seen.
            resets = torch.zeros(2, _TRIAL_LENGTH, dtype=torch.bool, device=device)
            resets[1, 200] = True
            slow = trial.inputs | {"w": trial.inputs["w"] / 2 - 5}
            trial = replace(trial, inputs=slow, resets=resets if has_reset else None)
            expected = trial.results(getattr(chunked, operator))
            try:
                worst = worst_difference(
                    trial.results(getattr(IMPLEMENTATIONS[name], operator)), expected, TOLERANCES[name]
                )
            except Exception as failure:  # A launch, a driver or Triton's compiler can fail in any way.
                return f"its trial run failed ({type(failure).__name__}: {first_line(failure)})"
            if worst.error > worst.tolerance:
                what = worst.name if worst.name in ("y", "final_state") else f"gradient of {worst.name}"
                return f"in a trial run its {what} differed from the PyTorch form's by {worst.error:.1e}"
    return None
