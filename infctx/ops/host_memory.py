"""The memory of this process: reusing it between passes, and how much of it a run has needed."""

import contextlib
import ctypes
import platform
import re
import sys
from functools import cache
from pathlib import Path

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def reuse_memory() -> None:
    """glibc would hand each large tensor back to the system, and the next one would fault every page in again."""
    if platform.libc_ver()[0] == "glibc":
        _libc().mallopt(_M_MMAP_MAX, 0)
        _libc().mallopt(_M_TRIM_THRESHOLD, -1)


def release_gaps() -> None:
    """Hand the heap's free pages back. glibc cannot fit an aligned tensor into the gap that an equal one has left."""
    if platform.libc_ver()[0] == "glibc":
        _libc().malloc_trim(0)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def peak_memory(device: torch.device) -> int | None:
    """In bytes: what torch has reserved on a GPU, or else what this process has had resident."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return None
    if sys.platform == "linux":  # Its ru_maxrss starts at the peak of the process that started this one.
        return _kilobytes("/proc/self/status", "VmHWM")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def resident_memory() -> int:
    """What this process holds now, or where that cannot be read, the most that it has held."""
    return _kilobytes("/proc/self/status", "VmRSS") or peak_memory(torch.device("cpu")) or 0


def free_memory() -> int | None:
    """What the host can still give, within a container's limit. None where that cannot be read."""
    free = _kilobytes("/proc/meminfo", "MemAvailable")
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # Without a limit it holds "max".
            room = int(Path(file).read_text()) - resident_memory()
            free = room if free is None else min(free, room)
    return free


def _kilobytes(file: str, name: str) -> int | None:
    """An entry of a file in /proc, in bytes."""
    try:
        entry = re.search(rf"{name}:\s*(\d+)".encode(), Path(file).read_bytes())
    except OSError:
        return None
    return 1024 * int(entry[1]) if entry else None
