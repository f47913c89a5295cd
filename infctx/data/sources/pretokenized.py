"""Validate rows that hold token ids instead of text, and normalize them to `input_ids` and `attention_mask`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from infctx.data.sources.row import MAX_ROW_SIZE, Row, WarningOnce, column_key, too_long

_MASK_COLUMNS = ("attention_mask", "completion_mask", "assistant_masks", "loss_mask")
TOKEN_COLUMNS = ("input_ids", "labels", *_MASK_COLUMNS)
_NOT_TRAINED = -100  # In `labels`, by the convention of the transformers library.


def with_token_arrays(
    rows: Iterable[Row], warn: WarningOnce, known: frozenset[str] = frozenset(), ignored: frozenset[str] = frozenset()
) -> Iterator[Row]:
    """Turn token columns into arrays. A row that also has text drops its ids, whose tokenizer is unknown."""
    columns: tuple[str, ...] = ()
    names: dict[str, str] = {}
    for row in rows:
        if tuple(row.cells) != columns:
            columns = tuple(row.cells)
            names = {column_key(name): name for name in columns if column_key(name) not in ignored}
        if "input_ids" not in names:
            yield row
            continue
        others = {name: cell for name, cell in row.cells.items() if column_key(name) not in TOKEN_COLUMNS}
        texts = [name for name, cell in others.items() if column_key(name) in known - ignored and cell]
        has_ids = row.cells[names["input_ids"]] is not None
        if has_ids and list(map(column_key, texts)) == ["text"]:
            _refuse_lost_mask(row, names)
        if texts and has_ids:
            message = f"{row.place}: rows with both {texts[0]!r} and 'input_ids' are tokenized anew from their text."
            warn(message, topic="text beside ids")
        if texts or (not has_ids and not known.isdisjoint(names)):
            yield replace(row, cells=others)
        else:
            tokens = _token_cells(row, {key: row.cells[name] for key, name in names.items()})
            yield replace(row, cells=tokens | others)


def _refuse_lost_mask(row: Row, names: dict[str, str]) -> None:
    """Raise if the row masks tokens other than padding, because its plain text would be trained whole."""
    for column in ("labels", *_MASK_COLUMNS[1:]):
        cell = row.cells.get(names.get(column, ""))
        if not isinstance(cell, list | np.ndarray):
            continue
        masked = _equal(cell, _NOT_TRAINED if column == "labels" else 0)
        attention = row.cells.get(names.get("attention_mask", ""))
        if isinstance(attention, list | np.ndarray) and len(attention) == len(cell):
            masked &= ~_equal(attention, 0)
        if masked[1:-1].any():  # The first token is never trained, and collators often mask the end token.
            raise row.error(
                f"{names[column]!r} masks some tokens, but {names['text']!r} would be tokenized anew and trained "
                f"whole.\nList {names['text']!r} in data.ignore_fields to train on the ids with their mask, or "
                f"{names[column]!r} to train on all of the text."
            )


def _equal(cell: list[Any] | np.ndarray, number: int) -> np.ndarray:
    if isinstance(cell, np.ndarray):
        return cell == number
    return np.array([item in (number, str(number), f"{number}.0") for item in cell], bool)


def _token_cells(row: Row, cells: dict[str, Any]) -> dict[str, np.ndarray]:
    if cells["input_ids"] is None:
        return {"input_ids": np.empty(0, np.int32)}
    ids = _integers(row, "input_ids", cells["input_ids"])
    if len(ids) > MAX_ROW_SIZE:
        raise row.error(f"{too_long('tokens')} Divide it.")
    if len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < 2**31:
        raise row.error(f"{ids.min() if ids.min() < 0 else ids.max()} is not a token id. Tokenize the data again.")
    mask = None
    for column in _MASK_COLUMNS:
        if (cell := cells.get(column)) is None:
            continue
        if isinstance(cell, list):  # A loss mask is often saved as floats.
            cell = [flag.removesuffix(".0") if isinstance(flag, str) else flag for flag in cell]
        flags = _one_per_token(row, column, cell, len(ids))
        if len(wrong := flags[(flags != 0) & (flags != 1)]):
            raise row.error(f"{column!r} holds {wrong[0]}. It must be 1 for a trained token and 0 for any other.")
        mask = flags if mask is None else flags * (mask == 1)
    if isinstance(cells.get("labels"), list | np.ndarray):
        labels = _one_per_token(row, "labels", cells["labels"], len(ids))
        trained = labels != _NOT_TRAINED
        if (labels[trained] != ids[trained]).any():
            raise row.error(
                f"each of 'labels' must be the id at the same place in 'input_ids', or {_NOT_TRAINED} for a token "
                "that is not trained. Fix that column, or list it in data.ignore_fields."
            )
        mask = (trained if mask is None else trained & (mask == 1)).astype(np.int8)
    return {"input_ids": ids} if mask is None else {"input_ids": ids, "attention_mask": mask}


def _one_per_token(row: Row, column: str, cell: Any, tokens: int) -> np.ndarray:
    values = _integers(row, column, cell)
    if len(values) != tokens:
        raise row.error(f"{column!r} has {len(values):,} entries for {tokens:,} tokens. It needs one for each.")
    return values


def _integers(row: Row, column: str, cell: Any) -> np.ndarray:
    if isinstance(cell, np.ndarray):
        return cell
    problem = f"{column!r} must be a list of whole numbers, but is "
    if not isinstance(cell, list):
        raise row.error(f"{problem}{cell!r:.60}.")
    try:
        return np.fromiter(map(int, cell), np.int64, len(cell))
    except (TypeError, ValueError, OverflowError) as error:
        raise row.error(f"{problem}{cell!r:.60} ({error}).") from error
