"""A row to spans of text, each either trained or only read."""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from infctx.data.account import Account
from infctx.data.readers import Row
from infctx.errors import UserError, did_you_mean
from infctx.options.data import DataOptions

_MULTI_COLUMN_KEYS = ("instruction", "input", "output")


class Span(NamedTuple):
    text: str
    train: bool


def check_custom_text_key(rows: Iterable[Row], key: str) -> None:
    """Refuses a name that no row has, since every row would fall back to other columns."""
    first = None
    for row in rows:
        if key in row.cells:
            return
        first = first or row
    if first:
        raise first.error(
            f"data.custom_text_key is {key!r}, but neither this row nor any other has that column."
            f"{did_you_mean(key, first.cells)} Name one of {list(first.cells)}."
        )


def documents(rows: Iterable[Row], options: DataOptions, account: Account) -> Iterator[list[Span]]:
    """The spans of each row that has text to train."""
    for row in rows:
        account.rows_read += 1
        format_name, spans = _spans(row, options)
        if any(span.train and span.text for span in spans):
            account.rows_by_format[format_name] += 1
            yield spans
        else:
            account.dropped[f"rows whose {'completion' if spans else 'text'} is empty"] += 1


def _spans(row: Row, options: DataOptions) -> tuple[str, list[Span]]:
    """The name of the first format that the row fills, and its spans; none for an empty row."""
    key, cells = options.custom_text_key, row.cells
    if key and key in cells:
        return key, _whole(row, key)
    if sum(cells.get(column) not in (None, "") for column in _MULTI_COLUMN_KEYS) >= 2:
        raise row.error(
            "rows with the columns instruction, input and output are not supported yet.\n"
            "Rewrite them as prompt and completion, or name a single column to train on in data.custom_text_key."
        )
    is_pair = "prompt" in cells and "completion" in cells
    if is_pair:
        prompt, completion = _text(row, "prompt"), _text(row, "completion")
        if prompt or completion:
            return "prompt/completion", [Span(prompt, options.disable_prompt_completion_mask), Span(completion, True)]
    if "text" in cells:
        return "text", _whole(row, "text")
    if is_pair or not cells:
        return "text", []
    raise _no_format(row)


def _whole(row: Row, column: str) -> list[Span]:
    text = _text(row, column)
    return [Span(text, True)] if text.strip() else []


def _text(row: Row, column: str) -> str:
    cell = row.cells[column]
    if cell is None:
        return ""
    if isinstance(cell, bool):
        return json.dumps(cell)
    if not isinstance(cell, str):
        kind = "a list" if isinstance(cell, list) else "an object"
        raise row.error(
            f"the column {column!r} holds {kind}, but only plain text can be trained. Write it as a string."
        )
    try:
        cell.encode()
    except UnicodeEncodeError as error:
        raise row.error(
            f"the column {column!r} holds {cell[error.start]!a}, which is half of a character (a cut emoji, perhaps). "
            "Remove it."
        ) from error
    return cell


def _no_format(row: Row) -> UserError:
    columns = list(row.cells)
    hint = ""
    if len(columns) == 1 and any(separator in columns[0] for separator in ";\t|"):
        hint = '\nFor a CSV file with another separator, set data.source_dataset_params: {delimiter: ";"}.'
    return row.error(
        f"the row has the columns {columns}, but needs either 'text' or both 'prompt' and 'completion'.\n"
        f"Rename the columns, or name the one to train on in data.custom_text_key.{hint}"
    )
