"""A model's loss, perplexity and bits per byte on any data, overall and by position in the document."""

import logging
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Unpack

import numpy as np
from tqdm import tqdm

from infctx.bptt.examples import Example, make_example
from infctx.config.load import Config, ConfigSource, applying
from infctx.console import counted
from infctx.data import in_memory
from infctx.data.formats.types import Json
from infctx.data.types import Sample, Tokenized
from infctx.errors import UserError
from infctx.evaluate.measurement import (
    Hardware,
    Result,
    Score,
    Setup,
    aligned,
    perplexity_of,
    perplexity_text,
    score_text,
    scores_of,
)
from infctx.evaluate.options import Window, require_positive
from infctx.evaluate.rows import SPLIT_NAMES, open_rows
from infctx.evaluate.scorer import Scorer
from infctx.tokenizer import Tokenizer
from infctx.weights.load import ModelFiles

log = logging.getLogger(__name__)

_ENOUGH_DOCUMENTS, _ENOUGH_TOKENS = 10, 100
THIN = f"fewer than {_ENOUGH_DOCUMENTS} documents or {_ENOUGH_TOKENS} tokens"
UNKNOWN = -1
"""The size in bytes of a token whose text is not known."""

_BINS = 64


@dataclass(frozen=True)
class PositionBin:
    """The loss over a range of positions. A token's position is the number of tokens before it in its document."""

    first: int
    last: int
    tokens: int
    documents: int
    loss: float
    standard_error: float | None
    """Estimated from the variance between documents, whose tokens are correlated. None with too few documents."""
    thin: bool
    """Whether the bin has too little data to be reliable."""


@dataclass(frozen=True)
class LossResult(Result):
    loss: float
    """In nats, the mean over the scored tokens."""
    perplexity: float | None
    bits_per_byte: float | None
    """Over the scored tokens that stand for text. None if their bytes cannot be counted."""
    tokens: int
    bytes: int | None
    documents: int
    by_position: list[PositionBin]
    data: str | None = None
    split: str = "all"
    window: int | None = None
    stride: int | None = None

    def table(self) -> str:
        text = "" if self.bytes is None else f" ({counted(self.bytes, 'byte')} of text)"
        return (
            f"Loss           {self.loss:.4f}\n"
            f"Perplexity     {perplexity_text(self.perplexity)}\n"
            f"Bits per byte  {score_text(self.bits_per_byte) or 'unknown'}\n"
            f"Scored         {counted(self.tokens, 'token')}{text} in {counted(self.documents, 'document')}"
        )

    def position_table(self) -> str:
        rows = [["Position", "Loss", "Std. error", "Tokens", "Documents", ""]]
        for one in self.by_position:
            span = f"{one.first:,}" if one.first == one.last else f"{one.first:,} - {one.last:,}"
            figures = (score_text(one.loss), score_text(one.standard_error), f"{one.tokens:,}", f"{one.documents:,}")
            rows.append([span, *figures, "*" if one.thin else ""])
        return aligned(rows) + (f"\n* Rests on {THIN}." if any(one.thin for one in self.by_position) else "")

    def main_scores(self) -> list[Score]:
        return scores_of("", {"Loss": self.loss, "Perplexity": self.perplexity, "Bits per byte": self.bits_per_byte})


def evaluate(
    model: str | Path | ModelFiles,
    data: str | Path | None = None,
    *,
    rows: in_memory.Rows | None = None,
    config: ConfigSource | Config = (),
    data_keys: Mapping[str, object] | None = None,
    split: str | None = None,
    max_rows: int | None = None,
    window: int | None = None,
    stride: int | None = None,
    row_scores: bool = False,
    **hardware: Unpack[Hardware],
) -> LossResult:
    """Measure a model's loss. Each document is scored whole, from an empty state or the model's tuned one.

    Args:
        model: A model file or checkpoint. `ModelFiles` adds a base model, an adapter or a state.
        data: A file or directory, all of which is scored.
        rows: A `datasets.Dataset` or a list of dictionaries, in place of `data`.
        config: A config or datapack whose validation rows are scored. With `data` or `rows`, only their format.
        data_keys: Values for `data:` keys, like the command's `--data.KEY` flags, as in {"tokenizer": "world"}.
        split: test, for the validation rows, train or all.
        max_rows: Score only the first N rows.
        window: Predict each token from at most this many tokens. Windows start every `stride` tokens (half a window).
        row_scores: Also return each document's loss and text.
        device: cpu, cuda, cuda:1 and so on. By default a GPU if there is one.
        devices: Split each pass over this many devices, from `device` on. On a CPU, they are processes.
        precision: bf16, 16, 32 or 64. By default the config's; without one, 16-bit on a GPU and 32 on a CPU.
        ctx_len: With `microbatch_size`, the size of one forward pass. They affect only speed and memory.
    """
    if not isinstance(data, str | Path | None) or str(data).endswith((".yml", ".yaml")):
        raise UserError(f"data is {data!r:.60}, not the path of a data file. Pass rows as rows=, a config as config=.")
    if rows is not None and (data is not None or isinstance(rows, Mapping)):
        raise UserError("Pass one thing to score: the path of the data, or as rows= one Dataset or one list of rows.")
    if split not in (None, *SPLIT_NAMES):
        raise UserError(f"split ({split!r}) must be test, train or all.")
    require_positive(max_rows=max_rows)
    windows, data = Window.of(window, stride), None if data is None else str(data)
    overrides = {f"data.{key}": value for key, value in (data_keys or {}).items()}
    with (
        applying(config, overrides, data_only=True) as config,
        TemporaryDirectory(prefix="infctx-evaluate-", ignore_cleanup_errors=True) as scratch,
    ):
        path = data if rows is None else in_memory.source_keys(rows)["source_data_dir"]
        setup, limit = Setup(model, config, **hardware), max_rows and min(max_rows, sys.maxsize)
        read, split, tokenizer = open_rows(config, path, setup.metadata, Path(scratch), split, limit)
        total = count_tokens(examples_of(read(), windows))
        sizes = token_bytes(tokenizer, setup.metadata.vocab_size) if tokenizer else None
        scorer = setup.load_scorer(_describe(split, max_rows, windows), total)
        result = measure_loss(scorer, examples_of(read(), windows), total, sizes, row_scores)
        if row_scores and tokenizer:
            by_number = {score["document"]: score for score in result.row_scores}
            for number, (tokens, _) in enumerate(_documents(read()), 1):
                if score := by_number.get(number):
                    score["text"] = "".join(tokenizer.stream(tokens)).removesuffix(tokenizer.end_text)
    name, settings = tokenizer.name if tokenizer else None, setup.settings(row_limit=max_rows)
    window, stride = windows or (None, None)
    return replace(result, tokenizer=name, settings=settings, data=data, split=split, window=window, stride=stride)


def _documents(rows: Iterable[Sample | Tokenized]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the tokens and the mask of each document. A packed row holds several."""
    for row in rows:
        yield from zip(np.split(row.tokens, row.starts), np.split(row.mask, row.starts), strict=True)


def examples_of(rows: Iterable[Sample | Tokenized], window: Window | None = None) -> Iterator[Example]:
    """Yield an example for each document or window, with the document's number as its id.

    Every token that a row's mask marks, except the first of a document, is a target in exactly one example.
    """
    for number, (tokens, mask) in enumerate(_documents(rows)):
        size, stride = (window.size, window.stride) if window else (len(tokens), len(tokens))
        start, first_target = 0, 1
        while first_target < len(tokens):
            stop = start + size + 1
            unscored = mask[start:stop].copy()
            unscored[: first_target - start] = False
            if example := make_example(tokens[start:stop], unscored):
                yield replace(example, id=number, start=start)
            start, first_target = start + stride, stop


def count_tokens(examples: Iterable[Example]) -> int:
    """Count the input tokens. This pass also reports any bad row before the model is loaded."""
    total = 0
    with tqdm(desc="Checking the data", unit=" tokens", unit_scale=True, disable=None, leave=False, delay=1) as bar:
        for example in examples:
            total += len(example)
            bar.update(len(example))
    return total


def measure_loss(
    scorer: Scorer, examples: Iterable[Example], total: int, sizes: np.ndarray | None, row_scores: bool = False
) -> LossResult:
    """Score the examples. `total` is the result of `count_tokens`, and `sizes` that of `token_bytes`."""
    if not total:
        raise UserError("Nothing is left to score: the rows have no trained token after their first. Add data.")
    tally, text_loss, text_bytes, unknown = _Tally(row_scores), 0.0, 0, 0
    for scores, first_unfinished in scorer.score(examples, total):
        segment, losses = scores.segment, scores.losses.numpy()
        tally.add(segment.example_ids.numpy(), segment.target_indices.numpy(), losses, first_unfinished)
        if sizes is not None:
            size = sizes[segment.targets.numpy()]
            text_loss += float(losses[size > 0].sum())
            text_bytes += int(size[size > 0].sum())
            unknown += int((size == UNKNOWN).sum())
    if unknown:
        log.warning(
            f"Bits per byte is left out: the tokenizer has no text for {unknown:,} of the scored tokens, "
            "which are its unknown token or lie outside its vocabulary."
        )
    known_bytes = None if sizes is None or unknown else text_bytes
    bits_per_byte = text_loss / math.log(2) / known_bytes if known_bytes else None
    bins = tally.finish()
    tokens = sum(one.tokens for one in bins)
    loss = sum(one.loss * one.tokens for one in bins) / tokens
    return LossResult(
        loss, perplexity_of(loss), bits_per_byte, tokens, known_bytes, tally.documents, bins, row_scores=tally.rows
    )


def token_bytes(tokenizer: Tokenizer, vocab_size: int) -> np.ndarray:
    """Return the UTF-8 bytes of each token id. The end token and other special tokens have 0."""
    known = tokenizer.text_sizes()
    return np.array([known.get(token, UNKNOWN) for token in range(max(vocab_size, tokenizer.vocab_size))])


def _describe(split: str, limit: int | None, window: Window | None) -> str:
    rows = SPLIT_NAMES[split] + (f" (at most {limit:,})" if limit else "")
    windows = f", in windows of {counted(window.size, 'token')} at a stride of {window.stride:,}" if window else ""
    return f"Scoring {rows}{windows}"


class _Tally:
    """Sums the loss in bins that double in width. A cell, one bin of one document, is kept until that is finished."""

    def __init__(self, keeps_rows: bool) -> None:
        self._keeps_rows, self._sums, self._furthest = keeps_rows, np.zeros((6, _BINS)), 0
        self._open = np.zeros((3, 0))
        """The unfinished cells' numbers, summed losses and token counts."""
        self.documents = 0
        self.rows: list[dict[str, Json]] = []

    def add(self, documents: np.ndarray, positions: np.ndarray, losses: np.ndarray, first_unfinished: float) -> None:
        """Add tokens, and close the documents whose number is below `first_unfinished`."""
        self._furthest = int(positions.max(initial=self._furthest))
        tokens = np.stack([documents * _BINS + np.frexp(positions)[1] - 1, losses, np.ones(len(losses))])
        sums = _summed_by_key(*np.hstack([self._open, tokens]))
        is_open = sums[0] // _BINS >= first_unfinished
        self._open, (cells, loss, count) = sums[:, is_open], sums[:, ~is_open]

        terms = (np.ones(len(cells)), loss, count, loss * loss, loss * count, count * count)
        self._sums += [np.bincount(cells.astype(int) % _BINS, term, _BINS) for term in terms]
        closed = _summed_by_key(cells // _BINS, loss, count).T
        self.documents += len(closed)
        for number, total, size in closed.tolist() if self._keeps_rows else ():
            self.rows.append({"document": int(number) + 1, "loss": total / size, "tokens": int(size), "text": None})

    def finish(self) -> list[PositionBin]:
        """Return the bins that hold at least one token."""
        nothing = np.zeros(0, np.int64)
        self.add(nothing, nothing, np.zeros(0), math.inf)
        return [self._bin(int(power)) for power in np.flatnonzero(self._sums[0])]

    def _bin(self, power: int) -> PositionBin:
        documents, loss, count, loss_loss, loss_count, count_count = self._sums[:, power].tolist()
        mean, error = loss / count, None
        if documents >= _ENOUGH_DOCUMENTS:
            # The sum over the documents of (loss - mean x count)^2.
            spread = max(0.0, loss_loss - 2 * mean * loss_count + mean**2 * count_count)
            error = math.sqrt(spread * documents / (documents - 1)) / count
        last, thin = min(2 ** (power + 1) - 1, self._furthest), error is None or count < _ENOUGH_TOKENS
        return PositionBin(2**power, last, int(count), int(documents), mean, error, thin)


def _summed_by_key(keys: np.ndarray, *values: np.ndarray) -> np.ndarray:
    """Return a row with the distinct keys in order, and for each array of values a row with their sums."""
    distinct, places = np.unique(keys, return_inverse=True)
    return np.stack([distinct, *(np.bincount(places, one) for one in values)])
