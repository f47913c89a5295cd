"""OpenAI and ShareGPT chats, read as typed turns."""

import json

from infctx.data.formats.cells import Cells, by_plain_name, is_empty, plain
from infctx.data.formats.rendering import ChatRenderer
from infctx.data.formats.spans import Dropped, Spans
from infctx.data.formats.turns import Conversation, Json, Part, Role, ToolCall, Turn
from infctx.data.readers import AS_TYPED
from infctx.errors import did_you_mean
from infctx.options.data_format import ChatOptions

USUAL_COLUMNS = ("messages", "conversations", "conversation")

SPEAKERS_BY_ROLE: dict[Role, tuple[str, ...]] = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bing", "bard", "function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython"),
}
_TEXT_PARTS = ("", "text", "input_text", "output_text")


class Chat:
    def __init__(self, options: ChatOptions) -> None:
        self.columns = (plain(options.chat_key),) if options.chat_key else USUAL_COLUMNS
        self._roles = {speaker: role for role, speakers in SPEAKERS_BY_ROLE.items() for speaker in speakers}
        self._roles |= by_plain_name("chat_role_map", options.chat_role_map)
        self._renderer = ChatRenderer(options)

    def spans(self, cells: Cells, add_end_token: bool) -> Spans | Dropped | None:
        """None if the row has no chat."""
        column = cells.first(self.columns)
        if column is None:
            return None
        if self.columns is USUAL_COLUMNS and isinstance(cell := cells.get(column), str) and cell.lstrip()[0] != "[":
            return None  # A column that merely shares the name, such as a count of messages.
        conversation = _with_instructions([self._turn(turn) for turn in cells.objects(column, "turn")], cells)
        if not any(turn.train for turn in conversation.turns):
            return Dropped("chats with no assistant turn to train")
        return self._renderer.spans(conversation, add_end_token)

    def _turn(self, turn: Cells) -> Turn:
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
            return Turn(role, (Part(text),))
        column = turn.first(("reasoning_content", "reasoning", "thinking"))
        reasoning, calls = turn.text(column) if column else "", _calls(turn)
        is_trained = bool(reasoning or calls or not is_empty(text)) and _is_trained(turn)
        return Turn(role, (Part(text),), is_trained, reasoning, calls)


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


def _calls(turn: Cells) -> tuple[ToolCall, ...]:
    calls = [call.get("function") or call.values for call in turn.objects("tool_calls", "tool call")]
    if turn.first(("function_call",)):
        calls.append(turn.get("function_call"))
    for call in calls:
        if not isinstance(call, dict) or not call.get("name"):
            raise turn.error(f"a tool call needs a name and arguments, but one is {str(call)[:60]!r}.")
        turn.checked(turn.first(("tool_calls", "function_call")) or "", json.dumps(call, ensure_ascii=False))
    return tuple(ToolCall(call["name"], _parsed(call.get("arguments") or {})) for call in calls)


def _with_instructions(turns: list[Turn], cells: Cells) -> Conversation:
    """Some files keep the system text and the tools' descriptions in columns of their own."""
    system = cells.first(("system", "system_prompt"))
    texts = [cells.text(system)] if system else []
    has_system_turn = bool(turns) and turns[0].role == "system"
    if has_system_turn and texts != [turns[0].text]:
        texts.append(turns[0].text)
    if texts:
        turns = [Turn("system", (Part("\n".join(texts)),)), *turns[has_system_turn:]]
    tools = _parsed(cells.get(column)) if (column := cells.first(("tools", "functions"))) else []
    return Conversation(tuple(turns), tuple(tools) if isinstance(tools, list) else (tools,))


def _parsed(value: Json) -> Json:
    try:
        return json.loads(value, **AS_TYPED) if isinstance(value, str) else value
    except ValueError:
        return value
