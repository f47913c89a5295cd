"""Forwards old names until their callers have moved."""

# ruff: noqa
from infctx.data.formats.rendering import jinja_template
