"""The passkey test: a number is hidden in filler text, and the model must repeat it at the end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, product, takewhile
from pathlib import Path
from typing import Unpack

import numpy as np

from infctx.bptt.examples import Example
from infctx.config.load import Config, ConfigSource, applying
from infctx.console import counted
from infctx.errors import UserError
from infctx.evaluate.measurement import Hardware, Result, Score, Setup, aligned, scores_of
from infctx.evaluate.scorer import Scorer, continuation_example
from infctx.generate import check_prompt
from infctx.tokenizer import Tokenizer
from infctx.weights.load import ModelFiles

_OPENING = "A pass key is hidden in the text below. Remember it.\n\n"
_FILLER = "The river runs to the sea. The hills are quiet. A cloud goes by. Night follows day. "
_NEEDLE = "\nThe pass key is {key}. Remember it: the pass key is {key}.\n"
_QUESTION = "\n\nWhat is the pass key? The pass key is "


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
class PasskeyResult(Result):
    seed: int
    share_found: float
    cells: list[PasskeyCell]
    """One for each length and depth, sorted by length and then by depth."""

    def by_length(self) -> dict[int, list[PasskeyCell]]:
        return {length: list(cells) for length, cells in groupby(self.cells, lambda cell: cell.length)}

    def recall(self) -> dict[int, float]:
        """Return the fraction of the keys found at each length."""
        return {length: _share_found(cells) for length, cells in self.by_length().items()}

    def table(self) -> str:
        depths = sorted({cell.depth for cell in self.cells})
        rows = [["Tokens", *(f"depth {depth}%" for depth in depths), "all depths", "key's probability"]]
        for length, cells in self.by_length().items():
            probability = sum(cell.key_probability for cell in cells) / len(cells)
            counts = (f"{cell.found}/{cell.trials}" for cell in cells)
            rows.append([f"{length:,}", *counts, f"{_share_found(cells):.0%}", f"{probability:.3g}"])
        found, trials = sum(cell.found for cell in self.cells), sum(cell.trials for cell in self.cells)
        return f"{aligned(rows)}\nFound {found:,} of {counted(trials, 'key')}. At depth 0% a key is furthest away."

    def main_scores(self) -> list[Score]:
        return scores_of("Recall at", {f"{length:,} tokens": share for length, share in self.recall().items()})


def passkey(
    model: str | Path | ModelFiles,
    *,
    lengths: Sequence[int] = (512, 1024, 2048, 4096, 8192),
    depths: Sequence[int] = (0, 25, 50, 75, 100),
    trials: int = 5,
    seed: int = 0,
    tokenizer: str | None = None,
    config: ConfigSource | Config = (),
    **hardware: Unpack[Hardware],
) -> PasskeyResult:
    """Hide `trials` keys at each depth (in percent) of prompts of each length, and count those that the model finds.

    The tokenizer defaults to the config's, and then to the model's own. `evaluate` describes the `hardware` arguments.
    """
    if not (lengths and depths and min(trials, *lengths) > 0 and min(seed, *depths) >= 0 and max(depths) <= 100):
        raise UserError("The passkey test needs positive lengths and trials, depths from 0 to 100, and a seed from 0.")
    with applying(config, data_only=True) as config:
        setup = Setup(model, config, **hardware)
        test = PasskeyTest(setup.load_tokenizer(tokenizer), setup.metadata.vocab_size, lengths, depths, trials, seed)
        cells = test.run(setup.load_scorer("Looking for the keys", test.tokens))
    return PasskeyResult(seed, _share_found(cells), cells, tokenizer=test.tokenizer.name, settings=setup.settings())


def _share_found(cells: Sequence[PasskeyCell]) -> float:
    return sum(cell.found for cell in cells) / sum(cell.trials for cell in cells)


@dataclass
class PasskeyTest:
    """Builds and scores the prompts. A key depends only on the seed, the length, the depth and the trial's number."""

    tokenizer: Tokenizer
    vocab_size: int
    lengths: Sequence[int]
    depths: Sequence[int]
    trials: int
    seed: int

    def __post_init__(self) -> None:
        self._cells = list(product(sorted(set(self.lengths)), sorted(set(self.depths))))
        # When the filler is repeated, its last space may join the next copy's first word.
        once, twice = self.tokenizer.encode_batch([_FILLER.strip(), (2 * _FILLER).strip()])
        self._filler = twice[len(once) :]
        self.tokens = sum(map(len, self.examples()))  # This also checks every prompt before the model is loaded.

    def examples(self) -> Iterator[Example]:
        """Yield each trial's prompt, of exactly its length, followed by the key. Only the key is scored."""
        for number, ((length, depth), trial) in enumerate(product(self._cells, range(self.trials))):
            key = int(np.random.default_rng([self.seed, length, depth, trial]).integers(10_000, 100_000))
            opening, needle, question, answer = self._encode(key)
            if length < (needed := len(opening + needle + question)):
                raise UserError(
                    f"--lengths has {length}, but the key and the question alone take {needed} tokens. "
                    "Choose longer ones."
                )
            filler = np.resize(np.array(self._filler, np.int32), length - needed)
            before = round(len(filler) * depth / 100)
            parts = (opening, filler[:before], needle, filler[: len(filler) - before], question)
            if example := continuation_example(number, parts, answer):
                yield example

    def run(self, scorer: Scorer) -> list[PasskeyCell]:
        """Count a key as found if each of its tokens is the most likely one, so that greedy decoding writes it."""
        # As in generation, the ids that only pad the vocabulary cannot be chosen.
        totals = scorer.totals(self.examples(), len(self._cells) * self.trials, self.tokens, self.tokenizer.vocab_size)
        losses, found = (values.reshape(-1, self.trials) for values in totals)
        return [
            PasskeyCell(*cell, self.trials, int(found[index].sum()), float(np.exp(-losses[index]).mean()))
            for index, cell in enumerate(self._cells)
        ]

    def _encode(self, key: int) -> list[list[int]]:
        """Return the tokens of the opening, the sentences with the key, the question and the answer."""
        tokenizer, texts = self.tokenizer, [_OPENING, _NEEDLE.format(key=key), _QUESTION, f"{_QUESTION}{key}"]
        opening, needle, question, answered = tokenizer.encode_batch(texts)
        check_prompt(self._filler + opening + needle + answered, tokenizer, self.vocab_size)
        # Encoded together, since the space before the key may be part of its first token.
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(question, answered, strict=False))))
        if str(key) not in "".join(tokenizer.stream(answered[shared:])).replace(" ", ""):
            raise UserError(f"The tokenizer {tokenizer.name!r} cannot write the digits of a key such as {key}.")
        return [opening, needle, answered[:shared], answered[shared:]]
