"""Forwards old names until their callers have moved."""

# ruff: noqa
from infctx.data.metadata import on_this_machine, template_of, tokenizer_settings
