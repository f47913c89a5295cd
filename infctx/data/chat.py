"""OpenAI and ShareGPT chats in a chat template, trained on the assistant's turns alone."""

import json
import re
from typing import Any, NamedTuple

from infctx.data.cells import Cells, by_plain_name, is_empty, plain
from infctx.data.readers import Number
from infctx.data.spans import Dropped, Span, Spans, unescape
from infctx.errors import did_you_mean
from infctx.options.data_format import CHAT_ROLES, ChatOptions

USUAL_COLUMNS = ("messages", "conversations", "conversation")

SPEAKERS_BY_ROLE = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bing", "bard", "function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython"),
}
_TEXT_PARTS = ("", "text", "input_text", "output_text")
_BLANK_LINES = re.compile(r"\n{2,}")


class _Turn(NamedTuple):
    role: str
    text: str
    train: bool = False


class Chat:
    def __init__(self, options: ChatOptions) -> None:
        self.columns = (plain(options.chat_key),) if options.chat_key else USUAL_COLUMNS
        self._roles = {speaker: role for role, speakers in SPEAKERS_BY_ROLE.items() for speaker in speakers}
        self._roles |= by_plain_name("chat_role_map", options.chat_role_map)
        self._prefixes = {role: unescape(getattr(options, f"chat_{role}_prefix")) for role in CHAT_ROLES}
        self._suffix, self._separator = unescape(options.chat_suffix), unescape(options.chat_separator)
        self._clean = options.chat_clean_prompts

    def spans(self, cells: Cells, add_end_token: bool) -> Spans | Dropped | None:
        """None if the row has no chat."""
        column = cells.first(self.columns)
        if column is None:
            return None
        if self.columns is USUAL_COLUMNS and isinstance(cell := cells.get(column), str) and cell.lstrip()[0] != "[":
            return None  # A column that merely shares the name, such as a count of messages.
        turns = _with_instructions([self._turn(turn) for turn in cells.objects(column, "turn")], cells)
        if not any(turn.train for turn in turns):
            return Dropped("chats with no assistant turn to train")
        spans = []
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
            answer = prefix[len(label) :] + turn.text + closing
            spans += [Span(label, False, joined=True), Span(answer, turn.train, joined=not ends_in_run)]
        return Spans(spans, train_end=turns[-1].train)

    def _cleaned(self, text: str) -> str:
        return _BLANK_LINES.sub("\n", text.replace("\r\n", "\n")).strip() if self._clean else text

    def _turn(self, turn: Cells) -> _Turn:
        speaker = turn.text("role") or turn.text("from")
        if not speaker or {"content", "value", "tool_calls", "function_call"}.isdisjoint(turn.names):
            raise turn.error(
                f"the fields are {list(turn.values)}, but a chat's turn needs role and content, or from and value.\n"
                "For another layout, set data.conversation_format to iopairs or sender, with the conversation_* keys."
            )
        role = self._roles.get(plain(speaker))
        if role is None:
            raise turn.error(
                f"the speaker {speaker!r} is not known.{did_you_mean(plain(speaker), self._roles)}\n"
                f"Say whether it is system, user, assistant or tool, as in data.chat_role_map: {{{speaker}: user}}."
            )
        text = _content(turn, turn.first(("content", "value")) or "content")
        if role != "assistant":
            return _Turn(role, text)
        if reasoning := turn.first(("reasoning_content", "reasoning", "thinking")):
            text = f"<think>{turn.text(reasoning)}</think>\n{text}"
        text = "\n".join(filter(None, [text, *_calls(turn)]))
        return _Turn(role, text, not is_empty(text) and _is_trained(turn))


def _content(turn: Cells, name: str) -> str:
    content = turn.get(name)
    if not isinstance(content, list):
        return turn.text(name)
    if all(isinstance(part, str) for part in content):
        return turn.checked(name, "\n".join(content))
    texts = []
    for part in turn.objects(name, "part"):
        if plain(part.text("type")) not in _TEXT_PARTS or "text" not in part.names:
            kind = part.text("type") or list(part.values)
            raise part.error(f"there is {kind!r}, but only text can be trained. Remove that part or the row.")
        texts.append(part.text("text"))
    return "\n".join(texts)


def _is_trained(turn: Cells) -> bool:
    """OpenAI's files give the weight 0 to an answer that is context only; other tools write train or loss."""
    for name in ("weight", "train", "loss"):
        flag = plain(turn.text(name))
        if flag in ("0", "0.0", "false"):
            return False
        if flag not in ("", "1", "1.0", "true"):
            raise turn.error(f"the {name} is {flag!r}, but must be 1 or true for a trained turn, or else 0 or false.")
    return True


def _calls(turn: Cells) -> list[str]:
    calls = [call.get("function") or call.values for call in turn.objects("tool_calls", "tool call")]
    if turn.first(("function_call",)):
        calls.append(turn.get("function_call"))
    texts = []
    for call in calls:
        if not isinstance(call, dict) or not call.get("name"):
            raise turn.error(f"a tool call needs a name and arguments, but one is {str(call)[:60]!r}.")
        arguments = call.get("arguments") or {}
        if not isinstance(arguments, str):
            arguments = _json(arguments)
        text = f'<tool_call>\n{{"name": {_json(call["name"])}, "arguments": {arguments}}}\n</tool_call>'
        texts.append(turn.checked(turn.first(("tool_calls", "function_call")) or "", text))
    return texts


def _with_instructions(turns: list[_Turn], cells: Cells) -> list[_Turn]:
    """Some files keep the system text and the tools' descriptions in columns of their own."""
    system = cells.first(("system", "system_prompt"))
    texts = [cells.text(system)] if system else []
    has_system_turn = bool(turns) and turns[0].role == "system"
    if has_system_turn and texts != [turns[0].text]:
        texts.append(turns[0].text)
    if (tools := cells.first(("tools", "functions"))) and (described := cells.get(tools)) != "[]":
        texts.append("Tools:\n" + cells.checked(tools, described if isinstance(described, str) else _json(described)))
    if not texts:
        return turns
    return [_Turn("system", "\n".join(texts)), *turns[has_system_turn:]]


def _json(value: Any) -> str:
    """Cells hold numbers as the text that was typed, so those go back without quotes."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k, ensure_ascii=False)}: {_json(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_json, value)) + "]"
    if isinstance(value, Number):
        return value
    return json.dumps(value, ensure_ascii=False)
