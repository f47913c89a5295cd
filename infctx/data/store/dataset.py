"""Read and write the splits of a dataset, in the layout of a Hugging Face DatasetDict.

The Arrow files are written and mapped directly, so that rows stream to disk and a run need not import `datasets`.
"""

import json
import logging
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

from infctx.data.overlap import HashSet, found_in, hash_ranges
from infctx.data.types import Sample, Tokenized
from infctx.errors import UserError

log = logging.getLogger(__name__)


TOKENS_COLUMN = "input_ids"
MASK_COLUMN = "attention_mask"
STARTS_COLUMN = "document_starts"

# The bits of a token's flags. A start travels with its token, so moving rows needs no arithmetic on positions.
TRAINED, STARTS_DOCUMENT = 1, 2
_SCRAMBLER = np.uint64(0x9E3779B97F4A7C15)

INDEX_FILE = "dataset_dict.json"
_STATE_FILE = "state.json"
_ARROW_FILE = "data-00000-of-00001.arrow"
_SCHEMA = pa.schema({TOKENS_COLUMN: pa.list_(pa.int32()), MASK_COLUMN: pa.list_(pa.int8())})


# pyarrow's own conversions import pandas, which takes as long as tokenizing ten megabytes.
def _to_arrow(numbers: np.ndarray) -> pa.Array:
    buffer = pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, buffer])


def _to_numpy(values: pa.Array) -> np.ndarray:
    if not pa.types.is_integer(values.type) or len(values) == 0:
        return values.to_numpy(zero_copy_only=False)
    return np.frombuffer(values.buffers()[1], str(values.type), len(values), values.offset * values.type.byte_width)


class FlatRows(NamedTuple):
    """Rows laid end to end, the form in which they are moved in bulk."""

    tokens: np.ndarray
    """int32."""
    flags: np.ndarray
    """int8, one for each token."""
    lengths: np.ndarray
    """One for each row."""

    @classmethod
    def of(cls, rows: Sequence[Tokenized]) -> "FlatRows":
        tokens = np.concatenate([row.tokens for row in rows]).astype(np.int32, copy=False)
        flags = np.concatenate([row.mask for row in rows]).astype(np.int8)
        lengths = np.array([len(row.tokens) for row in rows], np.int64)
        ends = np.cumsum(lengths)
        starts = [ends[i] - lengths[i] + start for i, row in enumerate(rows) if row.starts for start in row.starts]
        flags[starts] = STARTS_DOCUMENT
        return cls(tokens, flags, lengths)

    def record_batch(self, with_starts: bool) -> pa.RecordBatch:
        offsets = np.concatenate([[0], np.cumsum(self.lengths)])
        columns = {TOKENS_COLUMN: (offsets, self.tokens), MASK_COLUMN: (offsets, self.flags & TRAINED)}
        if with_starts:
            positions = np.flatnonzero(self.flags & STARTS_DOCUMENT)
            firsts = np.searchsorted(positions, offsets)
            columns[STARTS_COLUMN] = (firsts, (positions - np.repeat(offsets[:-1], np.diff(firsts))).astype(np.int32))
        lists = [
            pa.ListArray.from_arrays(_to_arrow(bounds.astype(np.int32)), _to_arrow(values))
            for bounds, values in columns.values()
        ]
        return pa.record_batch(lists, names=list(columns))


@dataclass(frozen=True)
class _Block:
    """Consecutive rows laid end to end, as views of the table's memory."""

    tokens: np.ndarray
    mask: np.ndarray
    offsets: np.ndarray
    """Row i is tokens[offsets[i] : offsets[i + 1]]."""
    starts: np.ndarray | None = None
    """The positions in `tokens` at which a document begins inside a row, in rising order."""

    def starts_between(self, start: int, end: int) -> tuple[int, ...]:
        if self.starts is None:
            return ()
        first, last = np.searchsorted(self.starts, [start, end])
        return tuple((self.starts[first:last] - start).tolist())

    def flat_rows(self, rows: np.ndarray) -> FlatRows:
        flags = self.mask.astype(np.int8)
        if self.starts is not None:
            flags[self.starts] = STARTS_DOCUMENT
        lengths = np.diff(self.offsets)
        kept = np.zeros(len(lengths), bool)
        kept[rows] = True
        kept_tokens = np.repeat(kept, lengths)
        return FlatRows(self.tokens[kept_tokens].astype(np.int32), flags[kept_tokens], lengths[kept])

    def documents(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the starts and ends of the rows, or of the documents in packed rows. Empty ones are left out."""
        bounds = self.offsets if self.starts is None else np.sort(np.concatenate([self.offsets, self.starts]))
        filled = np.flatnonzero(np.diff(bounds))
        return bounds[filled], bounds[filled + 1]

    def sketches(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Hash each range's length and four of its tokens, which is far quicker than hashing all of them."""
        sketches = (ends - starts).astype(np.uint64)
        for eighths in (1, 3, 5, 7):
            sketches += self.tokens[starts + (ends - starts) * eighths // 8].astype(np.uint64)
            sketches *= _SCRAMBLER
        return sketches

    def row_of(self, position: int) -> int:
        return int(np.searchsorted(self.offsets, position, side="right")) - 1

    def targets_per_row(self) -> np.ndarray:
        filled = np.flatnonzero(np.diff(self.offsets))
        firsts, targets = self.offsets[filled], np.zeros(len(self.offsets) - 1, np.int32)
        targets[filled] = np.add.reduceat(self.mask != 0, firsts, dtype=np.int32) - (self.mask[firsts] != 0)
        return targets


class Split:
    """The rows of `table` that have something to train. Messages call it `name`.

    `lengths` holds the token count of each sample, `tokens` their sum and `targets` the number of trained tokens.
    """

    def __init__(self, table: pa.Table, name: str = "the dataset") -> None:
        self.name = name
        self._blocks: list[_Block] = []
        self._first_rows = [0]
        for batch in table.to_batches():
            if batch.num_rows:
                self._blocks.append(self._checked_block(batch))
                self._first_rows.append(self._first_rows[-1] + batch.num_rows)

        targets, lengths = np.zeros(self._first_rows[-1], np.int32), np.zeros(self._first_rows[-1], np.int64)
        for first, end, block in zip(self._first_rows, self._first_rows[1:], self._blocks, strict=False):
            targets[first:end], lengths[first:end] = block.targets_per_row(), np.diff(block.offsets)
        self.rows_without_target = len(targets) - int(np.count_nonzero(targets))
        # A range takes no memory, which counts with many millions of rows.
        self._rows = np.flatnonzero(targets) if self.rows_without_target else range(len(targets))
        self.lengths: np.ndarray = lengths[targets > 0] if self.rows_without_target else lengths
        self.tokens = int(self.lengths.sum())
        self.targets = int(targets.sum(dtype=np.int64))
        self.has_starts = STARTS_COLUMN in table.schema.names
        if self.rows_without_target:
            log.warning(
                f"Left out {self.rows_without_target:,} of the {len(targets):,} rows in {name}: they have no token to "
                f"train (the first is row {targets.argmin()})."
            )

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Sample:
        row = int(self._rows[index])
        block_number = bisect_right(self._first_rows, row) - 1
        block, within = self._blocks[block_number], row - self._first_rows[block_number]
        start, end = block.offsets[within : within + 2]
        tokens, mask = block.tokens[start:end].astype(np.int64), block.mask[start:end].astype(bool)
        return Sample(row, tokens, mask, block.starts_between(start, end))

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    def flat_rows(self) -> Iterator[FlatRows]:
        return (block.flat_rows(rows) for block, rows in self._rows_by_block())

    def also_in(self, other: "Split") -> np.ndarray:
        """Return whether each row equals a row of `other`, or a document that is packed in one."""
        ranges = [(block, block.offsets[rows], block.offsets[rows + 1]) for block, rows in self._rows_by_block()]
        if not ranges:
            return np.zeros(0, bool)
        sketches = HashSet(np.concatenate([block.sketches(starts, ends) for block, starts, ends in ranges]))

        def similar(block: _Block) -> np.ndarray:
            starts, ends = block.documents()
            is_similar = sketches.contains(block.sketches(starts, ends))
            tokens = block.tokens if is_similar.any() else block.tokens[:0]
            return hash_ranges(tokens, starts[is_similar], ends[is_similar])

        hashes = np.concatenate([hash_ranges(block.tokens, starts, ends) for block, starts, ends in ranges])
        return found_in(hashes, map(similar, other._blocks))

    def without(self, is_left_out: np.ndarray) -> "Split":
        split = copy(self)
        split._rows, split.lengths = np.asarray(self._rows)[~is_left_out], self.lengths[~is_left_out]
        split.tokens = int(split.lengths.sum())
        split.targets = sum(int(block.targets_per_row()[rows].sum()) for block, rows in split._rows_by_block())
        return split

    def _rows_by_block(self) -> Iterator[tuple[_Block, np.ndarray]]:
        for first, end, block in zip(self._first_rows, self._first_rows[1:], self._blocks, strict=False):
            rows = self._rows[bisect_left(self._rows, first) : bisect_left(self._rows, end)]
            yield block, np.asarray(rows, np.int64) - first

    def first_id_outside(self, vocab_size: int | None) -> tuple[int, int] | None:
        """Return the row and the value of the first token id that is negative or not below `vocab_size`."""
        limit = np.inf if vocab_size is None else vocab_size
        for first_row, block in zip(self._first_rows, self._blocks, strict=False):
            if len(block.tokens) and (int(block.tokens.min()) < 0 or int(block.tokens.max()) >= limit):
                ids = block.tokens.astype(np.int64)
                position = int(np.argmax((ids < 0) | (ids >= limit)))
                return first_row + block.row_of(position), int(block.tokens[position])
        return None

    def _checked_block(self, batch: pa.RecordBatch) -> _Block:
        tokens, lengths = self._flat_column(batch, TOKENS_COLUMN, number_kinds="iu")
        mask, mask_lengths = self._flat_column(batch, MASK_COLUMN, number_kinds="iubf")
        if (unequal := np.flatnonzero(lengths != mask_lengths)).size:
            row = unequal[0]
            raise self._malformed(f"{TOKENS_COLUMN} has {lengths[row]} entries, {MASK_COLUMN} {mask_lengths[row]}", row)
        block = _Block(tokens, mask, np.concatenate([[0], np.cumsum(lengths)]))
        if (neither := np.flatnonzero((mask != 0) & (mask != 1))).size:
            raise self._malformed(f"{MASK_COLUMN} holds {mask[neither[0]]}", block.row_of(int(neither[0])))
        return self._with_starts(block, batch) if STARTS_COLUMN in batch.schema.names else block

    def _with_starts(self, block: _Block, batch: pa.RecordBatch) -> _Block:
        in_row, counts = self._flat_column(batch, STARTS_COLUMN, number_kinds="iu")
        rows = np.repeat(np.arange(len(counts)), counts)
        starts = block.offsets[rows] + in_row.astype(np.int64)
        wrong = (in_row < 1) | (starts >= block.offsets[rows + 1]) | (np.diff(starts, prepend=0) < 1)
        if wrong.any() or (wrong := block.mask[starts] != 0).any():
            fault = f"{STARTS_COLUMN} must rise, and point at masked tokens after the first"
            raise self._malformed(fault, int(rows[wrong.argmax()]))
        return replace(block, starts=starts)

    def _flat_column(self, batch: pa.RecordBatch, name: str, number_kinds: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a column's concatenated values, and the length of each row."""
        if name not in batch.schema.names:
            raise self._malformed(f"the column {name!r} is missing (it has {', '.join(batch.schema.names)})")
        column = batch.column(name)
        wrong_type = self._malformed(f"the column {name!r} has the type {column.type}")
        if not isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            raise wrong_type
        if column.null_count:
            raise self._malformed(f"{name} is null", pc.index(column.is_null(), True).as_py())
        values = column.flatten()
        if values.null_count:
            row = pc.list_parent_indices(column).filter(values.is_null())[0].as_py()
            raise self._malformed(f"{name} holds a null", row)
        flat = _to_numpy(values)
        if flat.dtype.kind not in number_kinds:
            raise wrong_type
        return flat, _to_numpy(pc.list_value_length(column)).astype(np.int64)

    def _malformed(self, fault: str, row_in_batch: int | None = None) -> UserError:
        where = self.name if row_in_batch is None else f"row {self._first_rows[-1] + row_in_batch} of {self.name}"
        return UserError(
            f"In {where}, {fault}.\nEach row needs two lists of one length: {TOKENS_COLUMN} with the token ids, and "
            f"{MASK_COLUMN} with 1 for each trained token and 0 for the others. Save the dataset again in that form."
        )


def from_rows(rows: Iterable[Tokenized], name: str) -> Split:
    """Make a split that is held in memory."""
    held = list(rows)
    if not held:
        return Split(pa.table({}), name)
    return Split(pa.Table.from_batches([FlatRows.of(held).record_batch(any(row.starts for row in held))]), name)


def check_token_ids(split: Split, vocab_size: int | None, tokenizer: str | None) -> None:
    if outside := split.first_id_outside(vocab_size):
        row, token = outside
        where = f"Row {row} of {split.name} holds the token id {token}"
        if token < 0:
            raise UserError(
                f"{where}. Ids cannot be negative: to leave a token untrained, set its attention_mask to 0."
            )
        origin = f"the tokenizer {tokenizer!r}" if tokenizer not in (None, "binidx") else "another tokenizer"
        raise UserError(
            f"{where}, but the model's vocabulary has only {vocab_size} tokens.\nThe data was made with {origin}. "
            "Build it with the model's own (data.tokenizer), or load a model that was made for this one."
        )


def holds_dataset(directory: Path) -> bool:
    return (directory / INDEX_FILE).is_file()


def open_dataset(directory: Path, name: str | None = None) -> tuple[Split, Split]:
    """Map the train split and the test split, which may be empty. Messages use `name` in place of the directory."""
    try:
        names = json.loads((directory / INDEX_FILE).read_bytes())["splits"]
        if "train" not in names:
            raise UserError(
                f"The dataset in data.data_path ({directory}) has the splits {names}. Name one of them 'train'."
            )
        train = _open_split(directory / "train", f"the train split of {name or directory}")
        if "test" not in names:
            return train, Split(pa.table({}))
        return train, _open_split(directory / "test", f"the test split of {name or directory}")
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
        raise UserError(
            f"The dataset in data.data_path ({directory}) is damaged: {error}\nCopy or build it again."
        ) from error


def data_files(directory: Path) -> list[Path]:
    """Return the files that hold the rows of the train and test splits."""
    splits = (directory / name for name in ("train", "test"))
    return [file for split in splits if (split / _STATE_FILE).is_file() for file in _split_files(split)]


def _open_split(directory: Path, name: str) -> Split:
    tables = [pa.ipc.open_stream(pa.memory_map(str(file))).read_all() for file in _split_files(directory)]
    return Split(pa.concat_tables(tables or [pa.table({})]), name)


def write_dataset(
    directory: Path, splits: Mapping[str, Iterable[FlatRows]], fingerprint: str, with_starts: bool
) -> None:
    for name, blocks in splits.items():
        _write_split(directory / name, blocks, fingerprint, with_starts)
    _write_json(directory / INDEX_FILE, {"splits": list(splits)})


def _split_files(directory: Path) -> list[Path]:
    return [directory / file["filename"] for file in json.loads((directory / _STATE_FILE).read_bytes())["_data_files"]]


def _write_split(directory: Path, blocks: Iterable[FlatRows], fingerprint: str, with_starts: bool) -> None:
    directory.mkdir(parents=True)
    schema = _SCHEMA.append(pa.field(STARTS_COLUMN, pa.list_(pa.int32()))) if with_starts else _SCHEMA
    with (
        (directory / _ARROW_FILE).open("wb") as file,
        pa.ipc.new_stream(file, schema) as writer,
        tqdm(
            desc=f"Saving the {directory.name} split", unit=" tokens", unit_scale=True, disable=None, leave=False
        ) as bar,
    ):
        for block in blocks:
            writer.write_batch(block.record_batch(with_starts))
            bar.update(len(block.tokens))
    state: dict[str, Any] = {
        "_data_files": [{"filename": _ARROW_FILE}],
        "_fingerprint": f"{fingerprint[:16]}-{directory.name}",
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": None,
    }
    _write_json(directory / _STATE_FILE, state)
    _write_json(directory / "dataset_info.json", {})


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2), encoding="utf-8")
