"""Read Parquet and Arrow files as rows, with the same cell types as the other readers give."""

import json
import math
from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from infctx.data.sources.blocks import cell_size
from infctx.data.sources.files import File
from infctx.data.sources.pretokenized import TOKEN_COLUMNS
from infctx.data.sources.row import (
    AS_TYPED,
    MAX_NESTING,
    MAX_ROW_SIZE,
    START,
    Block,
    Number,
    Place,
    Row,
    column_key,
    repeated,
    too_deep,
    too_long,
)
from infctx.errors import UserError

_BATCH_ROWS = 256
_BATCH_BYTES = 1 << 22
_WORST_BATCH_BYTES = 1 << 25
_LONG_STRING_BYTES = 1 << 18
_BYTES_PER_CHARACTER = 4  # At most, in UTF-8.
# Without a buffer size, a whole row group is read at once, and that may be the whole file.
_BUFFERING = {"buffer_size": 1 << 20, "pre_buffer": False}


def read_parquet(file: File) -> Iterator[Row]:
    for block in parquet_blocks(file, START):
        yield from block.rows()


def parquet_blocks(file: File, start: Place) -> Iterator[Block]:
    """Yield each Arrow batch from `start` on as a block. Earlier row groups are not read."""
    with file.open(seekable=True) as stream:
        if stream.read(4) != b"PAR1":
            raise UserError(f"{file} is not a Parquet file. Check data.source, or copy or download the file again.")
        for batch in parquet_batches(stream, str(file), start.row):
            yield Block(start, batch.nbytes, partial(table_rows, [batch], str(file), start.row + 1))
            start = start._replace(row=start.row + len(batch))


def read_arrow(file: File) -> Iterator[Row]:
    with file.open() as stream:
        yield from table_rows(pa.ipc.open_stream(stream), str(file))


def table_rows(batches: Iterable[pa.RecordBatch | pa.Table], name: str, number: int = 1) -> Iterator[Row]:
    """Yield the rows of Arrow batches. Error messages call the table `name`, and its first row `number`."""
    for batch in batches:
        names = batch.schema.names
        if twice := repeated(names):
            raise UserError(f"{name}: the column {twice!r} appears twice. Rename or remove one.")
        if any(_depth(column.type) >= MAX_NESTING for column in batch.schema):
            raise Row({}, name, number, "row").error(too_deep())
        is_tokenized = "input_ids" in map(column_key, names)
        for start in range(0, len(batch), _BATCH_ROWS):
            part = batch.slice(start, _BATCH_ROWS)
            try:
                columns = [
                    _cells(column, as_arrays=is_tokenized and column_key(title) in TOKEN_COLUMNS)
                    for title, column in zip(names, part.columns, strict=True)
                ]
            except (ValueError, OverflowError, RecursionError) as error:
                raise UserError(
                    f"{name}, rows {number} to {number + len(part) - 1}: a cell cannot be read ({error}). Fix it."
                ) from error
            may_be_too_long = part.nbytes > MAX_ROW_SIZE
            for cells in zip(*columns, strict=True):
                row = Row(dict(zip(names, cells, strict=True)), name, number, "row")
                if may_be_too_long and _characters(cells) > MAX_ROW_SIZE:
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
    """Convert a value to the cell that a JSON file would give, with numbers and dates as their text."""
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
    """Convert a struct field. 7.0 becomes 7, because Arrow widens integers if another row has a float there."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return Number(int(value)) if is_whole else _as_typed(value, kind)


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _depth(kind: pa.DataType) -> int:
    return max((1 + _depth(kind.field(index).type) for index in range(kind.num_fields)), default=0)


def _characters(cells: tuple[object, ...]) -> int:
    return sum(cell_size(cell) for cell in cells if not isinstance(cell, np.ndarray))


def parquet_batches(stream: IO[bytes], name: str, skip: int = 0) -> Iterator[pa.RecordBatch]:
    """Yield batches of bounded size in memory, without the first `skip` rows.

    Parquet's metadata counts each repeated string once, so a tiny file can decode to gigabytes.
    """
    parquet = pq.ParquetFile(stream, **_BUFFERING)
    first_row = 1
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        if first_row + group.num_rows - 1 <= skip:
            first_row += group.num_rows
            continue
        rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size))
        largest_row = sum(
            _largest_cell(stream, parquet.metadata, index, group.column(column), Row({}, name, first_row, "row"))
            for column in range(group.num_columns)
        )
        rows = min(rows, 1 + _WORST_BATCH_BYTES // max(1, largest_row))
        for batch in parquet.iter_batches(rows, row_groups=[index], use_threads=False):
            if len(wanted := batch.slice(min(len(batch), max(0, skip + 1 - first_row)))):
                yield wanted
            first_row += len(batch)


def _largest_cell(
    stream: IO[bytes], metadata: pq.FileMetaData, group: int, column: pq.ColumnChunkMetaData, first_row: Row
) -> int:
    """Estimate how many bytes repeated strings can add to one row of this column."""
    size, rows = column.total_uncompressed_size, metadata.row_group(group).num_rows
    if column.physical_type != "BYTE_ARRAY" or size * column.num_values <= _WORST_BATCH_BYTES:
        return 0
    if "DELTA_BYTE_ARRAY" in column.encodings:  # Each string may repeat the one before it.
        return size
    if not column.has_dictionary_page:
        return 0
    # Reading the column as a dictionary keeps one copy of each string.
    parquet = pq.ParquetFile(stream, metadata=metadata, read_dictionary=[column.path_in_schema], **_BUFFERING)
    largest = done = 0
    for batch in parquet.iter_batches(_BATCH_ROWS, [group], [column.path_in_schema], use_threads=False):
        sizes, longest_string = _cell_sizes(batch.column(0))
        if len(long := np.flatnonzero(sizes > MAX_ROW_SIZE * _BYTES_PER_CHARACTER)):
            raise Row({}, first_row.file, first_row.line + done + long[0], "row").error(f"{too_long()} Divide it.")
        largest, done = max(largest, longest_string, int(sizes.max())), done + len(batch)
        # The first batch has the whole dictionary. Further batches matter only for lists of long strings.
        if longest_string and (longest_string < _LONG_STRING_BYTES or column.num_values == rows):
            return max(largest, longest_string * column.num_values // rows)
    return largest


def _cell_sizes(array: pa.Array) -> tuple[np.ndarray, int]:
    """Return the bytes of dictionary strings in each cell, and the length of the longest string in the dictionaries."""
    if isinstance(array, pa.ExtensionArray):
        return _cell_sizes(array.storage)
    if isinstance(array, pa.DictionaryArray):
        lengths = pc.binary_length(array.dictionary).cast(pa.int64())
        return lengths.take(array.indices).fill_null(0).to_numpy(), pc.max(lengths).as_py() or 0
    if isinstance(array, pa.StructArray):
        sizes, longest = zip(*map(_cell_sizes, array.flatten()), strict=True)
        return np.sum(sizes, axis=0), max(longest)
    if isinstance(array, pa.ListArray | pa.LargeListArray):
        items, longest_string = _cell_sizes(array.values)
        return np.diff(np.concatenate([[0], np.cumsum(items)])[array.offsets.to_numpy()]), longest_string
    return np.zeros(len(array), np.int64), array.nbytes
