"""Read and write the splits of a dataset, in the layout of a Hugging Face DatasetDict.

The Arrow files are written and mapped directly, so that rows stream to disk and a run need not import `datasets`.
"""

import json
import logging
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

from infctx.console import counted
from infctx.data.overlap import HashSet, hash_ranges, sorted_distinct
from infctx.data.types import Sample, Tokenized
from infctx.errors import UserError

log = logging.getLogger(__name__)

INDEX_FILE = "dataset_dict.json"
STATE_FILE = "state.json"
_ARROW_FILE = "data-00000-of-00001.arrow"
_TOKENS, _MASK, _STARTS = "input_ids", "attention_mask", "document_starts"

# The bits of a token's flags. A start travels with its token, so moving rows needs no arithmetic on positions.
TRAINED, STARTS_DOCUMENT = 1, 2
_SCRAMBLER = np.uint64(0x9E3779B97F4A7C15)


# pyarrow's own conversions import pandas, which takes as long as tokenizing ten megabytes.
def _to_arrow(numbers: np.ndarray) -> pa.Array:
    buffer = pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, buffer])


def _to_numpy(values: pa.Array) -> np.ndarray:
    if not pa.types.is_integer(values.type) or len(values) == 0:
        return values.to_numpy(zero_copy_only=False)
    return np.frombuffer(values.buffers()[1], str(values.type), len(values), values.offset * values.type.byte_width)


class FlatRows(NamedTuple):
    """Rows laid end to end, the form in which they are moved in bulk. Each int32 token has an int8 of flags."""

    tokens: np.ndarray
    flags: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[Tokenized]) -> "FlatRows":
        tokens = np.concatenate([row.tokens for row in rows]).astype(np.int32, copy=False)
        flags = np.concatenate([row.mask for row in rows]).astype(np.int8)
        lengths = np.array([len(row.tokens) for row in rows], np.int64)
        firsts = np.cumsum(lengths) - lengths
        flags[[firsts[i] + start for i, row in enumerate(rows) if row.starts for start in row.starts]] = STARTS_DOCUMENT
        return cls(tokens, flags, lengths)

    def record_batch(self, with_starts: bool) -> pa.RecordBatch:
        offsets = np.concatenate([[0], np.cumsum(self.lengths)])
        columns = {_TOKENS: (offsets, self.tokens), _MASK: (offsets, self.flags & TRAINED)}
        if with_starts:
            positions = np.flatnonzero(self.flags & STARTS_DOCUMENT)
            firsts = np.searchsorted(positions, offsets)
            columns[_STARTS] = (firsts, (positions - np.repeat(offsets[:-1], np.diff(firsts))).astype(np.int32))
        lists = [
            pa.ListArray.from_arrays(_to_arrow(bounds.astype(np.int32)), _to_arrow(values))
            for bounds, values in columns.values()
        ]
        return pa.record_batch(lists, names=list(columns))


class _Block:
    """The checked rows of a record batch, laid end to end as views of its memory.

    Its row i is tokens[offsets[i] : offsets[i + 1]], and row `first + i` of the split.
    `starts` has the positions in `tokens` at which a document begins inside a row, in rising order.
    """

    def __init__(self, batch: pa.RecordBatch, first: int, split_name: str) -> None:
        self.first, self.end, self._split_name = first, first + len(batch), split_name
        self.tokens, lengths = self._column(batch, _TOKENS, number_kinds="iu")
        self.mask, mask_lengths = self._column(batch, _MASK, number_kinds="iubf")
        self.offsets = np.concatenate([[0], np.cumsum(lengths)])
        if (is_unequal := lengths != mask_lengths).any():
            row = int(is_unequal.argmax())
            raise self._malformed(f"{_TOKENS} has {lengths[row]} entries, {_MASK} {mask_lengths[row]}", row)
        if (is_neither := (self.mask != 0) & (self.mask != 1)).any():
            position = int(is_neither.argmax())
            raise self._malformed(f"{_MASK} holds {self.mask[position]}", self.row_of(position))

        self.starts = np.zeros(0, np.int64)
        if _STARTS in batch.schema.names:
            in_row, counts = self._column(batch, _STARTS, number_kinds="iu")
            rows = np.repeat(np.arange(len(counts)), counts)
            self.starts = self.offsets[rows] + in_row.astype(np.int64)
            wrong = (in_row < 1) | (in_row >= lengths[rows]) | (np.diff(self.starts, prepend=0) < 1)
            if wrong.any() or (wrong := self.mask[self.starts] != 0).any():
                fault = f"{_STARTS} must rise, and point at masked tokens after the first"
                raise self._malformed(fault, rows[wrong.argmax()])

    def sample(self, row: int) -> Sample:
        start, end = self.offsets[row - self.first : row - self.first + 2]
        starts: tuple[int, ...] = ()
        if len(self.starts):
            first, last = self.starts.searchsorted([start, end])
            starts = tuple((self.starts[first:last] - start).tolist())
        return Sample(row, self.tokens[start:end].astype(np.int64), self.mask[start:end].astype(bool), starts)

    def flat_rows(self, rows: np.ndarray) -> FlatRows:
        flags, lengths = self.mask.astype(np.int8), np.diff(self.offsets)
        flags[self.starts] = STARTS_DOCUMENT
        is_kept = np.repeat(np.isin(np.arange(len(lengths)), rows), lengths)
        return FlatRows(self.tokens[is_kept].astype(np.int32), flags[is_kept], lengths[rows])

    def sketches(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Hash each range's length and four of its tokens, which is far quicker than hashing all of them."""
        sketches = (ends - starts).astype(np.uint64)
        for eighths in (1, 3, 5, 7):
            sketches += self.tokens[starts + (ends - starts) * eighths // 8].astype(np.uint64)
            sketches *= _SCRAMBLER
        return sketches

    def document_hashes(self, sketches: HashSet) -> np.ndarray:
        """Hash those rows, or documents in packed rows, that have one of these sketches."""
        bounds = sorted_distinct(np.concatenate([self.offsets, self.starts]))
        similar = np.flatnonzero(sketches.contains(self.sketches(bounds[:-1], bounds[1:])))
        return hash_ranges(self.tokens if len(similar) else self.tokens[:0], bounds[similar], bounds[similar + 1])

    def row_of(self, position: int) -> int:
        return int(np.searchsorted(self.offsets, position, side="right")) - 1

    def targets_per_row(self) -> np.ndarray:
        filled = np.flatnonzero(np.diff(self.offsets))
        firsts, targets = self.offsets[filled], np.zeros(len(self.offsets) - 1, np.int32)
        targets[filled] = np.add.reduceat(self.mask != 0, firsts, dtype=np.int32) - (self.mask[firsts] != 0)
        return targets

    def _column(self, batch: pa.RecordBatch, name: str, number_kinds: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a column's concatenated values, and the length of each row."""
        if name not in batch.schema.names:
            raise self._malformed(f"the column {name!r} is missing (it has {', '.join(batch.schema.names)})")
        column = batch.column(name)
        if isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            if column.null_count:
                raise self._malformed(f"{name} is null", pc.index(column.is_null(), True).as_py())
            if (values := column.flatten()).null_count:
                row = pc.list_parent_indices(column).filter(values.is_null())[0].as_py()
                raise self._malformed(f"{name} holds a null", row)
            if (flat := _to_numpy(values)).dtype.kind in number_kinds:
                return flat, _to_numpy(pc.list_value_length(column)).astype(np.int64)
        raise self._malformed(f"the column {name!r} has the type {column.type}")

    def _malformed(self, fault: str, row: int | None = None) -> UserError:
        where = self._split_name if row is None else f"row {self.first + row} of {self._split_name}"
        return UserError(
            f"In {where}, {fault}.\nEach row needs two lists of one length: {_TOKENS} with the token ids, and "
            f"{_MASK} with 1 for each trained token and 0 for the others. Save the dataset again in that form."
        )


class Split:
    """The rows of `table` that have something to train. Messages call it `name`.

    `lengths` holds the token count of each sample, `tokens` their sum and `targets` the number of trained tokens.
    """

    def __init__(self, table: pa.Table, name: str = "the dataset") -> None:
        self.name, self.has_starts = name, _STARTS in table.schema.names
        self._blocks: list[_Block] = []
        targets, lengths, first = np.zeros(len(table), np.int32), np.zeros(len(table), np.int64), 0
        for batch in filter(len, table.to_batches()):
            self._blocks.append(block := _Block(batch, first, name))
            targets[first : block.end], lengths[first : block.end] = block.targets_per_row(), np.diff(block.offsets)
            first = block.end
        self._firsts = [block.first for block in self._blocks]

        self._rows: range | np.ndarray = range(len(table))  # A range takes no memory.
        self.rows_without_target = len(table) - int(np.count_nonzero(targets))
        if self.rows_without_target:
            self._rows, lengths = np.flatnonzero(targets), lengths[targets > 0]
            log.warning(
                f"Left out {self.rows_without_target:,} of the {len(table):,} rows in {name}: they have no token to "
                f"train (the first is row {targets.argmin()})."
            )
        self.lengths: np.ndarray = lengths
        self.tokens, self.targets = int(lengths.sum()), int(targets.sum(dtype=np.int64))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Sample:
        row = int(self._rows[index])
        return self._blocks[bisect_right(self._firsts, row) - 1].sample(row)

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    def size(self) -> str:
        return f"{counted(len(self), 'row')}, {self.tokens:,} tokens, {self.targets:,} of them trained"

    def flat_rows(self) -> Iterator[FlatRows]:
        return (block.flat_rows(rows) for block, rows in self._rows_by_block())

    def without_rows_of(self, other: "Split") -> "Split":
        """Leave out each row that equals a row of `other`, or a document that is packed in one."""
        if not self:
            return self
        ranges = [(block, block.offsets[rows], block.offsets[rows + 1]) for block, rows in self._rows_by_block()]
        sketches = HashSet(*(block.sketches(starts, ends) for block, starts, ends in ranges))
        others = HashSet(*(block.document_hashes(sketches) for block in other._blocks))
        is_kept = ~others.contains(np.concatenate([hash_ranges(block.tokens, *bounds) for block, *bounds in ranges]))
        split = copy(self)
        split._rows, split.lengths = np.asarray(self._rows)[is_kept], self.lengths[is_kept]
        split.tokens = int(split.lengths.sum())
        split.targets = sum(int(block.targets_per_row()[rows].sum()) for block, rows in split._rows_by_block())
        return split

    def first_id_outside(self, vocab_size: int | None) -> tuple[int, int] | None:
        """Return the row and the value of the first token id that is negative or not below `vocab_size`."""
        limit = np.inf if vocab_size is None else vocab_size
        for block in self._blocks:
            if len(block.tokens) and (int(block.tokens.min()) < 0 or int(block.tokens.max()) >= limit):
                ids = block.tokens.astype(np.int64)
                position = int(np.argmax((ids < 0) | (ids >= limit)))
                return block.first + block.row_of(position), int(block.tokens[position])
        return None

    def _rows_by_block(self) -> Iterator[tuple[_Block, np.ndarray]]:
        for block in self._blocks:
            rows = self._rows[bisect_left(self._rows, block.first) : bisect_left(self._rows, block.end)]
            yield block, np.asarray(rows, np.int64) - block.first


def from_rows(rows: Sequence[Tokenized], name: str) -> Split:
    """Make a split that is held in memory."""
    return Split(pa.table(FlatRows.of(rows).record_batch(any(row.starts for row in rows)) if rows else {}), name)


def check_token_ids(split: Split, vocab_size: int | None, tokenizer: str | None) -> None:
    if not (outside := split.first_id_outside(vocab_size)):
        return
    row, token = outside
    where = f"Row {row} of {split.name} holds the token id {token}"
    if token < 0:
        raise UserError(f"{where}. Ids cannot be negative: to leave a token untrained, set its attention_mask to 0.")
    origin = f"the tokenizer {tokenizer!r}" if tokenizer not in (None, "binidx") else "another tokenizer"
    raise UserError(
        f"{where}, but the model's vocabulary has only {vocab_size} tokens.\nThe data was made with {origin}. "
        "Build it with the model's own (data.tokenizer), or load a model that was made for this one."
    )


def holds_dataset(directory: Path) -> bool:
    return (directory / INDEX_FILE).is_file()


def open_dataset(directory: Path, name: str | None = None) -> tuple[Split, Split]:
    """Map the train split and the test split, which may be empty. Messages use `name` in place of the directory."""

    def opened(split: str) -> Split:
        files = split_files(directory / split) if split in splits else []
        tables = [pa.ipc.open_stream(pa.memory_map(str(file))).read_all() for file in files]
        return Split(pa.concat_tables(tables or [pa.table({})]), f"the {split} split of {name or directory}")

    dataset = f"The dataset in data.data_path ({directory})"
    try:
        if "train" not in (splits := split_names(directory)):
            raise UserError(f"{dataset} has the splits {splits}. Name one of them 'train'.")
        return opened("train"), opened("test")
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
        raise UserError(f"{dataset} is damaged: {error}\nCopy or build it again.") from error


def data_files(directory: Path) -> list[Path]:
    """Return the files that hold the rows of the train and test splits."""
    splits = (directory / "train", directory / "test")
    return [file for split in splits if (split / STATE_FILE).is_file() for file in split_files(split)]


def split_names(directory: Path) -> list[str]:
    return json.loads((directory / INDEX_FILE).read_bytes())["splits"]


def split_files(directory: Path) -> list[Path]:
    return [directory / file["filename"] for file in json.loads((directory / STATE_FILE).read_bytes())["_data_files"]]


def write_dataset(
    directory: Path, train: Iterable[FlatRows], test: Iterable[FlatRows], fingerprint: str, with_starts: bool
) -> None:
    schema = FlatRows(np.zeros(0, np.int32), np.zeros(0, np.int8), np.zeros(0, int)).record_batch(with_starts).schema
    for split, blocks in (("train", train), ("test", test)):
        (directory / split).mkdir()
        with (
            (directory / split / _ARROW_FILE).open("wb") as file,
            pa.ipc.new_stream(file, schema) as writer,
            token_progress(f"Saving the {split} split") as bar,
        ):
            for block in blocks:
                writer.write_batch(block.record_batch(with_starts))
                bar.update(len(block.tokens))
        state: dict[str, object] = {
            "_data_files": [{"filename": _ARROW_FILE}],
            "_fingerprint": f"{fingerprint[:16]}-{split}",
            "_format_columns": None,
            "_format_kwargs": {},
            "_format_type": None,
            "_output_all_columns": False,
            "_split": None,
        }
        (directory / split / STATE_FILE).write_text(json.dumps(state, indent=2))
        (directory / split / "dataset_info.json").write_text("{}")
    (directory / INDEX_FILE).write_text(json.dumps({"splits": ["train", "test"]}, indent=2))


def token_progress(title: str) -> tqdm:
    return tqdm(desc=title, unit=" tokens", unit_scale=True, disable=None, leave=False)
