"""Which format a row has, and so what of it is trained."""

import json
import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import fields
from itertools import islice
from typing import Any

import numpy as np

from infctx.data.account import Account
from infctx.data.formats.cells import Cells, is_empty, plain
from infctx.data.formats.chat import Chat
from infctx.data.formats.conversations import Conversations
from infctx.data.formats.multi_column import MultiColumn
from infctx.data.formats.notices import ANSWER_NAMES, Notices, warn_of_surprising_keys
from infctx.data.formats.spans import ESCAPE, Document, Dropped, Ids, Span, Spans
from infctx.data.long_text import LongText
from infctx.data.readers import Row
from infctx.errors import UserError, did_you_mean
from infctx.options.data import DataOptions
from infctx.options.data_format import ChatOptions, ConversationOptions, MultiColumnOptions

log = logging.getLogger(__name__)

_LOOK_AHEAD = 10_000
_PAIR, _MULTI_COLUMN, _CHAT = "prompt/completion", "multi-column", "chat"
_EMPTY = Dropped("rows whose text is empty")
_TOO_FEW = Dropped("rows with fewer than two of data.multi_column_keys filled")


def documents(
    rows: Iterable[Row], options: DataOptions, account: Account, notices: Notices | None = None
) -> Iterator[Document]:
    """Each row that has something to train. Passes over the same rows share `notices`, so that none is repeated."""
    formats, notices = _Formats(options), notices or Notices()
    first, has_custom = None, False
    for row in rows:
        account.rows_read += 1
        cells = Cells(row)
        first, has_custom = first or cells, has_custom or formats.custom in cells.names
        name, document = formats.read(cells)
        if formats.conversations:
            notices.of_unlisted_speakers(cells, formats.conversations)
        if isinstance(document, Dropped):
            account.dropped[document.reason] += 1
        else:
            notices.of_unread_columns(cells, name, formats.columns_read(name))
            account.rows_by_format[name] += 1
            yield document
    # check_columns cannot judge a long source, of which these rows may be a selection.
    if first and formats.custom and not has_custom and (account.rows_read >= _LOOK_AHEAD or account.selection):
        raise _no_custom_column(first, options)


class _Formats:
    def __init__(self, options: DataOptions) -> None:
        self._options = options
        self.custom = plain(options.custom_text_key) if options.custom_text_key else None
        self.conversations = Conversations(options) if options.conversation_format else None
        self.multi_column = MultiColumn(options)
        self.chat = Chat(options)
        self._columns_read: dict[str, Collection[str]] = {
            str(options.custom_text_key): (self.custom or "",),
            _MULTI_COLUMN: self.multi_column.names,
            _CHAT: (*self.chat.columns, "system"),
            _PAIR: ("prompt", "completion"),
        }
        if self.conversations:
            self._columns_read[self.conversations.name] = self.conversations.columns

    def columns_read(self, format_name: str) -> Collection[str]:
        return self._columns_read.get(format_name, ())

    def read(self, cells: Cells) -> tuple[str, Document | Dropped]:
        """The first format that the row fills. What the config names comes before what is recognised."""
        options, names = self._options, cells.names
        if "input_ids" in names and isinstance(cells.get("input_ids"), np.ndarray):
            return "tokens", _ids(cells)
        if self.custom and cells.first((self.custom,)):
            return str(options.custom_text_key), _whole(cells, self.custom)
        if self.custom in names:  # Named, so the other columns are not wanted in its place.
            return str(options.custom_text_key), _EMPTY
        if self.conversations and (document := self.conversations.spans(cells)):
            return self.conversations.name, document
        joined = self.multi_column.spans(cells) if options.multi_column_keys else None
        if isinstance(joined, Spans):
            return _MULTI_COLUMN, joined
        if document := self.chat.spans(cells, options.add_end_token):
            return _CHAT, document
        if options.multi_column_keys is None and isinstance(joined := self.multi_column.spans(cells), Spans):
            return _MULTI_COLUMN, joined
        is_pair = "prompt" in names and "completion" in names
        if is_pair and cells.first(("prompt", "completion")):
            pair = _pair(cells, options.disable_prompt_completion_mask)
            if isinstance(pair, Spans) or not joined:
                return _PAIR, pair
        if joined:  # A text column beside these would hold the same question, with no answer either.
            return _MULTI_COLUMN, joined
        if cells.first(("text",)):
            return "text", _whole(cells, "text")
        if any(cells.first((name,)) for name in self.multi_column.names):
            return "", _TOO_FEW
        wholes = ("text", *self.chat.columns, *(self.conversations.columns if self.conversations else ()))
        has_empty_format = is_pair or any(name in names and is_empty(cells.get(name)) for name in wholes)
        if has_empty_format or all(map(is_empty, cells.values.values())):
            return "", _EMPTY
        if not self.multi_column.names.isdisjoint(names):
            return "", _TOO_FEW
        raise _no_format(cells, options)


def _pair(cells: Cells, train_prompt: bool) -> Spans | Dropped:
    for name in ("prompt", "completion"):
        if isinstance(cells.get(name), list):
            raise cells.error(
                f"the column {name!r} holds a list, but must be plain text. If these are turns of a chat, put those "
                "of the prompt and then those of the completion in one list, in a column named messages."
            )
    prompt, completion = cells.text("prompt"), cells.text("completion")
    if is_empty(completion):
        return Dropped("rows whose completion is empty")
    return Spans([Span(prompt, train_prompt), Span(completion, True)])


def _whole(cells: Cells, column: str) -> Document | Dropped:
    cell = cells.get(column)
    if isinstance(cell, LongText):
        return _EMPTY if all(map(is_empty, cell.pieces())) else cell
    return Spans([Span(cells.text(column), True)])


def _ids(cells: Cells) -> Ids:
    tokens, mask = cells.get("input_ids"), cells.get("attention_mask")
    if not np.can_cast(tokens.dtype, np.int32) and (wrong := tokens[tokens != tokens.astype(np.int32)]).size:
        raise cells.error(f"input_ids holds {wrong[0]}, which cannot be a token id.")
    if mask is not None and len(mask) != len(tokens):
        raise cells.error(f"there are {len(tokens)} input_ids, but the attention_mask has {len(mask)} entries.")
    return Ids(tokens.astype(np.int32, copy=False), np.ones(len(tokens), bool) if mask is None else mask != 0)


def _no_custom_column(first: Cells, options: DataOptions) -> UserError:
    return first.error(
        f"data.custom_text_key is {options.custom_text_key!r}, but neither this row nor any other that was read has "
        f"that column.{did_you_mean(plain(options.custom_text_key), first.values)} Name one of {list(first.values)}."
    )


def _no_format(cells: Cells, options: DataOptions) -> UserError:
    columns = list(cells.values)
    texts = [name for name in columns if isinstance(cells.values[name], str) and plain(name) != "id"]
    lists = [name for name in columns if isinstance(cells.values[name], list)]
    named = ("custom_text_key", "conversation_key", "chat_key", "multi_column_keys")
    wanted = "".join(f" data.{key} is {value!r}." for key in named if (value := getattr(options, key)))
    if options.custom_text_key:
        wanted += did_you_mean(options.custom_text_key, columns)
    if len(columns) == 1 and any(separator in columns[0] for separator in ";\t|"):
        remedy = 'For a CSV file with another separator, set data.source_dataset_params: {delimiter: ";"}.'
    elif len(texts) >= 2:
        answer = next((name for name in texts[1:] if plain(name) in ANSWER_NAMES), texts[-1])
        keys = [*texts[: texts.index(answer)], answer]
        remedy = (
            f"To train the model to write {answer!r}, add this under data:\n"
            f"  multi_column_keys: {json.dumps(keys, ensure_ascii=False)}\n"
            f"  multi_column_prefix: {json.dumps([key.strip().capitalize() + ':' + chr(10) for key in keys])}\n"
            f"  multi_column_train_mask: {json.dumps([key == answer for key in keys])}\n"
            '  multi_column_separator: "\\n\\n"\n'
            "Or name a single column to train on in data.custom_text_key."
        )
    elif lists:
        remedy = f"If {lists[0]!r} holds a chat, set data.chat_key: {lists[0]}."
    else:
        remedy = f"To train on one of them, set data.custom_text_key: {(texts or columns)[0]}."
    return cells.error(
        f"the row has the columns {columns}, but needs text, or prompt and completion, or instruction and output, "
        f"or a chat in messages or conversations.{wanted}\n{remedy}"
    )


def check_columns(rows: Iterable[Row], options: DataOptions) -> None:
    """Tells of format keys that do not do what they seem to. Call it once for a source.

    It reads rows only until every key that is set has been seen to act, and never more than 10,000.
    """
    _tell_of_escapes(options)
    warn_of_surprising_keys(options)
    for key in options.idle_conversation_keys:
        log.warning(f"data.{key} has no effect with conversation_format: {options.conversation_format}.")
    survey = _Survey(options)
    for row in islice(rows, _LOOK_AHEAD):
        survey.add(Cells(row))
        if not any(survey.findings()):
            return
    for finding in survey.findings() if survey.rows else ():
        if isinstance(finding, UserError):
            raise finding
        log.warning(finding)


class _Survey:
    """What the first rows of a source hold."""

    def __init__(self, options: DataOptions) -> None:
        self._options, self._formats = options, _Formats(options)
        self._columns: set[str] = set()
        self._used: dict[str, Cells] = {}
        self._first_dropped: Cells | None = None
        self.rows = 0
        self._keys_by_format = {
            str(options.custom_text_key): ["custom_text_key"] if options.custom_text_key else [],
            str(options.conversation_format): _changed(options, ConversationOptions),
            _MULTI_COLUMN: _changed(options, MultiColumnOptions) if options.multi_column_keys != [] else [],
            _CHAT: _changed(options, ChatOptions),
            # A text source has a warning of its own.
            _PAIR: ["disable_prompt_completion_mask"]
            * (options.disable_prompt_completion_mask and options.source != "text"),
        }

    def add(self, cells: Cells) -> None:
        self.rows += 1
        self._columns.update(cells.names)
        name, document = self._formats.read(cells)
        self._used.setdefault(name, cells)
        if document is _TOO_FEW:
            self._first_dropped = self._first_dropped or cells

    def findings(self) -> Iterator[str | UserError]:
        options, formats = self._options, self._formats
        seen_all = self.rows < _LOOK_AHEAD
        no_row = "no row" if seen_all else f"none of the first {_LOOK_AHEAD:,} rows"
        first = next(iter(self._used.values()))
        if set(self._used) == {""}:
            unknown = self._first_dropped and self._first_dropped.names.keys() - formats.multi_column.names
            if self._first_dropped and unknown:
                yield _no_format(self._first_dropped, options)
            yield f"In the source, {no_row} has text to train."
        if formats.custom and formats.custom not in self._columns and seen_all:
            yield _no_custom_column(first, options)
        for name, keys in self._keys_by_format.items():
            if keys and name not in self._used:
                yield (
                    f"These keys have no effect, because {no_row} is read as {name}: "
                    f"{', '.join(f'data.{key}' for key in keys)}. The first row has the columns {list(first.values)}."
                )
        if cells := self._used.get(_MULTI_COLUMN):
            for column in formats.multi_column.columns:
                # The default input column is often left out.
                if column.name not in self._columns and (column.train or options.multi_column_keys):
                    keys = [each.name for each in formats.multi_column.columns]
                    message = (
                        f"{no_row} has the column {column.name!r} of data.multi_column_keys, which is {keys}."
                        f"{did_you_mean(column.name, cells.values)} Set that key to some of {list(cells.values)}."
                    )
                    is_answer = column.train and column is formats.multi_column.columns[-1]
                    yield cells.error(message) if is_answer else f"In the source, {message}"


def _changed(options: DataOptions, group: Any) -> list[str]:
    return [key.name for key in fields(group) if getattr(options, key.name) != key.default]


def _tell_of_escapes(options: DataOptions) -> None:
    keys = []
    for group in (MultiColumnOptions, ConversationOptions, ChatOptions):
        for key in _changed(options, group):
            value = getattr(options, key)
            texts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
            if not key.endswith(("_key", "_keys")) and any(ESCAPE.search(str(text)) for text in texts):
                keys.append(f"data.{key}")
    if keys:
        log.warning(rf"In {', '.join(keys)}, \n is read as a line break, \t as a tab and \\ as one backslash.")
