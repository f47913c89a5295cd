"""Several columns joined into one text, with instruction, input and output as the default."""

from typing import NamedTuple

from infctx.data.formats.cells import Cells, is_empty, plain
from infctx.data.formats.spans import Dropped, Span, Spans, unescape
from infctx.options.data_format import DEFAULT_COLUMNS, MultiColumnOptions

_DEFAULT_PREFIXES = ["Instruction:\n", "Input:\n", "Output:\n"]
_DEFAULT_MASK = [True, False, True]


class Column(NamedTuple):
    name: str
    prefix: str
    suffix: str
    train: bool


class MultiColumn:
    def __init__(self, options: MultiColumnOptions) -> None:
        is_default = options.multi_column_keys is None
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
        """Dropped if the row lacks its answer, and None if too few of the columns are filled to tell."""
        if self.names.isdisjoint(cells.names):
            return None
        filled = [column for column in self.columns if not is_empty(cells.get(column.name))]
        has_enough = len(filled) >= min(2, len(self.columns))
        if filled and is_empty(cells.get(self.answer)) and (has_enough or self.answer in cells.names):
            return Dropped(f"rows whose {self.answer!r} is empty")
        if not has_enough:
            return None
        spans: list[Span] = []
        for column in filled:
            spans += [
                Span(self._separator if spans else "", True),
                Span(column.prefix, True),
                Span(cells.text(column.name), column.train),
                Span(column.suffix, True),
            ]
        return Spans(spans)
