"""What a step learns from each sample: which predictions count, and how much."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from infctx.config.model import ModelOptions
from infctx.data.store.dataset import Sample


@dataclass(frozen=True)
class Example:
    """A sample as predictions: at position t the model reads `inputs[t]` and should predict `targets[t]`.

    The last position is always trained, since nothing depends on what follows it.
    """

    inputs: np.ndarray
    targets: np.ndarray
    trained: np.ndarray
    """Whether each prediction counts."""
    weights: np.ndarray
    """Each prediction's weight. Zero takes a trained one out of the loss, but not out of the token count."""
    burn_in: int = 0
    """The leading positions that only build the state: no loss on them and no gradient into them."""

    def __len__(self) -> int:
        return len(self.inputs)


def documents(samples: Iterable[Sample]) -> list[Sample]:
    """A packed row falls into its documents again, each of which starts from an empty state."""
    return [
        Sample(sample.row, tokens, mask)
        for sample in samples
        for tokens, mask in zip(
            np.split(sample.tokens, sample.starts), np.split(sample.mask, sample.starts), strict=True
        )
    ]


def training_windows(lengths: np.ndarray, options: ModelOptions) -> tuple[np.ndarray, np.ndarray]:
    """For samples of these lengths: how many tokens the cutoffs keep, and how many of those only build the state."""
    kept, burn_in = lengths.copy(), np.zeros_like(lengths)
    warmups = options.ctx_len_warmup_steps or [0] * len(options.ctx_len_cutoffs)
    for cutoff, warmup in sorted(zip(options.ctx_len_cutoffs, warmups, strict=True)):
        reached = (lengths > options.ctx_len) & (lengths >= cutoff)
        kept[reached], burn_in[reached] = cutoff, warmup
    if options.bptt_learning and options.bptt_learning_range > 0:
        burn_in = np.maximum(burn_in, kept - 1 - options.bptt_learning_range * options.ctx_len)
    return kept, burn_in


def training_example(
    sample: Sample, options: ModelOptions, seed: int, step: int, limit: int | None = None
) -> Example | None:
    """The part of `sample` that this step trains on; None if that holds no trained token."""
    (kept,), (burn_in,) = training_windows(np.array([len(sample.tokens[:limit])]), options)
    example = _example(sample.tokens[:kept], sample.mask[:kept], int(burn_in), options.position_loss_bias)
    if example is not None and options.token_dropout_rate > 0:
        # Drawn for the document rather than the segment, so that the layout has no say in it.
        draws = np.random.default_rng([seed, step, sample.row, *sample.tokens[:8], len(sample.tokens)]).random(
            len(example.weights)
        )
        example.weights[draws < options.token_dropout_rate] = 0
    return example


def validation_example(sample: Sample, options: ModelOptions) -> Example | None:
    bias = options.position_loss_bias if options.position_loss_bias_in_validation else 1.0
    return _example(sample.tokens, sample.mask, 0, bias)


def _example(tokens: np.ndarray, mask: np.ndarray, burn_in: int, position_bias: float) -> Example | None:
    trained = mask[1:].astype(bool)
    trained[:burn_in] = False
    count = int(trained.sum())
    if count == 0:
        return None
    end = int(np.flatnonzero(trained)[-1]) + 1
    weights = np.zeros(end)
    weights[trained[:end]] = np.linspace(position_bias, 2 - position_bias, count) if count > 1 else 1
    return Example(tokens[:end], tokens[1 : end + 1], trained[:end], weights, burn_in)
