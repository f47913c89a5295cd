"""Moved to infctx.weights.targets. This file goes once its callers have moved."""

from infctx.weights.targets import EXPORT_VERSION as EXPORT_VERSION
from infctx.weights.targets import read_export_record as read_export_record
