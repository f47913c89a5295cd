"""Forwards old names until their callers have moved."""

# ruff: noqa
from infctx.data.checks import check_columns
