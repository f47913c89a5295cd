"""Forwards old names until their callers have moved."""

# ruff: noqa
from infctx.data.datapack import config as _config


def read_datapack(config, make_options=None):
    return _config.read_datapack(config)
