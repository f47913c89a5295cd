"""The layouts that a config describes with the multi_column_* keys (Alpaca by default) or the conversation_* keys."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from infctx.config.data_format import DEFAULT_COLUMNS, ConversationOptions, MultiColumnOptions
from infctx.data.formats.cells import ANSWER_NAMES, Cells, by_plain_name, is_empty, is_filled, parsed, plain
from infctx.data.formats.chat import (
    REASONING_FIELDS,
    SPEAKERS_BY_ROLE,
    SYSTEM_COLUMNS,
    holds_turns,
    is_pairs,
    system_text,
)
from infctx.data.formats.content import text_of
from infctx.data.formats.flags import as_flag, is_trained
from infctx.data.formats.types import Dropped, Span, Spans, unescape

_DEFAULT_PREFIXES = ["Instruction:\n", "Input:\n", "Output:\n"]
_DEFAULT_MASK = [True, False, True]
_SYSTEM_PREFIX = "System:\n"
REASONING_COLUMNS = (*REASONING_FIELDS, "chain_of_thought", "cot")
_EXTRA_COLUMNS = frozenset((*SYSTEM_COLUMNS, *REASONING_COLUMNS, "history", "context"))
_REASONING_SETTINGS = ("on", "off", "none", "low", "medium", "high")

CONVERSATION_COLUMNS = ("conversation", "conversations", "messages")
_ASKING = {*SPEAKERS_BY_ROLE["system"], *SPEAKERS_BY_ROLE["user"], *SPEAKERS_BY_ROLE["tool"]}
_ANSWERING = {*SPEAKERS_BY_ROLE["assistant"], *ANSWER_NAMES}


class JoinedColumn(NamedTuple):
    name: str
    prefix: str
    suffix: str
    train: bool


class MultiColumn:
    """Joins several columns into one text."""

    def __init__(self, options: MultiColumnOptions) -> None:
        self._is_default = is_default = options.multi_column_keys is None
        keys = DEFAULT_COLUMNS if is_default else options.multi_column_keys or []
        nothing = [""] * len(keys)
        prefixes = _DEFAULT_PREFIXES if is_default and options.multi_column_prefix is None else None
        entries = zip(
            keys,
            prefixes or options.multi_column_prefix or nothing,
            options.multi_column_suffix or nothing,
            options.multi_column_train_mask or (_DEFAULT_MASK if is_default else [True] * len(keys)),
            strict=bool(keys),
        )
        self.columns = [
            JoinedColumn(plain(key), unescape(prefix), unescape(suffix), bool(train))
            for key, prefix, suffix, train in entries
        ]
        self.names = {column.name for column in self.columns}
        self.answer = next((column.name for column in reversed(self.columns) if column.train), "")
        """The last trained column."""
        self._separator = unescape(options.multi_column_separator) or ("\n\n" if is_default else "")

    def spans(self, cells: Cells) -> Spans | Dropped | None:
        """Join the columns. Return Dropped without an answer, and None if too few are filled or one holds turns."""
        if self.names.isdisjoint(cells.names):
            return None
        filled = [column for column in self.columns if not is_empty(cells.get(column.name))]
        has_enough = len(filled) >= min(2, len(self.columns))
        lacks_answer = is_empty(cells.get(self.answer)) and not all(column.train for column in self.columns)
        if filled and lacks_answer and (has_enough or self.answer in cells.names):
            return Dropped(f"rows whose {self.answer!r} is empty")
        if not has_enough:
            return None
        if self._is_default:
            return self.alpaca_spans(cells, "output")
        if any(not isinstance(cell := cells.get(column.name), str) and holds_turns(cell) for column in filled):
            return None
        return self._joined([(column, self._text(cells, column.name)) for column in filled])

    def alpaca_spans(self, cells: Cells, reply: str) -> Spans:
        """Write the default columns, with the answer in `reply`, after the row's system text and history."""
        instruction, given, output = self.columns
        asked, answer = cells.text("instruction"), cells.text(reply)
        entries: list[tuple[JoinedColumn, str]] = []
        if _EXTRA_COLUMNS.isdisjoint(cells.names):
            return self._joined([(instruction, asked), (given, input_text(cells, asked, "")), (output, answer)])
        if system := system_text(cells):
            entries.append(
                (JoinedColumn("system", _SYSTEM_PREFIX, "", False), "" if system.strip() in asked else system)
            )
        if is_filled(history := parsed(cells.get("history"))) and is_pairs(history):
            cells.read.add("history")
            for pair in history:
                entries += zip((instruction, output), (cells.checked("history", text) for text in pair), strict=True)
        if reasoning := reasoning_text(cells, answer):
            answer = f"<think>{reasoning}</think>\n{answer}"
        return self._joined(
            [*entries, (instruction, asked), (given, input_text(cells, asked, "\n\n")), (output, answer)]
        )

    def _text(self, cells: Cells, name: str) -> str:
        if is_pairs(history := cells.get(name)):
            cells.read.add(name)
            return cells.checked(name, (self._separator or "\n").join(text for pair in history for text in pair))
        return cells.text(name)

    def _joined(self, entries: list[tuple[JoinedColumn, str]]) -> Spans:
        spans: list[Span] = []
        for column, text in entries:
            if not is_empty(text):
                spans += [
                    Span(self._separator if spans else "", True),
                    Span(column.prefix, True),
                    Span(text, column.train),
                    Span(column.suffix, True),
                ]
        return Spans(spans)


def input_text(cells: Cells, question: str, separator: str) -> str:
    """Read what a question is about: Alpaca's `input`, and Dolly's `context` unless the row has it already."""
    text = "" if "input" in cells.read or is_empty(cells.take("input")) else cells.text("input")
    if cells.first(("context",)) and isinstance(cells.get("context"), str):
        context = cells.text("context")
        if context.strip() not in question and context.strip() not in text:
            return f"{text}{separator}{context}" if text else context
    return text


def reasoning_text(cells: Cells, answer: str) -> str:
    """Read the row's reasoning column, unless the answer has it already or it is a setting such as `off`."""
    column = cells.first(REASONING_COLUMNS)
    if column is None or not isinstance(cell := cells.get(column), str) or is_reasoning_setting(cell):
        return ""
    reasoning = cells.text(column)
    return "" if reasoning.strip() in answer else reasoning


def is_reasoning_setting(text: str) -> bool:
    return len(text) < 8 and (plain(text) in _REASONING_SETTINGS or as_flag(text) is not None)


class _Utterance(NamedTuple):
    speaker: str
    """What the mask and the suffix are looked up by: the field's name for iopairs."""
    prefix: str
    text: str


class Conversations:
    """Reads the conversation formats iopairs and sender."""

    def __init__(self, options: ConversationOptions) -> None:
        self.name = str(options.conversation_format)
        self.columns = (plain(options.conversation_key),) if options.conversation_key else CONVERSATION_COLUMNS
        by_sender = self.name == "sender"
        self._utterances = self._by_sender if by_sender else self._by_field
        self.mask_key = "conversation_sender_mask" if by_sender else "conversation_input_key_mask"
        self.mask = by_plain_name(self.mask_key, getattr(options, self.mask_key))
        self._prefixes = _texts(options, "input_key_map" if by_sender else "input_key_prefix_map")
        self._suffixes = _texts(options, "sender_suffix")
        self._labels = _texts(options, "sender_value_map")
        self._sender_key = plain(options.conversation_sender_key)
        self._ending = unescape(options.conversation_end_of_conversation)
        self._speakers: set[str] = set()
        self.unlisted: set[str] = set()
        """The speakers so far that the mask does not list, and that are therefore trained."""

    def spans(self, cells: Cells) -> Spans | Dropped | None:
        """Write the row's conversation as spans, or return None if it has none."""
        column = cells.first(self.columns)
        if column is None:
            return None
        spans, trained = [], []
        for turn in cells.objects(column, "turn"):
            is_wanted = is_trained(turn, strict=False)
            for speaker, prefix, text in self._utterances(turn):
                self._speakers.add(speaker)
                train = is_wanted and bool(self.mask.get(speaker, True))
                spans += [Span(prefix, True), Span(text, train), Span(self._suffixes.get(speaker, ""), True)]
                if text.strip():
                    trained.append(train)
        if self.mask and (unlisted := self._speakers - self.mask.keys() - self.unlisted):
            self._check_unlisted(cells, unlisted)
            self.unlisted |= unlisted
        if not any(trained):
            return Dropped(f"conversations with no text that data.{self.mask_key} trains")
        return Spans([*spans, Span(self._ending, True)], train_end=trained[-1])

    def _check_unlisted(self, cells: Cells, unlisted: set[str]) -> None:
        """Stop where the mask was surely meant to cover a speaker, rather than to leave it trained."""
        doubtful = unlisted & _ASKING
        if self.name == "iopairs":  # A field that no key mentions, such as an id.
            doubtful |= unlisted - _ANSWERING - self._prefixes.keys() - self._suffixes.keys()
            if len(self._speakers - self.mask.keys()) == 1 and not any(self.mask.values()):
                doubtful &= _ASKING  # It is the only field left to train.
        if not all(self.mask.values()) and self._speakers.isdisjoint(self.mask):
            doubtful |= unlisted - _ANSWERING
        if doubtful:
            mask = {name: bool(train) for name, train in self.mask.items()}
            mask |= {name: name not in doubtful for name in sorted(unlisted)}
            raise cells.error(
                f"data.{self.mask_key} does not list {sorted(doubtful)}, so that text would be trained. Give each name "
                "true to train it or false not to, as in this line under data:\n"
                f"  {self.mask_key}: {json.dumps(mask, ensure_ascii=False)}"
            )

    def _by_field(self, turn: Cells) -> Iterator[_Utterance]:
        for name in turn.names:
            is_flag = name in turn.read and name not in self._prefixes and name not in self.mask
            if turn.get(name) is not None and not is_flag:  # A table gives a turn the others' fields, as nulls.
                yield _Utterance(name, self._prefixes.get(name, ""), text_of(turn, name))

    def _by_sender(self, turn: Cells) -> Iterator[_Utterance]:
        sender = turn.text(self._sender_key)
        if not sender:
            raise turn.error(
                f"the field {self._sender_key!r} (data.conversation_sender_key) is missing or empty. "
                f"The turn has the fields {list(turn.values)}."
            )
        if self._prefixes.keys().isdisjoint(turn.names):
            raise turn.error(
                f"none of the fields {list(self._prefixes)} (data.conversation_input_key_map) is there. "
                f"The turn has the fields {list(turn.values)}."
            )
        label = self._labels.get(plain(sender)) if self._labels else sender
        for name, template in self._prefixes.items():
            if turn.get(name) is not None:
                prefix = "" if label is None else template.replace("{sender}", label)
                yield _Utterance(plain(sender), prefix, text_of(turn, name))


def _texts(options: ConversationOptions, key: str) -> dict[str, str]:
    key = f"conversation_{key}"
    return {name: unescape(text) for name, text in by_plain_name(key, getattr(options, key)).items()}
