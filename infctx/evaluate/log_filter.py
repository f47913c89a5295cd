"""The data code's messages are written for training, and a few of them would mislead here."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def filtered(logger: logging.Logger, keep: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    """`keep` may also change a record."""
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
