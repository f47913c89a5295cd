"""`Template`: writes a prompt with the same spans and tokens as the training data, up to where an answer starts."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

from infctx.config.data import DataOptions
from infctx.config.data_format import ChatOptions, ConversationOptions, MultiColumnOptions
from infctx.data.formats.cells import ANSWER_NAMES, Cells
from infctx.data.formats.chat import SPEAKERS_BY_ROLE
from infctx.data.formats.columns import Conversations, MultiColumn
from infctx.data.formats.rendering import ChatStyle
from infctx.data.formats.types import CHAT, MULTI_COLUMN, PAIR, Conversation, Json, Role, Span, Spans, Turn
from infctx.data.sources.row import Row
from infctx.data.tokenize import tokenize
from infctx.errors import UserError
from infctx.tokenizer import Tokenizer

KEY_GROUPS: dict[str, type[ChatOptions | ConversationOptions | MultiColumnOptions] | None] = {
    "iopairs": ConversationOptions,
    "sender": ConversationOptions,
    MULTI_COLUMN: MultiColumnOptions,
    CHAT: ChatOptions,
    PAIR: None,
}
"""The formats that have a prompt and an answer, under their names in `DatasetStats`."""

_VERSION = 2
# Version 1 had no keys for tools, and wrote them in this form.
_VERSION_1_KEYS = {
    "chat_tool_prefix": "User: ",
    "chat_tools_suffix": "",
    "chat_call_prefix": "<tool_call>\n",
    "chat_call_suffix": "\n</tool_call>",
    "chat_compact_tools": False,
}
# These say where a row keeps its turns, which leaves no trace in the text.
_READING_KEYS = ("chat_key", "chat_role_map", "conversation_key")
_NAMES = {
    "system": (*SPEAKERS_BY_ROLE["system"], "system_prompt", "system_message"),
    "user": (*SPEAKERS_BY_ROLE["user"], "question", "instruction", "prompt", "query", "problem", "input"),
    "assistant": (*SPEAKERS_BY_ROLE["assistant"], *ANSWER_NAMES),
}
# Private-use characters stand for an answer's two ends and for what follows it, so that those can be found.
_START, _END, _NEXT = "\ue000", "\ue001", "\ue002"
_ANSWER = _START + _END


class ReplyBounds(NamedTuple):
    """The text that training put around an answer, and that a model therefore writes around its own."""

    opening: str
    stops: tuple[str, ...]
    """Each of these ends a reply."""
    closing: str
    """What comes before the end token. Unless it is among the stops, it may also occur within a reply."""


@dataclass(frozen=True)
class Template:
    """A format of the training data with its keys. The default is RWKV's standard chat."""

    format: str = CHAT
    keys: dict[str, Any] = field(default_factory=dict)
    """The format's keys under `data:`."""
    separator_ends_reply: bool = False
    """Whether a chat's separator followed the trained answers, and was never seen within one."""
    reply_end_token: int | None = None
    """The token that ended every reply in the middle of a chat and occurred within none, if there is one."""
    next_roles: list[Role] = field(default_factory=list)
    """The roles whose labels were trained after a reply."""
    version: int = _VERSION
    """The version of the stored form. Version 1 masked the labels and recorded nothing about tokens."""

    @classmethod
    def of(cls, format_name: str, options: DataOptions) -> "Template | None":
        """Return the template that the options give a format, or None if they do not say who asks and who answers."""
        names = [key.name for key in fields(group)] if (group := KEY_GROUPS[format_name]) else []
        keys = {name: getattr(options, name) for name in (*names, "add_end_token") if name not in _READING_KEYS}
        template = cls(format_name, keys)
        return template if template.places.keys() >= {"user", "assistant"} else None

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Template":
        try:
            template = replace(cls(**saved), version=saved.get("version", 1))
            if template.version > _VERSION:
                raise ValueError(f"it has version {template.version}")
            if template.version == 1 and template.format == CHAT:
                template = replace(template, keys=_VERSION_1_KEYS | template.keys)
            template.bounds()
        except (TypeError, KeyError, ValueError, AttributeError, UserError) as error:
            raise UserError(
                f"The recorded template cannot be read ({error!r}). Upgrade infctx, or name the config with -c."
            ) from error
        return template

    def ending_at_labels(self) -> "Template":
        """Return a copy that stops only at labels, for data with unseen replies that may have paragraphs."""
        return replace(self, separator_ends_reply=False, reply_end_token=None)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def has_turns(self) -> bool:
        """Whether a training row could hold more than one question and its answer."""
        return self.format not in (PAIR, MULTI_COLUMN)

    def prompt_tokens(self, turns: Sequence[Turn], tokenizer: Tokenizer, tools: Sequence[Json] = ()) -> list[int]:
        """Tokenize these turns as training did, up to the start of the next answer."""
        return next(tokenize([Spans(self._prompt(turns, tools))], tokenizer, add_end_token=False)).tokens.tolist()

    def prompt_text(self, turns: Sequence[Turn], tools: Sequence[Json] = ()) -> str:
        return "".join(span.text for span in self._prompt(turns, tools))

    def bounds(self, next_roles: Iterable[Role] = ("user", "system", "tool", "assistant")) -> ReplyBounds:
        """Return the text around a reply. In a chat, the labels of `next_roles` are among the stops."""
        exchange = [Turn.of("user", "?"), Turn.of("assistant", _ANSWER)]
        spans = self._spans(exchange)
        opening = next(span.text for span in spans if _START in span.text).partition(_START)[0]
        closing = _after_answer(spans)
        if self.format == CHAT:
            following = [self.style.suffix, *(self.turn_ending + self.style.label(role) for role in next_roles)]
        elif self.has_turns:
            roles: list[Role] = ["user", "system"]
            chats = ([*exchange, Turn.of(role, _NEXT), exchange[1]] for role in roles if role in self.places)
            following = [_after_answer(self._spans(turns)) for turns in chats]
        else:
            following = [_after_answer(self._spans(exchange, later_columns=_NEXT))]
        # A mere line break or full stop also occurs within answers. A label's last space may join the next word.
        stops = [marker.rstrip() for marker in (closing, *following) if _is_marker(marker)]
        if self.separator_ends_reply:
            stops.append(self.turn_ending)
        if not self.adds_end_token and self.format != CHAT:
            stops.append(closing)
        return ReplyBounds(opening, tuple(dict.fromkeys(filter(None, stops))), closing)

    def trained_stops(self) -> list[str]:
        """Return the fewest stop strings that another program needs, the most reliable first."""
        stops = self.bounds(["user", *self.next_roles]).stops
        return [stop for stop in stops if not any(stop != other and stop.startswith(other) for other in stops)]

    @cached_property
    def style(self) -> ChatStyle:
        style = ChatStyle.of(self._options)
        return replace(style, before_first_call="\n", unwraps_tools=False) if self.version == 1 else style

    @property
    def turn_ending(self) -> str:
        return self.style.turn_ending

    @property
    def adds_end_token(self) -> bool:
        return self._options.add_end_token

    @property
    def takes_system(self) -> bool:
        return "system" in self.places

    def _prompt(self, turns: Sequence[Turn], tools: Sequence[Json]) -> list[Span]:
        spans = self._spans([*turns, Turn.of("assistant", _ANSWER)], tools)
        return spans[: max(index for index, span in enumerate(spans) if _START in span.text)]

    @cached_property
    def _options(self) -> DataOptions:
        return DataOptions(data_path="unused", **self.keys)

    @cached_property
    def places(self) -> dict[str, str]:
        """The speaker, field or column that holds the text of each role."""
        if self.format == MULTI_COLUMN:
            return _column_places(MultiColumn(self._options))
        if KEY_GROUPS[self.format] is ConversationOptions:
            return _speaker_places(Conversations(self._options))
        return {role: role for role in (SPEAKERS_BY_ROLE if self.format == CHAT else ("user", "assistant"))}

    def _spans(self, turns: list[Turn], tools: Sequence[Json] = (), later_columns: str = "") -> list[Span]:
        """Render turns with the code that training uses. `later_columns` fills the columns after an answer."""
        if self.format == CHAT:
            return self.style.spans(Conversation(tuple(turns), tuple(tools)), self.adds_end_token).spans
        if self.format == PAIR:
            return [Span(turn.text, turn.train) for turn in turns]
        texts, places = [(str(turn.role), turn.text) for turn in turns], self.places
        if self.format == MULTI_COLUMN:
            columns = MultiColumn(self._options)
            names = [column.name for column in columns.columns]
            cells = dict.fromkeys(names[names.index(columns.answer) + 1 :], later_columns) | {columns.answer: _END}
            cells[places["assistant"]] = _START + cells.get(places["assistant"], "")
            if "system" in (by_role := dict(texts)):
                cells[places["system"]] = by_role["system"]
            cells[places["user with system" if "system" in by_role else "user"]] = by_role["user"]
            document = columns.spans(_row(cells))
        else:
            reader, chat = Conversations(self._options), [{places[role]: text} for role, text in texts]
            if self.format == "sender":
                text_field = max(reader.prefixes, key=lambda name: "{sender}" in reader.prefixes[name])
                chat = [{reader.sender_key: places[role], text_field: text} for role, text in texts]
            document = reader.spans(_row({reader.columns[0]: chat}))
        if not isinstance(document, Spans):
            raise UserError("The message is empty. Write something for the model to answer.")
        return document.spans


def _after_answer(spans: list[Span]) -> str:
    return "".join(span.text for span in spans).partition(_END)[2].partition(_NEXT)[0]


def _is_marker(text: str) -> bool:
    """Return whether a text is distinctive enough to stop at, like </s> or a label at the start of a line."""
    return len("".join(text.split())) >= (2 if text.startswith("\n") else 3)


def _row(cells: dict[str, Any]) -> Cells:
    return Cells(Row(cells, "The conversation", 1, "row"))


def _named(role: str, names: Iterable[str]) -> str | None:
    return min((name for name in names if name in _NAMES[role]), key=_NAMES[role].index, default=None)


def _column_places(layout: MultiColumn) -> dict[str, str]:
    """Map roles to columns. The reply starts at the answer, or at trained columns just before it."""
    names = [column.name for column in layout.columns]
    before = layout.columns[: names.index(layout.answer)] if names else []
    system = _named("system", (column.name for column in before))
    asking = [column.name for column in before if column.name != system]
    if not asking:
        return {}
    user, start = _named("user", asking) or asking[0], len(before)
    has_masked = not all(column.train for column in before)
    while has_masked and before[start - 1].train and before[start - 1].name not in (user, system, *_NAMES["user"]):
        start -= 1
    places = {"user": user, "assistant": names[start]}
    if system or user != asking[0]:  # As with a context and a question.
        return places | {"system": system or asking[0], "user with system": user}
    if user == "instruction" and start > 1:
        return places | {"system": user, "user with system": names[start - 1]}
    return places


def _speaker_places(reader: Conversations) -> dict[str, str]:
    """Map roles to speakers by their names. Failing that, the masked speaker asks and the trained one answers."""
    # A sender without a label is written as in the data, whose letter case the keys do not tell.
    speakers = {*reader.prefixes, *reader.suffixes, *reader.mask} if reader.name == "iopairs" else {*reader.labels}
    system = _named("system", speakers)
    trained = {name for name in speakers - {system} if reader.mask.get(name, True)}
    masked = speakers - trained - {system}
    user = _named("user", speakers) or (masked.pop() if len(masked) == 1 else None)
    trained -= {user}
    assistant = _named("assistant", trained) or (trained.pop() if len(trained) == 1 else None)
    return {role: name for role, name in (("system", system), ("user", user), ("assistant", assistant)) if name}
