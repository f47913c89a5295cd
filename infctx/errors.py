"""The exceptions for a user's mistake and for a stopped run."""

import difflib
import signal
from collections.abc import Iterable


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
