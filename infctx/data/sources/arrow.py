"""Parquet and Arrow to rows, with cells of the same types as the other readers give."""

import json
import math
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from infctx.data.sources import row as readers
from infctx.data.sources.files import File
from infctx.data.sources.parquet_batches import BATCH_ROWS, parquet_batches
from infctx.data.sources.pretokenized import TOKEN_COLUMNS
from infctx.data.sources.row import AS_TYPED, MAX_NESTING, Number, Row, column_key, repeated, too_deep, too_long
from infctx.errors import UserError


def read_parquet(file: File) -> Iterator[Row]:
    with file.open(seekable=True) as stream:
        if stream.read(4) != b"PAR1":
            raise UserError(f"{file} is not a Parquet file. Check data.source, or copy or download the file again.")
        yield from table_rows(parquet_batches(stream, str(file)), str(file))


def read_arrow(file: File) -> Iterator[Row]:
    with file.open() as stream:
        yield from table_rows(pa.ipc.open_stream(stream), str(file))


def table_rows(batches: Iterable[pa.RecordBatch | pa.Table], name: str) -> Iterator[Row]:
    number = 1
    for batch in batches:
        names = batch.schema.names
        if twice := repeated(names):
            raise UserError(f"{name}: the column {twice!r} appears twice. Rename or remove one.")
        if any(_depth(column.type) >= MAX_NESTING for column in batch.schema):
            raise Row({}, name, number, "row").error(too_deep())
        is_tokenized = "input_ids" in map(column_key, names)
        for start in range(0, len(batch), BATCH_ROWS):
            part = batch.slice(start, BATCH_ROWS)
            try:
                columns = [
                    _cells(column, as_arrays=is_tokenized and column_key(title) in TOKEN_COLUMNS)
                    for title, column in zip(names, part.columns, strict=True)
                ]
            except (ValueError, OverflowError, RecursionError) as error:
                raise UserError(
                    f"{name}, rows {number} to {number + len(part) - 1}: a cell cannot be read ({error}). Mend it."
                ) from error
            may_be_too_long = part.nbytes > readers.MAX_ROW_SIZE
            for cells in zip(*columns, strict=True):
                row = Row(dict(zip(names, cells, strict=True)), name, number, "row")
                if may_be_too_long and _characters(cells) > readers.MAX_ROW_SIZE:
                    raise row.error(f"{too_long()} Divide it.")
                yield row
                number += 1


def _cells(column: pa.Array | pa.ChunkedArray, as_arrays: bool) -> list[Any]:
    kind = column.type
    if as_arrays and _is_list(kind) and pa.types.is_integer(kind.value_type):
        return [_token_array(cell.values) for cell in column]
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return column.to_pylist()
    return [_as_typed(value, kind) for value in column.to_pylist()]


def _token_array(values: pa.Array | None) -> np.ndarray | list[Any] | None:
    if values is None:
        return None
    return values.to_pylist() if values.null_count else values.to_numpy(zero_copy_only=False, writable=True)


def _as_typed(value: Any, kind: pa.DataType) -> Any:
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        return json.loads(value, **AS_TYPED)
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(kind, pa.BaseExtensionType) and isinstance(value, list | dict):
        return _as_typed(value, kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _as_typed(value, kind.value_type)
    if pa.types.is_map(kind):
        return {str(key): _as_typed(item, kind.item_type) for key, item in value}
    if isinstance(value, dict):
        # Arrow pads a struct with the fields of all other rows.
        return {field.name: _field(value[field.name], field.type) for field in kind if value[field.name] is not None}
    if isinstance(value, list):
        inner = kind.value_type
        return [_as_typed(item, inner) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"bytes": str(len(value))}  # As an object it is ignored in a spare column, and refused as text.
    if isinstance(value, float) and math.isnan(value):
        return None
    # Widened to 64 bits, 0.1 would read 0.10000000149011612.
    text = str(np.float32(value) if pa.types.is_float32(kind) else value)
    return Number(text) if isinstance(value, int | float | Decimal) else text


def _field(value: Any, kind: pa.DataType) -> Any:
    """Arrow widens 7 to 7.0 if another row has 7.5 in the same field."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return Number(int(value)) if is_whole else _as_typed(value, kind)


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _depth(kind: pa.DataType) -> int:
    return max((1 + _depth(kind.field(index).type) for index in range(kind.num_fields)), default=0)


def _characters(cell: Any) -> int:
    if isinstance(cell, dict | list | tuple):
        return sum(map(_characters, cell.values() if isinstance(cell, dict) else cell))
    return len(cell) if isinstance(cell, str) else 0
