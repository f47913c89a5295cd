"""The config lines that an error suggests for a row that fits no layout."""

import json
import re

from infctx.config.data import DataOptions
from infctx.data.formats.cells import Cells, is_filled, name_words, plain
from infctx.data.formats.chat import holds_turns
from infctx.data.formats.layouts import QUESTIONS
from infctx.data.formats.notices import ANSWER_NAMES, NOT_WANTED, names_an_answer
from infctx.data.sources.row import Number
from infctx.errors import UserError, did_you_mean

_METADATA = re.compile(r"(.*[_ ])?(id|uuid|idx|index|url|source|date|timestamp|category|language|lang|license|split)")
_INPUTS = ("text", "system", "instruction", "context", "passage", "input", "question", "prompt")
_NEEDED_LISTS = ("choices", "options", "context", "contexts", "passages", "documents", "answers", "tools")
_FUNCTION = "convert the rows in Python with data.row_function (see docs/data-formats.md)"


def no_layout(cells: Cells, options: DataOptions) -> UserError:
    columns, texts = list(cells.values), _text_columns(cells)
    chats = [name for name in columns if holds_turns(cells.values[name])]
    named = ("custom_text_key", "conversation_key", "chat_key", "multi_column_keys", "ignore_fields", "row_function")
    wanted = "".join(f" data.{key} is {value!r}." for key in named if (value := getattr(options, key)))
    if options.custom_text_key:
        wanted += did_you_mean(options.custom_text_key, columns)
    if len(columns) == 1 and any(separator in columns[0] for separator in ";\t|"):
        delimiter = json.dumps(max(";\t|", key=columns[0].count))
        remedy = f"For a CSV file with another separator, set data.source_dataset_params: {{delimiter: {delimiter}}}."
    elif chats and not options.custom_text_key:
        key = "conversation_key" if options.conversation_format else "chat_key"
        remedy = f"To train on the chat in {chats[0]!r}, add this under data:\n  {key}: {_quoted(chats[0])}"
    elif not options.custom_text_key and (lists := _needed_lists(cells)):
        remedy = f"No key can lay out a list or an object such as {lists[0]!r}, so {_FUNCTION}."
    elif not options.custom_text_key and (advice := columns_advice(cells)):
        if cells.first(("prompt", *QUESTIONS)) and cells.first(("output", "response", "answer")):
            advice += (
                "\nFor a chat model, set data.alpaca_as_chat: true instead, which writes User and Assistant turns."
            )
        remedy = f"{advice}\nOr name a single column to train on in data.custom_text_key, or {_FUNCTION}."
    elif len(texts) == 1 and plain(texts[0]) in ("prompt", *QUESTIONS) and not options.custom_text_key:
        remedy = (
            f"No column holds an answer to {texts[0]!r}. Add one, leave this row or file out, or {_FUNCTION}.\n"
            f"To train on the questions alone, in every row, set data.custom_text_key: {_quoted(texts[0])}."
        )
    elif texts:
        longest = max(texts, key=lambda name: len(cells.values[name]))
        remedy = (
            f"To train on {longest!r}, add this under data:\n  custom_text_key: {_quoted(longest)}\nOr {_FUNCTION}."
        )
    else:
        remedy = f"No column holds plain text, so {_FUNCTION}."
    return cells.error(
        f"the row has the columns {columns}, but needs text, or prompt and completion, or instruction and output, "
        f"or a chat in messages or conversations.{wanted}\n{remedy}"
    )


def columns_advice(cells: Cells, answer: str | None = None) -> str | None:
    """Return the keys that train one text column after all others, or None if the row has no two such columns."""
    texts = _text_columns(cells)
    answers = [name for name in texts if plain(name) in ANSWER_NAMES] or [*filter(names_an_answer, texts)]
    answer = answer or next(iter(answers or texts[-1:]), None)
    if answer not in texts or _needed_lists(cells):
        return None
    others = [name for name in texts if name != answer and name not in answers]
    # A column after the answer is more often a note on it than its question.
    inputs = [name for name in others if texts.index(name) < texts.index(answer) or plain(name) in _INPUTS] or others
    inputs = inputs or [
        name for name, cell in cells.values.items() if plain(name) == "source" and isinstance(cell, str)
    ]
    if not inputs:
        return None
    keys = [*inputs, answer]
    prefixes = [f"{str(key).strip().capitalize()}:\n" for key in keys]
    return (
        f"To train the model to write {answer!r}, add this under data:\n"
        f"  multi_column_keys: {_quoted(keys)}\n"
        f"  multi_column_prefix: {_quoted(prefixes)}\n"
        f"  multi_column_train_mask: {_quoted([key == answer for key in keys])}\n"
        '  multi_column_separator: "\\n\\n"'
    )


def _needed_lists(cells: Cells) -> list[str]:
    """Return the columns that a row would make no sense without, and that multi_column_keys cannot name."""
    needed = (name for name in cells.names if name in (*_NEEDED_LISTS, *ANSWER_NAMES))
    return [name for name in needed if isinstance(cell := cells.get(name), list | dict) and is_filled(cell)]


def _text_columns(cells: Cells) -> list[str]:
    return [
        name
        for name, cell in cells.values.items()
        if isinstance(cell, str) and is_filled(cell) and plain(name) in cells.names
        if plain(name) in ANSWER_NAMES or not (isinstance(cell, Number) or _METADATA.fullmatch(plain(name)))
        if NOT_WANTED.isdisjoint(name_words(name))
    ]


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
