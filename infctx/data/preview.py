"""Show the first training rows as the model sees them, decoded from their tokens."""

import logging
import unicodedata
from collections.abc import Iterator
from itertools import groupby, islice, pairwise

import numpy as np

from infctx.config.data import DataOptions
from infctx.data.preference import DOCUMENT_NAMES
from infctx.data.prepare import prepare_data, uses_saved_data
from infctx.data.stats import DatasetStats
from infctx.data.transform import SourceRows
from infctx.data.types import Tokenized
from infctx.tokenizer import Tokenizer, default_tokenizer, load_tokenizer

log = logging.getLogger(__name__)

# By whether the text is trained.
_BRACKETS = {True: ("⟦", "⟧"), False: ("«", "»")}
_COLORS = {True: ("\x1b[1;32m", "\x1b[0m"), False: ("\x1b[2m", "\x1b[0m")}
_END, _NEW_DOCUMENT = "⟨end⟩", "⟨new document⟩"
_SHOWN_AS = {"\n": "↵\n", "\t": "⇥"}
_MARKS = "⟦⟧«»⟨⟩↵⇥"
_INVISIBLE = ("Cc", "Cf", "Zl", "Zp")


def first_rows(
    options: DataOptions, vocab_size: int | None, count: int, model_tokenizer: str | None = None
) -> tuple[list[Tokenized], Tokenizer, DatasetStats]:
    """Return the first training rows, a tokenizer that decodes them, and the statistics so far. Nothing is built."""
    stats, name = DatasetStats(), None
    if options.streaming or not uses_saved_data(options):
        if options.dataloader_swap_train_test_split:
            log.warning("These are source rows. With dataloader_swap_train_test_split, only the validation rows train.")
        source_rows = SourceRows.open(options, vocab_size)
        rows = list(islice(source_rows.train(stats), count))
        if source_rows.tokenizer.name != "binidx":
            return rows, source_rows.tokenizer, stats
    else:  # Training would use the saved rows, so those are shown.
        data = prepare_data(options, vocab_size)
        rows = [Tokenized(row.tokens, row.mask, starts=row.starts) for row in islice(data.train, count)]
        name = data.tokenizer or options.tokenizer
    if name is None or name == "binidx":
        name = model_tokenizer or (default_tokenizer(vocab_size) if vocab_size else "world")
        log.warning(f"Nothing says which tokenizer made these ids. They are decoded with {name!r}.")
    return rows, load_tokenizer(name, auto_tokenizer=options.autoTokenizer), stats


def legend(color: bool) -> str:
    trained, masked = _marked("trained text", True, color), _marked("masked text", False, color)
    return (
        f"The model learns to write {trained} and only reads {masked}. A row's first token is never trained.\n"
        f"↵ is a line break, ⇥ a tab and {_END} the end token."
    )


def render(row: Tokenized, tokenizer: Tokenizer, color: bool, limit: int) -> str:
    """Show at most `limit` tokens, from the two ends of the row, or all of them if `limit` is not positive."""
    size = len(row.tokens)
    trained = np.array(row.mask, bool)
    # Nothing comes before a document's first token to predict it from.
    trained[[start for start in (0, *row.starts) if start < size]] = False
    if limit <= 0 or size <= limit:
        return _render_span(row, trained, 0, size, tokenizer, color)
    head, tail = limit - limit // 2, size - limit // 2
    gap = f"⟨{tail - head:,} tokens not shown, {int(trained[head:tail].sum()):,} of them trained⟩"
    first = _render_span(row, trained, 0, head, tokenizer, color)
    return "\n".join([first, gap, _render_span(row, trained, tail, size, tokenizer, color)])


def render_answers(row: Tokenized, tokenizer: Tokenizer, color: bool, limit: int) -> str:
    """Show each document of a row for preference tuning under its name."""
    named = [(name, each) for name, each in zip(DOCUMENT_NAMES, row.documents(), strict=False) if each.mask.any()]
    return "\n".join(f"⟨{name}⟩\n{render(each, tokenizer, color, limit)}" for name, each in named)


def _render_span(row: Tokenized, trained: np.ndarray, start: int, stop: int, tokenizer: Tokenizer, color: bool) -> str:
    shown = []
    for first, last in pairwise(sorted({start, stop, *(place for place in row.starts if start < place < stop)})):
        if first in row.starts:
            shown.append(_NEW_DOCUMENT)
        pieces = _decoded(row.tokens[first:last].tolist(), trained[first:last].tolist(), tokenizer)
        runs = groupby(pieces, key=lambda piece: piece[1])
        shown.append("".join(_marked("".join(text for text, _ in run), train, color) for train, run in runs))
    return "\n".join(shown)


def _decoded(tokens: list[int], trained: list[bool], tokenizer: Tokenizer) -> Iterator[tuple[str, bool]]:
    """Yield visible text and whether it is trained. A character is trained only if all of its tokens are."""
    flags: list[bool] = []

    def noting(run: Iterator[tuple[int, bool]]) -> Iterator[int]:
        for token, flag in run:
            flags.append(flag)
            yield token

    train = False
    for is_end, run in groupby(zip(tokens, trained, strict=True), key=lambda pair: pair[0] == tokenizer.end_token):
        if is_end:
            yield from ((_END, flag) for _, flag in run)
            continue
        for text in tokenizer.stream(noting(run)):
            train = all(flags) if flags else train
            flags.clear()
            yield "".join(map(_visible, text)), train


def _visible(character: str) -> str:
    is_escaped = character in _MARKS or unicodedata.category(character) in _INVISIBLE
    return _SHOWN_AS.get(character, character.encode("unicode_escape").decode() if is_escaped else character)


def _marked(text: str, train: bool, color: bool) -> str:
    """Mark each line separately, so that it can be read without those above it."""
    opening, closing = (_COLORS if color else _BRACKETS)[train]
    return "\n".join(f"{opening}{line}{closing}" if line else "" for line in text.split("\n"))
