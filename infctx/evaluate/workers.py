"""Evaluation on several devices. The command's process is rank 0, and starts a worker for each further device.

The workers know nothing of the data. They get each group of examples, and compute their slices of its segments.
"""

import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from infctx.bptt.examples import Example
from infctx.bptt.plan import lay_out
from infctx.bptt.score import TokenScores, score
from infctx.bptt.segment import Runner
from infctx.console import without_warnings
from infctx.errors import UserError
from infctx.generate.api import load_frozen
from infctx.model.sequence_parallel import SequenceGroup
from infctx.weights.load import ModelFiles

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Request:
    """Examples to score, and the layout that all ranks give them."""

    examples: Sequence[Example]
    width: int
    batch_rows: int
    predict_among: int

    def score(self, runner: Runner, autocast: torch.dtype | None) -> Iterator[TokenScores]:
        """Yield each segment's scores on the host, with losses in float64. Rank 0 also gets the other ranks' slices."""
        segments = lay_out(self.examples, self.width, self.batch_rows)
        results = score(runner, segments, self.predict_among)
        for _ in range(len(segments)):
            with torch.autocast(runner.device.type, autocast, enabled=autocast is not None):
                segment, losses, predictions = next(results)
            own = TokenScores(segment, losses.cpu().double(), None if predictions is None else predictions.cpu())
            slices = [own] * (runner.group.size if runner.group else 1)
            if runner.group:
                dist.gather_object(own, slices if runner.group.rank == 0 else None)
            yield from slices


@dataclass(frozen=True)
class Workers:
    files: ModelFiles
    precision: str
    device: torch.device
    """Rank 0's device. On GPUs, the other ranks take the following ones."""
    ranks: int

    def __post_init__(self) -> None:
        if self.device.type == "cuda" and (needed := self._device_of(self.ranks).index) > torch.cuda.device_count():
            raise UserError(f"--devices {self.ranks} needs {needed} GPUs, and there are {torch.cuda.device_count()}.")
        if self.ranks < 1 or self.device.type not in ("cpu", "cuda"):
            raise UserError(f"--devices is {self.ranks}, but it must be at least 1, and just 1 on a Mac's GPU.")

    @contextmanager
    def started(self) -> Iterator[SequenceGroup]:
        """Run the workers within the block, on rank 0."""
        if dist.is_initialized():
            raise UserError("This process is already one of several ranks, so it cannot start more. Use devices=1.")
        threads = torch.get_num_threads()
        with tempfile.TemporaryDirectory() as name:
            directory, processes = Path(name), []
            (directory / "workers").write_bytes(pickle.dumps((self, threads)))
            try:
                for rank in range(1, self.ranks):
                    processes.append(subprocess.Popen([sys.executable, "-m", __name__, name, str(rank)]))
                # Joining would wait until its timeout for a worker that has failed.
                while len(list(directory.glob("ready-*"))) < len(processes):
                    _require_running(processes)
                    time.sleep(_POLL_SECONDS)
                yield self._join(directory, 0, threads)
            except RuntimeError:
                _require_running(processes)
                raise
            finally:
                for process in processes:
                    process.kill()
                    process.wait()
                torch.set_num_threads(threads)
                if dist.is_initialized():
                    dist.destroy_process_group()

    def send(self, request: Request) -> None:
        dist.broadcast_object_list([request], 0)

    def serve(self, directory: Path, rank: int, threads: int) -> None:
        """Score what rank 0 sends, until it ends this process or goes away."""
        with without_warnings():  # Rank 0 has given them.
            model, autocast = load_frozen(self.files, self.precision, self._device_of(rank))
        (directory / f"ready-{rank}").touch()
        runner = Runner(model, group=self._join(directory, rank, threads))
        while True:
            dist.broadcast_object_list(received := [Request((), 0, 0, 0)], 0)
            for _ in received[0].score(runner, autocast):
                pass

    def _device_of(self, rank: int) -> torch.device:
        return torch.device("cuda", (self.device.index or 0) + rank) if self.device.type == "cuda" else self.device

    def _join(self, directory: Path, rank: int, threads: int) -> SequenceGroup:
        backend = "gloo"
        if self.device.type == "cuda":
            backend = "cpu:gloo,cuda:nccl"
            torch.cuda.set_device(self._device_of(rank))
        else:
            torch.set_num_threads(max(1, threads // self.ranks))
        dist.init_process_group(backend, (directory / "store").as_uri(), world_size=self.ranks, rank=rank)
        return SequenceGroup(rank, self.ranks)


def _require_running(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    for rank, process in enumerate(processes, 1):
        if process.poll() is not None:
            raise UserError(
                f"The process for device {rank} ended with status {process.returncode}. Its output above may say why. "
                "If memory ran out, lower --microbatch_size, --ctx_len or --devices."
            )


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Rank 0 gets the same Ctrl-C, and ends this process.
    workers, threads = pickle.loads(Path(sys.argv[1], "workers").read_bytes())
    workers.serve(Path(sys.argv[1]), int(sys.argv[2]), threads)
