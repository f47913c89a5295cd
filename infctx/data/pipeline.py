"""Forwards old names until their callers have moved."""

# ruff: noqa
from infctx.data.checks import warn_of_ignored_keys
from infctx.data.tokenize import configured_tokenizer
from infctx.data.transform import SourceRows, shape


def tokenizer_for(options, vocab_size):
    tokenizer = configured_tokenizer(options, vocab_size)
    warn_of_ignored_keys(options, tokenizer)
    return tokenizer


def shaped_rows(source, tokenizer, options, account, *, is_train, notices=None):
    from dataclasses import replace

    rows = SourceRows(source if is_train else replace(source, test=source), options, tokenizer, notices)
    return rows.train(account) if is_train else rows.test(account)
