"""Coordinate the ranks outside the collectives, which time out and cannot be interrupted.

The ranks share a key-value store from before the data is built until they exit, and a thread in each watches it for
failures and requests to stop. A signal becomes such a request, and a second Ctrl-C an immediate exit.
"""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist
from lightning.pytorch.plugins.environments import ClusterEnvironment

from infctx import network
from infctx.console import error_text
from infctx.errors import UserError

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_EXIT_SECONDS = 20
_REPORT_AFTER_SECONDS = 30
_KILLED_HINT = " The machine may have run out of memory; `infctx check` estimates what the run needs."
_LAUNCHER_PID = "INFCTX_LAUNCHER_PID"
# A wrapper such as `timeout` forwards a signal that the process group also gets, so a quick repeat counts as one.
_REPEAT_SECONDS = 0.2


class Coordinator(contextlib.AbstractContextManager[None]):
    """Coordinates a single-process run, and defines the interface of `DistributedCoordinator`."""

    stop_signal = 0
    before_exit: Callable[[], None] | None = None
    """Called before another rank's failure ends this one."""

    def __init__(self) -> None:
        self._values: dict[str, int] = {}

    def __exit__(self, kind: type | None, error: BaseException | None, trace: object) -> None:
        pass

    def wait_for_ranks(self, children: list[subprocess.Popen]) -> None:
        pass

    def count(self, key: str, amount: int = 0) -> int:
        self._values[key] = self._values.get(key, 0) + amount
        return self._values[key]

    def post(self, key: str, value: int) -> None:
        """Set a key, unless it has a value already."""
        self._values.setdefault(key, value)

    def peek(self, key: str) -> int | None:
        return self._values.get(key)

    def request_stop(self, signal_number: int) -> None:
        self.stop_signal = self.stop_signal or signal_number

    def abort(self, status: int, text: str) -> NoReturn:
        """End every rank now. Any thread may call this."""
        print(text, end="", file=sys.stderr, flush=True)
        os._exit(status)


class DistributedCoordinator(Coordinator):
    """An error that leaves this context on one rank is printed once and ends every rank."""

    _store: dist.Store

    def __init__(self, environment: ClusterEnvironment, timeout: timedelta, devices: int, join_seconds: int) -> None:
        self._devices, self._join_seconds = devices, join_seconds
        self._start = time.monotonic()
        self._is_connected = self._has_joined = self._has_logged_wait = False
        self._environment, self._timeout = environment, timeout
        self._rank, self._size = environment.global_rank(), environment.world_size()
        self._children: list[subprocess.Popen] = []
        self._launcher_pid = int(os.environ.get(_LAUNCHER_PID, 0))
        self._is_ready = self._is_exiting = False
        self._watch_ended = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> None:
        environment = self._environment
        if not environment.creates_processes_externally:
            os.environ[_LAUNCHER_PID] = str(os.getpid())
        self._watcher.start()
        address, port = environment.main_address, environment.main_port
        hosts = self._rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        # The watcher thread enforces the join timeout, since TCPStore retries for longer than its own timeout.
        connect_timeout = timedelta(seconds=2 * self._join_seconds)
        try:
            # The process group will use the same server.
            store = dist.TCPStore(
                address, port, is_master=hosts, timeout=connect_timeout, wait_for_workers=False, multi_tenant=True
            )
        except dist.DistError as error:
            self._stop_watching()
            problem = "cannot listen on" if hosts else "gets no answer from rank 0 at"
            raise UserError(
                f"Rank {self._rank} {problem} {address}:{port}. Check MASTER_ADDR, and that MASTER_PORT is free."
            ) from error
        store.set_timeout(self._timeout)
        self._store = dist.PrefixStore(f"infctx/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        self._is_connected = True
        if not self._launcher_pid:  # A launcher joins for the ranks that it will start once the data is built.
            self.count("joined", 1 if environment.creates_processes_externally else self._devices)

    def __exit__(self, kind: type | None, error: BaseException | None, trace: object) -> None:
        if error is not None:
            self._stop_watching()
            self._fail(error)
        self._is_exiting = True
        self._barrier("done")  # torchrun would end the others as soon as one exits with a nonzero status.
        if dist.is_initialized():
            # Under NCCL this is a collective. If left until exit, it would deadlock with our wait for the children.
            dist.destroy_process_group()
        self._stop_watching()
        if self._rank == 0:  # It may host the store.
            self._barrier("gone")
        else:
            self.count("gone", 1)
        for child in self._children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_EXIT_SECONDS)

    def wait_for_ranks(self, children: list[subprocess.Popen]) -> None:
        """Wait for every rank, however long another node builds its data, and take over watching the `children`."""
        self._children, children[:] = list(children), []
        self._is_ready = True
        self._barrier("ready")

    def request_stop(self, signal_number: int) -> None:
        super().request_stop(signal_number)
        with contextlib.suppress(dist.DistError):
            self.post("stop", signal_number)

    def count(self, key: str, amount: int = 0) -> int:
        return self._store.add(key, amount)

    def post(self, key: str, value: int) -> None:
        self._store.compare_set(key, "", str(value))

    def peek(self, key: str) -> int | None:
        return int(self._store.get(key)) if self._store.check([key]) else None

    def _barrier(self, key: str) -> None:
        """Wait for all ranks. The timeout restarts whenever a rank arrives or sends a heartbeat."""
        start = last_progress = time.monotonic()
        progress, has_logged = None, False
        self.count(key, 1)
        while missing := self._size - self.count(key):
            if progress != (progress := (missing, self.count("busy"))) or not self._has_joined:
                last_progress = time.monotonic()
            if time.monotonic() - last_progress > self._timeout.total_seconds():
                raise UserError(
                    f"{missing} of the {self._size} ranks did not respond for {self._timeout}. "
                    "Check that every node was started, with the same trainer.num_nodes and trainer.devices."
                )
            is_slow = time.monotonic() - start > _REPORT_AFTER_SECONDS
            if is_slow and not has_logged and self._has_joined and not self._is_exiting:
                log.info(f"Waiting for {missing} of the {self._size} ranks, which are starting or preparing the data.")
                has_logged = True
            time.sleep(_POLL_SECONDS / 5)

    def _watch(self) -> None:
        while not self._watch_ended.wait(_POLL_SECONDS):
            self._poll()

    def _stop_watching(self) -> None:
        self._watch_ended.set()
        self._watcher.join()
        os.environ.pop(_LAUNCHER_PID, None)

    def _poll(self) -> None:
        try:
            if self._is_connected:
                self._end_if_failed()
                self.stop_signal = self.stop_signal or self.peek("stop") or 0
                if not self._is_ready:
                    self.count("busy", 1)
            if not self._has_joined:
                self._poll_joining()
        except dist.DistError:
            self._end(1, "Rank 0 has ended or cannot be reached; its output may say why.")
        if self._launcher_pid and os.getppid() != self._launcher_pid:
            self._end(1, "")
        for offset, child in enumerate(self._children, 1):
            if (code := child.poll()) and (code < 0 or not self._is_exiting):
                cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
                hint = _KILLED_HINT if code == -signal.SIGKILL else ""
                self.abort(1, f"Error: Rank {self._rank + offset} {cause}.{hint}\n", offset)

    def _poll_joining(self) -> None:
        """A node that fails before it has read its config cannot tell the others, so joining has a time limit."""
        joined, waited = self.count("joined") if self._is_connected else 0, time.monotonic() - self._start
        self._has_joined = joined >= self._size
        if self._has_joined:
            return
        absent = f"{self._size - joined} of the {self._size} ranks"
        if not self._is_connected:
            absent = f"Rank 0 at {self._environment.main_address}:{self._environment.main_port}"
        if waited > self._join_seconds:
            self._end(
                2,
                f"{absent} did not join within {self._join_seconds:,} seconds. The output of that node may say why.\n"
                "Start every node (under SLURM, with srun) with the same MASTER_ADDR, MASTER_PORT, trainer.num_nodes "
                "and trainer.devices. If they need longer to start, raise trainer.join_timeout.",
            )
        if waited > _REPORT_AFTER_SECONDS and not self._has_logged_wait:
            log.info(f"{absent} did not join yet. The limit is {self._join_seconds:,} seconds (trainer.join_timeout).")
            self._has_logged_wait = True

    def _end_if_failed(self) -> None:
        if (status := self.peek("status")) is not None:
            culprit = self.peek("culprit") or 0
            is_here = 0 <= culprit - self._rank <= len(self._children)
            self._end(status, "" if is_here else f"Rank {culprit} has failed; its output says why.")

    def _fail(self, error: BaseException) -> NoReturn:
        if isinstance(error, UserError):
            status, text = 2, error_text(error)
        elif isinstance(error, KeyboardInterrupt | SystemExit):
            status, text = 128 + signal.SIGINT, ""
        else:
            # If a peer died, report that instead of this collective's error.
            time.sleep(2 * _POLL_SECONDS)
            self._poll()
            status, text = 1, "".join(traceback.format_exception(error))
        self.abort(status, text)

    def abort(self, status: int, text: str, child: int = 0) -> NoReturn:
        """Print the error if this is the first rank to fail, and exit. Later errors are the same, or follow from it."""
        with contextlib.suppress(dist.DistError):
            if self.count("failures", 1) > 1:
                deadline = time.monotonic() + _EXIT_SECONDS
                while self.peek("status") is None and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS / 5)
                self._end_if_failed()
            print(text, end="", file=sys.stderr, flush=True)
            text = ""
            self.post("culprit", self._rank + child)
            self.post("status", status)
            if self._rank == 0:  # It may host the store, which the others have yet to read.
                time.sleep(4 * _POLL_SECONDS)
        print(text, end="", file=sys.stderr, flush=True)
        self._end(status, "")

    def _end(self, status: int, message: str) -> NoReturn:
        if self.before_exit and status != 128 + signal.SIGINT:
            self.before_exit()
        if message and self._environment.local_rank() == 0:
            print(f"Error: {message}", file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
        for child in self._children:
            child.kill()
        if not self._is_ready and threading.current_thread() is not self._watcher:
            sys.exit(status)
        os._exit(status)  # Python's cleanup may wait for a collective that will never finish.


def stop_signals() -> list[int]:
    """Return SIGINT and the signals that terminals and schedulers send, except those that are ignored, as by nohup."""
    others = [getattr(signal, name, None) for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")]
    fatal = [number for number in others if number and signal.getsignal(number) == signal.SIG_DFL]
    return [signal.SIGTERM, signal.SIGINT, *fatal]


@contextlib.contextmanager
def catching(signals: Sequence[int], coordinator: Coordinator) -> Iterator[None]:
    """Turn signals into requests to stop. A thread does so, as the main one may be in a kernel or a collective."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    listener = threading.Thread(target=_listen, args=(reader, signals, coordinator), daemon=True)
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


def _listen(reader: socket.socket, signals: Sequence[int], coordinator: Coordinator) -> None:
    first_interrupt = None
    while received := reader.recv(1):
        if received[0] == signal.SIGINT:
            first_interrupt = first_interrupt or time.monotonic()
            if time.monotonic() - first_interrupt > _REPEAT_SECONDS:
                coordinator.abort(128 + signal.SIGINT, "\nStopped at once. The checkpoints are as they were.\n")
        if received[0] in signals:
            coordinator.request_stop(received[0])
            network.stop_waiting()
