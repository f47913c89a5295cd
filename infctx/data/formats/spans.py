"""What every format makes of a row: spans of text, each either trained or only read."""

import re
from typing import NamedTuple

import numpy as np

from infctx.data.formats.turns import Role
from infctx.data.sources.long_text import LongText

ESCAPE = re.compile(r"\\[nt\\]")
_ESCAPED = {"\\n": "\n", "\\t": "\t", "\\\\": "\\"}


class Span(NamedTuple):
    text: str
    train: bool
    joined: bool = False
    """Whether it is encoded together with the span before it, as a chat program would, rather than by itself."""
    starts_reply: bool = False
    """Whether a prompt ends before it, so that a token must start here."""
    quoted: bool = False
    """Whether the end token's text is only mentioned in it, and stays text."""


class Reply(NamedTuple):
    """A trained answer in a chat."""

    text: str
    is_separated: bool
    """Whether the separator follows it. Otherwise the end token does."""
    next_role: Role | None


class Spans(NamedTuple):
    spans: list[Span]
    train_end: bool = True
    """False if the text stops where the model should not, as after a question."""
    replies: tuple[Reply, ...] = ()


class Ids(NamedTuple):
    """A row that came as tokens."""

    tokens: np.ndarray
    mask: np.ndarray


class Dropped(NamedTuple):
    reason: str


Document = Spans | LongText | Ids


def unescape(text: str | None) -> str:
    """A prefix, suffix or separator as it was meant: YAML leaves the escapes in single quotes unread."""
    return ESCAPE.sub(lambda match: _ESCAPED[match[0]], text or "")
