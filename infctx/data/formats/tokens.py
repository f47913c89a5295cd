"""Check rows that hold token ids instead of text, and join their masks into one."""

from functools import reduce

import numpy as np

from infctx.config.data import DataOptions
from infctx.data.formats.cells import Cells
from infctx.data.formats.chat import USUAL_COLUMNS
from infctx.data.formats.types import Ids
from infctx.data.sources.row import MAX_ROW_SIZE, WarningOnce, plain, too_long

_MASK_COLUMNS = ("attention_mask", "completion_mask", "assistant_masks", "loss_mask")
TOKEN_COLUMNS = ("input_ids", "labels", *_MASK_COLUMNS)
_USUAL_TEXT_COLUMNS = ("text", "prompt", "completion", "instruction", "input", "output", *USUAL_COLUMNS)
_NOT_TRAINED = -100  # In `labels`, by the convention of the transformers library.


def text_columns(options: DataOptions) -> frozenset[str]:
    """Return the usual and the named columns of text. They win over ids, and tell a header from a title."""
    return frozenset(map(plain, (*_USUAL_TEXT_COLUMNS, *options.named_columns)))


def read_ids(row: Cells) -> Ids:
    """Read a row that `with_token_arrays` has returned."""
    # All of its masks are joined under this name, so ignore_fields must not hide it.
    tokens, mask = row.take("input_ids"), row.values.get("attention_mask")
    row.read.add("attention_mask")
    return Ids(tokens.astype(np.int32, copy=False), np.ones(len(tokens), bool) if mask is None else mask != 0)


def with_token_arrays(row: Cells, known: frozenset[str], warn: WarningOnce) -> Cells:
    """Turn the token columns into arrays. A row that also has text drops its ids, whose tokenizer is unknown."""
    others = {name: cell for name, cell in row.values.items() if plain(name) not in TOKEN_COLUMNS}
    texts = [name for name, cell in others.items() if plain(name) in known and cell]
    if row.get("input_ids") is None:
        return row.holding(others if row.has_any(known) else {"input_ids": np.zeros(0, np.int32), **others})
    if not texts:
        return row.holding(_arrays(row) | others)
    if list(map(plain, texts)) == ["text"]:
        _refuse_lost_mask(row, texts[0])
    message = f"rows with both {texts[0]!r} and 'input_ids' are tokenized anew from their text."
    warn(str(row.error(message)), topic="text beside ids")
    return row.holding(others)


def _refuse_lost_mask(row: Cells, text: str) -> None:
    """Raise if the row masks tokens other than padding, because its plain text would be trained whole."""
    is_padding = _equal(row.get("attention_mask"), 0)
    for column in ("labels", *_MASK_COLUMNS[1:]):
        masked = _equal(row.get(column), _NOT_TRAINED if column == "labels" else 0)
        if len(is_padding) == len(masked):
            masked &= ~is_padding
        if masked[1:-1].any():  # The first token is never trained, and collators often mask the end token.
            mask = row.names[column][0]
            raise row.error(
                f"{mask!r} masks some tokens, but {text!r} would be tokenized anew and trained whole.\nList {text!r} "
                f"in data.ignore_fields to train on the ids with their mask, or {mask!r} to train on all of the text."
            )


def _equal(cell: object, number: int) -> np.ndarray:
    if isinstance(cell, np.ndarray):
        return cell == number
    items = cell if isinstance(cell, list) else []
    return np.array([item in (number, str(number), f"{number}.0") for item in items], bool)


def _arrays(row: Cells) -> dict[str, np.ndarray]:
    ids = _integers(row, "input_ids", row.get("input_ids"))
    if len(ids) > MAX_ROW_SIZE:
        raise row.error(too_long(unit="tokens"))
    if len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < 2**31:
        raise row.error(f"{ids.min() if ids.min() < 0 else ids.max()} is not a token id. Tokenize the data again.")
    masks = []
    for column in _MASK_COLUMNS:
        if (cell := row.get(column)) is None:
            continue
        if isinstance(cell, list):  # A loss mask is often saved as floats.
            cell = [flag.removesuffix(".0") if isinstance(flag, str) else flag for flag in cell]
        masks.append(flags := _integers(row, column, cell, len(ids)))
        if len(wrong := flags[(flags != 0) & (flags != 1)]):
            raise row.error(f"{column!r} holds {wrong[0]}. It must be 1 for a trained token and 0 for any other.")
    if isinstance(cell := row.get("labels"), list | np.ndarray):
        labels = _integers(row, "labels", cell, len(ids))
        masks.append(trained := labels != _NOT_TRAINED)
        if (labels[trained] != ids[trained]).any():
            raise row.error(
                f"each of 'labels' must be the id at the same place in 'input_ids', or {_NOT_TRAINED} for a token "
                "that is not trained. Fix that column, or list it in data.ignore_fields."
            )
    return {"input_ids": ids} | ({"attention_mask": reduce(np.logical_and, masks).astype(np.int8)} if masks else {})


def _integers(row: Cells, column: str, cell: object, tokens: int | None = None) -> np.ndarray:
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
