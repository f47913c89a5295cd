"""Read Parquet and Arrow files as rows, with the same cell types as the other readers give."""

import json
import math
from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import partial
from typing import IO, TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from infctx.data.formats.tokens import TOKEN_COLUMNS
from infctx.data.sources.blocks import cell_size
from infctx.data.sources.files import File
from infctx.data.sources.row import (
    AS_TYPED,
    MAX_NESTING,
    MAX_ROW_SIZE,
    TOO_DEEP,
    Block,
    Number,
    Place,
    Row,
    error_at,
    plain,
    repeated,
    too_long,
)
from infctx.errors import UserError

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

_BATCH_ROWS = 256
_BATCH_BYTES = 1 << 22
_WORST_BATCH_BYTES = 1 << 25
_LONG_STRING_BYTES = 1 << 18
_BYTES_PER_CHARACTER = 4  # At most, in UTF-8.
# Without a buffer size, a whole row group is read at once, and that may be the whole file.
_open_parquet = partial(pq.ParquetFile, buffer_size=1 << 20, pre_buffer=False)


def read_arrow(file: File) -> Iterator[Row]:
    with file.open() as stream:
        yield from _table_rows(pa.ipc.open_stream(stream), str(file))


def dataset_rows(dataset: "Dataset | IterableDataset", name: str) -> Iterator[Row]:
    """Read a dataset as Arrow, like a saved one. Iterating over it would pad structs with None and widen float32."""
    return _table_rows(dataset.with_format("arrow").iter(batch_size=_BATCH_ROWS), name)


def _table_rows(batches: Iterable[pa.RecordBatch | pa.Table], name: str, number: int = 1) -> Iterator[Row]:
    """Error messages call the table `name`, and its first row `number`."""
    for batch in batches:
        names = batch.schema.names
        if twice := repeated(names):
            raise UserError(f"{name}: the column {twice!r} appears twice. Rename or remove one.")
        if any(_depth(column.type) >= MAX_NESTING for column in batch.schema):
            raise error_at(name, number, TOO_DEEP, "row")
        keys = list(map(plain, names))
        hold_tokens = ["input_ids" in keys and key in TOKEN_COLUMNS for key in keys]
        for start in range(0, len(batch), _BATCH_ROWS):
            part = batch.slice(start, _BATCH_ROWS)
            try:
                columns = list(map(_cells, part.columns, hold_tokens))
            except (ValueError, OverflowError, RecursionError) as error:
                raise UserError(
                    f"{name}, rows {number} to {number + len(part) - 1}: a cell cannot be read ({error}). Fix it."
                ) from error
            may_be_too_long = part.nbytes > MAX_ROW_SIZE
            for cells in zip(*columns, strict=True):
                row = Row(dict(zip(names, cells, strict=True)), name, number, "row")
                if may_be_too_long and cell_size([c for c in cells if not isinstance(c, np.ndarray)]) > MAX_ROW_SIZE:
                    raise row.error(too_long())
                yield row
                number += 1


def _cells(column: pa.Array | pa.ChunkedArray, holds_tokens: bool) -> list[object]:
    kind = column.type
    is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    if holds_tokens and is_list and pa.types.is_integer(kind.value_type):
        return [_token_array(cell.values) for cell in column]
    if kind in (pa.string(), pa.large_string()):
        return column.to_pylist()
    return [_as_typed(value, kind) for value in column.to_pylist()]


def _token_array(values: pa.Array | None) -> np.ndarray | list[int | None] | None:
    if values is None:
        return None
    return values.to_pylist() if values.null_count else values.to_numpy(zero_copy_only=False, writable=True)


def _as_typed(value: object, kind: pa.DataType) -> object:
    """Convert a value to the cell that a JSON file would give, with numbers and dates as their text."""
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        return json.loads(value, **AS_TYPED)
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(kind, pa.BaseExtensionType) and isinstance(value, list | dict):
        return _as_typed(value, kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _as_typed(value, kind.value_type)
    if isinstance(value, list) and pa.types.is_map(kind):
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
    text = str(np.float32(value) if isinstance(value, float) and pa.types.is_float32(kind) else value)
    return Number(text) if isinstance(value, int | float | Decimal) else text


def _field(value: object, kind: pa.DataType) -> object:
    """Convert a struct field. 7.0 becomes 7, because Arrow widens integers if another row has a float there."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return Number(int(value))
    return _as_typed(value, kind)


def _depth(kind: pa.DataType) -> int:
    return max((1 + _depth(kind.field(index).type) for index in range(kind.num_fields)), default=0)


def parquet_blocks(file: File, start: Place) -> Iterator[Block]:
    """Yield each batch from `start` on as a block of bounded size in memory. Earlier row groups are not read."""
    with file.open(seekable=True) as stream:
        if stream.read(4) != b"PAR1":
            raise UserError(f"{file} is not a Parquet file. Check data.source, or copy or download the file again.")
        parquet, done = _open_parquet(stream), 0
        for index in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(index)
            if done + group.num_rows <= start.row:
                done += group.num_rows
                continue
            # The metadata counts each repeated string once, so a tiny file can decode to gigabytes.
            columns = map(group.column, range(group.num_columns))
            largest = sum(_largest_cell(file, stream, parquet.metadata, index, column, done) for column in columns)
            usual_rows = 1 + _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
            rows = min(_BATCH_ROWS, usual_rows, 1 + _WORST_BATCH_BYTES // max(1, largest))
            for batch in parquet.iter_batches(rows, [index], use_threads=False):
                first = max(done, start.row)
                if len(part := batch[first - done :]):
                    read = partial(_table_rows, [part], str(file), first + 1)
                    yield Block(start._replace(row=first), part.nbytes, read)
                done += len(batch)


def _largest_cell(
    file: File, stream: IO[bytes], metadata: pq.FileMetaData, group: int, column: pq.ColumnChunkMetaData, done: int
) -> int:
    """Estimate how many bytes repeated strings can add to one row of this column. `done` rows precede the group."""
    size, rows = column.total_uncompressed_size, metadata.row_group(group).num_rows
    if column.physical_type != "BYTE_ARRAY" or size * column.num_values <= _WORST_BATCH_BYTES:
        return 0
    if "DELTA_BYTE_ARRAY" in column.encodings:  # Each string may repeat the one before it.
        return size
    if not column.has_dictionary_page:
        return 0
    # Reading the column as a dictionary keeps one copy of each string.
    parquet, largest = _open_parquet(stream, metadata=metadata, read_dictionary=[column.path_in_schema]), 0
    for batch in parquet.iter_batches(_BATCH_ROWS, [group], [column.path_in_schema], use_threads=False):
        sizes, longest_string = _cell_sizes(batch.column(0))
        if len(long := np.flatnonzero(sizes > MAX_ROW_SIZE * _BYTES_PER_CHARACTER)):
            raise error_at(file, done + long[0] + 1, too_long(), "row")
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
