"""Turns samples into examples: the inputs and targets of a document, with a loss weight for each target."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from infctx.config.model import ModelOptions
from infctx.data.types import Sample


@dataclass(frozen=True)
class Example:
    """One document, shifted by a token: at position t the model reads `inputs[t]` and should predict `targets[t]`.

    The last position is always trained, since a masked tail affects nothing and is cut off.
    """

    inputs: np.ndarray
    targets: np.ndarray
    trained: np.ndarray
    """Whether each target is in the loss mask."""
    weights: np.ndarray
    """Each target's loss weight. Zero removes a trained target from the loss, but not from the token count."""
    burn_in: int = 0
    """The number of leading positions that only build the state, with no loss and no gradient."""
    row: int = 0
    """The number of the dataset row that holds the document."""
    id: int = 0
    """Identifies the example's tokens in segments. `plan_step` sets it to the example's index in the step."""
    start: int = 0
    """The index of the first input in its document, if the example is a window of one."""

    def __len__(self) -> int:
        return len(self.inputs)


def documents(samples: Iterable[Sample]) -> list[Sample]:
    """Split packed rows into their documents, each of which starts from an empty state."""
    return [
        Sample(sample.row, tokens, mask)
        for sample in samples
        for tokens, mask in zip(
            np.split(sample.tokens, sample.starts), np.split(sample.mask, sample.starts), strict=True
        )
    ]


def training_windows(lengths: np.ndarray, options: ModelOptions) -> tuple[np.ndarray, np.ndarray]:
    """Return, for samples of these lengths, how many tokens the cutoffs keep and how many of those are burn-in."""
    kept, burn_in = lengths.copy(), np.zeros_like(lengths)
    warmups = options.ctx_len_warmup_steps or [0] * len(options.ctx_len_cutoffs)
    for cutoff, warmup in sorted(zip(options.ctx_len_cutoffs, warmups, strict=True)):
        reached = (lengths > options.segment_length) & (lengths >= cutoff)
        kept[reached], burn_in[reached] = cutoff, warmup
    if options.bptt_learning and options.bptt_learning_range > 0:
        burn_in = np.maximum(burn_in, kept - 1 - options.bptt_learning_range * options.segment_length)
    return kept, burn_in


def training_example(
    sample: Sample, options: ModelOptions, seed: int, step: int, limit: int | None = None
) -> Example | None:
    """Return the part of `sample` that this step trains on, or None if it has no trained token."""
    (kept,), (burn_in,) = training_windows(np.array([len(sample.tokens[:limit])]), options)
    example = make_example(
        sample.tokens[:kept], sample.mask[:kept], int(burn_in), options.position_loss_bias, sample.row
    )
    if example is not None and options.token_dropout_rate > 0:
        # Seeded by the document and not by the segment, so that the layout does not affect it.
        generator = np.random.default_rng([seed, step, sample.row, *sample.tokens[:8], len(sample.tokens)])
        is_dropped = generator.random(len(example)) < options.token_dropout_rate
        return replace(example, weights=np.where(is_dropped, 0, example.weights))
    return example


def validation_example(sample: Sample, options: ModelOptions) -> Example | None:
    bias = options.position_loss_bias if options.position_loss_bias_in_validation else 1.0
    return make_example(sample.tokens, sample.mask, 0, bias, sample.row)


def make_example(
    tokens: np.ndarray, mask: np.ndarray, burn_in: int = 0, position_bias: float = 1.0, row: int = 0
) -> Example | None:
    """Return the example whose targets are the tokens that `mask` marks, or None if there are none."""
    trained = mask[1:].astype(bool)
    trained[:burn_in] = False
    count = int(trained.sum())
    if count == 0:
        return None
    trained = trained[: len(trained) - int(trained[::-1].argmax())]
    weights = trained  # As weights of 0 and 1, it takes no further memory.
    if position_bias != 1 and count > 1:
        weights = np.zeros(len(trained))
        weights[trained] = np.linspace(position_bias, 2 - position_bias, count)
    return Example(tokens[: len(trained)], tokens[1 : len(trained) + 1], trained, weights, burn_in, row)
