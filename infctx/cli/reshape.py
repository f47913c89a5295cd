"""Moved to infctx.cli.models. This file goes once its callers have moved."""

from infctx.cli.models import merge as merge
from infctx.cli.models import resize as resize
