"""Real ranks on gloo over loopback, forked from a process that has done the slow imports once."""

import faulthandler
import multiprocessing
import os
import signal
import socket
import sys
import time
from pathlib import Path

_PRELOADED = [
    "infctx.training.launch",
    "infctx.training.distributed.fsdp",
    "deepspeed",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "torch._dynamo",
    "tests.callbacks",
]
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(_PRELOADED)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def lightning_ranks(devices, nodes=1):
    """The variables with which Lightning's own environment expects each process to be started."""
    return [{"NODE_RANK": node, "LOCAL_RANK": device} for node in range(nodes) for device in range(devices)]


class Job:
    """One process for each entry of `ranks`, which holds its variables. `before` is called in each of them."""

    def __init__(self, folder, arguments, ranks, before=None):
        shared = {**os.environ, "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "MASTER_PORT": free_port()}
        self.logs = [Path(folder) / f"rank{index}.log" for index in range(len(ranks))]
        self.processes = [
            _forks.Process(target=_run_rank, args=(folder, list(map(str, arguments)), shared | own, log, before))
            for own, log in zip(ranks, self.logs, strict=True)
        ]
        for log, process in zip(self.logs, self.processes, strict=True):
            log.write_text("")
            process.start()

    @property
    def output(self):
        return "".join(log.read_text() for log in self.logs)

    @property
    def statuses(self):
        return [process.exitcode for process in self.processes]

    def wait(self, status=0, seconds=240):
        """With `status=None`, any will do."""
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        statuses = self.statuses
        for process in self.processes:
            if process.is_alive():
                os.kill(process.pid, signal.SIGURG)
                process.join(1)
        self.kill()
        assert None not in statuses, f"A rank hangs.\n{self.output}"
        assert status is None or set(statuses) == {status}, f"{statuses}\n{self.output}"
        return self

    def wait_for(self, text, seconds=120):
        deadline = time.monotonic() + seconds
        while text not in self.output:
            if time.monotonic() > deadline or None not in self.statuses:
                self.kill()
                assert text in self.output
            time.sleep(0.01)
        return self

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


def _run_rank(folder, arguments, variables, log, before):
    import torch

    from infctx.cli import main

    os.chdir(folder)
    os.environ.clear()
    os.environ.update({name: str(value) for name, value in variables.items()}, OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
    sys.stdout.reconfigure(line_buffering=True)
    faulthandler.register(signal.SIGURG)  # To show where a rank hangs.
    if before:
        before()
    main(arguments)
