"""Warnings about a source."""

import logging

log = logging.getLogger(__name__)


class WarningOnce:
    """Logs each warning once, although a source is read several times: to probe it, to count it, and in each epoch."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            log.warning(message)
