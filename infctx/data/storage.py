"""Splits on disk, in the layout of a Hugging Face DatasetDict.

The files are written and mapped directly, so that rows stream to disk and a run need not import `datasets`.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from infctx.data.batching import batches
from infctx.data.split import MASK_COLUMN, TOKENS_COLUMN, Split
from infctx.errors import UserError

TokensAndMask = tuple[np.ndarray, np.ndarray]

_INDEX_FILE = "dataset_dict.json"
_STATE_FILE = "state.json"
_ARROW_FILE = "data-00000-of-00001.arrow"
_SCHEMA = pa.schema({TOKENS_COLUMN: pa.list_(pa.int32()), MASK_COLUMN: pa.list_(pa.int8())})


def holds_dataset(folder: Path) -> bool:
    return (folder / _INDEX_FILE).is_file()


def open_dataset(folder: Path) -> tuple[Split, Split]:
    """The train and test splits. The test split is empty if the data set has none."""
    try:
        names = json.loads((folder / _INDEX_FILE).read_bytes())["splits"]
        if "train" not in names:
            raise UserError(
                f"The data set in data.data_path ({folder}) has the splits {names}. Name one of them 'train'."
            )
        return open_split(folder / "train"), open_split(folder / "test") if "test" in names else Split(pa.table({}))
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
        raise UserError(
            f"The data set in data.data_path ({folder}) is damaged: {error}\nCopy or build it again."
        ) from error


def open_split(folder: Path) -> Split:
    files = json.loads((folder / _STATE_FILE).read_bytes())["_data_files"]
    tables = [pa.ipc.open_stream(pa.memory_map(str(folder / file["filename"]))).read_all() for file in files]
    return Split(pa.concat_tables(tables or [pa.table({})]), f"the {folder.name} split of {folder.parent}")


def write_dataset(folder: Path, splits: dict[str, Iterable[TokensAndMask]], fingerprint: str) -> None:
    for name, rows in splits.items():
        write_split(folder / name, rows, fingerprint)
    _write_json(folder / _INDEX_FILE, {"splits": list(splits)})


def write_split(folder: Path, rows: Iterable[TokensAndMask], fingerprint: str) -> None:
    folder.mkdir(parents=True)
    with (folder / _ARROW_FILE).open("wb") as file, pa.ipc.new_stream(file, _SCHEMA) as writer:
        for batch in batches(rows, lambda row: len(row[0])):
            writer.write_batch(_record_batch(batch))
    state: dict[str, Any] = {
        "_data_files": [{"filename": _ARROW_FILE}],
        "_fingerprint": f"{fingerprint[:16]}-{folder.name}",
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": None,
    }
    _write_json(folder / _STATE_FILE, state)
    _write_json(folder / "dataset_info.json", {})


def _record_batch(rows: list[TokensAndMask]) -> pa.RecordBatch:
    offsets = pa.array(np.cumsum([0, *(len(tokens) for tokens, _ in rows)]), pa.int32())
    tokens = np.concatenate([tokens for tokens, _ in rows], dtype=np.int32)
    mask = np.concatenate([mask for _, mask in rows], dtype=np.int8)
    return pa.record_batch([pa.ListArray.from_arrays(offsets, values) for values in (tokens, mask)], schema=_SCHEMA)


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2), encoding="utf-8")
