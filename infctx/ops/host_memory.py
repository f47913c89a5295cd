"""Measure this process's host memory, and tune how glibc reuses it."""

import contextlib
import ctypes
import math
import platform
import re
import sys
from functools import cache
from pathlib import Path

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_MAX_GROWTH = 1.05


def reuse_memory() -> None:
    """Make glibc keep freed memory. Otherwise each large tensor page-faults its memory in again."""
    if platform.libc_ver()[0] == "glibc":
        _libc().mallopt(_M_MMAP_MAX, 0)
        _libc().mallopt(_M_TRIM_THRESHOLD, -1)


def trim_heap() -> None:
    """Release the heap's free pages. Aligned tensors fragment it, because glibc cannot reuse the gaps they leave."""
    if platform.libc_ver()[0] == "glibc":
        _libc().malloc_trim(0)


class HeapTrimmer:
    """Keeps the heap's gaps from adding up over many passes. A trim makes the next pass fault its memory in again."""

    def __init__(self) -> None:
        self._needed, self._has_trimmed = 0, False

    def before_pass(self) -> None:
        """Trim if the process has grown past the most that an earlier pass has needed right after a trim.

        So a larger kind of pass is followed by a trim too: what it leaves, such as gradients, displaces the next one.
        """
        resident = resident_memory()
        has_grown = resident > _MAX_GROWTH * self._needed
        if self._has_trimmed:
            self._needed = max(self._needed, resident)
        if has_grown:
            trim_heap()
        self._has_trimmed = has_grown


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def peak_memory(device: torch.device) -> int | None:
    """Return the peak in bytes: memory reserved by torch on a GPU, or else this process's resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return None
    if sys.platform == "linux":  # Its ru_maxrss starts at the peak of the process that started this one.
        return _proc_entry("/proc/self/status", "VmHWM")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def resident_memory() -> int:
    """Return this process's resident memory in bytes, or its peak where that cannot be read."""
    return _proc_entry("/proc/self/status", "VmRSS") or peak_memory(torch.device("cpu")) or 0


def free_memory() -> int | None:
    """Return the host's available memory in bytes, within any container limit, or None if it cannot be read."""
    free = _proc_entry("/proc/meminfo", "MemAvailable")
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # Without a limit it holds "max".
            room = int(Path(file).read_text()) - resident_memory()
            free = room if free is None else min(free, room)
    return free


def room_within_limits() -> float:
    """Return the bytes that this process may still allocate under `ulimit -v` and `ulimit -d`."""
    if sys.platform != "linux":
        return math.inf
    import resource

    limits = {
        "VmSize": resource.getrlimit(resource.RLIMIT_AS)[0],
        "VmData": resource.getrlimit(resource.RLIMIT_DATA)[0],
    }
    rooms = (limit - (_proc_entry("/proc/self/status", name) or 0) for name, limit in limits.items() if limit >= 0)
    return min(rooms, default=math.inf)


def _proc_entry(file: str, name: str) -> int | None:
    """Return an entry of a file in /proc, in bytes."""
    try:
        entry = re.search(rf"{name}:\s*(\d+)".encode(), Path(file).read_bytes())
    except OSError:
        return None
    return 1024 * int(entry[1]) if entry else None
