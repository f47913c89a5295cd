"""Answer the rows of a dataset, as JSON Lines. A row's prompt is what training would put before its last answer."""

import json
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from infctx.config.load import data_options
from infctx.console import counted
from infctx.data.formats.cells import Cells, is_empty, parsed
from infctx.data.formats.chat import holds_turns
from infctx.data.formats.content import read_tools
from infctx.data.formats.detect import RowReader
from infctx.data.formats.layouts import CHOSEN, QUESTIONS, REPLIES, Reading
from infctx.data.formats.rendering import json_text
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
from infctx.data.formats.unread import NoLayout
from infctx.data.sources.open import open_source
from infctx.data.sources.row import LongText, Row, plain
from infctx.data.tokenize import tokenize
from infctx.errors import UserError
from infctx.files import writing
from infctx.generate import Sampling
from infctx.generate.api import TextModel, token_limit
from infctx.generate.batch import BATCH_SIZE, Request
from infctx.generate.chat import Prompter

log = logging.getLogger(__name__)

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

    With `chat`, a plain text is a message to answer, and not a text to continue. Each row gets `prompter` with
    the template that suits it.
    """

    def __init__(self, model: TextModel, keys: Mapping[str, object], chat: bool, prompter: Prompter) -> None:
        if "source" not in keys:
            raise UserError("--prompts names a prepared dataset, whose rows may be packed. Name its source files.")
        self._model, self._chat, self._settings, template = model, chat, prompter, model.known_template
        recorded = dict(template.keys) if template else {}
        if template and template.format in ("iopairs", "sender"):
            recorded["conversation_format"] = template.format
        self._options = options = data_options({**recorded, **keys, "data_path": "unused"})
        # Without masks, a conversation that has no answer yet is kept.
        options = replace(options, conversation_input_key_mask=None, conversation_sender_mask=None)
        self._reader, self._chat_reader = RowReader(options), RowReader(replace(options, alpaca_as_chat=True))
        self._is_chat_model = template.format == CHAT if template else chat
        self._prompters: dict[str, Prompter] = {}

    def prompts(self) -> Iterator[Prompt]:
        for row, cells, name, reading in self._readings():
            try:
                yield self._prompt(cells, name, reading)
            except UserError as error:
                raise row.error(str(error)) from error

    def _readings(self) -> Iterator[tuple[Row, Cells, str, Reading | Ids]]:
        """Yield each row with its cells, and with the format and the content that training would find in them."""
        options, is_text = self._options, self._options.source == "text"
        if is_text:
            parameters = {"sample_by": "line", **(options.source_dataset_params or {})}
            options = replace(options, source_dataset_params=parameters)
        try:
            for row in open_source(options, streaming=True):
                if not (is_text and is_empty(row.cells.get("text"))):
                    yield from ((row, cells, *self._read(row, cells)) for cells in self._reader.cells(row))
        except UserError as error:
            raise UserError(f"{error}\nTo set data keys, save them as YAML and add -c FILE.") from error

    def _read(self, row: Row, cells: Cells) -> tuple[str, Reading | Ids]:
        own_forms = ("prompt",) if self._is_chat_model else ("prompt", "instruction", "input")
        reader = self._reader if self._reader.named or cells.first(own_forms) else self._chat_reader
        answered = self._with_answer(cells)
        try:
            return reader.read(Cells(replace(row, cells=answered), cells.ignored))
        except NoLayout as error:  # Its advice is about training.
            raise row.error(
                f"the row has the columns {list(answered)}, but no prompt. Fill in a column named prompt, question, "
                "instruction, text or messages, or name yours as data.custom_text_key instead."
            ) from error

    def _prompt(self, cells: Cells, name: str, reading: Reading | Ids) -> Prompt:
        tokenizer = self._model.tokenizer
        if isinstance(reading, Dropped) or (name == PAIR and not cells.first(("prompt",))):
            raise UserError("there is no prompt in this row. Fill it in, or remove the row.")
        if isinstance(reading, Ids):
            if self._chat:
                raise UserError("this row holds tokens, and no message for a template. Leave out --chat.")
            return Prompt(cells.values, _before_trained_ids(reading, tokenizer.end_token))
        if isinstance(reading, Conversation):
            turns = reading.turns[:-1] if reading.turns and reading.turns[-1].role == "assistant" else reading.turns
            if not any(turn.role == "user" for turn in turns):
                raise UserError("this chat has no message from the user to answer. Add one, or remove the row.")
            return self._reply_to(cells, turns, reading.tools)
        spans = [Span("".join(reading.pieces()), True)] if isinstance(reading, LongText) else reading.spans
        if name in (MULTI_COLUMN, self._options.conversation_format):  # These bring their own labels.
            prompter = self._prompter(name)
            tokens = self._tokens(_before_reply(spans, prompter.template)) + prompter.reply_start(tokenizer)
            return Prompt(cells.values, tokens, prompter)
        spans = _before_trained_end(spans) if name == SEGMENTS else _before_marked_answer(spans)
        if self._chat:
            return self._reply_to(cells, [Turn.of("user", "".join(span.text for span in spans))])
        return Prompt(cells.values, self._tokens(spans))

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

    def _tokens(self, spans: list[Span]) -> list[int]:
        return next(tokenize([Spans(spans)], self._model.tokenizer, add_end_token=False)).tokens.tolist()

    def _reply_to(self, cells: Cells, turns: Sequence[Turn], tools: Sequence[Json] = ()) -> Prompt:
        prompter = self._prompter(CHAT)
        return Prompt(cells.values, prompter.tokens(turns, self._model.tokenizer, tools), prompter)

    def _prompter(self, name: str) -> Prompter:
        """Return the prompter for rows of this format. Chats go into the model's template, whichever that is."""
        if name not in self._prompters:
            if name == CHAT:
                template = self._model.template(has_system=bool(self._settings.system))
            elif self._settings.system or self._settings.tools:
                raise UserError(f"a {name} row is a whole prompt. Put --system and --tools in the rows.")
            else:
                template = Template.of(name, self._options) or Template(PAIR)
            self._prompters[name] = replace(self._settings, template=template)
        return self._prompters[name]


def _before_reply(spans: list[Span], template: Template) -> list[Span]:
    if any(_ANSWER in span.text for span in spans):
        return _before_marked_answer(spans)
    # A conversation has a prefix, a text and a suffix for each turn, and then its ending.
    label = template.prompt_text([]) if template.has_turns else spans[-4].text
    return spans[:-3] if spans[-4].text == label else [*spans[:-1], Span(label, True)]


def _before_trained_ids(row: Ids, end_token: int) -> list[int]:
    """Return the tokens up to the last masked one, or else all but an end token."""
    tokens, masked = row.tokens.tolist(), (~row.mask[1:]).nonzero()[0]
    if len(masked):
        return tokens[: masked[-1] + 2]
    return tokens[:-1] if tokens[-1:] == [end_token] else tokens


def _before_marked_answer(spans: list[Span]) -> list[Span]:
    return spans[: next((index for index, span in enumerate(spans) if _ANSWER in span.text), None)]


def _before_trained_end(spans: list[Span]) -> list[Span]:
    return spans[: max((index + 1 for index, span in enumerate(spans) if not span.train), default=None)]


def write_answers(
    model: TextModel,
    prompts: Sequence[Prompt],
    output: Path,
    sampling: Sampling,
    max_tokens: int | None,
    stop_at_end: bool,
    batch_size: int | None,
) -> None:
    """Write each line as soon as those before it are done, so that a run that is stopped keeps its answers."""
    if not prompts:
        raise UserError("--prompts has no rows. Name a file with a prompt in each.")
    if (template := model.known_template) and template.has_turns and not all(prompt.prompter for prompt in prompts):
        log.warning("Plain prompts are continued as text. To have this chat model answer them, add --chat.")
    first = "".join(model.tokenizer.stream(prompts[0].tokens))
    shown = first if len(first) < 400 else f"{first[:200]} [...] {first[-200:]}"
    log.info(f"The first of {counted(len(prompts), 'prompt')}: {shown!r}")
    requests = []
    for index, (_, tokens, prompter) in enumerate(prompts):
        stops, limit = prompter.bounds.stops if prompter else (), token_limit(max_tokens, is_reply=bool(prompter))
        requests.append(Request(tokens, limit, sampling.for_row(index), stops, stop_at_end or bool(prompter)))
    start, answers = time.monotonic(), iter(model.answers(requests, batch_size or BATCH_SIZE))
    # An earlier file stays until there is an answer to replace it with.
    answers, cut, sampled = chain([next(answers)], answers), 0, 0
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        # A lone surrogate in another column becomes its JSON escape.
        with output.open("w", buffering=1, encoding="utf-8", errors="backslashreplace") as file:
            for (cells, _, prompter), request, answer in zip(prompts, requests, answers, strict=True):
                added = {
                    "generated": "".join(prompter.reply_in([answer.text + answer.stop])) if prompter else answer.text,
                    "generated_tokens": answer.tokens,
                    "generated_seed": request.sampling.seed,
                    "finish_reason": "length" if answer.was_cut else "stop",
                }
                file.write(json_text(_as_json({**cells, **added}), (", ", ": ")) + "\n")
                cut, sampled = cut + (answer.was_cut and prompter is not None), sampled + answer.tokens
    log.info(f"Generated {counted(sampled, 'token')} in {time.monotonic() - start:,.1f} s.")
    if cut:
        log.warning(f"--max_tokens cut off {cut:,} of the replies. Their finish_reason is length.")


def _as_json(cell: object) -> Json:
    if isinstance(cell, Mapping):
        return {str(name): _as_json(value) for name, value in cell.items()}
    if isinstance(cell, np.ndarray):
        return cell.tolist()
    if isinstance(cell, list | tuple):
        return list(map(_as_json, cell))
    if isinstance(cell, LongText):
        return "".join(cell.pieces())
    return cell if cell is None or isinstance(cell, str | int | float) else str(cell)
