"""Choose the device and the precision for training, evaluation and generation."""

import logging
import os
import re
import subprocess

import torch

from infctx.errors import UserError
from infctx.ops.matmul import cpu_has_bf16

log = logging.getLogger(__name__)

DTYPES = {"bf16": torch.bfloat16, "16": torch.float16, "32": torch.float32, "64": torch.float64}
"""The matmul dtype of each precision."""

_FAILED_ALLOCATION = re.compile(r"out of memory|can't allocate memory|not enough memory|bad_alloc|ALLOC_FAILED", re.I)
_SECONDS_FOR_NVIDIA_SMI = 20


def automatic_device_type() -> str:
    """Return the device type for `auto`. It is never Apple's GPU, which has no WKV kernel and has not been timed."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def choose_device(name: str) -> torch.device:
    """Return the device that `name` stands for, and warn if `auto` leaves a GPU idle."""
    if name == "auto":
        if problem := explain_unusable_gpu():
            log.warning(f"Running on the CPU, which is MUCH SLOWER. {problem}")
        return torch.device(automatic_device_type())
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        remedy = (name.startswith("cuda") and explain_unusable_gpu()) or "Use 'cpu' or 'auto'."
        raise UserError(f"The device {name!r} is not available here. {remedy}") from error
    if not torch.amp.is_autocast_available(device.type):
        raise UserError(f"A model cannot run on the device {name!r}. Use 'cpu' or 'auto'.")
    return device


def explain_unusable_gpu() -> str | None:
    """If this machine has an NVIDIA card that torch cannot use, return the reason and the remedy."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if torch.cuda.is_available() or visible in ("", "-1"):  # Those two hide the cards on purpose.
        return None
    try:
        answer = subprocess.run(
            ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS_FOR_NVIDIA_SMI,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    first_line = answer.stdout.strip().partition("\n")[0]
    if "mismatch" in first_line:
        return f"nvidia-smi says {first_line!r}, as it does after a driver update. Restart the machine."
    if answer.returncode or not first_line:  # The driver's tools are also installed on machines without a card.
        return None
    card, _, driver = first_line.rpartition(", ")
    found, builds = f"This machine has a GPU ({card}), but", "see https://pytorch.org/get-started/locally"
    if not torch.version.cuda:
        return f"{found} this torch was built without CUDA. Install a CUDA build: {builds}"
    filtered = "" if visible is None else f" CUDA_VISIBLE_DEVICES is {visible!r}; check that it names a card."
    return (
        f"{found} this torch for CUDA {torch.version.cuda} cannot use it through driver {driver}.{filtered} "
        f"Update the driver, or install a torch for the CUDA version that nvidia-smi shows: {builds}"
    )


def usable_precision(wanted: str | None, device: torch.device, token_by_token: bool = False) -> str:
    """Return `wanted`, a key of DTYPES, or with a warning the nearest precision that the device runs well.

    None gives 16 bits on a CUDA device, where memory is short, and 32 elsewhere. Generating
    `token_by_token` is limited by memory bandwidth, so there any CPU may use 16 bits.
    """
    if device.type == "cuda" and wanted in (None, "bf16"):
        # Not `is_bf16_supported`, which asks about the current card whichever one is meant.
        if torch.version.hip or torch.cuda.get_device_capability(device) >= (8, 0):
            return "bf16"
        if wanted:
            log.warning("This GPU has no bf16 instructions: using fp16, which is precision 16.")
        return "16"
    if device.type == "cpu" and token_by_token:
        return wanted or "32"
    if device.type == "cpu" and wanted == "bf16" and not cpu_has_bf16():
        log.warning("This CPU has no bf16 instructions, and emulating them is many times slower: using fp32.")
        return "32"
    if (device.type, wanted) in (("cpu", "16"), ("mps", "64")):
        log.warning(f"Precision {wanted} is not for the device {device.type!r}: using fp32.")
        return "32"
    return wanted or "32"


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an allocation failed. Outside torch's CUDA allocator, only the message says so."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_FAILED_ALLOCATION.search(str(error)))
