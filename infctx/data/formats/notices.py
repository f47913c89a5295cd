"""Warnings that what is trained may not be what was meant."""

import json
import logging
from collections.abc import Collection

from infctx.data.formats.cells import Cells, is_empty, plain
from infctx.data.formats.conversations import Conversations
from infctx.options.data import DataOptions

log = logging.getLogger(__name__)

ANSWER_NAMES = ("answer", "response", "output", "completion", "target", "solution", "summary", "chosen")


def warn_of_surprising_keys(options: DataOptions) -> None:
    if options.dataset_length == 0:
        log.warning("data.dataset_length is 0, which sets no limit: all rows are used. Write -1 if that is meant.")
    keys = [plain(key) for key in options.multi_column_keys or ()]
    has_choice = options.multi_column_train_mask is not None or options.disable_prompt_completion_mask
    if "prompt" in keys and "completion" in keys and not has_choice:
        log.warning(
            "The prompt is trained too, since data.multi_column_keys trains every column that it names. To train only "
            f"the completion, set data.multi_column_train_mask: {json.dumps([key == 'completion' for key in keys])}."
        )


class Notices:
    """Each is given once, at whichever row first calls for it."""

    def __init__(self) -> None:
        self._watched = {"system", "history", "prompt", *ANSWER_NAMES}
        self._told_speakers: set[str] = set()

    def of_unread_columns(self, cells: Cells, format_name: str, read: Collection[str]) -> None:
        """Only of columns whose names suggest that they were meant for training."""
        if self._watched.isdisjoint(cells.names):
            return
        unread = {
            spelling: name
            for name, spellings in cells.names.items()
            if name in self._watched and name not in read
            for spelling in spellings
            if not is_empty(cell := cells.values[spelling]) and not (isinstance(cell, str) and cell == "[]")
        }
        if unread:
            self._watched -= set(unread.values())
            _warn(
                cells,
                f"the row is read as {format_name}, which leaves out the filled columns {list(unread)}, here and in "
                "any row like it. To train on them, name the columns that you want in data.multi_column_keys, or "
                "write the row as a chat in messages.",
            )

    def of_unlisted_speakers(self, cells: Cells, layout: Conversations) -> None:
        if layout.mask and (unlisted := layout.speakers - layout.mask.keys() - self._told_speakers):
            self._told_speakers |= unlisted
            _warn(
                cells,
                f"data.{layout.mask_key} does not list {sorted(unlisted)}, so that text is trained. It lists "
                f"{list(layout.mask)}. Check the spelling, and add each name with true to train it or false not to.",
            )


def _warn(cells: Cells, message: str) -> None:
    log.warning(str(cells.error(message)))
