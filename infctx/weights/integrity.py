"""Moved to infctx.weights.tensor_files. This file goes once its callers have moved."""

from infctx.weights.tensor_files import DamagedFileError as DamagedFileError
