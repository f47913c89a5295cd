"""Turn rows into documents. The columns that the config names come first, and then the table of layouts.

For preference tuning a row gives two documents, the chosen and the rejected, with only the answers trained.
"""

import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from infctx.config.data import DataOptions
from infctx.config.preference import PreferenceRows, objectives_for
from infctx.data.formats.cells import Cells, as_flag, is_empty, names_an_answer, row_flag
from infctx.data.formats.columns import Conversations, MultiColumn
from infctx.data.formats.layouts import CHOSEN, EMPTY, REJECTED, REPLIES, Layouts, Reading, shared_length, whole
from infctx.data.formats.rendering import ChatStyle
from infctx.data.formats.row_function import RowFunction
from infctx.data.formats.tokens import read_ids, text_columns, with_token_arrays
from infctx.data.formats.types import (
    MULTI_COLUMN,
    PAIR,
    TEXT,
    TOKENS,
    Conversation,
    Document,
    Dropped,
    Ids,
    Span,
    Spans,
)
from infctx.data.formats.unread import UNANSWERED, UnreadFields, no_layout
from infctx.data.sources.row import Row, WarningOnce, plain
from infctx.data.stats import MOST_UNREAD_NAMES, DatasetStats
from infctx.errors import UserError, did_you_mean

LOOK_AHEAD = 10_000
TOO_FEW = Dropped("rows with fewer than two of data.multi_column_keys filled")
_ABSENT = Ids(np.zeros(1, np.int32), np.zeros(1, bool))
"""Stands for the other answer in a labeled row, which has only one."""
SAME = Dropped("pairs whose chosen and rejected answers are the same")
_UNSHARED = Dropped("pairs that are not two answers to one prompt")
_LABELS = ("label", "kto_tag")

Answers = list[Conversation | Spans | Ids] | Dropped
Reader = Callable[[Cells], tuple[str, Reading | Ids]]


class RowReader:
    """Reads the rows of one source, at once or block by block. `warn` gets the warnings about them."""

    def __init__(self, options: DataOptions, warn: WarningOnce | None = None) -> None:
        self.options, self.style, self.warn = options, ChatStyle.of(options), warn or WarningOnce()
        self._layouts = Layouts(options)
        self._unread, self.multi_column = UnreadFields(options), MultiColumn(options)
        self._function = RowFunction(options.row_function) if options.row_function else None
        self._conversations = Conversations(options, self.warn) if options.conversation_format else None
        self.custom = plain(options.custom_text_key) if options.custom_text_key else None
        self.named = frozenset(map(plain, options.named_columns))
        ignored = frozenset(map(plain, options.ignore_fields or ()))
        self._ignored = ignored - self.named
        self._text_columns = frozenset() if self._function else text_columns(options) - ignored
        # In these formats, a boolean `label` is a class. In the others, it rates the answer.
        self._unrated = {*UNANSWERED, options.custom_text_key} - {MULTI_COLUMN}
        if not names_an_answer(self.multi_column.answer):
            self._unrated.add(MULTI_COLUMN)
        self.has_custom = False
        """Whether any row so far had the column that data.custom_text_key names."""
        self.missing_custom: UserError | None = None
        """The error to raise if none turns out to have it."""

    def documents(self, rows: Iterable[Row], stats: DatasetStats) -> Iterator[Document]:
        """Yield each row that has something to train, and count the others."""
        options, kind = self.options, self.options.preference_rows
        detects = not (kind or self.named or self._function or self._conversations or "text" in self._ignored)
        for row in rows:
            stats.rows_read += 1
            # The most common row has one possible layout, and nothing else to check.
            if detects and len(row.cells) == 1 and type(text := row.cells.get("text")) is str and not is_empty(text):
                stats.rows_by_format[TEXT] += 1
                yield Spans([Span(text if text.isascii() else Cells(row).text("text"))])
                continue
            if not (mapped := self.cells(row)):
                stats.dropped["rows for which data.row_function returned nothing"] += 1
            for cells in mapped:
                name, reading = _read_preference(cells, self.read, kind) if kind else self.read(cells)
                if not (kind and isinstance(reading, Dropped)):  # The columns of such a row may not have been read.
                    if flag := row_flag(cells, has_answer=name not in self._unrated):
                        stats.dropped[f"rows marked as not to be trained ({flag})"] += 1
                        continue
                    if not (kind or cells.read.isdisjoint(CHOSEN)) and (rejected := cells.first(REJECTED)):
                        stats.preferences += rejected not in self.named and not isinstance(reading, Dropped)
                        cells.read.add(rejected)
                    if cells.nested or cells.has_unread:
                        self._check_unread(cells, name, stats)
                if isinstance(reading, Conversation) and not any(turn.train for turn in reading.turns):
                    reading = Dropped("chats with no assistant turn to train")
                if isinstance(reading, Dropped):
                    stats.dropped[reading.reason] += 1
                    continue
                stats.rows_by_format[name] += 1
                for each in reading if isinstance(reading, list) else (reading,):
                    yield self.style.spans(each, options.add_end_token) if isinstance(each, Conversation) else each

    def cells(self, row: Row) -> list[Cells]:
        """Return the row, or the rows that data.row_function makes of it."""
        found = []
        for each in self._function.rows(row) if self._function else (row,):
            cells = Cells(each, self._ignored)
            if "input_ids" in cells.names:
                cells = with_token_arrays(cells, self._text_columns, self.warn)
            if self.custom and not self.has_custom:
                self.has_custom = self.custom in cells.names
                self.missing_custom = self.missing_custom or _no_custom_column(cells, self.options)
            found.append(cells)
        return found

    def require_custom_column(self, stats: DatasetStats) -> None:
        """Call this after the last row. It raises for a long source or a selection, which `check_columns` cannot."""
        if self.missing_custom and not self.has_custom and (stats.rows_read >= LOOK_AHEAD or stats.selection):
            raise self.missing_custom

    def read(self, cells: Cells) -> tuple[str, Reading | Ids]:
        """Return the name of the row's format, which is empty if it has nothing to read, and what it holds."""
        options, columns = self.options, self.multi_column
        if "input_ids" in cells.names:
            return TOKENS, read_ids(cells)
        if self.custom in cells.names:  # Named, so the other columns are not wanted in its place.
            return str(options.custom_text_key), whole(cells, self.custom) if cells.first((self.custom,)) else EMPTY
        if self._conversations and (document := self._conversations.spans(cells)):
            return self._conversations.name, document
        joined = columns.spans(cells) if options.multi_column_keys else None
        if isinstance(joined, Spans):
            return MULTI_COLUMN, joined
        found = self._layouts.read(cells)
        if found and found[0] != TEXT and not isinstance(found[1], Dropped):
            return found
        if options.multi_column_keys is None and cells.has_any(columns.names) and not cells.first(REPLIES):
            joined = columns.spans(cells)
        if joined:  # A text column beside these would hold the same question, with no answer either.
            cells.forget_reads()
            cells.read.update(columns.names)
            return MULTI_COLUMN, joined
        return found or ("", self._nothing_to_read(cells))

    def _nothing_to_read(self, cells: Cells) -> Dropped:
        if cells.first(self.multi_column.names):
            return TOO_FEW
        is_pair = "prompt" in cells.names and "completion" in cells.names
        is_chat = self._conversations and cells.has_any(self._conversations.columns)
        if is_pair or is_chat or self._layouts.has_empty_layout(cells) or all(map(is_empty, cells.values.values())):
            return EMPTY
        if cells.has_any(self.multi_column.names):
            return TOO_FEW
        raise no_layout(cells, self.options)

    def _check_unread(self, cells: Cells, name: str, stats: DatasetStats) -> None:
        if not name:  # The columns of a dropped row are accounted for by the reason for dropping it.
            cells.read.update(self.multi_column.names, *(column.names for column in self._layouts.columns(cells)))
        if (unread := self._unread.check(cells, name)) and len(stats.unread) < MOST_UNREAD_NAMES:
            stats.unread += [label for label in unread if label not in stats.unread]


def _no_custom_column(first: Cells, options: DataOptions) -> UserError:
    return first.error(
        f"data.custom_text_key is {options.custom_text_key!r}, but neither this row nor any other that was read has "
        f"that column.{did_you_mean(plain(options.custom_text_key), first.values)} Name one of {list(first.values)}."
    )


def _read_preference(cells: Cells, read: Reader, kind: PreferenceRows) -> tuple[str, Answers]:
    """Return the row's format, and a chosen and a rejected document for each training row that it gives.

    The rejected answer is read as the chosen one is, from a copy of the row in which the two have changed places. So
    every layout that has a chosen answer also gives a pair.
    """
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
        "pairs": "the columns chosen and rejected, usually beside a prompt",
        "labels": "a prompt, its completion and a true or false label, or the columns chosen and rejected",
    }
    other = "kto, which learns from labels" if kind == "pairs" and cells.first(_LABELS) else "cross_entropy"
    return cells.error(
        f"{objectives_for(kind)} needs {needs[kind]}, and this row has {list(cells.values)}. "
        f"Rename the columns, as data.row_function can, or set model.objective to {other}."
    )
