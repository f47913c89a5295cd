"""Forwards old names until their callers have moved."""

# ruff: noqa
import logging

from infctx.data.datapack import config as _config

log = logging.getLogger(__name__)


def read_datapack(config, make_options=None):
    return _config.read_datapack(config)


def build_datapack(config, vocab_size, make_options, *, prepare_entry, in_folder, skip_setup):
    from infctx.data.prepare import _Preparer

    class Preparer(_Preparer):
        def _entry(self, options):
            return prepare_entry(options, vocab_size)

    datapack = _config.read_datapack(config, skip_setup)
    return in_folder(datapack.options, lambda folder: Preparer(vocab_size, None, None, None)._datapack(datapack, folder))
