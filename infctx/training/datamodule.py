"""The LightningDataModule: prepared or streamed data, handed out one optimizer step at a time."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice, repeat
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule

from infctx.data.sampler import epoch_steps
from infctx.data.store.dataset import Split
from infctx.data.streaming import StreamedData
from infctx.data.types import Sample
from infctx.training.checkpoint.resume import RunRecord
from infctx.training.run import Run


class StepBatch:
    """The samples of one step, for all ranks. Not a dataclass, so that Lightning does not try to move it."""

    def __init__(self, samples: list[Sample]) -> None:
        self.samples = samples


class _StepLoader:
    def __init__(self, rows: int, samples_per_step: int, steps: Callable[[], Iterator[list[Sample]]]) -> None:
        self._length = math.ceil(rows / samples_per_step)
        self._steps = steps

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[StepBatch]:
        # A generator: Lightning makes the iterator early, and `steps` must not look at the step count until it is used.
        yield from map(StepBatch, self._steps())

    def state_dict(self) -> dict[str, Any]:
        """Return nothing, as the position follows from the step. The method tells Lightning that resuming is safe."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class RWKVDataModule(LightningDataModule):
    """Provides a run's batches. The rows of a step follow from the record's seed and the step count."""

    def __init__(self, run: Run, record: RunRecord) -> None:
        super().__init__()
        self.options, self._run, self._record = run.data_options, run, record
        self._stream: Iterator[Sample] | None = None

    def train_dataloader(self) -> _StepLoader:
        return _StepLoader(self._run.rows_per_epoch, self._run.batch.samples_per_step, self._rest_of_epoch)

    def val_dataloader(self) -> _StepLoader:
        test, size = self._run.data.test, self._run.batch.val_batch_size
        return _StepLoader(len(test), size, lambda: self._read(test, epoch_steps(len(test), size)))

    def _rest_of_epoch(self) -> Iterator[list[Sample]]:
        assert self.trainer is not None
        data, size, length = self._run.data, self._run.batch.samples_per_step, self._run.steps_per_epoch
        epoch, position = divmod(self.trainer.global_step, length)
        seed = self._record.seed if self._run.shuffles else None
        if isinstance(data, StreamedData):
            stream = self._stream = self._stream or data.samples(seed, skip=self._record.samples)
            workers = min(1, self.options.dataloader_num_workers)
            return self._prefetch(repeat(lambda: list(islice(stream, size)), length - position), workers)
        return self._read(data.train, islice(epoch_steps(len(data.train), size, epoch, seed), position, length))

    def _read(self, split: Split, steps: Iterator[np.ndarray]) -> Iterator[list[Sample]]:
        def read(rows: np.ndarray) -> list[Sample]:
            return [split[row] for row in rows]

        return self._prefetch((partial(read, rows) for rows in steps), self.options.dataloader_num_workers)

    def _prefetch(self, reads: Iterator[Callable[[], list[Sample]]], workers: int) -> Iterator[list[Sample]]:
        """Read ahead in threads. A scheduler's SIGTERM would kill worker processes before the run has saved."""
        if workers == 0:
            yield from (read() for read in reads)
            return
        pool = ThreadPoolExecutor(workers, "loader")
        try:
            pending = deque(map(pool.submit, islice(reads, workers * self.options.dataloader_prefetch_factor)))
            while pending:
                samples = pending.popleft().result()
                pending.extend(map(pool.submit, islice(reads, 1)))
                yield samples
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
