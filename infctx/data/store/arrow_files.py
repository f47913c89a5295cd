"""Forwards old names until their callers have moved."""

# ruff: noqa
from infctx.data.store.dataset import holds_dataset
