"""Moved to infctx.cli.models. This file goes once its callers have moved."""

from infctx.cli.models import init as init
