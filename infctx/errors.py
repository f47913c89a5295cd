"""The exceptions for a user's mistake and for a stopped run, and the mismatches that a user may allow."""

import difflib
import logging
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum

log = logging.getLogger(__name__)


class UserError(Exception):
    """A mistake that the user can fix. The command line prints its text alone, without a traceback.

    The text names the key, file or row, quotes the bad value and gives the remedy.
    """


class RunStopped(BaseException):
    """A signal has stopped the run, on all ranks and between two steps. Like KeyboardInterrupt, it is not an error."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)  # Unpickling calls the class with these arguments.
        self.signal = signal.Signals(signal_number)

    def __str__(self) -> str:
        return f"The run was stopped by {self.signal.name}."


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the known word nearest to `word`, with a leading space; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Return the part to quote of another library's error."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


class Mismatch(StrEnum):
    """The help of `allow_mismatch`, in config/run.py, explains each kind."""

    TOKENIZER = "tokenizer"
    STALE_DATA = "stale_data"
    BASE_MODEL = "base_model"
    RESUME_DATA = "resume_data"
    OPTIMIZER = "optimizer"
    LR_FINAL = "lr_final"


# For the whole process, like the log level: the checks are spread over every layer, and some run in threads.
_allowed: set[Mismatch] = set()


def parse_mismatches(value: list[str] | str | None) -> frozenset[Mismatch]:
    """Read the value of `allow_mismatch`: a list of names, or names with commas or spaces between them."""
    text = ",".join(value) if isinstance(value, list) else value or ""
    names = text.strip("[]").replace(",", " ").lower().split()
    for name in names:
        if name not in list(Mismatch):
            raise UserError(
                f"allow_mismatch has {name!r}, but takes one or more of {', '.join(Mismatch)}."
                + did_you_mean(name, [kind.value for kind in Mismatch])
            )
    return frozenset(map(Mismatch, names))


def allow(kinds: Iterable[Mismatch]) -> None:
    _allowed.update(kinds)


@contextmanager
def allowing(*kinds: Mismatch) -> Iterator[None]:
    """Allow these kinds within the block. Whatever `allow` adds there also ends with it."""
    before = set(_allowed)
    allow(kinds)
    try:
        yield
    finally:
        _allowed.intersection_update(before)


def report_mismatch(kind: Mismatch, fact: str, remedy: str) -> None:
    """Stop with the fact and the remedy, or only log the fact if the user has allowed this kind."""
    if kind not in _allowed:
        raise UserError(f"{fact}\n{remedy}\nIf this is meant, add --allow_mismatch={kind}.")
    log.warning(f"{fact} allow_mismatch names {kind}, so this goes ahead.")
