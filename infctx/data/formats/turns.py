"""Forwards old names until their callers have moved."""

# ruff: noqa
from infctx.data.formats.types import Turn
