"""Moved to infctx.weights.write. This file goes once its callers have moved."""

from infctx.weights.write import rounded as rounded
