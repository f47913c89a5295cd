"""Divide the parsing and tokenizing of a source's blocks among ranks or processes. The documents keep their order."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from copy import copy
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from infctx.data.formats.detect import RowReader
from infctx.data.sources.blocks import merged, parsed_blocks
from infctx.data.sources.row import START, Block, Place, WarningOnce
from infctx.data.stats import DatasetStats
from infctx.data.tokenize import tokenized_documents
from infctx.data.transform import SourceRows, selected
from infctx.data.types import Item, Tokenized
from infctx.errors import UserError
from infctx.tokenizer import Tokenizer

# With fewer rows in a block, most time goes to the tokenizer, which has threads of its own.
_MANY_ROWS = 100
_FEWEST_BLOCKS = 4  # Less is done sooner than processes start.
_MOST_PROCESSES = 8  # The one that writes their results cannot keep up with more.


class Ranks:
    """The ranks that share a stream. This base class is a single rank that does not read ahead."""

    rank, size = 0, 1

    def gather(self, own: Item) -> list[Item]:
        """Return every rank's value, by rank. All ranks call this in the same order, from the reading thread."""
        return [own]

    def ahead(self, items: Iterator[Item]) -> Iterator[Item]:
        """Return the same items, which another thread may compute in advance."""
        return items


class _Result(NamedTuple):
    """A block's documents and what reading them found, in a form that is quick to send."""

    pack: Tokenized | None
    stats: DatasetStats
    warnings: dict[str, str]
    has_custom: bool
    missing_custom: UserError | None


_Outcome = _Result | UserError | None
"""An error is raised in its turn, and on every rank. None is for a long text, which is tokenized while it is used."""
_Done = tuple[Block, _Outcome]


class _BlockReader:
    def __init__(self, rows: SourceRows) -> None:
        self._reader, self._tokenizer = RowReader(rows.options, WarningOnce(is_quiet=True)), rows.tokenizer

    def read(self, block: Block) -> _Outcome:
        reader, stats = self._reader, DatasetStats()
        try:
            documents = list(tokenized_documents(block.rows(), reader, self._tokenizer, stats))
        except UserError as error:
            return error
        pack = Tokenized.packed(documents) if documents else None
        return _Result(pack, stats, dict(reader.warn.given), reader.has_custom, reader.missing_custom)


def shared_documents(
    rows: SourceRows, stats: DatasetStats, ranks: Ranks, start: Place = START
) -> Iterator[tuple[Place, Iterable[Tokenized]]]:
    """Yield the place and the documents of each block from `start` on. The ranks take turns to read a block."""
    reader = _BlockReader(rows)

    def own_work() -> Iterator[tuple[list[Block], _Outcome]]:
        blocks = _blocks(rows, stats, start)
        while turn := list(islice(blocks, ranks.size)):
            own = turn[ranks.rank] if ranks.rank < len(turn) else None
            yield turn, reader.read(own) if own and not own.is_long else None

    done = (each for turn, own in ranks.ahead(own_work()) for each in zip(turn, ranks.gather(own), strict=False))
    return _in_order(rows, done, stats, _sharing(rows.tokenizer, ranks), is_whole=start == START)


def training_documents(rows: SourceRows, stats: DatasetStats) -> Iterator[Tokenized]:
    """Yield what `SourceRows.documents` does. Short rows are read by several processes."""
    processes = min(_MOST_PROCESSES, len(os.sched_getaffinity(0))) if sys.platform == "linux" else 1
    # A row function may use libraries that do not survive a fork, and a daemon process may not have children.
    can_fork = processes > 1 and not rows.options.row_function and not multiprocessing.current_process().daemon
    if not (can_fork and _has_many_short_rows(rows) and rows.tokenizer.survives_fork()):
        return rows.documents(stats, is_train=True)
    done = _in_processes(_BlockReader(rows), _blocks(rows, stats), processes)
    return chain.from_iterable(pieces for _, pieces in _in_order(rows, done, stats, rows.tokenizer, is_whole=True))


def _has_many_short_rows(rows: SourceRows) -> bool:
    first = list(islice(_blocks(rows, DatasetStats()), _FEWEST_BLOCKS))
    return len(first) == _FEWEST_BLOCKS and len(list(islice(first[0].rows(), _MANY_ROWS))) == _MANY_ROWS


def _blocks(rows: SourceRows, stats: DatasetStats, start: Place = START) -> Iterator[Block]:
    # A source cannot cut its own blocks where the rows must be counted from the first.
    if rows.source.cut and rows.options.dataset_offset <= 0 and rows.options.dataset_length <= 0:
        return merged(rows.source.cut(start))
    return parsed_blocks(selected(rows.source, rows.options, stats), start)


def _in_order(
    rows: SourceRows, done: Iterable[_Done], stats: DatasetStats, long_tokenizer: Tokenizer, is_whole: bool
) -> Iterator[tuple[Place, Iterable[Tokenized]]]:
    """Yield each block's documents. Count its rows, and give its warnings."""
    reader = RowReader(rows.options, rows.source.warn)
    for block, result in done:
        if isinstance(result, UserError):
            raise result
        if result is None:
            yield block.place, tokenized_documents(block.rows(), reader, long_tokenizer, stats)
            continue
        stats.add(result.stats)
        for topic, message in result.warnings.items():
            reader.warn(message, topic)
        reader.has_custom |= result.has_custom
        reader.missing_custom = reader.missing_custom or result.missing_custom
        yield block.place, result.pack.documents() if result.pack else ()
    if is_whole:
        reader.require_custom_column(stats)


def _sharing(tokenizer: Tokenizer, ranks: Ranks) -> Tokenizer:
    """Return the tokenizer for a long text, which all ranks read together. Each encodes some of its pieces."""

    def encode_arrays(texts: Sequence[str]) -> list[np.ndarray]:
        if len(texts) < 2:
            return tokenizer.encode_arrays(texts)
        by_rank = ranks.gather(tokenizer.encode_arrays(texts[ranks.rank :: ranks.size]))
        return [by_rank[number % ranks.size][number // ranks.size] for number in range(len(texts))]

    shared = copy(tokenizer)
    shared.encode_arrays = encode_arrays  # type: ignore[method-assign]
    return shared


_worker_reader: _BlockReader


def _in_processes(reader: _BlockReader, blocks: Iterator[Block], processes: int) -> Iterator[_Done]:
    # Any other start method would run the user's script again, and load the tokenizer again.
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start_worker, (reader,))
    pending: deque[tuple[Block, Future[_Outcome] | None]] = deque()
    try:
        while True:
            for block in islice(blocks, 3 * processes - len(pending)):
                pending.append((block, None if block.is_long else pool.submit(_read_in_worker, block)))
            if not pending:
                return
            block, future = pending.popleft()
            yield block, future.result() if future else None
    except BrokenProcessPool as error:
        raise UserError("A tokenizing process was killed, perhaps for lack of memory. Free some and retry.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(reader: _BlockReader) -> None:
    global _worker_reader
    _worker_reader = reader
    gc.freeze()  # Scanning the parent's objects would copy their pages.
    gc.set_threshold(50_000)  # Otherwise a block's rows are scanned again and again.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A worker that outlived a killed build would keep the lock on its dataset."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _read_in_worker(block: Block) -> _Outcome:
    return _worker_reader.read(block)
