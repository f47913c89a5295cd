"""The first rows that a config would train on, found without building anything."""

import logging
from itertools import islice
from pathlib import Path

from infctx.config.data import DataOptions
from infctx.data.formats.key_checks import check_columns
from infctx.data.loading import load_data
from infctx.data.pipeline import shaped_rows, tokenizer_for
from infctx.data.sources.open import effective_options, open_source
from infctx.data.stats import DatasetStats
from infctx.data.store.arrow_files import holds_dataset
from infctx.data.store.manifest import read_manifest
from infctx.data.store.remote import holds_foreign_dataset, is_remote
from infctx.data.tokenize import Tokenized
from infctx.tokenizer import Tokenizer, default_tokenizer, load_tokenizer

log = logging.getLogger(__name__)


def first_rows(
    options: DataOptions, vocab_size: int | None, count: int, model_tokenizer: str | None = None
) -> tuple[list[Tokenized], Tokenizer, DatasetStats]:
    """The rows, a tokenizer that can decode them, and the account so far."""
    account = DatasetStats()
    if options.streaming or not trains_on_what_is_saved(options):
        if options.dataloader_swap_train_test_split:
            log.warning("These rows are from the source. With dataloader_swap_train_test_split, only test rows train.")
        source = open_source(options, streaming=True)
        options = effective_options(options, source)
        tokenizer = tokenizer_for(options, vocab_size)
        check_columns(source, options)
        rows = list(islice(shaped_rows(source, tokenizer, options, account, is_train=True), count))
        if tokenizer.name != "binidx":
            return rows, tokenizer, account
        name = None
    else:  # Training would take what is saved, so that is what to show.
        data = load_data(options, vocab_size)
        rows = [Tokenized(row.tokens, row.mask, starts=row.starts) for row in islice(data.train, count)]
        name = data.tokenizer or options.tokenizer
    if name is None or name == "binidx":
        name = model_tokenizer or (default_tokenizer(vocab_size) if vocab_size else "world")
        log.warning(f"Nothing says which tokenizer made these ids. They are decoded with {name!r}.")
    return rows, load_tokenizer(name, auto_tokenizer=options.autoTokenizer), account


def trains_on_what_is_saved(options: DataOptions) -> bool:
    if options.source is None or options.skip_datapath_setup:
        return True
    if is_remote(options.data_path):
        return holds_foreign_dataset(str(options.data_path), options.data_path_storage_options, options.cache_dir)
    folder = Path(str(options.data_path)).expanduser()
    return holds_dataset(folder) and read_manifest(folder) is None
