"""Notices about rows that are given once, however often the rows are read."""

import logging
from collections.abc import Iterable

from infctx.data.formats.cells import Cells, name_words

log = logging.getLogger(__name__)

ANSWER_NAMES = ("answer", "response", "output", "completion", "target", "solution", "summary", "chosen")
NOT_WANTED = frozenset(("rejected", "non", "negative", "bad", "wrong", "incorrect"))
"""Words that mark an answer that is there to be left out."""


def names_an_answer(name: str) -> bool:
    """Judge by the last word, so that model_response is an answer and response_id is not."""
    return any(word in (*ANSWER_NAMES, "reply") for word in name_words(name)[-1:])


class Notices:
    def __init__(self) -> None:
        self._speakers: set[str] = set()
        self._fields: set[str] = set()

    def of_unread_fields(self, names: Iterable[str]) -> None:
        if new := [name for name in names if name not in self._fields]:
            self._fields.update(new)
            log.info(f"Left unread: {', '.join(new)}.")

    def of_unlisted_speakers(self, cells: Cells, key: str, speakers: set[str]) -> None:
        if new := speakers - self._speakers:
            self._speakers |= new
            message = f"data.{key} does not list {sorted(new)}, so that text is trained. List it with false to mask it."
            log.warning(str(cells.error(message)))
