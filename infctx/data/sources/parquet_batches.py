"""Reading a Parquet file in batches of bounded size.

Its metadata gives a column's size with each repeated string counted once, so a tiny file can unpack to gigabytes.
"""

from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from infctx.data.sources import row as readers
from infctx.data.sources.row import Row, too_long

BATCH_ROWS = 256

_BATCH_BYTES = 1 << 22
_WORST_BATCH_BYTES = 1 << 25
_LONG_STRING_BYTES = 1 << 18
_BYTES_PER_CHARACTER = 4  # At most, in UTF-8.
# Without a buffer size, a whole row group is read at once, and that may be the whole file.
_BUFFERING = {"buffer_size": 1 << 20, "pre_buffer": False}


def parquet_batches(stream: IO[bytes], name: str) -> Iterator[pa.RecordBatch]:
    parquet = pq.ParquetFile(stream, **_BUFFERING)
    first_row = 1
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        rows = min(BATCH_ROWS, 1 + _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size))
        largest_row = sum(
            _largest_cell(stream, parquet.metadata, index, group.column(column), Row({}, name, first_row, "row"))
            for column in range(group.num_columns)
        )
        rows = min(rows, 1 + _WORST_BATCH_BYTES // max(1, largest_row))
        yield from parquet.iter_batches(rows, row_groups=[index], use_threads=False)
        first_row += group.num_rows


def _largest_cell(
    stream: IO[bytes], metadata: pq.FileMetaData, group: int, column: pq.ColumnChunkMetaData, first_row: Row
) -> int:
    """About how many bytes repeated strings can add to one row of this column."""
    size, rows = column.total_uncompressed_size, metadata.row_group(group).num_rows
    if column.physical_type != "BYTE_ARRAY" or size * column.num_values <= _WORST_BATCH_BYTES:
        return 0
    if "DELTA_BYTE_ARRAY" in column.encodings:  # Each string may repeat the one before it.
        return size
    if not column.has_dictionary_page:
        return 0
    # Read as a dictionary, the strings stay single.
    parquet = pq.ParquetFile(stream, metadata=metadata, read_dictionary=[column.path_in_schema], **_BUFFERING)
    largest = done = 0
    for batch in parquet.iter_batches(BATCH_ROWS, [group], [column.path_in_schema], use_threads=False):
        sizes, longest_string = _cell_sizes(batch.column(0))
        if len(long := np.flatnonzero(sizes > readers.MAX_ROW_SIZE * _BYTES_PER_CHARACTER)):
            raise Row({}, first_row.file, first_row.line + done + long[0], "row").error(f"{too_long()} Divide it.")
        largest, done = max(largest, longest_string, int(sizes.max())), done + len(batch)
        # The first string brings the whole dictionary. Only a list of long strings is worth reading on for.
        if longest_string and (longest_string < _LONG_STRING_BYTES or column.num_values == rows):
            return max(largest, longest_string * column.num_values // rows)
    return largest


def _cell_sizes(array: pa.Array) -> tuple[np.ndarray, int]:
    """The bytes of dictionary strings in each cell, and the length of the longest string in the dictionaries."""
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
