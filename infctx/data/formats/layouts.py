"""The table of the row layouts that are recognized without settings. Each reads a row as turns or as spans."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from infctx.config.data import DataOptions
from infctx.data.formats.cells import FLAGS, Cells, as_flag, is_empty, is_filled, is_trained, parsed
from infctx.data.formats.chat import USUAL_COLUMNS, ChatReader, conversation, holds_turns, is_pairs, system_text
from infctx.data.formats.columns import MultiColumn, input_text, reasoning_text
from infctx.data.formats.content import text_of
from infctx.data.formats.rendering import ChatStyle
from infctx.data.formats.types import CHAT, MULTI_COLUMN, PAIR, SEGMENTS, TEXT, Conversation, Dropped, Span, Spans, Turn
from infctx.data.sources.row import LongText, Number, plain

EMPTY = Dropped("rows whose text is empty")

CHOSEN = ("chosen", "chosen_response", "preferred_output")
REJECTED = ("rejected", "rejected_response", "non_preferred_output")
REPLIES = ("output", "completion", "response", "answer")
QUESTIONS = ("question", "query", "problem")

Reading = Conversation | Spans | LongText | Dropped


class Column(NamedTuple):
    """A column that a layout needs: the first of these names whose cell fits."""

    names: tuple[str, ...]
    fits: Callable[[object], bool] = lambda cell: not is_empty(cell)


class Layout(NamedTuple):
    format: str
    """The name under which its rows are counted. It also decides the template that is recorded."""
    columns: tuple[Column, ...]
    read: Callable[..., Reading | None]
    """Takes the row and the name of each column. Returns None if the row does not fit after all."""
    enabled: bool = True


class Layouts:
    def __init__(self, options: DataOptions) -> None:
        self._options, self._chat, self._alpaca = options, ChatReader(options), MultiColumn(options)
        self._answer_label = ChatStyle.of(options).label("assistant").strip()
        self._candidates = lru_cache(maxsize=256)(self._with_columns)
        self._enabled = [layout for layout in self.table() if layout.enabled]

    def table(self) -> list[Layout]:
        """Return every layout. A row takes the first one that it fits."""
        chat_key, as_chat = self._options.chat_key, self._options.alpaca_as_chat
        alpaca, is_rated = self._options.multi_column_keys is None, bool(self._options.preference_rows)
        chosen, reply = Column(CHOSEN, _is_text), Column((*CHOSEN, *REPLIES), _is_reply)
        asked = Column(("instruction", *QUESTIONS, "prompt", "input"), _is_text)
        prompt, instruction = Column(("prompt",), _is_anything), Column(("instruction",))
        return [
            # The column that data.chat_key names
            Layout(CHAT, (Column((plain(chat_key),)),), self._messages, bool(chat_key)),
            # TRL's preference rows with the prompt inside each answer
            Layout(CHAT, (Column(CHOSEN, holds_turns),), self._preferred_chat, not chat_key),
            # OpenAI, ShareGPT, Anthropic, Bedrock and XTuner; with `chosen`, LLaMA-Factory's preference rows
            Layout(CHAT, (Column(USUAL_COLUMNS, _may_be_turns),), self._messages, not chat_key),
            # Gemini
            Layout(CHAT, (Column(("contents",), holds_turns),), self._messages),
            # OpenAI's preference rows
            Layout(CHAT, (Column(("input",), _holds_messages), reply), self._request_and_reply),
            # TRL's conversational prompt with a completion or a chosen answer
            Layout(CHAT, (Column(("prompt", "input"), holds_turns), reply), self._turns_and_reply),
            Layout(CHAT, (asked, Column(reply.names, _is_message_object)), self._exchange),
            # data.alpaca_as_chat
            Layout(CHAT, (Column(("instruction", *QUESTIONS, "input")), reply), self._instruction_as_chat, as_chat),
            Layout(CHAT, (Column(("prompt",)), Column(("output", "response", "answer"))), self._prompt_chat, as_chat),
            Layout(CHAT, (Column(("prompt",), self._is_bare_question), reply), self._exchange, as_chat and is_rated),
            # Alpaca, also as LLaMA-Factory's preference rows
            Layout(MULTI_COLUMN, (instruction, chosen), self._instruction, alpaca),
            Layout(MULTI_COLUMN, (Column(("instruction", "input")), Column(("output",))), self._instruction, alpaca),
            # TRL's plain forms
            Layout(PAIR, (prompt, chosen), self._pair),
            Layout(PAIR, (prompt, Column(("completion",), _is_anything)), self._pair),
            Layout(PAIR, (prompt, Column(("completions",)), Column(("labels",))), self._steps),
            Layout(CHAT, (asked, chosen), self._exchange),
            Layout(TEXT, (chosen, Column(REJECTED, _is_anything)), _preferred_text),
            # Dolly
            Layout(MULTI_COLUMN, (instruction, Column(REPLIES)), self._instruction_without_text, alpaca),
            Layout(TEXT, (Column(("text",)),), whole),
            # ChatGLM and ms-swift
            Layout(CHAT, (asked, reply, Column(("history",), _is_anything)), self._exchange),
            # Axolotl's template-free rows
            Layout(SEGMENTS, (Column(("segments",)),), _segments),
        ]

    def read(self, cells: Cells) -> tuple[str, Reading] | None:
        for layout in self._candidates(tuple(cells.names)):
            found = []
            for names, fits in layout.columns:
                for name in names:
                    if fits(cells.get(name)):
                        found.append(name)
                        break
                else:
                    break
            else:
                if (reading := layout.read(cells, *found)) is not None:
                    return layout.format, reading
                cells.forget_reads()
        return None

    def columns(self, cells: Cells) -> list[Column]:
        """Return the columns of each layout of which the row has all columns, filled or not."""
        return [column for layout in self._candidates(tuple(cells.names)) for column in layout.columns]

    def has_empty_layout(self, cells: Cells) -> bool:
        return any(fits is not _is_anything and not cells.first(names) for names, fits in self.columns(cells))

    def _with_columns(self, names: tuple[str, ...]) -> list[Layout]:
        """Return the layouts that a row with these columns could have, each narrowed to those columns."""
        found = []
        for layout in self._enabled:
            columns = [Column(tuple(filter(names.__contains__, each.names)), each.fits) for each in layout.columns]
            if all(column.names for column in columns):
                found.append(layout._replace(columns=tuple(columns)))
        return found

    def _messages(self, cells: Cells, column: str) -> Conversation:
        chat = self._chat.read(cells, column)
        replies: tuple[str, ...] = () if self._options.chat_key else CHOSEN
        if chat.turns and chat.turns[-1].role != "assistant":
            replies = (*CHOSEN, *REPLIES)
        for name in replies:
            is_reply = name in cells.names and name != column and _is_reply(cells.get(name))
            if is_reply and not (name in CHOSEN and isinstance(cells.get(name), Number)):  # An index or a score.
                return self._answered(cells, chat, name)
        return conversation(cells, chat)

    def _turns_and_reply(self, cells: Cells, prompt: str, reply: str) -> Conversation | None:
        if isinstance(cells.get(prompt), str) and not holds_turns(cells.get(reply)):
            return None  # Both are text, and the prompt merely quotes a chat.
        return self._answered(cells, self._chat.read(cells, prompt), reply)

    def _request_and_reply(self, cells: Cells, column: str, reply: str) -> Conversation:
        (request,) = cells.objects(column, "request")
        return self._answered(cells, conversation(request, self._chat.read(request, "messages")), reply)

    def _answered(self, cells: Cells, prompt: Conversation, column: str) -> Conversation:
        """Train only the reply, as TRL and LLaMA-Factory do: earlier answers are part of its prompt."""
        reply, turns = self._reply(cells, column), prompt.turns
        if reply.turns[: len(turns)] == turns and len(reply.turns) > len(turns):  # It repeats its prompt.
            reply = reply._replace(turns=reply.turns[len(turns) :])
        elif turns and turns[-1].role == "assistant" and column in CHOSEN:
            rejected = cells.first(REJECTED)
            answers = [reply, self._reply(cells, rejected)] if rejected else [reply]
            if all(turns[-1].text.strip() != answer.turns[-1].text.strip() for answer in answers):
                raise cells.error(
                    f"the chat ends with an answer, and {cells.called(column)} holds another. Choose one with "
                    f"data.row_function. Or, to train the chat as it is, {cells.ignoring(column)}"
                )
            turns = turns[:-1]
        return conversation(cells, Conversation(turns, prompt.tools).masked_before(len(turns)), reply)

    def _reply(self, cells: Cells, column: str) -> Conversation:
        if holds_turns(cells.get(column)):
            return self._chat.read(cells, column)
        text = text_of(cells, column)
        return Conversation((Turn.of("assistant", text, reasoning_text(cells, text)),))

    def _preferred_chat(self, cells: Cells, column: str) -> Conversation | None:
        chat = self._chat.read(cells, column)
        if chat.turns[0].role not in ("system", "user"):
            return None
        if (rejected := cells.first(REJECTED)) and holds_turns(cells.get(rejected)):
            chat = chat.masked_before(shared_length(chat.turns[:-1], self._chat.read(cells, rejected).turns))
        return conversation(cells, chat)

    def _exchange(self, cells: Cells, question: str, reply: str, *_: str) -> Conversation:
        """Read a question and its answer in columns of their own, after the row's history."""
        history = Conversation()
        if is_filled(cell := cells.get("history")) and (is_pairs(parsed(cell)) or holds_turns(cell)):
            history = self._chat.read(cells, "history")
        if reply in CHOSEN:
            history = history.masked_before(len(history.turns))
        text = cells.text(question)
        asked = Turn.of("user", "\n".join(filter(None, [text, input_text(cells, text, "\n")])))
        return conversation(cells, history, Conversation((asked,)), self._reply(cells, reply))

    def _instruction_as_chat(self, cells: Cells, question: str, reply: str) -> Conversation | None:
        return None if reply == "completion" and "prompt" in cells.names else self._exchange(cells, question, reply)

    def _prompt_chat(self, cells: Cells, question: str, reply: str) -> Conversation | None:
        return None if cells.first(("completion", *CHOSEN)) else self._exchange(cells, question, reply)

    def _is_bare_question(self, cell: object) -> bool:
        """Rule out a prompt that is written in the template already. Preference datasets have both kinds."""
        return _is_text(cell) and not str(cell).rstrip().rpartition("\n")[2].startswith(self._answer_label)

    def _instruction(self, cells: Cells, _: str, reply: str) -> Spans:
        return self._alpaca.alpaca_spans(cells, reply)

    def _instruction_without_text(self, cells: Cells, _: str, reply: str) -> Spans | None:
        is_written_out = isinstance(text := cells.get("text"), str) and cells.text(reply).strip() in text
        return None if is_written_out else self._alpaca.alpaca_spans(cells, reply)

    def _prompt(self, cells: Cells, column: str) -> Span:
        prompt, system = cells.text(column), system_text(cells) if len(cells.names) > 2 else ""
        text = prompt if system.strip() in prompt else f"{system}\n\n{prompt}"
        return Span(text, self._options.disable_prompt_completion_mask)

    def _pair(self, cells: Cells, prompt: str, reply: str) -> Spans | Dropped | None:
        if is_empty(cells.get(reply)):
            return None if is_empty(cells.take(prompt)) else Dropped("rows whose completion is empty")
        return Spans([self._prompt(cells, prompt), Span(cells.text(reply))])

    def _steps(self, cells: Cells, prompt: str, column: str, labels: str) -> Spans | Dropped | None:
        """Read TRL's stepwise rows: one step to a line, trained if its label is true."""
        steps, marks = parsed(cells.take(column)), parsed(cells.take(labels))
        if not (isinstance(steps, list) and isinstance(marks, list) and len(steps) == len(marks)):
            return None
        flags = [as_flag(mark) for mark in marks]
        if None in flags or not all(isinstance(step, str) for step in steps):
            return None
        lines = [cells.checked(column, line) for line in (*(f"{step}\n" for step in steps[:-1]), *steps[-1:])]
        spans = [self._prompt(cells, prompt), *map(Span, lines, map(bool, flags))]
        return Spans(spans, spans[-1].train) if any(flags) else Dropped("rows with no correct step")


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the longest common prefix."""
    size = min(len(first), len(second))
    return next((index for index in range(size) if first[index] != second[index]), size)


def whole(cells: Cells, column: str) -> Spans | LongText | Dropped:
    if isinstance(cell := cells.take(column), LongText):
        return EMPTY if all(map(is_empty, cell.pieces())) else cell
    return Spans([Span(cells.text(column))])


def _preferred_text(cells: Cells, chosen: str, rejected: str) -> Reading | None:
    """Read a chosen text that includes its prompt. Return None if another column may hold the prompt."""
    start_alike = cells.text(chosen)[:1] == cells.text(rejected)[:1]
    others = (cells.get(name) for name in cells.names if name not in (chosen, rejected))
    return whole(cells, chosen) if start_alike or not any(_is_text(cell) and " " in cell for cell in others) else None


def _segments(cells: Cells, column: str) -> Spans | Dropped | None:
    items = parsed(cells.get(column))
    if not isinstance(items, list) or not all(isinstance(item, dict) and "text" in item for item in items):
        return None
    parts = cells.objects(column, "segment")
    if not any(part.has_any(FLAGS) for part in parts):
        return None
    spans = [Span(part.text("text"), is_trained(part) and as_flag(part.take("label")) is not False) for part in parts]
    has_text = any(span.train and span.text for span in spans)
    return Spans(spans, spans[-1].train) if has_text else Dropped("rows with no segment to train")


def _is_anything(cell: object) -> bool:
    return True


def _is_text(cell: object) -> bool:
    return isinstance(cell, str) and not isinstance(cell, Number) and not is_empty(cell)


def _is_reply(cell: object) -> bool:
    return not is_empty(cell) and (isinstance(cell, str) or holds_turns(cell))


def _is_message_object(cell: object) -> bool:
    return not isinstance(cell, str) and holds_turns(cell)


def _may_be_turns(cell: object) -> bool:
    """Rule out a column that only shares the name, such as a count of messages."""
    return cell.lstrip().startswith("[") if isinstance(cell, str) else not is_empty(cell)


def _holds_messages(cell: object) -> bool:
    return isinstance(cell, dict) and holds_turns(cell.get("messages"))
