"""A row as the model sees it, decoded from its tokens."""

import unicodedata
from collections.abc import Iterator
from itertools import groupby, pairwise

import numpy as np

from infctx.data.tokenize import Tokenized
from infctx.tokenizer import Tokenizer

# By whether the text is trained.
_BRACKETS = {True: ("⟦", "⟧"), False: ("«", "»")}
_COLOURS = {True: ("\x1b[1;32m", "\x1b[0m"), False: ("\x1b[2m", "\x1b[0m")}
_END, _NEW_DOCUMENT = "⟨end⟩", "⟨new document⟩"
_SHOWN_AS = {"\n": "↵\n", "\t": "⇥"}
_MARKS = "⟦⟧«»⟨⟩↵⇥"
_INVISIBLE = ("Cc", "Cf", "Zl", "Zp")


def legend(color: bool) -> str:
    trained, masked = _marked("trained text", True, color), _marked("masked text", False, color)
    return (
        f"The model learns to write {trained} and only reads {masked}. A row's first token is never trained.\n"
        f"↵ is a line break, ⇥ a tab and {_END} the end token."
    )


def render(row: Tokenized, tokenizer: Tokenizer, color: bool, limit: int) -> str:
    """Shows at most `limit` tokens, from the row's two ends; all of them if `limit` is not positive."""
    size = len(row.tokens)
    trained = np.array(row.mask, bool)
    # Nothing comes before a document's first token to predict it from.
    trained[[start for start in (0, *row.starts) if start < size]] = False
    if limit <= 0 or size <= limit:
        return _stretch(row, trained, 0, size, tokenizer, color)
    head, tail = limit - limit // 2, size - limit // 2
    gap = f"⟨{tail - head:,} tokens not shown, {int(trained[head:tail].sum()):,} of them trained⟩"
    first = _stretch(row, trained, 0, head, tokenizer, color)
    return "\n".join([first, gap, _stretch(row, trained, tail, size, tokenizer, color)])


def _stretch(row: Tokenized, trained: np.ndarray, start: int, stop: int, tokenizer: Tokenizer, color: bool) -> str:
    shown = []
    for first, last in pairwise(sorted({start, stop, *(place for place in row.starts if start < place < stop)})):
        if first in row.starts:
            shown.append(_NEW_DOCUMENT)
        pieces = _decoded(row.tokens[first:last].tolist(), trained[first:last].tolist(), tokenizer)
        runs = groupby(pieces, key=lambda piece: piece[1])
        shown.append("".join(_marked("".join(text for text, _ in run), train, color) for train, run in runs))
    return "\n".join(shown)


def _decoded(tokens: list[int], trained: list[bool], tokenizer: Tokenizer) -> Iterator[tuple[str, bool]]:
    """Visible text, and whether it is trained. A character of several tokens is trained only if all of them are."""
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
    if character in _SHOWN_AS:
        return _SHOWN_AS[character]
    if character in _MARKS or unicodedata.category(character) in _INVISIBLE:
        return character.encode("unicode_escape").decode()
    return character


def _marked(text: str, train: bool, color: bool) -> str:
    """Each line is marked by itself, so that it can be read without those above it."""
    opening, closing = (_COLOURS if color else _BRACKETS)[train]
    return "\n".join(f"{opening}{line}{closing}" if line else "" for line in text.split("\n"))
