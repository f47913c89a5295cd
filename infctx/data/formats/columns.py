"""The layouts that a config describes with the multi_column_* keys (Alpaca by default) or the conversation_* keys."""

from collections.abc import Iterator
from itertools import cycle, repeat
from typing import NamedTuple

from infctx.config.data_format import DEFAULT_COLUMNS, ConversationOptions, MultiColumnOptions
from infctx.data.formats.cells import (
    ANSWER_NAMES,
    Cells,
    adding,
    as_flag,
    by_plain_name,
    is_empty,
    is_filled,
    is_trained,
    parsed,
)
from infctx.data.formats.chat import (
    REASONING_FIELDS,
    ROLES,
    SYSTEM_COLUMNS,
    holds_turns,
    is_pairs,
    pair_texts,
    system_text,
)
from infctx.data.formats.content import text_of
from infctx.data.formats.types import Dropped, Span, Spans, unescape
from infctx.data.sources.row import WarningOnce, plain

REASONING_COLUMNS = (*REASONING_FIELDS, "chain_of_thought", "cot")
_EXTRA_COLUMNS = frozenset((*SYSTEM_COLUMNS, *REASONING_COLUMNS, "history", "context"))
_REASONING_SETTINGS = ("on", "off", "none", "low", "medium", "high")

_ASKING = {speaker for speaker, role in ROLES.items() if role != "assistant"}
_ANSWERING = {*ROLES, *ANSWER_NAMES} - _ASKING


class JoinedColumn(NamedTuple):
    name: str
    prefix: str
    suffix: str
    train: bool


class MultiColumn:
    """Joins several columns into one text."""

    def __init__(self, options: MultiColumnOptions) -> None:
        keys, prefixes, mask = options.multi_column_keys, options.multi_column_prefix, options.multi_column_train_mask
        self._is_default, self._separator = keys is None, unescape(options.multi_column_separator)
        if keys is None:
            keys, mask, self._separator = DEFAULT_COLUMNS, mask or [True, False, True], self._separator or "\n\n"
            prefixes = ["Instruction:\n", "Input:\n", "Output:\n"] if prefixes is None else prefixes
        texts = (map(unescape, given or repeat("")) for given in (prefixes, options.multi_column_suffix))
        self.columns = list(map(JoinedColumn, map(plain, keys), *texts, map(bool, mask or repeat(True))))
        self.names = {column.name for column in self.columns}
        self.answer = next((column.name for column in reversed(self.columns) if column.train), "")
        """The last trained column."""

    def spans(self, cells: Cells) -> Spans | Dropped | None:
        """Join the columns. Return Dropped without an answer, and None if too few are filled or one holds turns."""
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
        entries = []
        if not _EXTRA_COLUMNS.isdisjoint(cells.names):
            if (system := system_text(cells)).strip() not in asked:
                entries.append((JoinedColumn("system", "System:\n", "", False), system))
            if is_filled(history := parsed(cells.get("history"))) and is_pairs(history):
                entries += zip(cycle((instruction, output)), pair_texts(cells, "history"))
            if reasoning := reasoning_text(cells, answer):
                answer = f"<think>{reasoning}</think>\n{answer}"
        entries += [(instruction, asked), (given, input_text(cells, asked, "\n\n")), (output, answer)]
        return self._joined(entries)

    def _text(self, cells: Cells, name: str) -> str:
        if is_pairs(cells.get(name)):
            return (self._separator or "\n").join(pair_texts(cells, name))
        return cells.text(name)

    def _joined(self, entries: list[tuple[JoinedColumn, str]]) -> Spans:
        spans: list[Span] = []
        for (_, prefix, suffix, train), text in entries:
            if not is_empty(text):
                spans += [Span(self._separator if spans else ""), Span(prefix), Span(text, train), Span(suffix)]
        return Spans(spans)


def input_text(cells: Cells, question: str, separator: str) -> str:
    """Read what a question is about: Alpaca's `input`, and Dolly's `context` unless the row has it already."""
    text = "" if "input" in cells.read or is_empty(cells.take("input")) else cells.text("input")
    if isinstance(context := cells.get("context"), str) and context.strip():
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


class Conversations:
    """Reads the conversation formats iopairs and sender. In iopairs, a field's name counts as its speaker."""

    def __init__(self, options: ConversationOptions, warn: WarningOnce | None = None) -> None:
        def texts(key: str) -> dict[str, str]:
            return {name: unescape(text) for name, text in by_plain_name(key, getattr(options, key)).items()}

        self.name, key = str(options.conversation_format), options.conversation_key
        self.columns = (plain(key),) if key else ("conversation", "conversations", "messages")
        by_sender = self.name == "sender"
        self._read_turn = self._by_sender if by_sender else self._by_field
        self._mask_key = "conversation_sender_mask" if by_sender else "conversation_input_key_mask"
        self.mask = by_plain_name(self._mask_key, getattr(options, self._mask_key))
        self.prefixes = texts("conversation_input_key_map" if by_sender else "conversation_input_key_prefix_map")
        self.suffixes, self.labels = texts("conversation_sender_suffix"), texts("conversation_sender_value_map")
        self.sender_key = plain(options.conversation_sender_key)
        self._ending = unescape(options.conversation_end_of_conversation)
        self._speakers: set[str] = set()
        self._unlisted: set[str] = set()
        self._warn = warn or WarningOnce()

    def spans(self, cells: Cells) -> Spans | Dropped | None:
        """Write the row's conversation as spans, or return None if it has none."""
        if (column := cells.first(self.columns)) is None:
            return None
        spans, trained = [], []
        for turn in cells.objects(column, "turn"):
            is_wanted = is_trained(turn, strict=False)
            for speaker, prefix, text in self._read_turn(turn):
                self._speakers.add(speaker)
                train = is_wanted and bool(self.mask.get(speaker, True))
                spans += [Span(prefix), Span(text, train), Span(self.suffixes.get(speaker, ""))]
                if text.strip():
                    trained.append(train)
        if self.mask and (unlisted := self._speakers - self.mask.keys() - self._unlisted):
            self._check_unlisted(cells, unlisted)
            self._unlisted |= unlisted
        if not any(trained):
            return Dropped(f"conversations with no text that data.{self._mask_key} trains")
        return Spans([*spans, Span(self._ending)], train_end=trained[-1])

    def _check_unlisted(self, cells: Cells, unlisted: set[str]) -> None:
        """Warn of speakers that the mask leaves trained, or stop where it was surely meant to cover them."""
        doubtful = unlisted & _ASKING
        is_only_one_to_train = len(self._speakers - self.mask.keys()) == 1 and not any(self.mask.values())
        if self.name == "iopairs" and not is_only_one_to_train:  # A field that no key mentions, such as an id.
            doubtful |= unlisted - _ANSWERING - self.prefixes.keys() - self.suffixes.keys()
        if not all(self.mask.values()) and self._speakers.isdisjoint(self.mask):
            doubtful |= unlisted - _ANSWERING
        if doubtful:
            mask = {name: bool(train) for name, train in self.mask.items()}
            mask |= {name: name not in doubtful for name in sorted(unlisted)}
            raise cells.error(
                f"data.{self._mask_key} does not list {sorted(doubtful)}, so that text would be trained. Give each "
                f"name true to train it or false not to. If this guess is right, {adding(**{self._mask_key: mask})}"
            )
        fact = f"data.{self._mask_key} does not list {sorted(unlisted)}, so that text is trained."
        self._warn(str(cells.error(f"{fact} List it with false to mask it.")), topic=fact)

    def _by_field(self, turn: Cells) -> Iterator[tuple[str, str, str]]:
        for name in turn.names:
            is_flag = name in turn.read and name not in self.prefixes and name not in self.mask
            if turn.get(name) is not None and not is_flag:  # A table gives a turn the others' fields, as nulls.
                yield name, self.prefixes.get(name, ""), text_of(turn, name)

    def _by_sender(self, turn: Cells) -> Iterator[tuple[str, str, str]]:
        sender = turn.text(self.sender_key)
        if not (sender and turn.has_any(self.prefixes)):
            raise turn.error(
                f"the fields are {list(turn.values)}, but a turn needs a speaker in {self.sender_key!r} "
                f"(data.conversation_sender_key) and one of {list(self.prefixes)} (data.conversation_input_key_map)."
            )
        label = self.labels.get(plain(sender)) if self.labels else sender
        for name, template in self.prefixes.items():
            if turn.get(name) is not None:
                yield plain(sender), "" if label is None else template.replace("{sender}", label), text_of(turn, name)
