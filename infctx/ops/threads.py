"""Make OpenMP's threads sleep between operations.

By default they spin for milliseconds. As soon as another process wants a core, that keeps the working thread off it.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading

_is_too_late = False


def prefer_passive_waiting() -> None:
    """Set OpenMP's wait policy for this process and its children, unless the user has. torch reads it as it loads."""
    global _is_too_late
    if not os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"}:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
        _is_too_late = "torch" in sys.modules


@functools.cache
def stop_spinning() -> None:
    """Get the effect of the passive policy if torch was imported before it was set. Call this before work on a CPU.

    GNU OpenMP, which torch uses on Linux, has no call for that. But it spins only 100 times once it has more threads
    than there are CPUs (see GOMP_SPINCOUNT in its manual), so this gives it a team that sleeps for good.
    """
    if _is_too_late and sys.platform == "linux":
        with contextlib.suppress(OSError):  # This torch has another OpenMP, or none.
            library, is_parked = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD), threading.Event()
            threading.Thread(target=_park_a_team, args=(library, is_parked), daemon=True).start()
            is_parked.wait()


def _park_a_team(library: ctypes.CDLL, is_parked: threading.Event) -> None:
    try:
        # Any C function without side effects will do as the team's work.
        library.GOMP_parallel(library.omp_get_thread_num, None, library.omp_get_num_procs() + 1, 0)
    finally:
        is_parked.set()
    threading.Event().wait()  # A team lives as long as the thread that started it.
