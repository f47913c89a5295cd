"""Moved to infctx.cli.models. This file goes once its callers have moved."""

from infctx.cli.models import export as export
