"""Rows from Python as a source.

They are written once to a JSON Lines file that is named after its content. Fingerprints, resuming and other ranks then
see an ordinary file, and an error about line N of it is about row N, counted from 1.
"""

import datetime
import hashlib
import json
import logging
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from infctx.config.load import Config
from infctx.data.prepare import uses_saved_data
from infctx.data.sources.arrow import dataset_rows
from infctx.data.sources.row import Number
from infctx.data.sources.splits import HELD_OUT_SPLITS
from infctx.errors import UserError, first_line
from infctx.files import cache_directory, discard, fsync, staging_path, writing

log = logging.getLogger(__name__)

Rows = Iterable[Mapping[str, object]]
"""A `datasets.Dataset`, or a list or other finite iterable of dictionaries."""

_encode = json.JSONEncoder(ensure_ascii=False).encode
_NOT_FINITE = {"inf": "Infinity", "-inf": "-Infinity", "nan": "NaN"}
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


def source_keys(rows: Rows | Mapping[str, Rows], validation_rows: Rows | None = None) -> dict[str, str]:
    """Return the `data:` keys of a source that gives these rows.

    Of a `DatasetDict`, the split `train` is trained on. Without `validation_rows`, its validation split is held out,
    or else its test split.
    """
    if isinstance(rows, Mapping):
        rows, validation_rows = _choose_splits(rows, validation_rows)
    keys = {"source": "json", "source_data_dir": str(_save(rows, "training"))}
    if validation_rows is not None:
        keys["validation_data_dir"] = str(_save(validation_rows, "validation"))
        if keys["validation_data_dir"] == keys["source_data_dir"]:
            raise UserError(
                "The validation rows are the same as the training rows. "
                "Pass other rows, or none so that data.test_split holds some out."
            )
    return keys


def _choose_splits(splits: Mapping[str, Rows], validation_rows: Rows | None) -> tuple[Rows, Rows | None]:
    if "train" not in splits:
        raise UserError(
            f"The data has the keys {list(splits)}, but no split 'train'. "
            "Pass one split, or a list with a dictionary for each row."
        )
    held_out = [name for name in HELD_OUT_SPLITS if name in splits and validation_rows is None][:1]
    if unused := [str(name) for name in splits if name not in ("train", *held_out)]:
        log.warning(f"These splits of the dataset are not used: {', '.join(unused)}.")
    return splits["train"], splits[held_out[0]] if held_out else validation_rows


def _save(rows: Rows, purpose: str) -> Path:
    """Write the rows to the cache directory, unless they are there already, and return the file."""
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
        raise UserError(f"The {purpose} rows are {rows!r:.60}. Pass a datasets.Dataset or a list of dictionaries.")
    directory = cache_directory() / "rows"
    staged, digest, number = staging_path(directory / "rows.jsonl"), hashlib.sha256(), 0
    try:
        with writing(directory):
            directory.mkdir(parents=True, exist_ok=True)
            with staged.open("wb") as stream:
                for number, row in enumerate(_dictionaries(rows, purpose), start=1):
                    line = _line(row, f"Row {number} of the {purpose} rows")
                    digest.update(line)
                    stream.write(line)
            if not number:
                raise UserError(f"There are no {purpose} rows. Pass at least one.")
            file = directory / f"{digest.hexdigest()[:32]}.jsonl"
            if not file.is_file() or file.stat().st_size != staged.stat().st_size:
                fsync(staged)
                staged.replace(file)
            return file
    finally:
        discard(staged)


def _dictionaries(rows: Rows, purpose: str) -> Iterable[object]:
    datasets = sys.modules.get("datasets")  # It is slow to import, and whoever has a Dataset has imported it.
    if datasets and isinstance(rows, datasets.Dataset) and rows.format["type"] != "custom":
        return (row.cells for row in dataset_rows(rows, f"The {purpose} dataset"))
    return rows


def _line(row: object, place: str) -> bytes:
    if not isinstance(row, Mapping):
        raise UserError(f'{place} is {row!r:.60}. Each row must be a dictionary such as {{"text": "..."}}.')
    try:
        # A lone surrogate becomes its JSON escape, and is reported when the row is read.
        return f"{_to_json(row)}\n".encode(errors="backslashreplace")
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(
            f"{place} cannot be written as JSON: {first_line(error)}. "
            "Use text, numbers, booleans, lists and dictionaries."
        ) from error


def _to_json(value: object) -> str:
    """Serialize like `json.dumps`, but keep the digits of each number, and accept arrays, tensors and dates."""
    if type(value) is int:
        return str(value)
    if isinstance(value, Number | Decimal | np.floating):
        return _NOT_FINITE.get(str(value), str(value))
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_encode(str(key))}: {_to_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_to_json, value)) + "]"
    if hasattr(value, "tolist"):
        return _to_json(value.tolist())
    return _encode(str(value) if isinstance(value, datetime.date | datetime.time) else value)
