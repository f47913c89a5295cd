"""The memory of this process: reusing it between passes, and how much of it a run has needed."""

import ctypes
import platform
import re
import sys
from pathlib import Path

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def reuse_memory() -> None:
    """glibc would hand each large tensor back to the system, and the next one would fault every page in again."""
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_MAX, 0)
        library.mallopt(_M_TRIM_THRESHOLD, -1)


def peak_memory(device: torch.device) -> int | None:
    """In bytes: what torch has reserved on a GPU, or else what this process has had resident."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return None
    if sys.platform == "linux":  # Its ru_maxrss starts at the peak of the process that started this one.
        peak = re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())
        return 1024 * int(peak[1]) if peak else None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
