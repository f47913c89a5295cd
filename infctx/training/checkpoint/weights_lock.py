"""The lock that keeps an emergency save from reading weights in the middle of an update."""

import threading

import torch


class WeightsLock:
    """Held while the weights change, and while the emergency thread saves them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.is_changing = False
        """While this is true, an error leaves weights that must not be saved."""
        self.changed: torch.cuda.Event | None = None

    def begin_change(self) -> None:
        if not self.is_changing:
            self.lock.acquire()
            self.is_changing = True

    def end_change(self, device: torch.device) -> None:
        if device.type == "cuda":
            self.changed = torch.cuda.current_stream(device).record_event()
        if self.is_changing:
            self.is_changing = False
            self.lock.release()
