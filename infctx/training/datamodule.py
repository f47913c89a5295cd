"""The LightningDataModule: prepared or streamed data, handed out one optimizer step at a time."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import islice, repeat
from typing import Any, cast

import numpy as np
from lightning.pytorch import LightningDataModule

from infctx.config.data import DataOptions
from infctx.data.loading import load_data
from infctx.data.metadata import survey_saved, survey_stream
from infctx.data.prepare import PreparedData
from infctx.data.resumed import ResumedRun
from infctx.data.sampler import epoch_steps
from infctx.data.store.dataset import Sample, Split
from infctx.data.streaming import StreamedData
from infctx.errors import UserError
from infctx.weights.data_tokenizer import DataTokenizer
from infctx.weights.metadata import ModelMetadata, TokenizerMetadata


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
        """Nothing: the position follows from the step count. Having this tells Lightning that resuming is safe."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class RWKVDataModule(LightningDataModule):
    """The data to train on."""

    trainer: Any
    data: PreparedData | StreamedData

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = DataOptions(**options)
        self.options.require_data_path()
        self._tokenizer: DataTokenizer | None = None
        self._stream: Iterator[Sample] | None = None
        self.resumed: ResumedRun | None = None

    def resume_on(self, fingerprint: str | None, trains: bool) -> None:
        """Before `load`, give the data's fingerprint from the checkpoint that the command starts from."""
        self.resumed = ResumedRun(fingerprint, trains)

    def suit_model(self, model: ModelMetadata) -> None:
        """Take the model's tokenizer unless the config names one, and stop if that is a wrong one."""
        self._tokenizer = DataTokenizer(model)
        self.options = self._tokenizer.suit(self.options)

    def load(self, vocab_size: int) -> None:
        """Build the data if needed and check it against the model's vocabulary."""
        if not hasattr(self, "data"):
            self.data = (StreamedData if self.options.streaming else load_data)(self.options, vocab_size, self.resumed)
            if self._tokenizer and isinstance(self.data, PreparedData):
                self._tokenizer.check(self.data, self.options)

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.options.streaming and self.trainer.max_steps < 1:
            raise UserError("data.streaming needs trainer.max_steps, since a stream's length is unknown. Set it.")
        self.trainer.lightning_module.open_model()
        self.load(self.trainer.lightning_module.model.spec.vocab_size)

    @cached_property
    def usage(self) -> TokenizerMetadata:
        """How the loaded data's text became tokens."""
        if isinstance(self.data, StreamedData):
            found = TokenizerMetadata(**survey_stream(self.options, self.data.tokenizer))
        else:
            found = TokenizerMetadata(**survey_saved(self.options, self.data))
        return self._tokenizer.metadata(found, self.options) if self._tokenizer else found

    @property
    def rows_per_epoch(self) -> int:
        """For a stream, the whole run counts as one epoch."""
        if isinstance(self.data, StreamedData):
            return self.trainer.max_steps * self.trainer.samples_per_step
        return len(self.data.train)

    @property
    def longest_row(self) -> int | None:
        """Without loaded rows, the most that the options allow, if they set a limit."""
        if not isinstance(getattr(self, "data", None), PreparedData):
            return max(0, self.options.chunk_size or self.options.max_token_size) or None
        return int(cast(PreparedData, self.data).train.lengths.max())

    @property
    def shuffles(self) -> bool:
        wanted = self.options.dataloader_shuffle_training
        return wanted and not self.data.is_sorted and not self.trainer.overfit_batches

    def train_dataloader(self) -> _StepLoader:
        return _StepLoader(self.rows_per_epoch, self.trainer.samples_per_step, self._rest_of_epoch)

    def val_dataloader(self) -> _StepLoader:
        test, size = self.data.test, self.trainer.val_batch_size or self.trainer.samples_per_step
        return _StepLoader(len(test), size, lambda: self._read(test, epoch_steps(len(test), size)))

    def _rest_of_epoch(self) -> Iterator[list[Sample]]:
        data, size, record = self.data, self.trainer.samples_per_step, self.trainer.lightning_module.record
        length = self.trainer.steps_per_epoch(self.rows_per_epoch)
        epoch, position = divmod(self.trainer.global_step, length)
        seed = record.seed if self.shuffles else None
        if isinstance(data, StreamedData):
            stream = self._stream = self._stream or data.samples(seed, skip=record.samples)
            workers = min(1, self.options.dataloader_num_workers)
            return self._ahead(repeat(lambda: list(islice(stream, size)), length - position), workers)
        return self._read(data.train, islice(epoch_steps(len(data.train), size, epoch, seed), position, length))

    def _read(self, split: Split, steps: Iterator[np.ndarray]) -> Iterator[list[Sample]]:
        def read(rows: np.ndarray) -> list[Sample]:
            return [split[row] for row in rows]

        return self._ahead((partial(read, rows) for rows in steps), self.options.dataloader_num_workers)

    def _ahead(self, reads: Iterator[Callable[[], list[Sample]]], workers: int) -> Iterator[list[Sample]]:
        """Threads rather than processes, which a scheduler's SIGTERM would kill before the run has saved."""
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
