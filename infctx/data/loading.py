"""Forwards old names until their callers have moved."""

# ruff: noqa
from infctx.data.datapack.config import read_datapack
from infctx.data.prepare import prepare_data


def load_data(options, vocab_size, resumed=None):
    return prepare_data(options, vocab_size, resumed=resumed)


def load_datapack(config, vocab_size, skip_setup=False, resumed=None):
    return prepare_data(read_datapack(config, skip_setup), vocab_size, resumed=resumed)
