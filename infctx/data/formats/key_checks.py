"""Whether the format keys that a config sets do what they seem to, judged on a source's first rows."""

import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import fields
from difflib import get_close_matches
from itertools import islice

from infctx.config.data import DataOptions
from infctx.config.data_format import ChatOptions, ConversationOptions, MultiColumnOptions
from infctx.data.formats.advice import columns_advice, no_layout
from infctx.data.formats.cells import Cells, plain
from infctx.data.formats.detect import LOOK_AHEAD, TOO_FEW, RowReader, no_custom_column
from infctx.data.formats.layouts import CHAT, MULTI_COLUMN, PAIR
from infctx.data.formats.spans import ESCAPE
from infctx.data.sources.row import Row
from infctx.errors import UserError, did_you_mean

log = logging.getLogger(__name__)


def check_columns(rows: Iterable[Row], options: DataOptions) -> None:
    """Stop at a key that names a missing column, and warn of keys without effect. Call it once for a source.

    It reads rows only until every key that is set has been seen to act, and never more than 10,000.
    """
    _tell_of_escapes(options)
    _warn_of_surprising_keys(options)
    survey = _Survey(options)
    for row in islice(rows, LOOK_AHEAD):
        survey.add(row)
        if survey.has_rows and not any(survey.findings()):
            return
    for finding in survey.findings() if survey.has_rows else ():
        if isinstance(finding, UserError):
            raise finding
        log.warning(finding)


class _Survey:
    """What the first rows of a source hold."""

    def __init__(self, options: DataOptions) -> None:
        self._options, self._reader = options, RowReader(options)
        self._columns: set[str] = set()
        self._used: dict[str, Cells] = {}
        self._first_dropped: Cells | None = None
        self._rows = 0
        # A text source has a warning of its own.
        trains_prompts = options.disable_prompt_completion_mask and options.source != "text"
        self._keys_by_format = {
            str(options.custom_text_key): ["custom_text_key"] if options.custom_text_key else [],
            str(options.conversation_format): _changed(options, ConversationOptions),
            MULTI_COLUMN: _changed(options, MultiColumnOptions) if options.multi_column_keys != [] else [],
            CHAT: _changed(options, ChatOptions),
            PAIR: ["disable_prompt_completion_mask"] if trains_prompts else [],
        }

    @property
    def has_rows(self) -> bool:
        return bool(self._used)

    def add(self, row: Row) -> None:
        self._rows += 1
        for cells in self._reader.cells(row):
            self._columns.update(cells.names)
            name, reading = self._reader.read(cells)
            self._used.setdefault(name, cells)
            if reading is TOO_FEW:
                self._first_dropped = self._first_dropped or cells

    def findings(self) -> Iterator[str | UserError]:
        options, reader = self._options, self._reader
        seen_all = self._rows < LOOK_AHEAD
        no_row = "no row" if seen_all else f"none of the first {LOOK_AHEAD:,} rows"
        first = next(iter(self._used.values()))
        if set(self._used) == {""}:
            unknown = self._first_dropped and self._first_dropped.names.keys() - reader.multi_column.names
            if self._first_dropped and unknown:
                yield no_layout(self._first_dropped, options)
            yield f"In the source, {no_row} has text to train."
        if reader.custom and reader.custom not in self._columns and seen_all:
            yield no_custom_column(first, options)
        for name, keys in self._keys_by_format.items():
            if keys and name not in self._used:
                yield (
                    f"These keys have no effect, because {no_row} is read as {name}: "
                    f"{', '.join(f'data.{key}' for key in keys)}. The first row has the columns {list(first.values)}."
                )
        if cells := self._used.get(MULTI_COLUMN):
            yield from self._missing_columns(cells, no_row)

    def _missing_columns(self, cells: Cells, no_row: str) -> Iterator[str | UserError]:
        """A missing answer is an error, and so is a name that another column nearly has."""
        layout, is_named = self._reader.multi_column, bool(self._options.multi_column_keys)
        others = cells.names.keys() - layout.names
        for column in layout.columns:
            is_answer = column.train and column is layout.columns[-1]
            if column.name in self._columns or not (is_named or (is_answer and cells.read <= layout.names)):
                continue
            message = (
                f"{no_row} has the column {column.name!r} of data.multi_column_keys, which is "
                f"{[each.name for each in layout.columns]}.{did_you_mean(column.name, others)}"
            )
            advice = None if is_named else columns_advice(cells)
            message += f"\n{advice}" if advice else f" Set that key to some of {list(cells.values)}."
            is_misspelled = bool(get_close_matches(column.name, others, cutoff=0.8))
            yield cells.error(message) if is_answer or is_misspelled else f"In the source, {message}"


def _changed(options: DataOptions, group: type[ChatOptions | ConversationOptions | MultiColumnOptions]) -> list[str]:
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


def _warn_of_surprising_keys(options: DataOptions) -> None:
    if options.dataset_length == 0:
        log.warning("data.dataset_length is 0, which sets no limit: all rows are used. Write -1 if that is meant.")
    keys = [plain(key) for key in options.multi_column_keys or ()]
    has_choice = options.multi_column_train_mask is not None or options.disable_prompt_completion_mask
    if "prompt" in keys and "completion" in keys and not has_choice:
        log.warning(
            "The prompt is trained too, since data.multi_column_keys trains every column that it names. To train only "
            f"the completion, set data.multi_column_train_mask: {json.dumps([key == 'completion' for key in keys])}."
        )
    for key in options.idle_conversation_keys:
        log.warning(f"data.{key} has no effect with conversation_format: {options.conversation_format}.")
