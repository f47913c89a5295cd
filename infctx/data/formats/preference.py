"""Read a row for preference tuning. It gives two documents, the chosen and the rejected, with only the answers trained.

The rejected answer is read as the chosen one is, from a copy of the row in which the two have changed places. So every
layout that has a chosen answer also gives a pair.
"""

from collections.abc import Callable, Sequence
from itertools import takewhile

import numpy as np

from infctx.config.preference import PreferenceRows
from infctx.data.formats.cells import Cells, is_empty
from infctx.data.formats.flags import as_flag, masked
from infctx.data.formats.layouts import CHOSEN, REJECTED, Reading
from infctx.data.formats.types import MULTI_COLUMN, PAIR, TEXT, Conversation, Dropped, Ids, Span, Spans
from infctx.errors import UserError

ABSENT = Ids(np.zeros(1, np.int32), np.zeros(1, bool))
"""Stands for the other answer in a labeled row, which has only one."""
SAME = Dropped("pairs whose chosen and rejected answers are the same")
_EMPTY = Dropped("pairs with an empty answer")
_UNSHARED = Dropped("pairs that are not two answers to one prompt")
_LABELS = ("label", "kto_tag")

Answer = Conversation | Spans | Ids
Reader = Callable[[Cells], tuple[str, Reading | Ids]]


def read_preference(cells: Cells, read: Reader, kind: PreferenceRows) -> tuple[str, list[Answer] | Dropped]:
    """Return the row's format, and a chosen and a rejected document for each training row that it gives."""
    has_pair = not (cells.names.keys().isdisjoint(CHOSEN) or cells.names.keys().isdisjoint(REJECTED))
    if kind == "labels" and not cells.first(CHOSEN) and (label := cells.first(_LABELS)):
        return _labeled(cells, read, label)
    if not has_pair:
        if kind == "labels" and not cells.names.keys().isdisjoint(_LABELS):
            return "", Dropped("rows whose label is empty")
        raise _missing_columns(cells, kind)
    name, pair = _pair(cells, read)
    if kind == "pairs" or isinstance(pair, Dropped):
        return name, pair
    return name, [pair[0], ABSENT, ABSENT, pair[1]]


def _pair(cells: Cells, read: Reader) -> tuple[str, list[Answer] | Dropped]:
    chosen, rejected = cells.first(CHOSEN), cells.first(REJECTED)
    if not (chosen and rejected):
        return "", _EMPTY
    name, first = read(cells)
    if isinstance(first, Dropped):
        return name, first
    if chosen not in cells.read or (name == MULTI_COLUMN and rejected in cells.read):
        raise cells.error(
            f"{cells.called(chosen)} must be the row's one answer, but the row is read as {name} from the columns "
            f"{sorted(cells.read)}. Correct the data keys that name columns, or use data.row_function."
        )
    cells.read.add(rejected)
    _, second = read(cells.swapped(chosen, rejected))
    if isinstance(first, Conversation) and isinstance(second, Conversation):
        return name, _chat_answers(first, second)
    if isinstance(first, Spans) and isinstance(second, Spans):
        return name, _text_answers(first, second) if name == TEXT else _span_answers(first, second)
    return name, second if isinstance(second, Dropped) else _UNSHARED


def _chat_answers(*chats: Conversation) -> list[Answer] | Dropped:
    first, second = ([masked(turn) for turn in chat.turns] for chat in chats)
    if first == second:
        return SAME
    shared = _shared(first, second)
    if not all(0 < shared < len(turns) and turns[shared].role == "assistant" for turns in (first, second)):
        return _UNSHARED
    return [_chat_from(chat, shared) for chat in chats]


def _span_answers(first: Spans, second: Spans) -> list[Answer] | Dropped:
    if first == second:
        return SAME
    shared = _shared(first.spans, second.spans)
    return [_spans_from(first, shared), _spans_from(second, shared)]


def _text_answers(*documents: Spans) -> list[Answer] | Dropped:
    """Take the whole words with which both texts start as the prompt."""
    texts = [document.spans[0].text for document in documents]
    if texts[0] == texts[1]:
        return SAME
    start = texts[0][: _shared(*texts)]
    last_word = sum(1 for _ in takewhile(lambda character: not character.isspace(), reversed(start)))
    # The last word is whole if it ends there in both texts, or is in a script without spaces, such as Chinese.
    is_whole = not start[-1:].isascii() or all(is_empty(text[len(start) : len(start) + 1]) for text in texts)
    if not (prompt := (start if is_whole else start[: len(start) - last_word]).rstrip()):
        return _UNSHARED
    answers = (Span(text[len(prompt) :], True, joined=True, starts_reply=True) for text in texts)
    return [Spans([Span(prompt, False), answer]) for answer in answers]


def _labeled(cells: Cells, read: Reader, label: str) -> tuple[str, list[Answer] | Dropped]:
    if (is_desirable := as_flag(cells.get(label))) is None:
        raise cells.error(f"{cells.called(label)} holds {cells.get(label)!r:.40}, but kto needs true or false there.")
    name, reading = read(cells)
    cells.read.add(label)
    answer: Answer
    if isinstance(reading, Dropped):
        return name, reading
    if isinstance(reading, Conversation):  # The label is about what follows the user's last turn.
        asked = [number for number, turn in enumerate(reading.turns, 1) if turn.role == "user"]
        answer = _chat_from(reading, max(asked, default=0))
        if not any(turn.train for turn in answer.turns):
            return name, Dropped("chats with no answer to train after the user's last turn")
    elif isinstance(reading, Spans) and name in (PAIR, MULTI_COLUMN):  # A column's suffix follows it.
        answer = _spans_from(reading, 1 if name == PAIR else len(reading.spans) - 2)
    else:
        raise _missing_columns(cells, "labels")
    return name, [answer, ABSENT] if is_desirable else [ABSENT, answer]


def _shared(first: Sequence[object], second: Sequence[object]) -> int:
    return sum(1 for _ in takewhile(lambda both: both[0] == both[1], zip(first, second, strict=False)))


def _chat_from(chat: Conversation, start: int) -> Conversation:
    return chat._replace(turns=(*map(masked, chat.turns[:start]), *chat.turns[start:]))


def _spans_from(document: Spans, start: int) -> Spans:
    prompt = [span._replace(train=False) for span in document.spans[:start]]
    return document._replace(spans=[*prompt, *document.spans[start:]])


def _missing_columns(cells: Cells, kind: PreferenceRows) -> UserError:
    needs = {
        "pairs": "dpo, orpo and simpo need the columns chosen and rejected, usually beside a prompt",
        "labels": "kto needs a prompt, its completion and a true or false label, or the columns chosen and rejected",
    }
    is_labeled = kind == "pairs" and cells.first(_LABELS)
    return cells.error(
        f"{needs[kind]}, and this row has {list(cells.values)}. Rename the columns, as data.row_function can, or set "
        f"model.objective to {'kto, which learns from labels' if is_labeled else 'cross_entropy'}."
    )
