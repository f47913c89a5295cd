"""The passkey test: a number is hidden in dull text, and the model must give it back at the end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product, takewhile
from typing import NamedTuple

import numpy as np

from infctx.errors import UserError
from infctx.evaluate.passages import Passage
from infctx.evaluate.reader import Reader
from infctx.tokenizer import Tokenizer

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


class Trial(NamedTuple):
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
    """A trial's key depends on the seed, the length, the depth and the trial's number alone."""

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
    def predictions(self) -> int:
        return sum(trial.length + len(trial.answer) - 1 for trial in self._trials)

    def passages(self) -> Iterator[Passage]:
        """Each is a prompt of exactly its length, and then the key, which alone is scored."""
        for number, trial in enumerate(self._trials):
            before = round(trial.filler_length * trial.depth / 100)
            filler = np.resize(np.array(self._filler, np.int32), trial.filler_length)
            parts = [trial.opening, filler[:before], trial.needle, filler[: len(filler) - before], trial.question]
            tokens = np.concatenate([np.asarray(part, np.int32) for part in (*parts, trial.answer)])
            scored = np.zeros(len(tokens), bool)
            scored[trial.length :] = True
            yield Passage(tokens, scored, number)

    def run(self, reader: Reader) -> list[PasskeyCell]:
        """Greedy generation writes the key if, and only if, each of its tokens is the likeliest after those before."""
        losses, misses = np.zeros((2, len(self._trials)))
        # As in generation, the ids that only pad the vocabulary cannot be chosen.
        for call, token_losses, guesses in reader.read(self.passages(), self.predictions, self._tokenizer.vocab_size):
            np.add.at(losses, call.scored.documents, token_losses)
            np.add.at(misses, call.scored.documents, guesses != call.scored.targets)
        found, probabilities = (values.reshape(len(self._cells), -1) for values in (misses == 0, np.exp(-losses)))
        return [
            PasskeyCell(length, depth, len(hits), int(hits.sum()), float(probability.mean()))
            for (length, depth), hits, probability in zip(self._cells, found, probabilities, strict=True)
        ]

    def _trial(self, length: int, depth: int, key: int) -> Trial:
        texts = [_OPENING, _NEEDLE.format(key=key), _QUESTION, f"{_QUESTION}{key}"]
        opening, needle, question, answered = self._tokenizer.encode_batch(texts)
        # Encoded together, since the space before the key may be part of its first token.
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(question, answered, strict=False))))
        if str(key) not in "".join(self._tokenizer.stream(answered[shared:])).replace(" ", ""):
            raise UserError(f"The tokenizer {self._tokenizer.name!r} cannot write the digits of a key such as {key}.")
        return Trial(length, depth, opening, needle, answered[:shared], answered[shared:])


def _repeatable(text: str, tokenizer: Tokenizer) -> list[int]:
    """The tokens that `text` has amid copies of itself, where its last space may open the next word."""
    once, twice = tokenizer.encode_batch([text.strip(), (2 * text).strip()])
    return twice[len(once) :]
