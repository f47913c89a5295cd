"""A read-only view over one saved split."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from infctx.errors import UserError

log = logging.getLogger(__name__)

TOKENS_COLUMN = "input_ids"
MASK_COLUMN = "attention_mask"


@dataclass(frozen=True)
class Sample:
    row: int
    """The row's number in the saved split, from 0."""
    tokens: np.ndarray
    """int64, [T]."""
    mask: np.ndarray
    """bool, [T]: whether token t is a trained target. Nothing predicts the first token, so mask[0] never counts."""
    starts: tuple[int, ...] = ()
    """In a packed row, where each document after the first begins. The state resets there, and the mask is false."""


@dataclass(frozen=True)
class _Block:
    """Consecutive rows laid end to end, as views of the table's memory."""

    tokens: np.ndarray
    mask: np.ndarray
    offsets: np.ndarray
    """Row i is tokens[offsets[i] : offsets[i + 1]]."""

    def row_of(self, position: int) -> int:
        return int(np.searchsorted(self.offsets, position, side="right")) - 1

    def targets_per_row(self) -> np.ndarray:
        trained_before = np.concatenate([[0], np.cumsum(self.mask, dtype=np.int64)])
        starts, ends = self.offsets[:-1], self.offsets[1:]
        return trained_before[ends] - trained_before[np.minimum(starts + 1, ends)]


class Split:
    """The rows of `table` that have something to train. Messages call it `name`.

    `lengths` holds the token count of each sample, `tokens` their sum and `targets` the number of trained tokens.
    """

    def __init__(self, table: pa.Table, name: str = "the data set") -> None:
        self.name = name
        self._blocks: list[_Block] = []
        self._first_rows = [0]
        for batch in table.to_batches():
            if batch.num_rows:
                self._blocks.append(self._checked_block(batch))
                self._first_rows.append(self._first_rows[-1] + batch.num_rows)

        no_rows = np.zeros(0, np.int64)
        targets = np.concatenate([no_rows, *(block.targets_per_row() for block in self._blocks)])
        lengths = np.concatenate([no_rows, *(np.diff(block.offsets) for block in self._blocks)])
        self._rows = np.flatnonzero(targets)
        self._block_of = np.searchsorted(self._first_rows, self._rows, side="right") - 1
        self.lengths: np.ndarray = lengths[self._rows]
        self.tokens = int(self.lengths.sum())
        self.targets = int(targets.sum())
        self.rows_without_target = len(targets) - len(self._rows)
        if self.rows_without_target:
            log.warning(
                f"Left out {self.rows_without_target:,} of the {len(targets):,} rows in {name}: they have no token to "
                f"train (the first is row {targets.argmin()})."
            )

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Sample:
        row, block_number = int(self._rows[index]), self._block_of[index]
        block, within = self._blocks[block_number], row - self._first_rows[block_number]
        start, end = block.offsets[within : within + 2]
        return Sample(row, block.tokens[start:end].astype(np.int64), block.mask[start:end].astype(bool))

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    def first_id_outside(self, vocab_size: int | None) -> tuple[int, int] | None:
        """The row and the value of the first token id that is negative or not below `vocab_size`."""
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
        return block

    def _flat_column(self, batch: pa.RecordBatch, name: str, number_kinds: str) -> tuple[np.ndarray, np.ndarray]:
        """A column's values end to end, and the length of each row."""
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
        flat = values.to_numpy(zero_copy_only=False)
        if flat.dtype.kind not in number_kinds:
            raise wrong_type
        return flat, pc.list_value_length(column).to_numpy().astype(np.int64)

    def _malformed(self, fault: str, row_in_batch: int | None = None) -> UserError:
        where = self.name if row_in_batch is None else f"row {self._first_rows[-1] + row_in_batch} of {self.name}"
        return UserError(
            f"In {where}, {fault}.\nEach row needs two lists of one length: {TOKENS_COLUMN} with the token ids, and "
            f"{MASK_COLUMN} with 1 for each trained token and 0 for the others. Save the data set again in that form."
        )
