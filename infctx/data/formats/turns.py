"""A conversation as every chat layout is read, and as every template writes it."""

from typing import Literal, NamedTuple, TypeAlias

Role = Literal["system", "user", "assistant", "tool"]
Json: TypeAlias = "dict[str, Json] | list[Json] | str | int | float | bool | None"
"""A number from a file is a `readers.Number`: the text that was typed."""


class Part(NamedTuple):
    """A piece of a turn's text. A turn's text is its parts end to end, with nothing between them."""

    text: str
    train: bool = True
    """False for a piece of an answer that the data marks as untrained."""


class ToolCall(NamedTuple):
    name: str
    arguments: Json
    """Parsed, whether the file had an object or JSON text. Text that is not JSON stays text."""


class Turn(NamedTuple):
    role: Role
    parts: tuple[Part, ...]
    train: bool = False
    """Whether this is an answer to train on. Its reasoning and calls are trained with it."""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()

    @classmethod
    def of(cls, role: Role, text: str) -> "Turn":
        """A turn of plain text. An assistant's is trained."""
        return cls(role, (Part(text),), role == "assistant")

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts])


class Conversation(NamedTuple):
    turns: tuple[Turn, ...]
    """With at most one system turn at the start, wherever the row kept its text."""
    tools: tuple[Json, ...] = ()
    """One entry for each tool, as the file describes it. A description that is not JSON is one text."""
