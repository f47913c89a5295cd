"""Choose the rows of each step, as a function of the seed, the row count and the step alone."""

from collections.abc import Iterator

import numpy as np


def epoch_steps(rows: int, samples_per_step: int, epoch: int = 0, seed: int | None = None) -> Iterator[np.ndarray]:
    """Yield the row indices of each step of an epoch, in saved order without a `seed`. The last may be short."""
    order = np.arange(rows) if seed is None else np.random.default_rng([seed, epoch]).permutation(rows)
    for start in range(0, rows, samples_per_step):
        yield order[start : start + samples_per_step]
