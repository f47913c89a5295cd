"""The pipeline from a source to a saved data set. Each stage is a generator, so rows stream through it."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from infctx.data.account import Account
from infctx.data.formats import check_custom_text_key, documents
from infctx.data.shaping import shape, split_rows
from infctx.data.sources import Source
from infctx.data.split import Split
from infctx.data.storage import open_split, write_dataset, write_split
from infctx.data.tokens import Tokenized, tokenize
from infctx.errors import UserError
from infctx.options.data import DataOptions
from infctx.tokenizer import Tokenizer


def build(folder: Path, source: Source, tokenizer: Tokenizer, options: DataOptions, fingerprint: str) -> Account:
    """Writes the data set into the empty `folder`."""
    if options.custom_text_key:
        check_custom_text_key(source, options.custom_text_key)
    account = Account()
    tokenized = tokenize(documents(source, options, account), tokenizer, options.add_end_token)
    # The test split depends on the number of rows, so they all go to disk first.
    scratch = folder / "unsplit"
    write_split(scratch, shape(tokenized, options, account), fingerprint)
    rows = open_split(scratch)
    if not rows:
        remedy = "Change the setting named, or add data." if "data." in "".join(account.dropped) else "Check its files."
        raise UserError(
            f"Nothing is left to train on from data.source_data_dir ({options.source_data_dir}): "
            f"{account.summary()}.\n{remedy}"
        )
    train, test = split_rows(len(rows), options)
    write_dataset(folder, {"train": _selected(rows, train), "test": _selected(rows, test)}, fingerprint)
    del rows  # Some file systems cannot delete a file that is still mapped.
    shutil.rmtree(scratch)
    return account


def _selected(rows: Split, numbers: np.ndarray) -> Iterator[Tokenized]:
    for number in numbers:
        sample = rows[number]
        yield Tokenized(sample.tokens, sample.mask)
