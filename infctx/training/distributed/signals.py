"""Turn the signals that would end a run into a request to stop, and a second Ctrl-C into an immediate exit."""

import logging
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from infctx import network
from infctx.training.distributed.coordinator import Alone

log = logging.getLogger(__name__)

# A wrapper such as `timeout` passes on the very signal that the whole process group gets.
_ECHO_SECONDS = 0.2


class RunStopped(BaseException):
    """All ranks raise this at the same point, between two steps. Like KeyboardInterrupt, it is no error."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal = signal.Signals(signal_number)


def stop_signals() -> list[int]:
    """Ctrl-C, and what terminals and schedulers send before they kill. One that is ignored, as by nohup, stays so."""
    others = [getattr(signal, name, None) for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")]
    fatal = [number for number in others if number and signal.getsignal(number) == signal.SIG_DFL]
    return [signal.SIGTERM, signal.SIGINT, *fatal]


@contextmanager
def catching(signals: Sequence[int], team: Alone) -> Iterator[None]:
    """The team is told from a thread, since the main one may be waiting in a kernel or for another rank."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    listener = threading.Thread(target=_listen, args=(reader, signals, team), daemon=True)
    listener.start()
    wakeup = signal.set_wakeup_fd(writer.fileno())
    handlers = {number: signal.signal(number, lambda *_: None) for number in signals}
    try:
        with network.interruptible():
            yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(wakeup)
        writer.shutdown(socket.SHUT_WR)
        listener.join()
        writer.close()
        reader.close()


def requeue_slurm_job() -> None:
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning(f"SLURM job {job} could not be requeued ({error}). Submit it again.")


def _listen(reader: socket.socket, signals: Sequence[int], team: Alone) -> None:
    first_interrupt = None
    while received := reader.recv(1):
        if received[0] == signal.SIGINT:
            first_interrupt = first_interrupt or time.monotonic()
            if time.monotonic() - first_interrupt > _ECHO_SECONDS:
                team.abort(128 + signal.SIGINT, "\nStopped at once. The checkpoints are as they were.\n")
        if received[0] in signals:
            team.request_stop(received[0])
            network.stop_waiting()
