"""Read lists of messages, in any of the usual spellings, as typed turns."""

from difflib import get_close_matches
from itertools import cycle

from infctx.config.data_format import ChatOptions
from infctx.data.formats.cells import (
    FLAGS,
    MASK_LISTS,
    SPEAKER_FIELDS,
    TRAINS_WHEN,
    TURN_IDS,
    Cells,
    adding,
    as_flag,
    by_plain_name,
    is_empty,
    is_filled,
    is_trained,
    parsed,
)
from infctx.data.formats.content import PART_KINDS, Content, calls_in_text, read_calls, read_tools, text_of
from infctx.data.formats.types import Conversation, Json, Role, Span, Turn
from infctx.data.sources.row import plain
from infctx.errors import UserError, did_you_mean

USUAL_COLUMNS = ("messages", "conversations", "conversation")
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "systeminstruction", "system_instruction")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

_CALLERS = ("function_call", "tool_call")
SPEAKERS_BY_ROLE: dict[Role, tuple[str, ...]] = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bing", "bard", *_CALLERS),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython"),
}
ROLES = {speaker: role for role, speakers in SPEAKERS_BY_ROLE.items() for speaker in speakers}

_CONTENT_FIELDS = ("content", "value", "parts", "text", "message", "refusal")
_CALL_FIELDS = ("tool_calls", "function_call", "function_calls")
_TOOL_FIELDS = ("tools", "functions", "toolconfig")
_ROW_FIELDS = frozenset((*SYSTEM_COLUMNS, *_TOOL_FIELDS, *MASK_LISTS))
_BODY_FIELDS = frozenset((*_CONTENT_FIELDS, *_CALL_FIELDS, *REASONING_FIELDS, *_TOOL_FIELDS))
_TEXTLESS_FIELDS = frozenset((*SPEAKER_FIELDS, *TURN_IDS, *FLAGS))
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
    return "parts" in names or not (names.isdisjoint(SPEAKER_FIELDS) or names.isdisjoint(_BODY_FIELDS))


def is_pairs(cell: object) -> bool:
    """Return whether a cell is a history in Alpaca's form: [[question, answer], ...]."""
    return isinstance(cell, list) and all(
        isinstance(pair, list) and len(pair) == 2 and all(isinstance(text, str) for text in pair) for pair in cell
    )


def pair_texts(cells: Cells, name: str) -> list[str]:
    return [cells.checked(name, str(text)) for pair in parsed(cells.take(name)) for text in pair]


class ChatReader:
    def __init__(self, options: ChatOptions) -> None:
        self._role_map = options.chat_role_map or {}
        named = by_plain_name("chat_role_map", self._role_map)
        self._roles = ROLES | {speaker: ROLES[role] for speaker, role in named.items()}

    def read(self, cells: Cells, column: str) -> Conversation:
        """Read a column of messages as they stand, with the tools that they list."""
        cell = cells.get(column)
        if isinstance(cell, list) and (turns := self._plain_turns(cells, column, cell)):
            return Conversation(turns)
        if is_pairs(cell if isinstance(cell, str) and cell.startswith("[{") else parsed(cell)):
            roles: list[Role] = ["user", "assistant"]
            return Conversation(tuple(map(Turn.of, cycle(roles), pair_texts(cells, column))))
        messages, tools = cells.objects(column, "turn"), list[Json]()
        groups = [self._turns(message, messages, tools) for message in messages]
        if any("mask" in message.names for message in messages):
            _apply_bare_masks(messages, groups)
        return Conversation(tuple([turn for group in groups for turn in group]), tuple(tools))

    def _plain_turns(self, cells: Cells, column: str, items: list[object]) -> tuple[Turn, ...]:
        """Read the usual chat, with only a speaker and a text in each turn, three times as fast. Else return ()."""
        turns = []
        for item in items:
            if not isinstance(item, dict) or len(item) != 2:
                return ()
            speaker, text = item.get("role") or item.get("from"), item.get("content") or item.get("value")
            if type(text) is not str or type(speaker) is not str or speaker in _CALLERS or speaker not in self._roles:
                return ()
            role = self._roles[speaker]
            turns.append(Turn(role, (Span(cells.checked(column, text)),), role == "assistant" and not text.isspace()))
        cells.read.add(column)
        return tuple(turns)

    def _turns(self, message: Cells, chat: list[Cells], tools: list[Json]) -> list[Turn]:
        field = message.first(SPEAKER_FIELDS)
        if field is None and "parts" not in message.names:
            return _without_speaker(message)
        speaker = plain(message.text(field)) if field else "user"  # Gemini's default.
        if (role := self._roles.get(speaker)) is None:
            raise self._unknown_speaker(message, speaker, chat)
        if _BODY_FIELDS.isdisjoint(map(plain, message.values)) and not _TEXTLESS_FIELDS.issuperset(message.names):
            raise _not_a_turn(message)  # Its text may be under an unknown name.
        body, content = message.first(_CONTENT_FIELDS) or "content", Content()
        if role == "tool" and body != "parts":
            content.add_result(message, body)
        elif speaker in _CALLERS and isinstance(message.get(body), dict):
            content.calls += read_calls(message, body)
        else:
            content.add_field(message, body)
        if speaker in _CALLERS:
            content = calls_in_text(content.text) or content
        if not message.read.issuperset(message.names):
            _add_other_fields(content, message, role)
        tools += content.tools
        return _as_turns(content, message, role)

    def _unknown_speaker(self, message: Cells, speaker: str, chat: list[Cells]) -> UserError:
        """Guess the roles of all of the chat's unknown speakers, so that one line of config covers them."""
        guesses: dict[str, str] = {}
        last = "assistant"
        for each in chat:
            name = plain(each.text(each.first(SPEAKER_FIELDS) or "role"))
            if name and name not in self._roles and name not in guesses:
                near = get_close_matches(name, self._roles, n=1, cutoff=0.8)
                in_turn = "assistant" if last in ("user", "tool") else "user"
                guesses[name] = self._roles[near[0]] if near else in_turn
            last = self._roles.get(name) or guesses.get(name, last)
        return message.error(
            f"the speaker {speaker!r} is not known.{did_you_mean(speaker, self._roles)}\nSay whether it is system, "
            f"user, assistant or tool. If this guess is right, {adding(chat_role_map=self._role_map | guesses)}"
        )


def _add_other_fields(content: Content, message: Cells, role: Role) -> None:
    if name := message.first(_TOOL_FIELDS):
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
    if role != "assistant":
        if content.calls or content.reasoning:
            raise message.unreadable(f"a {role} turn holds a call or reasoning, which only the assistant's turns can")
        is_trained(message, strict=False)  # These turns are never trained, so their flags are met.
        results = [Turn.of("tool", text) for text in content.results]
        return results if results and is_empty(content.text) else [*results, Turn.of(role, content.text)]
    has_text = any(part.train and not is_empty(part.text) for part in content.parts)
    if content.results or (content.has_masked_call and has_text):
        problem = "a tool's result" if content.results else "an untrained call or reasoning beside trained text"
        raise message.error(f"the answer holds {problem}. Split it into several turns with data.row_function.")
    has_answer = has_text or bool(content.reasoning or content.calls)
    train = is_trained(message) and has_answer and not content.has_masked_call
    return [Turn(role, tuple(content.parts) or (Span(""),), train, "\n".join(content.reasoning), tuple(content.calls))]


def _without_speaker(message: Cells) -> list[Turn]:
    if plain(message.get("type") or "") in PART_KINDS:  # OpenAI's Responses API lists calls and results as items.
        content = Content()
        content.add_part(message)
        if content.results or not content.parts:
            return _as_turns(content, message, "tool" if content.results else "assistant")
    for question, answer in _EXCHANGES:
        if question in message.names and answer in message.names:
            system = [Turn.of("system", message.text("system"))] if message.first(("system",)) else []
            reply = Turn.of("assistant", message.text(answer))
            return [*system, Turn.of("user", message.text(question)), reply if is_trained(message) else reply.masked()]
    raise _not_a_turn(message)


def _not_a_turn(message: Cells) -> UserError:
    filled = [name for name, value in message.values.items() if is_filled(value)]
    return message.error(
        f"the filled fields are {filled}, but a chat's turn needs role and content, or from and value.\n"
        "Convert the rows with data.row_function, or describe their layout with data.conversation_format."
    )


def _mask_meaning(flags: list[tuple[Turn, bool | None]]) -> bool | None:
    """Return the value of a bare `mask` that trains a turn, or None if the turns' roles do not show it.

    Tools disagree on whether true keeps a turn or hides it. The value that the user's turns have is the untrained one.
    """
    asked, answered = ({flag for turn, flag in flags if turn.role == role} for role in ("user", "assistant"))
    return next((value for value in (True, False) if asked == {not value} and value in answered), None)


def _apply_bare_masks(messages: list[Cells], groups: list[list[Turn]]) -> None:
    flags = [as_flag(message.get("mask")) for message in messages]
    trains_when = _mask_meaning([(group[-1], flag) for group, flag in zip(groups, flags, strict=True)])
    for message, flag, group in zip(messages, flags, groups, strict=True):
        if None not in (flag, trains_when):
            message.read.add("mask")
            group[:] = group if flag == trains_when else map(Turn.masked, group)


def conversation(cells: Cells, *pieces: Conversation) -> Conversation:
    """Join a row's turns, and add what the row keeps in columns of its own: masks, the system text and tools."""
    turns = [turn for piece in pieces for turn in piece.turns]
    tools = [tool for piece in pieces for tool in piece.tools]
    if not _ROW_FIELDS.isdisjoint(cells.names):
        for name in filter(MASK_LISTS.__contains__, cells.names):
            _apply_mask_list(turns, cells, name)
        system = turns.pop(0).text if turns and turns[0].role == "system" else None
        if (text := system_text(cells)) and (system is None or text.strip() not in system):
            system = f"{text}\n{system}" if system else text
        if system is not None:
            turns.insert(0, Turn.of("system", system))
        column = cells.first(_TOOL_FIELDS)
        if column and not (system and isinstance(cell := cells.get(column), str) and cell in system):
            tools += [tool for tool in read_tools(cells, column) if tool not in tools]
    if tools and turns and turns[0].role == "system" and is_empty(turns[0].text):
        del turns[0]  # It was there only to list the tools.
    return Conversation(_with_calls_merged(turns), tuple(tools))


def _apply_mask_list(turns: list[Turn], cells: Cells, name: str) -> None:
    """Apply a list that has a flag for each turn, or for each answer. Any other cell stays unread."""
    if not isinstance(values := parsed(cells.get(name)), list):
        return
    flags = [as_flag(value, numbers=name not in ("label", "labels")) for value in values]
    places = [index for index, turn in enumerate(turns) if len(flags) == len(turns) or turn.role == "assistant"]
    if None in flags or len(flags) != len(places):
        return
    by_turn = dict(zip(places, flags, strict=True))
    trains_when = TRAINS_WHEN.get(name, _mask_meaning([(turns[index], flag) for index, flag in by_turn.items()]))
    if trains_when is not None:
        cells.read.add(name)
        turns[:] = [turn if by_turn.get(index) == trains_when else turn.masked() for index, turn in enumerate(turns)]


def system_text(cells: Cells) -> str:
    """Read the row's system column, which holds text, text parts or one message."""
    column = cells.first(SYSTEM_COLUMNS)
    if column and isinstance(cell := cells.get(column), dict) and holds_turns(cell):
        (message,) = cells.objects(column, "turn")
        message.read.update(SPEAKER_FIELDS)
        return text_of(message, message.first(_CONTENT_FIELDS) or "content")
    return text_of(cells, column) if column else ""


def _with_calls_merged(turns: list[Turn]) -> tuple[Turn, ...]:
    """Merge the messages of one answer. Some layouts give each call, or the reasoning, its own message."""
    merged = turns[:1]
    for turn in turns[1:]:
        last = merged[-1]
        is_answer = turn.role == last.role == "assistant"
        continues = is_answer and last.train == turn.train and not turn.reasoning
        if is_answer and turn.calls and not (last.text or last.calls or last.reasoning):
            merged[-1] = turn
        elif continues and turn.calls and not turn.text:
            merged[-1] = last._replace(calls=last.calls + turn.calls)
        elif continues and last.reasoning and not (last.text or last.calls):
            merged[-1] = turn._replace(reasoning=last.reasoning)
        else:
            merged.append(turn)
    return tuple(merged)
