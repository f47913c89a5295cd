"""Read prompts from the rows of a dataset. A row's prompt is what training would put before its last answer."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from infctx.config.data import DataOptions
from infctx.config.load import data_options
from infctx.data.formats.cells import Cells, is_empty, parsed, plain
from infctx.data.formats.chat import holds_turns
from infctx.data.formats.content import read_tools
from infctx.data.formats.detect import RowReader
from infctx.data.formats.layouts import CHOSEN, QUESTIONS, REPLIES
from infctx.data.formats.template import Template
from infctx.data.formats.types import (
    CHAT,
    MULTI_COLUMN,
    PAIR,
    SEGMENTS,
    Conversation,
    Dropped,
    Ids,
    Json,
    Span,
    Spans,
    Turn,
)
from infctx.data.sources.open import open_source
from infctx.data.sources.row import LongText, Row
from infctx.data.tokenize import tokenize
from infctx.errors import UserError
from infctx.generate.api import TextModel
from infctx.generate.chat import Prompter

_ANSWER = "\ue000\ue001"  # It stands in for a row's answer, so that the layout is recognized and the place is found.


class Prompt(NamedTuple):
    cells: Mapping[str, object]
    tokens: list[int]
    prompter: Prompter | None = None
    """None for a text to continue."""


def tools_in(file: str | None) -> list[Json]:
    """Read a JSON list of tools, in any form that a row's `tools` column may have."""
    if file is None:
        return []
    try:
        text = Path(file).expanduser().read_text("utf-8-sig")
        json.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {file!r} ({error}). --tools needs a file with a JSON list of tools.") from error
    tools = read_tools(Cells(Row({"tools": parsed(text)}, file, 1)), "tools")
    if not tools or not all(isinstance(tool, dict) and "name" in tool for tool in tools):
        raise UserError(f'{file!r} must list tools, as in [{{"name": ..., "description": ..., "parameters": ...}}].')
    return tools


class PromptReader:
    """`keys` are data keys that name the source. The model's template fills in the format keys that they lack.

    With `chat`, a plain text is a message to answer, and not a text to continue.
    """

    def __init__(
        self,
        model: TextModel,
        keys: Mapping[str, object],
        chat: bool = False,
        system: str | None = None,
        tools: Sequence[Json] = (),
        think: bool | None = None,
    ) -> None:
        if "source" not in keys:
            raise UserError(
                "--prompts names a prepared dataset, whose rows may be packed. Name the files it was built of."
            )
        self._model, self._chat, self._settings = model, chat, (system, tools, think)
        template, known = model.known_template, {field.name for field in fields(DataOptions)}
        recorded = {key: value for key, value in template.keys.items() if key in known} if template else {}
        if template and template.format in ("iopairs", "sender"):
            recorded["conversation_format"] = template.format
        given = recorded | dict(keys) | {"data_path": "unused"}
        if keys["source"] == "text":
            parameters = given.get("source_dataset_params")
            given["source_dataset_params"] = {"sample_by": "line"} | (
                parameters if isinstance(parameters, dict) else {}
            )
        self._options = options = data_options(given)
        # Without masks, a conversation that has no answer yet is kept.
        options = replace(options, conversation_input_key_mask=None, conversation_sender_mask=None)
        self._chat_reader = RowReader(replace(options, alpaca_as_chat=True))
        self._is_chat_model = template.format == CHAT if template else chat
        self._reader = RowReader(options)
        self._prompters: dict[str, Prompter | None] = {}

    def prompts(self) -> Iterator[Prompt]:
        try:
            source = open_source(self._options, streaming=True)
            for row in (*source, *(source.test or ())):
                if self._options.source != "text" or not is_empty(row.cells.get("text")):
                    yield from (self._prompt_or_error(cells, row) for cells in self._reader.cells(row))
        except UserError as error:
            if re.search(r"\bdata[.:]\w*:?\s", str(error)):
                raise UserError(f"{error} Data keys go in a YAML file, as -c FILE.") from error
            raise

    def _prompt_or_error(self, cells: Cells, row: Row) -> Prompt:
        try:
            return self._prompt(cells, row)
        except UserError as error:
            problem = str(error).removeprefix(f"{row.place}: ")
            if problem.startswith("the row has the columns"):  # The rest of that is advice on training.
                problem = (
                    f"{problem.partition(', but needs')[0]}, but no prompt. Fill in a column named prompt, question, "
                    "instruction, text or messages, or name yours as data.custom_text_key instead."
                )
            raise UserError(problem if problem.startswith(row.place) else f"{row.place}: {problem}") from error

    def _prompt(self, cells: Cells, row: Row) -> Prompt:
        has_own_form = self._reader.named or cells.first(("instruction", "input") if not self._is_chat_model else ())
        reader = self._reader if has_own_form or cells.first(("prompt",)) else self._chat_reader
        name, reading = reader.read(Cells(replace(row, cells=self._with_answer(cells)), cells.ignored))
        if isinstance(reading, Dropped) or (name == PAIR and not cells.first(("prompt",))):
            raise UserError("there is no prompt in this row. Fill it in, or remove the row.")
        if isinstance(reading, Ids):
            if self._chat:
                raise UserError("this row holds tokens, and no message for a template. Leave out --chat.")
            return Prompt(cells.values, self._before_answer(reading))
        if isinstance(reading, Conversation):
            turns = reading.turns[:-1] if reading.turns and reading.turns[-1].role == "assistant" else reading.turns
            if not any(turn.role == "user" for turn in turns):
                raise UserError("this chat has no message from the user to answer. Add one, or remove the row.")
            return self._reply_to(cells, turns, reading.tools)
        spans = [Span("".join(reading.pieces()), True)] if isinstance(reading, LongText) else reading.spans
        if prompter := self._prompter_of(name):
            spans = self._before_reply(spans, prompter.template)
        else:
            spans = _before_trained_end(spans) if name == SEGMENTS else _before_marked_answer(spans)
            if self._chat:
                return self._reply_to(cells, [Turn.of("user", "".join(span.text for span in spans))])
        tokens = next(tokenize([Spans(spans)], self._model.tokenizer, add_end_token=False)).tokens.tolist()
        return Prompt(
            cells.values, tokens + (prompter.reply_start(self._model.tokenizer) if prompter else []), prompter
        )

    def _with_answer(self, cells: Cells) -> dict[str, object]:
        """Return the row with a mark in place of an answer that has, or would have, a column of its own."""
        columns = self._reader.multi_column
        if self._options.multi_column_keys and cells.first(columns.names - {columns.answer}):
            template = Template.of(MULTI_COLUMN, self._options)
            replaced = {columns.answer, template.places["assistant"] if template else columns.answer}
            marked = replaced
        elif cells.first(("instruction", "input", "prompt", *QUESTIONS)):
            answers = {name for name in (*CHOSEN, *REPLIES) if name in cells.names}
            replaced = {name for name in answers if not holds_turns(cells.get(name))}
            is_pair = cells.first(("instruction", "prompt")) == "prompt"
            marked = set() if replaced < answers else {"completion" if is_pair else "output"}
        else:
            return cells.values
        kept = {name: value for name, value in cells.values.items() if plain(name) not in replaced}
        return kept | dict.fromkeys(marked, _ANSWER)

    @cached_property
    def _prompter(self) -> Prompter:
        return Prompter(self._model.template(has_system=bool(self._settings[0])), *self._settings)

    def _reply_to(self, cells: Cells, turns: Sequence[Turn], tools: Sequence[Json] = ()) -> Prompt:
        return Prompt(cells.values, self._prompter.tokens(turns, self._model.tokenizer, tools), self._prompter)

    def _prompter_of(self, format: str) -> Prompter | None:
        """Return the prompter of a format that brings its own labels, or None for any other."""
        if format not in (MULTI_COLUMN, self._options.conversation_format):
            return None
        if format not in self._prompters:
            system, tools, think = self._settings
            if system or tools:
                raise UserError(f"a {format} row is a whole prompt. Put --system and --tools in the rows.")
            self._prompters[format] = Prompter(Template.of(format, self._options) or Template(PAIR), think=think)
        return self._prompters[format]

    def _before_reply(self, spans: list[Span], template: Template) -> list[Span]:
        if any(_ANSWER in span.text for span in spans):
            return _before_marked_answer(spans)
        # A conversation has a prefix, a text and a suffix for each turn, and then its ending.
        label = template.prompt_text([]) if template.has_turns else spans[-4].text
        return spans[:-3] if spans[-4].text == label else [*spans[:-1], Span(label, True)]

    def _before_answer(self, row: Ids) -> list[int]:
        """Return the tokens up to the last masked one, or else all but an end token."""
        tokens, masked = row.tokens.tolist(), (~row.mask[1:]).nonzero()[0]
        if len(masked):
            return tokens[: masked[-1] + 2]
        return tokens[:-1] if tokens[-1:] == [self._model.tokenizer.end_token] else tokens


def _before_marked_answer(spans: list[Span]) -> list[Span]:
    return spans[: next((index for index, span in enumerate(spans) if _ANSWER in span.text), None)]


def _before_trained_end(spans: list[Span]) -> list[Span]:
    return spans[: max((index + 1 for index, span in enumerate(spans) if not span.train), default=None)]
