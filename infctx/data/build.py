"""From a source to a saved data set. Rows stream to disk once, and are then copied in the order that is wanted."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from infctx.config.data import DataOptions
from infctx.data.batching import batches
from infctx.data.formats.key_checks import check_columns
from infctx.data.holdout.splitting import Documents, split_rechunked, split_whole
from infctx.data.packing import pack
from infctx.data.pipeline import source_documents
from infctx.data.sources.open import Source
from infctx.data.stats import DatasetStats
from infctx.data.store.arrow_files import write_dataset
from infctx.data.store.spool import Layout, Spool, spooling
from infctx.data.tokenize import Tokenized
from infctx.tokenizer import Tokenizer


class Built(NamedTuple):
    accounts: dict[str, DatasetStats]
    """Of each part of the source, by its title."""
    has_own_test: bool


def build(folder: Path, source: Source, tokenizer: Tokenizer, options: DataOptions, fingerprint: str) -> Built:
    """Write the dataset into the empty `folder`."""
    check_columns(source, options)
    train = _documents(source, tokenizer, options, is_train=True)
    test = None if source.test is None else _documents(source.test, tokenizer, options, is_train=False)
    accounts = {"Source data": train.account} | ({"Source's validation data": test.account} if test else {})
    # The test split, the order and the packs depend on all rows, so these go to disk first.
    with spooling(folder / "spool") as spool:
        if options.chunk_size:
            sides = split_rechunked(spool, folder, train, test, tokenizer.end_token, options)
        else:
            sides = split_whole(spool, train, test, options)
        arranged = _arranged(spool, sides.train, tokenizer, options, train.account)
        layouts = {"train": arranged, "test": Layout(sides.test)}
        splits = {name: spool.blocks(layout, options.processing_max_batch_size) for name, layout in layouts.items()}
        write_dataset(folder, splits, fingerprint, with_starts=arranged.mark_starts)
    return Built(accounts, sides.has_own_test)


def _documents(source: Source, tokenizer: Tokenizer, options: DataOptions, is_train: bool) -> Documents:
    account = DatasetStats()

    def pieces() -> Iterator[Tokenized]:
        title = "Tokenizing" if is_train else "Tokenizing the validation data"
        with tqdm(desc=title, unit=" tokens", unit_scale=True, disable=None, leave=False) as bar:
            documents = source_documents(source, tokenizer, options, account, is_train=is_train)
            for batch in batches(documents, lambda piece: len(piece.tokens)):
                bar.set_postfix_str(f"{account.rows_read:,} rows read", refresh=False)
                bar.update(sum(len(piece.tokens) for piece in batch))
                yield from batch

    return Documents(pieces(), account)


def _arranged(
    spool: Spool, rows: np.ndarray, tokenizer: Tokenizer, options: DataOptions, account: DatasetStats
) -> Layout:
    if options.keeps_order:
        lengths = spool.lengths(rows)
        rows = rows[np.argsort(lengths if options.sort_asc else -lengths, kind="stable")]
        account.arrangement.append(f"sorted the training rows, {'shortest' if options.sort_asc else 'longest'} first")
    if options.packs:
        layout = pack(spool, rows, tokenizer.end_token, options)
        account.arrangement.append(f"packed {len(rows):,} training rows into {layout.rows:,}")
    else:
        layout = Layout(rows[::-1] if options.reverse_train_dataset_before_save else rows)
    if options.reverse_train_dataset_before_save:
        account.arrangement.append("reversed the training rows")
    return layout
