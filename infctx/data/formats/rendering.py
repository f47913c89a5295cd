"""A conversation in the chat template, as spans that are trained or masked."""

import json
import re

from infctx.data.formats.spans import Span, Spans, unescape
from infctx.data.formats.turns import Conversation, Json, Part, Turn
from infctx.data.readers import Number
from infctx.options.data_format import CHAT_ROLES, ChatOptions

_BLANK_LINES = re.compile(r"\n{2,}")


class ChatRenderer:
    def __init__(self, options: ChatOptions) -> None:
        self._prefixes = {role: unescape(getattr(options, f"chat_{role}_prefix")) for role in CHAT_ROLES}
        self._suffix, self._separator = unescape(options.chat_suffix), unescape(options.chat_separator)
        self._clean = options.chat_clean_prompts

    def spans(self, conversation: Conversation, add_end_token: bool) -> Spans:
        turns, spans = _with_tools(conversation), []
        for number, turn in enumerate(turns, start=1):
            # Without an end token, the separator is all that can teach the model to stop.
            closing = self._suffix + (self._separator if number < len(turns) or not add_end_token else "")
            prefix = self._prefixes[turn.role]
            if turn.role != "assistant":
                spans.append(Span(prefix + self._cleaned(turn.text) + closing, False, joined=True))
                continue
            label = prefix.removesuffix(" ")
            # A run of newlines that ends a prompt can encode differently from one that has text after it.
            ends_in_run = len(label) - len(label.rstrip()) > 1
            answer = prefix[len(label) :] + _answer(turn) + closing
            spans += [Span(label, False, joined=True), Span(answer, turn.train, joined=not ends_in_run)]
        return Spans(spans, train_end=turns[-1].train)

    def _cleaned(self, text: str) -> str:
        return _BLANK_LINES.sub("\n", text.replace("\r\n", "\n")).strip() if self._clean else text


def _answer(turn: Turn) -> str:
    text = f"<think>{turn.reasoning}</think>\n{turn.text}" if turn.reasoning else turn.text
    calls = [f"<tool_call>\n{_json({'name': name, 'arguments': value})}\n</tool_call>" for name, value in turn.calls]
    return "\n".join(filter(None, [text, *calls]))


def _with_tools(conversation: Conversation) -> tuple[Turn, ...]:
    turns, tools = conversation
    if not tools:
        return turns
    has_system = turns[0].role == "system"
    texts = [*(turn.text for turn in turns[:has_system]), f"Tools:\n{_json(list(tools))}"]
    return Turn("system", (Part("\n".join(texts)),)), *turns[has_system:]


def _json(value: Json) -> str:
    """Cells hold numbers as the text that was typed, so those go back without quotes."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k, ensure_ascii=False)}: {_json(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_json, value)) + "]"
    if isinstance(value, Number):
        return value
    return json.dumps(value, ensure_ascii=False)
