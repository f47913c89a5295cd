"""Write a conversation in the chat template: as spans for training, and as Jinja for other programs.

What ends the replies is counted while they are tokenized, and the recorded template takes its stops from that.
"""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from infctx.config.data_format import ChatOptions
from infctx.data.formats.cells import as_json
from infctx.data.formats.types import Conversation, Json, Role, Span, Spans, Turn, unescape
from infctx.data.sources.row import Number
from infctx.tokenizer import Tokenizer
from infctx.tokenizer.base import END_OF_TEXT

_BLANK_LINES = re.compile(r"\n{2,}")
_WORD_AND_SPACE = re.compile(r"[\w:,] ")

# The keys of `DatasetStats.reply_ends`, which manifests store.
_SEPARATED = "replies followed by the separator"
_HOLDING = "answers that hold the turn ending"
_BEFORE = "replies before "
_TOKEN = "chats whose replies end in token "
_OTHER_TOKENS = "rows in which no one token ends the replies"


@dataclass(frozen=True)
class ChatStyle:
    """The `chat_*` keys with their escapes read. Training and the exported Jinja template both write from this."""

    prefixes: dict[Role, str]
    suffix: str
    separator: str
    cleans_prompts: bool
    around_tools: tuple[str, str]
    around_call: tuple[str, str]
    json_separators: tuple[str, str]
    tool_list: tuple[str, str, str]
    """The text before, between and after the tools."""
    before_first_call: str = ""
    """Goes between reasoning and a call with no text between them."""
    unwraps_tools: bool = True
    """Whether training read a tool as OpenAI's `function` entry alone."""

    @classmethod
    def of(cls, options: ChatOptions) -> "ChatStyle":
        user, tool = unescape(options.chat_user_prefix), unescape(options.chat_tool_prefix)
        if tool == ChatOptions.chat_tool_prefix:
            tool = user + tool.removeprefix(ChatOptions.chat_user_prefix)
        system, assistant = unescape(options.chat_system_prefix), unescape(options.chat_assistant_prefix)
        return cls(
            prefixes={"system": system, "user": user, "assistant": assistant, "tool": tool},
            suffix=unescape(options.chat_suffix),
            separator=unescape(options.chat_separator),
            cleans_prompts=options.chat_clean_prompts,
            around_tools=(unescape(options.chat_tools_prefix), unescape(options.chat_tools_suffix)),
            around_call=(unescape(options.chat_call_prefix), unescape(options.chat_call_suffix)),
            json_separators=(",", ":") if options.chat_compact_tools else (", ", ": "),
            tool_list=("[\n", ",\n", "\n]") if options.chat_compact_tools else ("[", ", ", "]"),
        )

    def label(self, role: Role) -> str:
        """Return the part of a role's prefix that names the speaker. A trailing space belongs to the next word."""
        prefix, user = self.prefixes[role], self.prefixes["user"]
        return (user if role == "tool" and user and prefix.startswith(user) else prefix).removesuffix(" ")

    def after_label(self, role: Role) -> str:
        return self.prefixes[role].removeprefix(self.label(role))

    @cached_property
    def _labels(self) -> dict[Role, tuple[str, str]]:
        return {role: (self.label(role), self.after_label(role)) for role in self.prefixes}

    @cached_property
    def turn_ending(self) -> str:
        """The text that follows an answer in the middle of a chat."""
        return self.suffix + self.separator

    def spans(self, conversation: Conversation, add_end_token: bool) -> Spans:
        turns = self._with_tools(*conversation) if conversation.tools else conversation.turns
        has_own_end = turns[-1].role == "assistant" and _own_end(turns[-1].text) is not None
        spans, replies, is_trained = [], [], False
        for turn, following in zip(turns, [*turns[1:], None], strict=True):
            # Without an end token, the separator is all that can teach the model to stop.
            is_separated = following is not None or not add_end_token
            closing = self.turn_ending if is_separated else self.suffix
            label, rest = self._labels[turn.role]
            # Chat programs stop at the label after a reply, so the model must learn to write it.
            spans.append(Span(label, is_trained, joined=True))
            if turn.role != "assistant":
                text, is_trained = Span(self._cleaned(turn.text), False, joined=True, quoted=True), False
                spans += [Span(rest, False, joined=True), text, Span(closing, False, joined=True)]
                continue
            parts = self._answer(turn, rest)
            is_trained = turn.train and any(part.train for part in parts)
            first, *others = _answer_spans(parts, turn.train, has_own_end) or [Span("", False)]
            # A run of newlines that ends a prompt can encode differently from one that has text after it.
            ends_in_run = len(label) - len(label.rstrip()) > 1
            spans += [first._replace(joined=not ends_in_run, starts_reply=True), *others]
            spans.append(Span(closing, is_trained, joined=True))
            if is_trained:
                replies.append(
                    ("".join([part.text for part in parts]), is_separated, following.role if following else None)
                )
        return Spans(spans, is_trained, tuple(replies))

    def _cleaned(self, text: str) -> str:
        return _BLANK_LINES.sub("\n", text.replace("\r\n", "\n")).strip() if self.cleans_prompts else text

    def _answer(self, turn: Turn, space: str) -> list[Span]:
        """Return the label's space, the reasoning, the text and the calls, with no empty part."""
        parts = [part for part in turn.parts if part.text]
        if turn.calls:
            gap = self.before_first_call if turn.reasoning else ""
            if parts:  # llama.cpp leaves the line break before a call in the reply's text.
                gap = "" if turn.text.endswith("\n") else "\n"
            calls = (json_text(call._asdict(), self.json_separators).join(self.around_call) for call in turn.calls)
            parts.append(Span(gap + "\n".join(calls)))
        if turn.reasoning:
            parts.insert(0, Span(f"<think>{turn.reasoning}</think>\n"))
        first = parts[0] if parts else Span("", False)
        # Completions, and replies that a model wrote, bring the label's space with them.
        if space and not (first.text.startswith(" ") and not "".join(part.text for part in parts).startswith("  ")):
            parts[:1] = [Span(space + first.text, first.train)]
        return parts

    def _with_tools(self, turns: tuple[Turn, ...], tools: tuple[Json, ...]) -> tuple[Turn, ...]:
        start, between, end = self.tool_list
        listed = start + between.join(json_text(tool, self.json_separators) for tool in tools) + end
        if all(isinstance(tool, str) for tool in tools):
            listed = "\n".join(map(str, tools))
        system, others = (turns[0].text, turns[1:]) if turns[0].role == "system" else ("", turns)
        return Turn.of("system", "\n".join(filter(None, [system, listed.join(self.around_tools)]))), *others


def _answer_spans(parts: list[Span], train: bool, has_own_end: bool) -> list[Span]:
    """Write an answer as spans. With `has_own_end`, a closing end token in its text is read as the token."""
    spans = [Span(part.text, train and part.train, joined=True, quoted=True) for part in parts]
    if has_own_end and spans and (start := _own_end(spans[-1].text)) is not None:
        last = spans.pop()
        spans += [last._replace(text=last.text[:start]), last._replace(text=last.text[start:], quoted=False)]
    return spans


def _own_end(text: str) -> int | None:
    """Find the end tokens that close a text. One that follows a word and a space is part of the sentence."""
    start = len(text)
    while (before := text[:start].rstrip()).endswith(END_OF_TEXT):
        start = len(before) - len(END_OF_TEXT)
    return None if start == len(text) or _WORD_AND_SPACE.fullmatch(text[:start][-2:]) else start


def json_text(value: Json, separators: tuple[str, str]) -> str:
    """Write a value as JSON. Cells hold numbers as the text that was typed, so those go back without quotes."""
    comma, colon = separators
    if isinstance(value, dict):
        return "{" + comma.join(as_json(key) + colon + json_text(value[key], separators) for key in value) + "}"
    if isinstance(value, list):
        return "[" + comma.join(json_text(item, separators) for item in value) + "]"
    return value if isinstance(value, Number) else as_json(value)


def jinja_template(style: ChatStyle, add_end_token: bool = True, end_text: str = "") -> str:
    """Return the template for `transformers` and llama.cpp. `end_text` is the text of a declared end token."""
    values = {
        **{f"{role}_prefix": prefix for role, prefix in style.prefixes.items() if role != "assistant"},
        "answer_label": style.label("assistant"),
        "answer_space": style.after_label("assistant"),
        "suffix": style.suffix,
        "separator": style.separator,
        "last_separator": "" if add_end_token else style.separator,
        "cleans_prompts": style.cleans_prompts,
        # What `str.strip` removes beyond ASCII, such as the ideographic space that indents Chinese text.
        "other_spaces": [chr(code) for code in range(0x80, 0x3001) if chr(code).isspace()],
        "around_tools": style.around_tools,
        "around_call": style.around_call,
        "before_first_call": style.before_first_call,
        "unwraps_tools": style.unwraps_tools,
        "tool_list": style.tool_list,
        "separators": style.json_separators,
        "end_text": end_text,
    }
    lines = [f"{{%- set {name} = {as_json(value)} -%}}\n" for name, value in values.items()]
    return "".join(lines) + Path(__file__).with_name("chat.jinja").read_text("utf-8")


class ReplyEndCounter:
    def __init__(self, style: ChatStyle, tokenizer: Tokenizer, counts: Counter[str]) -> None:
        self._style, self._tokenizer, self._counts = style, tokenizer, counts

    def add(self, document: Spans, tokens: np.ndarray, mask: np.ndarray) -> None:
        counts, replies, (stop, token) = self._counts, document.replies, self._stop
        # A chat model also learns its paragraphs from answers in other formats.
        answers = [text for text, _, _ in replies] or [span.text.strip() for span in document.spans if span.train]
        if holding := sum(self._style.turn_ending in answer for answer in answers):
            counts[_HOLDING] += holding
        if is_within := token is not None and any(stop in answer for answer in answers):
            counts[_OTHER_TOKENS] += 1
        if not replies:
            return
        counts.update(_BEFORE + role for _, _, role in replies if role)
        if separated := sum(is_separated for _, is_separated, _ in replies):
            counts[_SEPARATED] += separated
        expected = len(replies) if stop == self._style.suffix else separated
        if token is not None and expected and not is_within:
            # The text before can take a part of the stop into its own last token, as the Chinese full stop does.
            is_whole = np.count_nonzero(tokens[mask] == token) == expected
            counts[f"{_TOKEN}{token}" if is_whole else _OTHER_TOKENS] += 1

    @cached_property
    def _stop(self) -> tuple[str, int | None]:
        """The suffix or the whole turn ending, with its token, if one of them is a single token."""
        texts = filter(None, (self._style.suffix, self._style.turn_ending))
        encoded = ((text, self._tokenizer.encode(text)) for text in texts)
        return next(((text, tokens[0]) for text, tokens in encoded if len(tokens) == 1), ("", None))


def reply_ends(counts: Counter[str]) -> tuple[bool, int | None, list[Role]]:
    """Return a `Template`'s separator_ends_reply, reply_end_token and next_roles."""
    tokens = [int(key.removeprefix(_TOKEN)) for key in counts if key.startswith(_TOKEN)]
    token = tokens[0] if len(tokens) == 1 and not counts[_OTHER_TOKENS] else None
    roles: list[Role] = ["user", "tool", "system", "assistant"]
    return counts[_SEPARATED] > 0 and not counts[_HOLDING], token, [role for role in roles if counts[_BEFORE + role]]
