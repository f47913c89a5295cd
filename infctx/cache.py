"""The old home of `cache_directory`, until its callers have moved."""

from infctx.files import cache_directory as cache_directory
