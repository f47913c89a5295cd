"""The rows to score: a split of prepared data, or rows straight from their source."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice

from infctx.config.data import DataOptions
from infctx.data.formats.key_checks import check_columns
from infctx.data.formats.notices import Notices
from infctx.data.pipeline import shaped_rows, tokenizer_for
from infctx.data.prepare import PreparedData
from infctx.data.sources.open import effective_options, open_source
from infctx.data.stats import DatasetStats
from infctx.data.tokenize import Tokenized
from infctx.errors import UserError
from infctx.evaluate.passages import Row

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rows:
    read: Callable[[], Iterable[Row]]
    """Gives the same rows each time."""
    split: str
    """test, train or all."""
    tokenizer: str | None
    """The name of the one that made the ids, if that is known."""


def prepared_rows(data: PreparedData, split: str | None, limit: int | None, tokenizer: str | None) -> Rows:
    split = split or "test"
    if split == "test" and not data.test:
        raise _no_test_rows()
    parts = {"test": [data.test], "train": [data.train], "all": [data.train, data.test]}[split]
    return Rows(lambda: islice(chain(*parts), limit), split, tokenizer)


def streamed_rows(options: DataOptions, vocab_size: int, split: str | None, limit: int | None, is_bare: bool) -> Rows:
    """Nothing is written. `is_bare` says that the user named a file or folder, which needs no test rows."""
    source = open_source(options, streaming=True)
    options = effective_options(options, source)
    tokenizer = tokenizer_for(options, vocab_size)
    with _saying_where_keys_go(is_bare):
        check_columns(source, options)
    split = split or ("all" if is_bare and source.test is None else "test")
    if split == "test" and source.test is None:
        raise _no_test_rows()
    test_limit = None if is_bare or split == "all" else options.streaming_validation_rows  # As in validation.
    notices, is_first_pass = Notices(), True

    def advised(rows: Iterable[Tokenized]) -> Iterator[Tokenized]:
        with _saying_where_keys_go(is_bare):
            yield from rows

    def read() -> Iterator[Tokenized]:
        nonlocal is_first_pass
        account, parts, count = DatasetStats(), [], 0
        if split != "test":
            parts.append(shaped_rows(source, tokenizer, options, account, is_train=True, notices=notices))
        if split != "train" and source.test is not None:
            test = shaped_rows(source.test, tokenizer, options, account, is_train=False, notices=notices)
            parts.append(islice(test, test_limit))
        for count, row in enumerate(advised(islice(chain(*parts), limit)), 1):
            _check_ids(row, count, vocab_size)
            yield row
        if not count:
            raise UserError(f"Nothing is left to score: {account.summary()}. Change the setting named, or add data.")
        if is_first_pass and (account.has_omissions or account.selection):
            log.warning(f"On the way to the scored rows: {account.summary()}.")
        if is_first_pass and split == "test" and count == test_limit:
            log.info(f"Only the first {count:,} test rows are scored (data.streaming_validation_rows).")
        is_first_pass = False

    has_ids = tokenizer.name == "binidx" or (options.source == "binidx" and not options.tokenizer)
    return Rows(read, split, None if has_ids else tokenizer.name)


@contextmanager
def _saying_where_keys_go(is_bare: bool) -> Iterator[None]:
    """The remedy for a bad row names data keys, and someone who names only a file may have no config."""
    try:
        yield
    except UserError as error:
        if not is_bare:
            raise
        raise UserError(
            f"{error}\nTo set data keys, save them as YAML and add -c FILE, or give --data.KEY=VALUE."
        ) from error


def _check_ids(row: Tokenized, number: int, vocab_size: int) -> None:
    for token in (row.tokens.min(), row.tokens.max()):
        if not 0 <= token < vocab_size:
            raise UserError(
                f"The data's sample {number:,} holds the token id {token}, but the model's ids run from 0 to "
                f"{vocab_size - 1}. Use the model's own tokenizer (--tokenizer), or ids that it made."
            )


def _no_test_rows() -> UserError:
    return UserError("The data has no test rows. Score the others with --split train, and --rows N if they are many.")
