"""Where a command's log messages go, and which of them `log_level` lets through."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import Any

from infctx.console import printable
from infctx.mismatch import allow, parse_mismatches

_LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
_logger = logging.getLogger("infctx")


@contextmanager
def shown() -> Iterator[None]:
    handler = _NoticeHandler()
    _logger.addHandler(handler)
    _logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        _logger.removeHandler(handler)
        _logger.setLevel(logging.INFO)


def expand_and_set_level(arguments: list[str], read: Callable[[str], dict[str, Any]] | None = None) -> list[str]:
    """Call `expand_configs`, and apply `log_level` and `allow_mismatch`.

    The messages about the configs wait until the level that those set is known.
    """
    from infctx.config.expand import expand_configs
    from infctx.config.load import read_config
    from infctx.config.top_level import RunOptions

    waiting = BufferingHandler(sys.maxsize)
    handlers, propagates, level = _logger.handlers, _logger.propagate, _logger.getEffectiveLevel()
    _logger.handlers, _logger.propagate = [waiting], False
    _logger.setLevel(logging.DEBUG)
    try:
        expanded = expand_configs(arguments, read or read_config)
        run = RunOptions.from_arguments(expanded)
        level = logging.getLevelNamesMapping()[run.log_level.upper()]
        allow(parse_mismatches(run.allow_mismatch))
        return expanded
    finally:
        _logger.handlers, _logger.propagate = handlers, propagates
        _logger.setLevel(level)
        for record in waiting.buffer:
            if record.levelno >= level:
                _logger.handle(record)


class _NoticeHandler(logging.Handler):
    """Writes above the progress bar, and on one process per machine unless the matter is a rank's own (an error)."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        local_rank = next((os.environ[name] for name in _LOCAL_RANK_VARIABLES if name in os.environ), "0")
        if local_rank == "0" or record.levelno >= logging.ERROR:
            prefix = "Note: " if record.levelno >= logging.WARNING else ""
            tqdm.write(prefix + printable(record.getMessage()), file=sys.stderr)
