"""Warnings about a source, which is read more than once: to survey it, to count it, and in each pass of a stream."""

import logging

log = logging.getLogger(__name__)


class WarningOnce:
    """Logs each message the first time that it is called with it."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            log.warning(message)
