"""The LightningDataModule: the prepared data, handed out one optimizer step at a time."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule

from infctx.data.prepare import PreparedData, prepare
from infctx.data.sampler import epoch_steps
from infctx.data.split import Sample, Split
from infctx.options.data import DataOptions


class StepBatch:
    """The samples of one step, for all ranks. Not a dataclass, so that Lightning does not try to move it."""

    def __init__(self, samples: list[Sample]) -> None:
        self.samples = samples


class _StepLoader:
    """Reads straight from the mapped data set, which takes a negligible part of a step, so there are no workers."""

    def __init__(self, split: Split, samples_per_step: int, steps: Callable[[], Iterator[np.ndarray]]) -> None:
        self._split = split
        self._length = math.ceil(len(split) / samples_per_step)
        self._steps = steps

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[StepBatch]:
        # A generator: Lightning makes the iterator early, and `steps` must not look at the step count until it is used.
        for rows in self._steps():
            yield StepBatch([self._split[row] for row in rows])

    def state_dict(self) -> dict[str, Any]:
        """Nothing: the position follows from the step count. Having this tells Lightning that resuming is safe."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class RWKVDataModule(LightningDataModule):
    """The data to train on."""

    trainer: Any
    data: PreparedData

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = DataOptions(**options)

    def load(self, vocab_size: int) -> None:
        """Build the data if needed and check it against the model's vocabulary."""
        if not hasattr(self, "data"):
            self.data = prepare(self.options, vocab_size)

    def setup(self, stage: str) -> None:
        self.load(self.trainer.lightning_module.model.spec.vocab_size)

    def train_dataloader(self) -> _StepLoader:
        return _StepLoader(self.data.train, self.trainer.samples_per_step, self._rest_of_epoch)

    def val_dataloader(self) -> _StepLoader:
        rows, size = len(self.data.test), self.trainer.samples_per_step
        return _StepLoader(self.data.test, size, lambda: epoch_steps(rows, size))

    @property
    def shuffles(self) -> bool:
        return self.options.dataloader_shuffle_training and not self.trainer.overfit_batches

    def _rest_of_epoch(self) -> Iterator[np.ndarray]:
        trainer, rows = self.trainer, len(self.data.train)
        length = trainer.steps_per_epoch(rows)
        epoch, position = divmod(trainer.global_step, length)
        seed = trainer.lightning_module.record.seed if self.shuffles else None
        return islice(epoch_steps(rows, trainer.samples_per_step, epoch, seed), position, length)
