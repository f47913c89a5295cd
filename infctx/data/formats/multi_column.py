"""Several columns joined into one text, with instruction, input and output as the default."""

from typing import NamedTuple

from infctx.config.data_format import DEFAULT_COLUMNS, MultiColumnOptions
from infctx.data.formats.cells import Cells, is_empty, is_filled, parsed, plain
from infctx.data.formats.chat import REASONING_FIELDS, SYSTEM_COLUMNS, holds_turns, is_pairs, system_text
from infctx.data.formats.flags import as_flag
from infctx.data.formats.spans import Dropped, Span, Spans, unescape

_DEFAULT_PREFIXES = ["Instruction:\n", "Input:\n", "Output:\n"]
_DEFAULT_MASK = [True, False, True]
_SYSTEM_PREFIX = "System:\n"
REASONING_COLUMNS = (*REASONING_FIELDS, "chain_of_thought", "cot")
_EXTRA_COLUMNS = frozenset((*SYSTEM_COLUMNS, *REASONING_COLUMNS, "history", "context"))
_REASONING_SETTINGS = ("on", "off", "none", "low", "medium", "high")


class Column(NamedTuple):
    name: str
    prefix: str
    suffix: str
    train: bool


class MultiColumn:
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
            Column(plain(key), unescape(prefix), unescape(suffix), bool(train))
            for key, prefix, suffix, train in entries
        ]
        self.names = {column.name for column in self.columns}
        self.answer = next((column.name for column in reversed(self.columns) if column.train), "")
        """The last trained column."""
        self._separator = unescape(options.multi_column_separator) or ("\n\n" if is_default else "")

    def spans(self, cells: Cells) -> Spans | Dropped | None:
        """Dropped if the row lacks its answer, and None if too few of the columns are filled, or one holds turns."""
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
        entries: list[tuple[Column, str]] = []
        if _EXTRA_COLUMNS.isdisjoint(cells.names):
            return self._joined([(instruction, asked), (given, input_text(cells, asked, "")), (output, answer)])
        if system := system_text(cells):
            entries.append((Column("system", _SYSTEM_PREFIX, "", False), "" if system.strip() in asked else system))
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

    def _joined(self, entries: list[tuple[Column, str]]) -> Spans:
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
