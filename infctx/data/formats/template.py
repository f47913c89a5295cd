"""A format of the training data, used to prompt a model: the same spans and tokens, up to where an answer starts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple

from infctx.data.formats.cells import Cells, by_plain_name, plain
from infctx.data.formats.chat import SPEAKERS_BY_ROLE, Chat
from infctx.data.formats.conversations import USUAL_COLUMNS, Conversations
from infctx.data.formats.multi_column import MultiColumn
from infctx.data.formats.notices import ANSWER_NAMES
from infctx.data.formats.spans import Span, Spans, unescape
from infctx.data.readers import Row
from infctx.data.tokens import tokenize
from infctx.errors import UserError
from infctx.options.data import DataOptions
from infctx.options.data_format import ChatOptions, ConversationOptions, MultiColumnOptions
from infctx.tokenizer import Tokenizer

CHAT, PAIR, MULTI_COLUMN = "chat", "prompt/completion", "multi-column"
KEY_GROUPS: dict[str, Any] = {
    "iopairs": ConversationOptions,
    "sender": ConversationOptions,
    MULTI_COLUMN: MultiColumnOptions,
    CHAT: ChatOptions,
    PAIR: None,
}
"""The formats that have a prompt and an answer, under their names in an `Account`."""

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


class Turn(NamedTuple):
    role: str
    text: str


class ReplyBounds(NamedTuple):
    """The text that training put around an answer, and that a model therefore writes around its own."""

    opening: str
    stops: tuple[str, ...]
    """Each of these ends a reply."""
    closing: str
    """What comes before the end token. Unless it is among the stops, it may also occur within a reply."""


@dataclass(frozen=True)
class Template:
    """By default, RWKV's standard chat."""

    format: str = CHAT
    keys: dict[str, Any] = field(default_factory=dict)
    """The format's keys under `data:`."""
    separator_ends_reply: bool = False
    """Whether a chat's separator followed the trained answers, and was never seen within one."""

    @classmethod
    def of(cls, format_name: str, options: DataOptions) -> "Template | None":
        """None if the keys do not tell who asks and who answers."""
        names = [key.name for key in fields(group)] if (group := KEY_GROUPS[format_name]) else []
        keys = {name: getattr(options, name) for name in (*names, "add_end_token") if name not in _READING_KEYS}
        template = cls(format_name, keys)
        return template if template._places.keys() >= {"user", "assistant"} else None

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Template":
        try:
            template = cls(**saved)
            template.bounds()
        except (TypeError, KeyError, ValueError, AttributeError, UserError) as error:
            raise UserError(
                f"The recorded template cannot be read ({error!r}). Upgrade infctx, or name the config with -c."
            ) from error
        return template

    @property
    def has_turns(self) -> bool:
        """Otherwise each training row held one question and its answer."""
        return self.format not in (PAIR, MULTI_COLUMN)

    def prompt_tokens(self, turns: Sequence[Turn], tokenizer: Tokenizer) -> list[int]:
        """The tokens that training made of these turns, and of the next one up to its answer."""
        return next(tokenize([Spans(self._prompt(turns))], tokenizer, add_end_token=False)).tokens.tolist()

    def prompt_text(self, turns: Sequence[Turn]) -> str:
        return "".join(span.text for span in self._prompt(turns))

    def bounds(self) -> ReplyBounds:
        exchange = [Turn("user", "?"), Turn("assistant", _ANSWER)]
        opening = next(span.text for span in self._spans(exchange) if _START in span.text).partition(_START)[0]
        closing = self._after_answer(exchange)
        following = []
        if self.has_turns:
            speakers = [role for role in ("user", "system", "tool") if role in self._places]
            following = [self._after_answer([*exchange, Turn(role, _NEXT), exchange[1]]) for role in speakers]
        elif self.format == MULTI_COLUMN:
            following = [self._after_answer([*exchange, Turn("rest", _NEXT)])]
        markers = [closing, *following, unescape(self._options.chat_suffix)]
        # A mere line break or full stop also occurs within answers. A label's last space may join the next word.
        stops = [marker.rstrip() for marker in markers if _is_marker(marker)]
        if self.separator_ends_reply:
            stops.append(self.turn_ending)
        if not self._options.add_end_token and self.format != CHAT:
            stops.append(closing)
        return ReplyBounds(opening, tuple(dict.fromkeys(filter(None, stops))), closing)

    @property
    def turn_ending(self) -> str:
        """What is trained after an answer in the middle of a chat."""
        return unescape(self._options.chat_suffix) + unescape(self._options.chat_separator)

    @property
    def answer_label(self) -> str:
        return unescape(self._options.chat_assistant_prefix).removesuffix(" ")

    @property
    def takes_system(self) -> bool:
        return "system" in self._places

    def _prompt(self, turns: Sequence[Turn]) -> list[Span]:
        spans = self._spans([*turns, Turn("assistant", _ANSWER)])
        return spans[: max(index for index, span in enumerate(spans) if _START in span.text)]

    def _after_answer(self, turns: list[Turn]) -> str:
        return "".join(span.text for span in self._spans(turns)).partition(_END)[2].partition(_NEXT)[0]

    @cached_property
    def _options(self) -> DataOptions:
        return DataOptions(data_path="unused", **self.keys)

    @cached_property
    def _places(self) -> dict[str, str]:
        """By role, the speaker, field or column that holds its text."""
        if self.format == MULTI_COLUMN:
            return _column_places(MultiColumn(self._options))
        if KEY_GROUPS[self.format] is ConversationOptions:
            return _speaker_places(self._options)
        return {role: role for role in (SPEAKERS_BY_ROLE if self.format == CHAT else ("user", "assistant"))}

    def _spans(self, turns: list[Turn]) -> list[Span]:
        """Made by the code that makes training's, from a row as the source would have held it."""
        options, places, column = self._options, self._places, USUAL_COLUMNS[0]
        if self.format == PAIR:
            return [Span(text, role == "assistant") for role, text in turns]
        if self.format == MULTI_COLUMN:
            document = MultiColumn(options).spans(_row(self._columns(dict(turns))))
        elif self.format == CHAT:
            chat = [{"role": role, "content": text} for role, text in turns]
            document = Chat(options).spans(_row({column: chat}), options.add_end_token)
        elif self.format == "iopairs":
            document = Conversations(options).spans(_row({column: [{places[role]: text} for role, text in turns]}))
        else:
            prefixes = options.conversation_input_key_map or {}
            text_field = max(prefixes, key=lambda name: "{sender}" in (prefixes[name] or ""))
            chat = [{str(options.conversation_sender_key): places[role], text_field: text} for role, text in turns]
            document = Conversations(options).spans(_row({column: chat}))
        if not isinstance(document, Spans):
            raise UserError("The message is empty. Write something for the model to answer.")
        return document.spans

    def _columns(self, texts: dict[str, str]) -> dict[str, str]:
        columns, places = MultiColumn(self._options), self._places
        names = [column.name for column in columns.columns]
        cells = dict.fromkeys(names[names.index(columns.answer) + 1 :], texts.get("rest", ""))
        cells |= {columns.answer: _END}
        cells[places["assistant"]] = _START + cells.get(places["assistant"], "")
        if "system" in texts:
            return cells | {places["system"]: texts["system"], places["user with system"]: texts["user"]}
        return cells | {places["user"]: texts["user"]}


def _is_marker(text: str) -> bool:
    """Such as </s>, or a label at the start of a line."""
    return len("".join(text.split())) >= (2 if text.startswith("\n") else 3)


def _row(cells: dict[str, Any]) -> Cells:
    return Cells(Row(cells, "The conversation", 1, "row"))


def _named(role: str, names: Iterable[str]) -> str | None:
    return min((name for name in names if name in _NAMES[role]), key=_NAMES[role].index, default=None)


def _column_places(layout: MultiColumn) -> dict[str, str]:
    """The reply starts at the answer, or at trained columns just before it, such as one with the reasoning."""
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
    if system:
        return places | {"system": system, "user with system": user}
    if user != asking[0]:  # As with a context and a question.
        return places | {"system": asking[0], "user with system": user}
    if user == "instruction" and start > 1:
        return places | {"system": user, "user with system": names[start - 1]}
    return places


def _speaker_places(options: DataOptions) -> dict[str, str]:
    """By the usual names; failing those, the one speaker who is masked asks and the one who is trained answers."""
    mask = Conversations(options).mask
    if options.conversation_format == "iopairs":
        listed = [*(options.conversation_input_key_prefix_map or {}), *(options.conversation_sender_suffix or {})]
        speakers = [*map(plain, listed), *mask]
    elif options.conversation_sender_value_map:
        speakers = [*by_plain_name("conversation_sender_value_map", options.conversation_sender_value_map)]
    else:  # The label is the name in the data, whose letter case the keys do not tell.
        return {}
    system = _named("system", speakers)

    def find(role: str, fits: Callable[[str], object]) -> str | None:
        fitting = {name for name in speakers if name != system and fits(name)}
        return _named(role, fitting) or (fitting.pop() if len(fitting) == 1 else None)

    user = _named("user", speakers) or find("user", lambda name: not mask.get(name, True))
    assistant = find("assistant", lambda name: name != user and mask.get(name, True))
    return {role: name for role, name in (("system", system), ("user", user), ("assistant", assistant)) if name}
