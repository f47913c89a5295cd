"""Text for the user's screen."""

import logging
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# All control characters but the line break and the tab.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def wants_colour() -> bool:
    return sys.stdout.isatty() and not os.getenv("NO_COLOR")


def printable(text: str) -> str:
    """With control characters spelt out, so that a model's text cannot drive the terminal."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def encodable(text: str) -> str:
    """With whatever the encoding of standard output lacks spelt out, where `print` would fail."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


@contextmanager
def ending_with_its_reader() -> Iterator[None]:
    """Ends the process without a word if the reader of its output, such as head, has had enough."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python would flush once more as it exits.
        sys.exit(128 + signal.SIGPIPE)


@contextmanager
def without_notices() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
