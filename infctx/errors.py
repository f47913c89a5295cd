"""The one exception for a user's mistake."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake that the user can fix. The command line prints its text alone, without a traceback.

    The text names the key, file or row, quotes the bad value and gives the remedy.
    """


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the known word nearest to `word`, with a leading space; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Return the part to quote of another library's error."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
