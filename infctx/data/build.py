"""From a source to a saved data set. Rows stream to disk once, and are then copied in the order that is wanted."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from infctx.data.account import Account
from infctx.data.batching import batches
from infctx.data.formats.detect import check_columns
from infctx.data.packing import pack
from infctx.data.pipeline import shaped_rows
from infctx.data.shaping import split_rows
from infctx.data.sources import Source
from infctx.data.split import FlatRows
from infctx.data.spool import Layout, Spool, spooling
from infctx.data.storage import write_dataset
from infctx.errors import UserError
from infctx.options.data import DataOptions
from infctx.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def build(
    folder: Path, source: Source, tokenizer: Tokenizer, options: DataOptions, fingerprint: str
) -> dict[str, Account]:
    """Writes the data set into the empty `folder`. Returns the account of each part of the source, by its title."""
    check_columns(source, options)
    account = Account()
    accounts = {"Source data": account}
    with spooling(folder) as spool:
        # The test split, the order and the packs depend on all rows, so these go to disk first.
        train = spool.extend(_tokenized(source, tokenizer, options, account, is_train=True))
        if not len(train):
            raise _nothing_left(account, options)
        test = train[:0]
        if source.test is not None:
            accounts["Source's validation data"] = test_account = Account()
            test = spool.extend(_tokenized(source.test, tokenizer, options, test_account, is_train=False))
            if not len(test):
                log.warning(
                    f"Nothing is left of the source's validation data ({test_account.summary()}), "
                    "so data.test_split holds out training rows instead."
                )
        if len(test):
            _warn_of_idle_split_keys(options)
        else:
            train, test = split_rows(len(train), options)
            account.arrangement.append(f"held out {len(test):,} of them for validation (data.test_split)")
        layouts = {"train": _arranged(spool, train, tokenizer, options, account), "test": Layout(test)}
        splits = {name: spool.blocks(layout, options.processing_max_batch_size) for name, layout in layouts.items()}
        write_dataset(folder, splits, fingerprint, with_starts=layouts["train"].mark_starts)
    return accounts


def _tokenized(
    source: Source, tokenizer: Tokenizer, options: DataOptions, account: Account, is_train: bool
) -> Iterator[FlatRows]:
    rows = shaped_rows(source, tokenizer, options, account, is_train=is_train)
    title = "Tokenizing" if is_train else "Tokenizing the validation data"
    with tqdm(desc=title, unit=" tokens", unit_scale=True, disable=None, leave=False) as bar:
        for batch in batches(rows, lambda row: len(row.tokens)):
            block = FlatRows.of(batch)
            bar.set_postfix_str(f"{account.rows_read:,} rows read", refresh=False)
            bar.update(len(block.tokens))
            yield block


def _arranged(spool: Spool, rows: np.ndarray, tokenizer: Tokenizer, options: DataOptions, account: Account) -> Layout:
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


def _warn_of_idle_split_keys(options: DataOptions) -> None:
    for key in ("test_split", "test_split_shuffle"):
        if getattr(options, key) != getattr(DataOptions, key):
            log.warning(f"data.{key} has no effect: the source has validation data of its own.")


def _nothing_left(account: Account, options: DataOptions) -> UserError:
    key = "source_data_dir" if options.source_data_dir else "source"
    names_setting = "data." in "".join([*account.dropped, *account.selection])
    return UserError(
        f"Nothing is left to train on from data.{key} ({getattr(options, key)}): {account.summary()}.\n"
        + ("Change the setting named, or add data." if names_setting else "Check its files.")
    )
