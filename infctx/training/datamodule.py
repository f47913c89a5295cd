"""The LightningDataModule: prepared or streamed data, handed out one optimizer step at a time."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, islice, repeat, takewhile

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer

from infctx.config.data import DataOptions
from infctx.data.parallel import Ranks
from infctx.data.sampler import epoch_steps, streamed_steps
from infctx.data.store.dataset import Split
from infctx.data.streaming import Position, StreamedData
from infctx.data.types import Item, Sample
from infctx.training.run import Run, RunRecord


class StepBatch:
    """The samples of one step, for all ranks. Not a dataclass, so that Lightning does not try to move it."""

    def __init__(self, samples: list[Sample]) -> None:
        self.samples = samples


@dataclass
class _StepLoader:
    length: int
    steps: Callable[[], Iterator[list[Sample]]]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[StepBatch]:
        # A generator: Lightning makes the iterator early, and `steps` must not look at the step count until it is used.
        yield from map(StepBatch, self.steps())

    def state_dict(self) -> dict[str, object]:
        """Return nothing, as the position follows from the step. The method tells Lightning that resuming is safe."""
        return {}

    def load_state_dict(self, state: dict[str, object]) -> None:
        pass


class RWKVDataModule(LightningDataModule):
    """Provides a run's batches. The rows of a step follow from the record's seed and the step count."""

    trainer: Trainer

    def __init__(self, run: Run, record: RunRecord) -> None:
        super().__init__()
        self.options, self._run, self._record = run.data_options, run, record
        self._stream: Iterator[list[Sample]] | None = None
        self._position: Position | None = None

    def state_dict(self) -> dict[str, str]:
        return {"stream_position": self._position.to_json()} if self._position else {}

    def load_state_dict(self, state_dict: dict[str, str]) -> None:
        self._position = Position.from_json(state_dict["stream_position"])

    def train_dataloader(self) -> _StepLoader:
        return _StepLoader(self._run.available_steps, self._rest_of_epoch)

    def val_dataloader(self) -> _StepLoader:
        test, size = self._run.data.test, self._run.batch.val_batch_size
        return _StepLoader(math.ceil(len(test) / size), lambda: self._read(test, epoch_steps(len(test), size)))

    def _rest_of_epoch(self) -> Iterator[list[Sample]]:
        data, length = self._run.data, self._run.steps_per_epoch
        epoch, position = divmod(self.trainer.global_step, length)
        if isinstance(data, StreamedData):
            return (self._streamed_step(data) for _ in range(position, length))
        return self._read(data.train, islice(self._run.epoch_steps(epoch, self._record.seed), position, length))

    def _streamed_step(self, data: StreamedData) -> list[Sample]:
        """Take a step's samples on the main thread, since the ranks exchange what they have tokenized."""
        if self._stream is None:
            seed, batch = self._record.seed if self._run.shuffles else None, self._run.batch
            samples = data.samples(seed, self._record.samples, self._position, _StreamRanks(self.trainer, self.options))
            by_count = (list(islice(samples, batch.samples_per_step)) for _ in count())
            self._stream = streamed_steps(samples, batch.tokens_per_step) if batch.tokens_per_step else by_count
        # Taken before the step, so that it holds whether or not the step is finished when the run is saved.
        self._position = data.position or self._position
        return next(self._stream)

    def _read(self, split: Split, steps: Iterator[np.ndarray]) -> Iterator[list[Sample]]:
        def read(rows: np.ndarray) -> list[Sample]:
            return [split[row] for row in rows]

        reads = (partial(read, rows) for rows in steps)
        return _prefetch(reads, self.options.dataloader_num_workers, self.options.dataloader_prefetch_factor)


class _StreamRanks(Ranks):
    """All ranks of the run. Each reads its own blocks ahead in a thread, and the main thread exchanges them."""

    def __init__(self, trainer: Trainer, options: DataOptions) -> None:
        self.rank, self.size, self._options = trainer.global_rank, trainer.world_size, options

    def gather(self, own: Item) -> list[Item]:
        by_rank = [own] * self.size
        if self.size > 1:
            torch.distributed.all_gather_object(by_rank, own)
        return by_rank

    def ahead(self, items: Iterator[Item]) -> Iterator[Item]:
        workers, depth = min(1, self._options.dataloader_num_workers), self._options.dataloader_prefetch_factor
        # Each read gives a list of the next item, which is empty at the end.
        return chain.from_iterable(takewhile(bool, _prefetch(repeat(lambda: list(islice(items, 1))), workers, depth)))


def _prefetch(reads: Iterator[Callable[[], Item]], workers: int, depth: int) -> Iterator[Item]:
    """Read ahead in threads. A scheduler's SIGTERM would kill worker processes before the run has saved."""
    if workers == 0:
        yield from (read() for read in reads)
        return
    pool = ThreadPoolExecutor(workers, "loader")
    try:
        pending = deque(map(pool.submit, islice(reads, workers * depth)))
        while pending:
            result = pending.popleft().result()
            pending.extend(map(pool.submit, islice(reads, 1)))
            yield result
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
