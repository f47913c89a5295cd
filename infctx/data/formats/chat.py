"""Read lists of messages, in any of the usual spellings, as typed turns."""

import json
from collections.abc import Sequence
from difflib import get_close_matches

from infctx.config.data_format import ChatOptions
from infctx.data.formats.cells import Cells, by_plain_name, is_empty, is_filled, parsed, plain
from infctx.data.formats.content import (
    TOOL_COLUMNS,
    Content,
    calls_in_text,
    is_part_type,
    read_calls,
    read_tools,
    text_of,
)
from infctx.data.formats.flags import FLAGS, MASK_LISTS, as_flag, is_trained, mask_meaning, masked, with_row_masks
from infctx.data.formats.types import Conversation, Json, Part, Role, Turn
from infctx.errors import UserError, did_you_mean

USUAL_COLUMNS = ("messages", "conversations", "conversation")
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "systeminstruction", "system_instruction")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

SPEAKERS_BY_ROLE: dict[Role, tuple[str, ...]] = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bing", "bard", "function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython"),
}
_SPEAKER_FIELDS = ("role", "from", "speaker", "author", "sender")
_CONTENT_FIELDS = ("content", "value", "parts", "text", "message", "refusal")
_CALL_FIELDS = ("tool_calls", "function_call", "function_calls")
_CALLERS = ("function_call", "tool_call")
_ROW_FIELDS = frozenset((*SYSTEM_COLUMNS, *TOOL_COLUMNS, *MASK_LISTS))
_BODY_FIELDS = frozenset((*_CONTENT_FIELDS, *_CALL_FIELDS, *REASONING_FIELDS, *TOOL_COLUMNS))
# An item without a speaker may hold a question and its answer.
_EXCHANGES = (
    ("input", "output"),
    ("human", "assistant"),
    ("user", "assistant"),
    ("user", "bot"),
    ("question", "answer"),
    ("query", "response"),
    ("prompt", "response"),
    ("instruction", "output"),
)


def holds_turns(cell: object) -> bool:
    """Return whether a cell is one message or a list of them, as objects or as JSON text."""
    cell = parsed(cell)
    first = cell[0] if isinstance(cell, list) and cell else cell
    if not isinstance(first, dict):
        return False
    names = set(map(plain, first))
    return "parts" in names or not (names.isdisjoint(_SPEAKER_FIELDS) or names.isdisjoint(_BODY_FIELDS))


def is_pairs(cell: object) -> bool:
    """Return whether a cell is a history in Alpaca's form: [[question, answer], ...]."""
    return isinstance(cell, list) and all(
        isinstance(pair, list) and len(pair) == 2 and all(isinstance(text, str) for text in pair) for pair in cell
    )


def text_turn(role: Role, text: str, reasoning: str = "") -> Turn:
    return Turn(role, (Part(text),), role == "assistant" and not is_empty(text), reasoning)


class ChatReader:
    def __init__(self, options: ChatOptions) -> None:
        self._role_map = options.chat_role_map or {}
        self._roles = {speaker: role for role, speakers in SPEAKERS_BY_ROLE.items() for speaker in speakers}
        named = by_plain_name("chat_role_map", self._role_map)
        self._roles |= {speaker: self._roles[role] for speaker, role in named.items()}

    def read(self, cells: Cells, column: str) -> Conversation:
        """Read a column of messages as they stand, with the tools that they list."""
        cell = cells.get(column)
        if isinstance(cell, list) and (turns := self._plain_turns(cells, column, cell)):
            return Conversation(turns)
        if is_pairs(pairs := cell if isinstance(cell, str) and cell.startswith("[{") else parsed(cell)):
            cells.read.add(column)
            roles: tuple[Role, Role] = ("user", "assistant")
            texts = (each for pair in pairs for each in zip(roles, pair, strict=True))
            return Conversation(tuple(text_turn(role, cells.checked(column, str(text))) for role, text in texts))
        messages, tools = cells.objects(column, "turn"), list[Json]()
        groups = [self._turns(message, messages, tools) for message in messages]
        if any("mask" in message.names for message in messages):
            groups = _with_bare_masks(messages, groups)
        return Conversation(tuple([turn for group in groups for turn in group]), tuple(tools))

    def _plain_turns(self, cells: Cells, column: str, items: list[object]) -> tuple[Turn, ...]:
        """Read the usual chat, with only a speaker and a text in each turn, three times as fast. Else return ()."""
        turns = []
        for item in items:
            if not isinstance(item, dict) or len(item) != 2:
                return ()
            speaker = item.get("role") or item.get("from")
            text = item.get("content") or item.get("value")
            if type(text) is not str or type(speaker) is not str or speaker in _CALLERS:
                return ()
            if (role := self._roles.get(speaker)) is None:
                return ()
            turns.append(Turn(role, (Part(cells.checked(column, text)),), role == "assistant" and not text.isspace()))
        cells.read.add(column)
        return tuple(turns)

    def _turns(self, message: Cells, chat: list[Cells], tools: list[Json]) -> list[Turn]:
        field = message.first(_SPEAKER_FIELDS)
        if field is None and "parts" not in message.names:
            return _without_speaker(message)
        speaker = plain(message.text(field)) if field else "user"  # Gemini's default.
        role = self._roles.get(speaker)
        if role is None:
            raise self._unknown_speaker(message, speaker, chat)
        if _BODY_FIELDS.isdisjoint(message.names) and _hides_its_text(message):
            raise _not_a_turn(message)
        body, content = message.first(_CONTENT_FIELDS) or "content", Content()
        if role == "tool" and body != "parts":
            content.add_result(message, body)
        elif speaker in _CALLERS and isinstance(message.get(body), dict):
            content.calls += read_calls(message, body)
        else:
            content.add_field(message, body)
        if speaker in _CALLERS and (found := calls_in_text(content.text)):
            content = Content(reasoning=[found[0]] if found[0] else [], calls=found[1])
        if not message.read.issuperset(message.names):
            _add_other_fields(content, message, role)
        tools += content.tools
        return _as_turns(content, message, role)

    def _unknown_speaker(self, message: Cells, speaker: str, chat: list[Cells]) -> UserError:
        """Guess the roles of all of the chat's unknown speakers, so that one line of config covers them."""
        guesses: dict[str, str] = {}
        last = "assistant"
        for each in chat:
            name = plain(each.text(each.first(_SPEAKER_FIELDS) or "role"))
            if name and name not in self._roles and name not in guesses:
                near = get_close_matches(name, self._roles, n=1, cutoff=0.8)
                guesses[name] = self._roles[near[0]] if near else "assistant" if last in ("user", "tool") else "user"
            last = self._roles.get(name) or guesses.get(name, last)
        return message.error(
            f"the speaker {speaker!r} is not known.{did_you_mean(speaker, self._roles)}\n"
            "Say whether it is system, user, assistant or tool. If this guess is right, add it under data:\n"
            f"  chat_role_map: {json.dumps(self._role_map | guesses, ensure_ascii=False)}"
        )


def conversation(cells: Cells, *pieces: Conversation) -> Conversation:
    """Join a row's turns, and add what the row keeps in columns of its own: masks, the system text and tools."""
    turns = [turn for piece in pieces for turn in piece.turns]
    tools = [tool for piece in pieces for tool in piece.tools]
    if not _ROW_FIELDS.isdisjoint(cells.names):
        turns = _with_system(with_row_masks(turns, cells), cells)
        if column := cells.first(TOOL_COLUMNS):
            cell = cells.get(column)
            if not (isinstance(cell, str) and turns and turns[0].role == "system" and cell in turns[0].text):
                tools += [tool for tool in read_tools(cells, column) if tool not in tools]
    if tools and turns and turns[0].role == "system" and is_empty(turns[0].text):
        del turns[0]  # It was there only to list the tools.
    return Conversation(tuple(_with_calls_merged(turns)), tuple(tools))


def _add_other_fields(content: Content, message: Cells, role: Role) -> None:
    if name := message.first(TOOL_COLUMNS):
        content.tools += read_tools(message, name)
    if role != "assistant":
        return
    if name := message.first(REASONING_FIELDS):
        reasoning = message.text(name)
        if reasoning not in content.reasoning and f"{reasoning.strip()}</think>" not in content.text:
            content.reasoning.append(reasoning)
    for name in _CALL_FIELDS:
        if is_filled(message.get(name)):
            content.calls += [call for call in read_calls(message, name) if call not in content.calls]


def _as_turns(content: Content, message: Cells, role: Role) -> list[Turn]:
    """Convert a message to turns. Tool results inside a user's message, as Anthropic has them, get their own."""
    results = [Turn("tool", (Part(text),)) for text in content.results]
    parts = tuple(content.parts) or (Part(""),)
    if role != "assistant":
        if content.calls or content.reasoning:
            raise message.error(
                f"a {role} turn holds a tool call or reasoning, which only the assistant's turns can. Correct the "
                "speaker, or convert the rows with data.row_function."
            )
        is_trained(message, strict=False)  # These turns are never trained, so their flags are met.
        return results if results and is_empty(content.text) else [*results, Turn(role, (Part(content.text),))]
    has_text = any(part.train and not is_empty(part.text) for part in parts)
    if results or (content.has_masked_call and has_text):
        problem = "a tool's result" if results else "an untrained call or reasoning beside trained text"
        raise message.error(f"the answer holds {problem}. Split it into several turns with data.row_function.")
    has_answer = has_text or bool(content.reasoning or content.calls)
    train = is_trained(message) and has_answer and not content.has_masked_call
    return [Turn(role, parts, train, "\n".join(content.reasoning), tuple(content.calls))]


def _without_speaker(message: Cells) -> list[Turn]:
    if is_part_type(message.get("type")):  # OpenAI's Responses API lists calls and results beside the messages.
        content = Content()
        content.add_part(message)
        if content.results or not content.parts:
            return _as_turns(content, message, "tool" if content.results else "assistant")
    for question, answer in _EXCHANGES:
        if question in message.names and answer in message.names:
            system = [text_turn("system", message.text("system"))] if message.first(("system",)) else []
            reply = text_turn("assistant", message.text(answer))
            return [*system, text_turn("user", message.text(question)), reply if is_trained(message) else masked(reply)]
    raise _not_a_turn(message)


def _hides_its_text(message: Cells) -> bool:
    """Return whether a message without content may have its text under an unknown name."""
    others = message.names.keys() - {*_SPEAKER_FIELDS, *FLAGS, "name", "id", "tool_call_id"}
    return bool(others) and _BODY_FIELDS.isdisjoint(map(plain, message.values))


def _not_a_turn(message: Cells) -> UserError:
    filled = [name for name, value in message.values.items() if is_filled(value)]
    return message.error(
        f"the filled fields are {filled}, but a chat's turn needs role and content, or from and value.\n"
        "Convert the rows with data.row_function, or describe their layout with data.conversation_format."
    )


def _with_bare_masks(messages: list[Cells], groups: list[list[Turn]]) -> list[list[Turn]]:
    flags = [as_flag(message.get("mask")) for message in messages]
    trains_when = mask_meaning([(group[-1].role, flag) for group, flag in zip(groups, flags, strict=True)])
    if trains_when is None:
        return groups
    result = []
    for message, flag, group in zip(messages, flags, groups, strict=True):
        if flag is not None:
            message.read.add("mask")
        result.append(group if flag in (None, trains_when) else [*map(masked, group)])
    return result


def system_text(cells: Cells) -> str:
    """Read the row's system column, which holds text, text parts or one message."""
    column = cells.first(SYSTEM_COLUMNS)
    if column is None:
        return ""
    if isinstance(cell := cells.get(column), dict) and holds_turns(cell):
        (message,) = cells.objects(column, "turn")
        message.read.update(_SPEAKER_FIELDS)
        return text_of(message, message.first(_CONTENT_FIELDS) or "content")
    return text_of(cells, column)


def _with_system(turns: list[Turn], cells: Cells) -> list[Turn]:
    text = system_text(cells)
    if not text:
        return turns
    if not turns or turns[0].role != "system":
        return [text_turn("system", text), *turns]
    if text.strip() in turns[0].text:
        return turns
    return [text_turn("system", "\n".join(filter(None, (text, turns[0].text)))), *turns[1:]]


def _with_calls_merged(turns: Sequence[Turn]) -> list[Turn]:
    """Merge the messages of one answer. Some layouts give each call, or the reasoning, its own message."""
    merged: list[Turn] = []
    for turn in turns:
        if merged and turn.role == merged[-1].role == "assistant":
            last = merged[-1]
            if not (last.text or last.calls or last.reasoning) and turn.calls:
                merged[-1] = turn
                continue
            if last.train == turn.train and not turn.reasoning:
                if turn.calls and not turn.text:
                    merged[-1] = last._replace(calls=last.calls + turn.calls)
                    continue
                if last.reasoning and not (last.text or last.calls):
                    merged[-1] = turn._replace(reasoning=last.reasoning)
                    continue
        merged.append(turn)
    return merged
