"""Make rows in memory the source of a config."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from infctx.config.load import Config
from infctx.data.prepare import uses_saved_data
from infctx.data.sources.in_memory import Rows, source_keys
from infctx.errors import UserError

_SOURCE_KEYS = ("source", "source_data_dir", "validation_data_dir", "datapack_config_path", "skip_datapath_setup")


def with_rows(config: Config, rows: Rows, validation_rows: Rows | None) -> Config:
    """Return the config with the rows as its source. Without a `data_path`, they are tokenized in the cache."""
    named = [f"data.{key}" for key in _SOURCE_KEYS if getattr(config.data, key)]
    if named or config.datapack:
        raise UserError(f"Both rows and {named[0] if named else 'a datapack'} say what to read. Remove one of them.")

    keys: dict[str, Any] = source_keys(rows, validation_rows)
    if not (config.data.data_path or config.data.streaming):
        # Other settings get another directory, so that one run does not rebuild the data under another.
        settings = repr((keys, config.as_dict(skip_defaults=True).get("data"))).encode()
        keys["data_path"] = str(Path(keys["source_data_dir"]).with_name(hashlib.sha256(settings).hexdigest()[:32]))
    data = replace(config.data, **keys)
    if not data.streaming and uses_saved_data(data):
        raise UserError(
            f"data.data_path ({data.data_path!r}) holds a dataset that another program saved, which would be used "
            "in place of the rows. Remove the key, or name a new directory."
        )
    return replace(config, data=data)
