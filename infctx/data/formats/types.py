"""The forms of a row between its layout and the tokenizer: a conversation of turns, and spans of text."""

import re
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from infctx.data.sources.row import LongText

CHAT, PAIR, MULTI_COLUMN, TEXT, SEGMENTS = "chat", "prompt/completion", "multi-column", "text", "segments"
"""The names of the formats, which manifests and templates store."""
TOKENS = "tokens"

Role = Literal["system", "user", "assistant", "tool"]
Json: TypeAlias = "dict[str, Json] | list[Json] | str | int | float | bool | None"
"""A number from a file is a `Number`: the text that was typed."""

ESCAPE = re.compile(r"\\[nt\\]")
_ESCAPED = {"\\n": "\n", "\\t": "\t", "\\\\": "\\"}


class Span(NamedTuple):
    text: str
    train: bool = True
    joined: bool = False
    """Whether it is encoded together with the span before it, as a chat program would, rather than by itself."""
    starts_reply: bool = False
    """Whether a prompt ends before it, so that a token must start here."""
    quoted: bool = False
    """Whether the end token's text is only mentioned in it, and stays text."""


class ToolCall(NamedTuple):
    name: str
    arguments: Json
    """Parsed, whether the file had an object or JSON text. Text that is not JSON stays text."""


class Turn(NamedTuple):
    role: Role
    parts: tuple[Span, ...]
    train: bool = False
    """Whether this is an answer to train on. Its reasoning and calls are trained with it."""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()

    @classmethod
    def of(cls, role: Role, text: str, reasoning: str = "") -> "Turn":
        """Make a turn of plain text, which is trained if it is the assistant's and not blank."""
        return cls(role, (Span(text),), role == "assistant" and bool(text.strip()), reasoning)

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts])

    def masked(self) -> "Turn":
        return self._replace(train=False)


class Conversation(NamedTuple):
    turns: tuple[Turn, ...] = ()
    """With at most one system turn at the start, wherever the row kept its text."""
    tools: tuple[Json, ...] = ()
    """One entry for each tool, as the file describes it. A description that is not JSON is one text."""

    def masked_before(self, start: int) -> "Conversation":
        return Conversation((*map(Turn.masked, self.turns[:start]), *self.turns[start:]), self.tools)


class Spans(NamedTuple):
    spans: list[Span]
    train_end: bool = True
    """False if the text stops where the model should not, as after a question."""
    replies: tuple[tuple[str, bool, Role | None], ...] = ()
    """For each trained answer in a chat: its text, whether the separator follows it, and who speaks next."""

    def masked_before(self, start: int) -> "Spans":
        return self._replace(spans=[*(span._replace(train=False) for span in self.spans[:start]), *self.spans[start:]])


class Ids(NamedTuple):
    """A row that came as tokens."""

    tokens: np.ndarray
    mask: np.ndarray


class Dropped(NamedTuple):
    reason: str


Document = Spans | LongText | Ids


def unescape(text: str | None) -> str:
    """Interpret the backslash escapes in a prefix, suffix or separator, which YAML leaves in single quotes."""
    return ESCAPE.sub(lambda match: _ESCAPED[match[0]], text or "")
