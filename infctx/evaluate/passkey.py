"""The passkey test: a number is hidden in filler text, and the model must repeat it at the end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from infctx.bptt.examples import Example
from infctx.config.load import Config
from infctx.errors import UserError
from infctx.evaluate.hardware import Hardware
from infctx.evaluate.options import EvaluationConfig
from infctx.evaluate.scorer import Scorer, Setup, continuation_example
from infctx.tokenizer import Tokenizer
from infctx.weights.load import ModelFiles

_OPENING = "A pass key is hidden in the text below. Remember it.\n\n"
_FILLER = "The river runs to the sea. The hills are quiet. A cloud goes by. Night follows day. "
_NEEDLE = "\nThe pass key is {key}. Remember it: the pass key is {key}.\n"
_QUESTION = "\n\nWhat is the pass key? The pass key is "
_KEYS = (10_000, 100_000)


@dataclass(frozen=True)
class PasskeyCell:
    length: int
    depth: int
    """The percentage of the filler that comes before the key."""
    trials: int
    found: int
    key_probability: float
    """The mean over the trials of the probability that the model gives the whole key."""


@dataclass(frozen=True)
class PasskeyResult:
    cells: list[PasskeyCell]
    """One for each length and depth, sorted by length and then by depth."""
    seed: int
    tokenizer: str
    setup: Setup = field(repr=False, compare=False)
    """The files, device and precision that were used."""

    @property
    def share_found(self) -> float:
        return share_found(self.cells)


def evaluate_passkey(
    model: str | Path | ModelFiles,
    lengths: Sequence[int],
    depths: Sequence[int],
    trials: int,
    seed: int,
    tokenizer: str | None,
    config: Config,
    hardware: Hardware,
) -> PasskeyResult:
    """Build the prompts, load the model and score them. `api.passkey` describes the arguments."""
    if not (
        lengths and depths and trials > 0 and seed >= 0 and min(lengths) > 0 and 0 <= min(depths) <= max(depths) <= 100
    ):
        raise UserError("The passkey test needs positive lengths and trials, depths from 0 to 100, and a seed from 0.")
    settings = EvaluationConfig.from_config(config)
    setup = Setup.of(model, settings, hardware)
    loaded = setup.load_tokenizer(tokenizer, settings)
    test = PasskeyTest(loaded, setup.metadata.vocab_size, lengths, depths, trials, seed)
    cells = test.run(setup.load_scorer("Looking for the keys", test.tokens))
    return PasskeyResult(cells, seed, loaded.name, setup)


def share_found(cells: Sequence[PasskeyCell]) -> float:
    return sum(cell.found for cell in cells) / sum(cell.trials for cell in cells)


class _Trial(NamedTuple):
    length: int
    depth: int
    opening: list[int]
    needle: list[int]
    question: list[int]
    answer: list[int]

    @property
    def filler_length(self) -> int:
        return self.length - len(self.opening) - len(self.needle) - len(self.question)


class PasskeyTest:
    """Builds and scores the prompts. A key depends only on the seed, the length, the depth and the trial's number."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        lengths: Sequence[int],
        depths: Sequence[int],
        trials: int,
        seed: int,
    ) -> None:
        self._tokenizer, self._filler = tokenizer, _repeatable(_FILLER, tokenizer)
        self._cells = list(product(sorted(set(lengths)), sorted(set(depths))))
        self._trials = [
            self._trial(length, depth, int(np.random.default_rng([seed, length, depth, number]).integers(*_KEYS)))
            for length, depth in self._cells
            for number in range(trials)
        ]
        if (tightest := min(self._trials, key=lambda trial: trial.filler_length)).filler_length < 0:
            needed = max(trial.length - trial.filler_length for trial in self._trials)
            raise UserError(
                f"--lengths has {tightest.length}, but the key and the question alone take {needed} tokens. "
                "Choose longer ones."
            )
        parts = (part for trial in self._trials for part in (trial.opening, trial.needle, trial.question, trial.answer))
        if (largest := max(map(max, [self._filler, *parts]))) >= vocab_size:
            raise UserError(
                f"The tokenizer {tokenizer.name!r} turns the test into token {largest}, but the model knows only "
                f"{vocab_size} tokens. Name the model's own with --tokenizer."
            )

    @property
    def tokens(self) -> int:
        return sum(trial.length + len(trial.answer) - 1 for trial in self._trials)

    def examples(self) -> Iterator[Example]:
        """Yield each trial's prompt, of exactly its length, followed by the key. Only the key is scored."""
        for number, trial in enumerate(self._trials):
            before = round(trial.filler_length * trial.depth / 100)
            filler = np.resize(np.array(self._filler, np.int32), trial.filler_length)
            parts = (trial.opening, filler[:before], trial.needle, filler[: len(filler) - before], trial.question)
            if example := continuation_example(number, parts, trial.answer):
                yield example

    def run(self, scorer: Scorer) -> list[PasskeyCell]:
        """Count a key as found if each of its tokens is the most likely one, so that greedy decoding writes it."""
        # As in generation, the ids that only pad the vocabulary cannot be chosen.
        losses, greedy = scorer.totals(self.examples(), len(self._trials), self.tokens, self._tokenizer.vocab_size)
        found, probabilities = (values.reshape(len(self._cells), -1) for values in (greedy, np.exp(-losses)))
        return [
            PasskeyCell(length, depth, len(hits), int(hits.sum()), float(probability.mean()))
            for (length, depth), hits, probability in zip(self._cells, found, probabilities, strict=True)
        ]

    def _trial(self, length: int, depth: int, key: int) -> _Trial:
        texts = [_OPENING, _NEEDLE.format(key=key), _QUESTION, f"{_QUESTION}{key}"]
        opening, needle, question, answered = self._tokenizer.encode_batch(texts)
        # Encoded together, since the space before the key may be part of its first token.
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(question, answered, strict=False))))
        if str(key) not in "".join(self._tokenizer.stream(answered[shared:])).replace(" ", ""):
            raise UserError(f"The tokenizer {self._tokenizer.name!r} cannot write the digits of a key such as {key}.")
        return _Trial(length, depth, opening, needle, answered[:shared], answered[shared:])


def _repeatable(text: str, tokenizer: Tokenizer) -> list[int]:
    """Return the tokens of `text` when it is repeated, where its last space may join the next copy's first word."""
    once, twice = tokenizer.encode_batch([text.strip(), (2 * text).strip()])
    return twice[len(once) :]
