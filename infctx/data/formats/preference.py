"""Read a row for preference tuning. It gives two documents, the chosen and the rejected, with only the answers trained.

The rejected answer is read as the chosen one is, from a copy of the row in which the two have changed places. So every
layout that has a chosen answer also gives a pair.
"""

import re
from collections.abc import Callable

import numpy as np

from infctx.config.preference import PreferenceRows
from infctx.data.formats.cells import Cells, is_empty
from infctx.data.formats.flags import as_flag
from infctx.data.formats.layouts import CHOSEN, REJECTED, Reading, shared_length
from infctx.data.formats.types import MULTI_COLUMN, PAIR, TEXT, Conversation, Dropped, Ids, Span, Spans
from infctx.errors import UserError

_ABSENT = Ids(np.zeros(1, np.int32), np.zeros(1, bool))
"""Stands for the other answer in a labeled row, which has only one."""
SAME = Dropped("pairs whose chosen and rejected answers are the same")
_UNSHARED = Dropped("pairs that are not two answers to one prompt")
_LABELS = ("label", "kto_tag")

Answers = list[Conversation | Spans | Ids] | Dropped
Reader = Callable[[Cells], tuple[str, Reading | Ids]]


def read_preference(cells: Cells, read: Reader, kind: PreferenceRows) -> tuple[str, Answers]:
    """Return the row's format, and a chosen and a rejected document for each training row that it gives."""
    if kind == "labels" and not cells.first(CHOSEN) and (label := cells.first(_LABELS)):
        return _labeled(cells, read, label)
    if not (cells.has_any(CHOSEN) and cells.has_any(REJECTED)):
        if kind == "labels" and cells.has_any(_LABELS):
            return "", Dropped("rows whose label is empty")
        raise _missing_columns(cells, kind)
    chosen, rejected = cells.first(CHOSEN), cells.first(REJECTED)
    if not (chosen and rejected):
        return "", Dropped("pairs with an empty answer")
    name, first = read(cells)
    if isinstance(first, Dropped):
        return name, first
    if chosen not in cells.read or (name == MULTI_COLUMN and rejected in cells.read):
        raise cells.error(
            f"{cells.called(chosen)} must be the row's one answer, but the row is read as {name} from the columns "
            f"{sorted(cells.read)}. Correct the data keys that name columns, or use data.row_function."
        )
    cells.read.add(rejected)
    pair = _pair(name, first, read(cells.swapped(chosen, rejected))[1])
    return name, pair if kind == "pairs" or isinstance(pair, Dropped) else [pair[0], _ABSENT, _ABSENT, pair[1]]


def _pair(name: str, first: Reading | Ids, second: Reading | Ids) -> Answers:
    """Mask the prompt, which is what both readings of the row start with."""
    if isinstance(first, Conversation) and isinstance(second, Conversation):
        chats = [[turn.masked() for turn in chat.turns] for chat in (first, second)]
        shared = shared_length(*chats)
        if all(0 < shared < len(turns) and turns[shared].role == "assistant" for turns in chats):
            return [first.masked_before(shared), second.masked_before(shared)]
        return SAME if chats[0] == chats[1] else _UNSHARED
    if not (isinstance(first, Spans) and isinstance(second, Spans)):
        return second if isinstance(second, Dropped) else _UNSHARED
    if first == second:
        return SAME
    if name == TEXT:
        return _text_pair(first.spans[0].text, second.spans[0].text)
    shared = shared_length(first.spans, second.spans)
    return [first.masked_before(shared), second.masked_before(shared)]


def _text_pair(*texts: str) -> Answers:
    """Take the whole words with which both texts start as the prompt."""
    start = texts[0][: shared_length(*texts)]
    # The last word is whole if it ends there in both texts, or is in a script without spaces, such as Chinese.
    if start[-1:].isascii() and not all(is_empty(text[len(start) : len(start) + 1]) for text in texts):
        start = start.removesuffix(re.split(r"\s", start)[-1])
    prompt = Span(start.rstrip(), False)
    answers = (Span(text[len(prompt.text) :], joined=True, starts_reply=True) for text in texts)
    return [Spans([prompt, answer]) for answer in answers] if prompt.text else _UNSHARED


def _labeled(cells: Cells, read: Reader, label: str) -> tuple[str, Answers]:
    if (is_desirable := as_flag(cells.get(label))) is None:
        raise cells.error(f"{cells.called(label)} holds {cells.get(label)!r:.40}, but kto needs true or false there.")
    name, row = read(cells)
    cells.read.add(label)
    if isinstance(row, Dropped):
        return name, row
    if isinstance(row, Conversation):  # The label is about what follows the user's last turn.
        row = row.masked_before(max((n for n, turn in enumerate(row.turns, 1) if turn.role == "user"), default=0))
        if not any(turn.train for turn in row.turns):
            return name, Dropped("chats with no answer to train after the user's last turn")
    elif isinstance(row, Spans) and name in (PAIR, MULTI_COLUMN):  # A column's suffix follows it.
        row = row.masked_before(1 if name == PAIR else len(row.spans) - 2)
    else:
        raise _missing_columns(cells, "labels")
    return name, [row, _ABSENT] if is_desirable else [_ABSENT, row]


def _missing_columns(cells: Cells, kind: PreferenceRows) -> UserError:
    needs = {
        "pairs": "dpo, orpo and simpo need the columns chosen and rejected, usually beside a prompt",
        "labels": "kto needs a prompt, its completion and a true or false label, or the columns chosen and rejected",
    }
    other = "kto, which learns from labels" if kind == "pairs" and cells.first(_LABELS) else "cross_entropy"
    return cells.error(
        f"{needs[kind]}, and this row has {list(cells.values)}. Rename the columns, as data.row_function can, or set "
        f"model.objective to {other}."
    )
