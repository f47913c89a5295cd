"""Samples straight from the source, for a corpus too large to prepare."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from itertools import count, islice
from pathlib import Path

import numpy as np

from infctx.data import checks
from infctx.data.account import Account
from infctx.data.fingerprint import fingerprint
from infctx.data.formats.detect import check_columns
from infctx.data.formats.notices import Notices
from infctx.data.pipeline import shaped_rows, tokenizer_for
from infctx.data.sources import effective_options, open_source
from infctx.data.split import Sample, from_rows
from infctx.data.tokens import Tokenized
from infctx.errors import UserError
from infctx.options.data import DataOptions

log = logging.getLogger(__name__)

_NEED_ALL_ROWS = (
    "packing_enable",
    "sort_by_length",
    "reverse_train_dataset_before_save",
    "dataloader_swap_train_test_split",
)
_GLANCE_BYTES = 1 << 16
_IDLE_KEYS = ("data_path", "test_split", "test_split_shuffle", "skip_datapath_setup")


class StreamedData:
    """Sample n depends on the seed, the source and n alone. Every rank reads them all, and trains on its share."""

    is_sorted = False

    def __init__(self, options: DataOptions, vocab_size: int | None) -> None:
        _check_options(options)
        self._source = open_source(options, streaming=True)
        options = effective_options(options, self._source)
        self._options, self._vocab_size = options, vocab_size
        self._tokenizer = tokenizer_for(options, vocab_size)
        self.tokenizer: str | None = self._tokenizer.name
        check_columns(self._source, options)
        marks = [_glance(file) for file in self._source.files]
        order = f"{options.streaming_shuffle_rows} {options.dataloader_shuffle_training}"
        self.fingerprint: str | None = hashlib.sha256(
            (fingerprint([*marks, self._source.identity], self._tokenizer, options) + order).encode()
        ).hexdigest()

        test_rows: Iterable[Tokenized] = ()
        if self._source.test is None:
            log.warning("There is no validation: a stream needs data.validation_data_dir or a test split for that.")
        else:
            test_rows = shaped_rows(self._source.test, self._tokenizer, options, Account(), is_train=False)
        self.test = from_rows(islice(test_rows, options.streaming_validation_rows), "the validation data")
        checks.check_token_ids(self.test, vocab_size, self.tokenizer)
        self.account = Account()
        """Of the pass over the source that is under way."""

    def samples(self, seed: int | None, skip: int) -> Iterator[Sample]:
        """Endless, from sample number `skip` on, and in the source's order without a `seed`."""
        if skip:
            log.info(f"Reading past the {skip:,} samples that are already trained.")
        return islice(self._passes(seed), skip, None)

    def _passes(self, seed: int | None) -> Iterator[Sample]:
        notices = Notices()
        for number in count():
            self.account = Account()
            rows = shaped_rows(
                self._source, self._tokenizer, self._options, self.account, is_train=True, notices=notices
            )
            samples: Iterator[Sample] = (self._checked(index, row) for index, row in enumerate(rows))
            if seed is not None:
                samples = _shuffled(
                    samples, self._options.streaming_shuffle_rows, np.random.default_rng([seed, number])
                )
            if (first := next(samples, None)) is None:
                raise UserError(f"Nothing is left to train on: {self.account.summary()}. Change the setting named.")
            yield first
            yield from samples
            log.warning(f"The stream has ended ({self.account.summary()}), so pass {number + 2} over it begins.")

    def _checked(self, index: int, row: Tokenized) -> Sample:
        if self._vocab_size is not None and not 0 <= row.tokens.min() <= row.tokens.max() < self._vocab_size:
            checks.check_token_ids(from_rows([row], f"the stream's sample {index:,}"), self._vocab_size, self.tokenizer)
        return Sample(index, row.tokens.astype(np.int64), row.mask.astype(bool))


def _glance(file: Path) -> str:
    """The size and both ends stand in for the content, which is too much to read ahead of the run."""
    size = file.stat().st_size
    with file.open("rb") as content:
        start = content.read(_GLANCE_BYTES)
        content.seek(max(0, size - _GLANCE_BYTES))
        return f"{size} {hashlib.sha256(start + content.read()).hexdigest()}"


def _shuffled(samples: Iterator[Sample], size: int, rng: np.random.Generator) -> Iterator[Sample]:
    waiting = list(islice(samples, size))
    for sample in samples:
        index = rng.integers(size)
        drawn, waiting[index] = waiting[index], sample
        yield drawn
    yield from (waiting[index] for index in rng.permutation(len(waiting)))


def require_streamable_source(options: DataOptions) -> None:
    if options.source is None or options.datapack_config_path:
        raise UserError("data.streaming needs a data.source, and does not work with a datapack.")


def _check_options(options: DataOptions) -> None:
    require_streamable_source(options)
    for key in _NEED_ALL_ROWS:
        if getattr(options, key):
            raise UserError(f"data.{key} needs all rows at once, so it does not work with data.streaming. Remove one.")
    for key in ("dataset_offset", "dataset_length"):
        if 0 < getattr(options, key) < 1:
            raise UserError(f"data.{key} is a fraction, but a stream's length is unknown. Give a number of rows.")
    if idle := [key for key in _IDLE_KEYS if getattr(options, key) != getattr(DataOptions, key)]:
        log.warning(f"With data.streaming, these keys have no effect: {', '.join(idle)}.")
