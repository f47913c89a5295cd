"""A model's loss, perplexity and bits per byte on any data, overall and by position in the document."""

import logging
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypedDict

import numpy as np
from tqdm import tqdm

from infctx.bptt.examples import Example, make_example
from infctx.console import counted
from infctx.data.types import Sample, Tokenized
from infctx.errors import UserError
from infctx.evaluate.hardware import Hardware
from infctx.evaluate.options import EvaluationConfig, Window
from infctx.evaluate.rows import Rows, open_rows
from infctx.evaluate.scorer import Scorer, Setup
from infctx.tokenizer import Tokenizer, load_tokenizer
from infctx.weights.load import ModelFiles
from infctx.weights.metadata import ModelMetadata

log = logging.getLogger(__name__)

ENOUGH_DOCUMENTS, ENOUGH_TOKENS = 10, 100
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

    @property
    def is_thin(self) -> bool:
        """Whether the bin has too little data to be reliable."""
        return self.documents < ENOUGH_DOCUMENTS or self.tokens < ENOUGH_TOKENS


class DocumentScore(TypedDict):
    document: int
    """Counted from 1. Rows that the data's pipeline drops are not counted."""
    loss: float
    tokens: int
    text: str | None
    """The whole document, with its masked parts. None if the tokenizer is unknown."""


@dataclass(frozen=True)
class LossResult:
    loss: float
    """In nats, the mean over the scored tokens."""
    bits_per_byte: float | None
    """Over the scored tokens that stand for text. None if their bytes cannot be counted."""
    tokens: int
    bytes: int | None
    documents: int
    by_position: list[PositionBin]
    split: str = "all"
    tokenizer: str | None = None
    """The tokenizer that `bytes` was counted with."""
    setup: Setup | None = field(default=None, repr=False, compare=False)
    """The files, device and precision that were used."""
    row_scores: list[DocumentScore] = field(default_factory=list, repr=False)
    """Filled only on request."""

    @property
    def perplexity(self) -> float | None:
        return perplexity_of(self.loss)


def perplexity_of(loss: float) -> float | None:
    """Return e to the power of the loss, or None if that is too large for a float."""
    return math.exp(loss) if loss < math.log(sys.float_info.max) else None


def evaluate_loss(
    model: str | Path | ModelFiles,
    config: EvaluationConfig,
    *,
    split: str | None,
    max_rows: int | None,
    window: Window | None,
    row_scores: bool,
    hardware: Hardware,
) -> LossResult:
    """Check the data, load the model and score it. `api.evaluate` describes the arguments."""
    if split not in (None, "test", "train", "all") or (max_rows is not None and max_rows < 1):
        raise UserError(f"split ({split!r}) must be test, train or all, and max_rows ({max_rows}) at least 1.")
    setup = Setup.of(model, config, hardware)
    with TemporaryDirectory(prefix="infctx-evaluate-", ignore_cleanup_errors=True) as scratch:
        opened = open_rows(config, setup.metadata, Path(scratch), split, max_rows and min(max_rows, sys.maxsize))
        total = count_tokens(examples_of(opened.read(), window))
        name, tokenizer = _data_tokenizer(setup.metadata, opened)
        sizes = token_bytes(tokenizer, setup.metadata.vocab_size) if tokenizer else None
        scorer = setup.load_scorer(_describe(opened.split, max_rows, window), total)
        result = measure_loss(scorer, examples_of(opened.read(), window), total, sizes, row_scores)
        if row_scores and tokenizer:
            by_number = {score["document"]: score for score in result.row_scores}
            for number, (tokens, _) in enumerate(_documents(opened.read()), 1):
                if score := by_number.get(number):
                    score["text"] = "".join(tokenizer.stream(tokens)).removesuffix(tokenizer.end_text)
    return replace(result, split=opened.split, tokenizer=name, setup=setup)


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
    tally, loss, text_loss, tokens, text_bytes, unknown = _PositionTally(), 0.0, 0.0, 0, 0, 0
    by_document: defaultdict[int, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for targets, documents, positions, losses, _, first_unfinished in scorer.score(examples, total):
        tally.add(documents, positions, losses, first_unfinished)
        loss, tokens = loss + float(losses.sum()), tokens + len(losses)
        if row_scores:
            numbers, places, counts = np.unique(documents, return_inverse=True, return_counts=True)
            for number, *sums in zip(numbers.tolist(), np.bincount(places, losses), counts, strict=True):
                by_document[number] += sums
        if sizes is not None:
            size = sizes[targets]
            text_loss += float(losses[size > 0].sum())
            text_bytes += int(size[size > 0].sum())
            unknown += int((size == UNKNOWN).sum())
    if unknown:
        log.warning(
            f"Bits per byte is left out: the tokenizer has no text for {unknown:,} of the scored tokens, "
            "which are its unknown token or lie outside its vocabulary."
        )
    counted = None if sizes is None or unknown else text_bytes
    bits_per_byte = text_loss / math.log(2) / counted if counted else None
    bins = tally.finish()
    scores = [
        DocumentScore(document=number + 1, loss=float(summed / count), tokens=int(count), text=None)
        for number, (summed, count) in sorted(by_document.items())
    ]
    return LossResult(loss / tokens, bits_per_byte, tokens, counted, tally.documents, bins, row_scores=scores)


def token_bytes(tokenizer: Tokenizer, vocab_size: int) -> np.ndarray:
    """Return the UTF-8 bytes of each token id. The end token and other special tokens have 0."""
    known = tokenizer.text_sizes()
    return np.array([known.get(token, UNKNOWN) for token in range(max(vocab_size, tokenizer.vocab_size))])


def _data_tokenizer(model: ModelMetadata, rows: Rows) -> tuple[str | None, Tokenizer | None]:
    """Return the data's tokenizer, or else the model's, with its name."""
    is_known = rows.tokenizer not in (None, "binidx")
    chosen = rows.tokenizer if is_known else model.tokenizer_name
    try:
        if chosen is None:
            raise UserError("Name it with --tokenizer.")
        auto_tokenizer = rows.auto_tokenizer or model.settings_for(chosen).get("auto_tokenizer")
        tokenizer = load_tokenizer(chosen, auto_tokenizer=auto_tokenizer)
    except UserError as error:
        log.warning(f"Bits per byte is left out, since it needs the data's tokenizer. {error}")
        return None, None
    if not is_known:
        log.warning(f"Nothing says which tokenizer made the data. Its bytes are counted with the model's, {chosen!r}.")
    return chosen, tokenizer


def _describe(split: str, limit: int | None, window: Window | None) -> str:
    if limit:
        rows = f"up to {counted(limit, 'row' if split == 'all' else f'{split} row')}"
    else:
        rows = "all rows" if split == "all" else f"the {split} rows"
    windows = f", in windows of {counted(window.size, 'token')} at a stride of {window.stride:,}" if window else ""
    return f"Scoring {rows}{windows}"


class _PositionTally:
    """Sums the loss in bins that double in width. A cell, one bin of one document, is kept until that is finished."""

    def __init__(self) -> None:
        self._sums = np.zeros((6, _BINS))
        self._open_cells: np.ndarray = np.zeros(0, np.int64)
        self._open_losses: np.ndarray = np.zeros(0)
        self._open_counts: np.ndarray = np.zeros(0)
        self._furthest = 0
        self.documents = 0

    def add(self, documents: np.ndarray, positions: np.ndarray, losses: np.ndarray, first_unfinished: float) -> None:
        """Add tokens, and close the documents whose number is below `first_unfinished`."""
        self._furthest = int(positions.max(initial=self._furthest))
        new_cells = documents * _BINS + np.frexp(positions)[1] - 1
        cells, cell_of = np.unique(np.concatenate([self._open_cells, new_cells]), return_inverse=True)
        loss = np.bincount(cell_of, np.concatenate([self._open_losses, losses]))
        count = np.bincount(cell_of, np.concatenate([self._open_counts, np.ones(len(losses))]))
        is_open = cells // _BINS >= first_unfinished
        self._open_cells, self._open_losses, self._open_counts = cells[is_open], loss[is_open], count[is_open]

        cells, loss, count = cells[~is_open], loss[~is_open], count[~is_open]
        self.documents += len(np.unique(cells // _BINS))
        terms = (np.ones(len(cells)), loss, count, loss * loss, loss * count, count * count)
        self._sums += [np.bincount(cells % _BINS, term, _BINS) for term in terms]

    def finish(self) -> list[PositionBin]:
        """Return the bins that hold at least one token."""
        nothing = np.zeros(0, np.int64)
        self.add(nothing, nothing, np.zeros(0), math.inf)
        return [self._bin(int(power)) for power in np.flatnonzero(self._sums[0])]

    def _bin(self, power: int) -> PositionBin:
        documents, loss, count, loss_loss, loss_count, count_count = self._sums[:, power].tolist()
        mean, error = loss / count, None
        if documents >= ENOUGH_DOCUMENTS:
            # The sum over the documents of (loss - mean x count)^2.
            spread = max(0.0, loss_loss - 2 * mean * loss_count + mean**2 * count_count)
            error = math.sqrt(spread * documents / (documents - 1)) / count
        return PositionBin(2**power, min(2 ** (power + 1) - 1, self._furthest), int(count), int(documents), mean, error)
