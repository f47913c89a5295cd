"""The stages that need only one row at a time, shared by building, previewing and streaming."""

from collections.abc import Iterator

from infctx.config.data import DataOptions
from infctx.data import checks
from infctx.data.formats.notices import Notices
from infctx.data.sources.open import Source
from infctx.data.stats import DatasetStats
from infctx.data.tokenize import Tokenized, tokenized_documents
from infctx.data.transform import selected, shape
from infctx.tokenizer import Tokenizer, default_tokenizer, load_tokenizer


def tokenizer_for(options: DataOptions, vocab_size: int | None) -> Tokenizer:
    """Also warns of keys that have nothing to do."""
    name = options.tokenizer or default_tokenizer(vocab_size)
    tokenizer = load_tokenizer(
        name, world_add_endoftext_token=options.world_add_endoftext_token, auto_tokenizer=options.autoTokenizer
    )
    checks.warn_of_idle_keys(options, tokenizer)
    return tokenizer


def shaped_rows(
    source: Source,
    tokenizer: Tokenizer,
    options: DataOptions,
    account: DatasetStats,
    *,
    is_train: bool,
    notices: Notices | None = None,
) -> Iterator[Tokenized]:
    """Rows ready to train on, in the source's order. The source is read only as they are asked for."""
    documents = source_documents(source, tokenizer, options, account, is_train=is_train, notices=notices)
    return shape(documents, options, account)


def source_documents(
    source: Source,
    tokenizer: Tokenizer,
    options: DataOptions,
    account: DatasetStats,
    *,
    is_train: bool,
    notices: Notices | None = None,
) -> Iterator[Tokenized]:
    """The tokenized documents, before any is limited in size or rechunked. A long one comes in pieces."""
    rows = selected(source, options, account) if is_train else source
    return tokenized_documents(rows, tokenizer, options, account, notices)
