"""The lock that keeps an emergency save from reading weights in the middle of an update."""

import contextlib
import threading

import torch


class WeightsLock:
    """Held while the weights change, and while the emergency thread saves them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.is_changing = False
        """While this is true, an error leaves weights that must not be saved."""
        self._changed: torch.cuda.Event | None = None

    def begin_change(self) -> None:
        if not self.is_changing:
            self.lock.acquire()
            self.is_changing = True

    def end_change(self, device: torch.device) -> None:
        if device.type == "cuda":
            self._changed = torch.cuda.current_stream(device).record_event()
        if self.is_changing:
            self.is_changing = False
            self.lock.release()

    def reading(self, device: torch.device) -> contextlib.AbstractContextManager[object]:
        """Read on a new CUDA stream: the main thread's may be waiting for a collective, and block the copies."""
        if self._changed is None:
            return contextlib.nullcontext()
        torch.cuda.set_device(device)  # For the calling thread only.
        stream = torch.cuda.Stream(device)
        stream.wait_event(self._changed)
        return torch.cuda.stream(stream)
