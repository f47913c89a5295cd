"""Whether a stream still gives the samples that it gave in format version 1. In doubt, a row counts as changed."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

from infctx.config.data import DataOptions
from infctx.data.formats.cells import Cells, parsed
from infctx.data.formats.chat import SYSTEM_COLUMNS
from infctx.data.formats.flags import FLAGS, MASK_LISTS, row_flag
from infctx.data.formats.layouts import CHOSEN, REJECTED
from infctx.data.formats.multi_column import REASONING_COLUMNS
from infctx.data.resumed import ResumedRun
from infctx.data.sources.long_text import LongText
from infctx.data.sources.row import Row, Source, column_key

_FIRST_ROWS = 1000
_END = "<|endoftext|>"
_SURPLUS_AFTER_END = re.compile(rf"{re.escape(_END)}(\s|{re.escape(_END)})+\Z")
_TAIL = 256
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_TURN_FIELDS = ({"role", "content"}, {"from", "value"})
_PROMPTERS, _ANSWERERS = ("system", "user", "human"), ("assistant", "gpt")
# What version 1 left unread beside a prompt and its answer.
_BESIDE_ANSWERS = frozenset(
    {*SYSTEM_COLUMNS, *REASONING_COLUMNS, *CHOSEN, *REJECTED, "history", "context", "response", "tools", "functions"}
)


class RowWatch:
    """Reports the first row whose sample has changed. The stream is too long to look at it all before the run."""

    def __init__(self, source: Source, options: DataOptions, resumed: ResumedRun) -> None:
        self._source, self._options, self._resumed = source, options, resumed
        self._has_reported = False

    def first_rows_are_unchanged(self) -> bool:
        return not any(self._has_reported for _ in islice(self.rows(), _FIRST_ROWS))

    def rows(self) -> Iterator[Row]:
        for row in self._source:
            if not _is_unchanged(row, self._options):
                self._report(row)
            long = {name: cell for name, cell in row.cells.items() if isinstance(cell, LongText)}
            watched = {name: LongText(partial(self._pieces, row, cell)) for name, cell in long.items()}
            yield replace(row, cells=row.cells | watched) if watched else row

    def _pieces(self, row: Row, text: LongText) -> Iterator[str]:
        tail = ""
        for piece in text.pieces():
            tail = (tail + piece[-_TAIL:])[-_TAIL:]
            yield piece
        if _SURPLUS_AFTER_END.search(tail):
            self._report(row)

    def _report(self, row: Row) -> None:
        if not self._has_reported:
            self._resumed.report_change(
                f"the earlier infctx that started this run gave other tokens or masks for rows such as {row.place}",
                "To train on the corrected samples from the first one, start a new run with the checkpoint as "
                "model.load_model.",
            )
            self._has_reported = True


def _is_unchanged(row: Row, options: DataOptions) -> bool:
    ignored = frozenset(column_key(str(name)) for name in options.ignore_fields or ())
    cells = {column_key(name): cell for name, cell in row.cells.items() if not _is_blank(cell)}
    if row_flag(Cells(row, ignored), has_answer=False):
        return False
    if "input_ids" in cells:
        return True
    ends = (cell[-_TAIL:] for cell in cells.values() if isinstance(cell, str))
    if any(map(_SURPLUS_AFTER_END.search, ends)):
        return False
    named = {column_key(name) for name in options.multi_column_keys or ()}
    chats = {*_CHAT_COLUMNS, *(column_key(name) for name in (options.chat_key, options.conversation_key) if name)}
    answered = {"prompt", "completion", "instruction", "input", "output", *CHOSEN, *chats, *named}
    if column_key(options.custom_text_key or "") in cells or answered.isdisjoint(cells):
        return True
    if not (_BESIDE_ANSWERS - named).isdisjoint(cells) or str(cells.get("label")).lower() == "false":
        return False
    if any(isinstance(parsed(cells[name]), list) for name in (MASK_LISTS - ignored).intersection(cells)):
        return False
    if options.multi_column_keys and column_key(options.multi_column_keys[-1]) not in cells:
        return False
    return all(_is_unchanged_chat(cells[name], options) for name in chats & cells.keys())


def _is_unchanged_chat(turns: object, options: DataOptions) -> bool:
    """One answer, at the end, and nothing but text. A layout that the config describes only must have no flags."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return False
    filled = [{column_key(name): cell for name, cell in turn.items() if not _is_blank(cell)} for turn in turns]
    if options.conversation_format:
        return all(FLAGS.isdisjoint(turn) for turn in filled)
    for turn in filled:
        if turn.keys() not in _TURN_FIELDS or not all(isinstance(cell, str) for cell in turn.values()):
            return False
        speaker, text = turn.get("role") or turn["from"], turn.get("content") or turn["value"]
        is_last = turn is filled[-1]
        if _END in text or speaker not in (_ANSWERERS if is_last else _PROMPTERS) or (is_last and text[0] == " "):
            return False
    return True


def _is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str | list | dict) and not cell)
