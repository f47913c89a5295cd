"""Validate rows that hold token ids instead of text, and normalize them to `input_ids` and `attention_mask`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce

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
        cells = {key: row.cells[name] for key, name in names.items() if row.cells[name] is not None}
        others = {name: cell for name, cell in row.cells.items() if column_key(name) not in TOKEN_COLUMNS}
        texts = [name for name, cell in others.items() if column_key(name) in known - ignored and cell]
        if "input_ids" not in cells:
            tokens = {"input_ids": np.empty(0, np.int32)} if known.isdisjoint(names) else {}
        elif texts:
            if list(map(column_key, texts)) == ["text"]:
                _refuse_lost_mask(row, cells, names)
            message = f"{row.place}: rows with both {texts[0]!r} and 'input_ids' are tokenized anew from their text."
            warn(message, topic="text beside ids")
            tokens = {}
        else:
            tokens = _token_cells(row, cells)
        yield replace(row, cells=tokens | others)


def _refuse_lost_mask(row: Row, cells: dict[str, object], names: dict[str, str]) -> None:
    """Raise if the row masks tokens other than padding, because its plain text would be trained whole."""
    is_padding = _equal(cells.get("attention_mask"), 0)
    for column in ("labels", *_MASK_COLUMNS[1:]):
        masked = _equal(cells.get(column), _NOT_TRAINED if column == "labels" else 0)
        if len(is_padding) == len(masked):
            masked &= ~is_padding
        if masked[1:-1].any():  # The first token is never trained, and collators often mask the end token.
            raise row.error(
                f"{names[column]!r} masks some tokens, but {names['text']!r} would be tokenized anew and trained "
                f"whole.\nList {names['text']!r} in data.ignore_fields to train on the ids with their mask, or "
                f"{names[column]!r} to train on all of the text."
            )


def _equal(cell: object, number: int) -> np.ndarray:
    if isinstance(cell, np.ndarray):
        return cell == number
    items = cell if isinstance(cell, list) else []
    return np.array([item in (number, str(number), f"{number}.0") for item in items], bool)


def _token_cells(row: Row, cells: dict[str, object]) -> dict[str, np.ndarray]:
    ids = _integers(row, "input_ids", cells["input_ids"])
    if len(ids) > MAX_ROW_SIZE:
        raise row.error(too_long(unit="tokens"))
    if len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < 2**31:
        raise row.error(f"{ids.min() if ids.min() < 0 else ids.max()} is not a token id. Tokenize the data again.")
    masks = []
    for column in filter(cells.__contains__, _MASK_COLUMNS):
        if isinstance(cell := cells[column], list):  # A loss mask is often saved as floats.
            cell = [flag.removesuffix(".0") if isinstance(flag, str) else flag for flag in cell]
        masks.append(flags := _integers(row, column, cell, len(ids)))
        if len(wrong := flags[(flags != 0) & (flags != 1)]):
            raise row.error(f"{column!r} holds {wrong[0]}. It must be 1 for a trained token and 0 for any other.")
    if isinstance(cells.get("labels"), list | np.ndarray):
        labels = _integers(row, "labels", cells["labels"], len(ids))
        masks.append(trained := labels != _NOT_TRAINED)
        if (labels[trained] != ids[trained]).any():
            raise row.error(
                f"each of 'labels' must be the id at the same place in 'input_ids', or {_NOT_TRAINED} for a token "
                "that is not trained. Fix that column, or list it in data.ignore_fields."
            )
    return {"input_ids": ids, "attention_mask": reduce(np.logical_and, masks)} if masks else {"input_ids": ids}


def _integers(row: Row, column: str, cell: object, tokens: int | None = None) -> np.ndarray:
    """Convert a cell to an array, which must have one entry for each of `tokens`."""
    problem = f"{column!r} must be a list of whole numbers, but is"
    if isinstance(cell, list):
        try:
            cell = np.fromiter(map(int, cell), np.int64, len(cell))
        except (TypeError, ValueError, OverflowError) as error:
            raise row.error(f"{problem} {cell!r:.60} ({error}).") from error
    if not isinstance(cell, np.ndarray):
        raise row.error(f"{problem} {cell!r:.60}.")
    if tokens not in (None, len(cell)):
        raise row.error(f"{column!r} has {len(cell):,} entries for {tokens:,} tokens. It needs one for each.")
    return cell
