"""Forwards old names until their callers have moved."""

# ruff: noqa
from infctx.data.prepare import uses_saved_data as trains_on_what_is_saved
from infctx.data.preview import first_rows
