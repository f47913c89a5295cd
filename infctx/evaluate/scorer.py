"""Scores any number of examples of any length in constant memory, on one device or several."""

import logging
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from tqdm import tqdm

from infctx.bptt.examples import Example, make_example
from infctx.bptt.plan import lay_out
from infctx.bptt.score import TokenScores, score
from infctx.bptt.segment import Runner
from infctx.console import without_warnings
from infctx.errors import UserError
from infctx.model.rwkv import RWKV
from infctx.model.sequence_parallel import SequenceGroup
from infctx.weights.load import ModelFiles

log = logging.getLogger(__name__)

_SEGMENTS_PER_GROUP = 16
"""Examples are packed in groups that fill about this many segments."""
_SECONDS_BETWEEN_LOG_LINES = 30
_POLL_SECONDS = 0.05
_PROGRESS = "Reading {n_fmt}/{total_fmt} tokens |{bar}| {elapsed}, {remaining} left, {rate_noinv_fmt}"


def continuation_example(number: int, context: Sequence[ArrayLike], continuation: ArrayLike) -> Example | None:
    """Return an example that reads the parts of `context` and scores `continuation`, or None if that is empty."""
    parts = [np.asarray(part, np.int32) for part in (*context, continuation)]
    tokens = np.concatenate(parts)
    example = make_example(tokens, np.arange(len(tokens)) >= len(tokens) - len(parts[-1]))
    return example and replace(example, id=number)


@dataclass(frozen=True)
class Workers:
    """A process for each further device. They get each group of examples, and compute their slices of its segments."""

    files: ModelFiles
    precision: str
    device: torch.device
    """Rank 0's device. On GPUs, the other ranks take the following ones."""
    ranks: int

    def __post_init__(self) -> None:
        needed = (self.device.index or 0) + self.ranks
        if self.device.type == "cuda" and needed > torch.cuda.device_count():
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

    def serve(self, directory: Path, rank: int, threads: int) -> None:
        """Score what rank 0 sends, until it ends this process or goes away."""
        with without_warnings():  # Rank 0 has given them.
            model, autocast = self.files.load_frozen(self.precision, self._device_of(rank))
        (directory / f"ready-{rank}").touch()
        runner = Runner(model, group=self._join(directory, rank, threads))
        while True:
            dist.broadcast_object_list(received := [(list[Example](), 0, 0, 0)], 0)
            for _ in _score_group(runner, autocast, *received[0]):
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


@dataclass(frozen=True)
class Scorer:
    model: RWKV
    ctx_len: int
    microbatch_size: int
    autocast: torch.dtype | None = None
    workers: Workers | None = None
    """The further devices, over which each segment is split."""

    def score(
        self, examples: Iterable[Example], total: int, predict_among: int = 0
    ) -> Iterator[tuple[TokenScores, int]]:
        """Yield each segment's scores in host memory, and the lowest example id that can appear from there on.

        The examples are read as they are needed. `total` is their summed length, for the progress bar.
        """
        width = self.ctx_len * (self.workers.ranks if self.workers else 1)
        with self.workers.started() if self.workers else nullcontext() as ranks, _Progress(total) as progress:
            runner = Runner(self.model, group=ranks)
            for group in _groups(examples, width, self.microbatch_size):
                request, unread = (group, width, self.microbatch_size, predict_among), sum(map(len, group))
                if self.workers:
                    dist.broadcast_object_list([request], 0)
                try:
                    for scores in _score_group(runner, self.autocast, *request):
                        yield self._checked(scores), group[0].id
                        progress.add(read := min(unread, scores.segment.tokens.numel()))
                        unread -= read
                except torch.OutOfMemoryError as error:
                    raise UserError(
                        f"The device ran out of memory. Lower --microbatch_size ({self.microbatch_size}) or --ctx_len "
                        f"({self.ctx_len}), which leaves the result the same."
                    ) from error

    def totals(
        self, examples: Iterable[Example], count: int, total: int, predict_among: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each id below `count`, the summed loss, and whether greedy decoding would write every target."""
        sums, is_greedy = np.zeros(count), np.ones(count, bool)
        for (segment, losses, predictions), _ in self.score(examples, total, predict_among):
            np.add.at(sums, segment.example_ids.numpy(), losses.numpy())
            if predictions is not None:
                is_greedy[segment.example_ids[predictions != segment.targets].numpy()] = False
        return sums, is_greedy

    def _checked(self, scores: TokenScores) -> TokenScores:
        if not scores.losses.isfinite().all():
            remedy = "Try --precision 32." if self.autocast else "Its weights may be damaged: try an earlier save."
            raise UserError(f"The model's output is infinite or not a number. {remedy}")
        return scores


def _score_group(
    runner: Runner, autocast: torch.dtype | None, examples: list[Example], width: int, rows: int, predict_among: int
) -> Iterator[TokenScores]:
    """Yield each segment's scores on the host, with losses in float64. Rank 0 also gets the other ranks' slices."""
    segments = lay_out(examples, width, rows)
    results = score(runner, segments, predict_among)
    for _ in range(len(segments)):
        with torch.autocast(runner.device.type, autocast, enabled=autocast is not None):
            segment, losses, predictions = next(results)
        own = TokenScores(segment, losses.cpu().double(), None if predictions is None else predictions.cpu())
        slices = [own] * (runner.group.size if runner.group else 1)
        if runner.group:
            dist.gather_object(own, slices if runner.group.rank == 0 else None)
        yield from slices


def _groups(examples: Iterable[Example], ctx_len: int, batch_rows: int) -> Iterator[list[Example]]:
    """Yield groups that are large enough to pack well and to fill every batch row."""
    group: list[Example] = []
    tokens = 0
    for example in examples:
        group.append(example)
        tokens += len(example)
        if tokens >= _SEGMENTS_PER_GROUP * ctx_len * batch_rows and len(group) % batch_rows == 0:
            yield group
            group, tokens = [], 0
    if group:
        yield group


class _Progress(tqdm):
    """A progress bar at a terminal, and an occasional log line elsewhere."""

    def __init__(self, total: int) -> None:
        super().__init__(total=total, unit=" tok", unit_scale=True, bar_format=_PROGRESS, disable=None, leave=False)
        self._done = 0
        self._started = self._logged = time.monotonic()

    def add(self, tokens: int) -> None:
        self._done += tokens
        self.update(tokens)
        if self.disable and self._done and (now := time.monotonic()) - self._logged >= _SECONDS_BETWEEN_LOG_LINES:
            seconds_left, self._logged = (now - self._started) * (self.total - self._done) / self._done, now
            log.info(f"Read {self._done:,} of {self.total:,} tokens; {self.format_interval(seconds_left)} left.")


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
