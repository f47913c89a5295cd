"""Splits on disk, in the layout of a Hugging Face DatasetDict.

The files are written and mapped directly, so that rows stream to disk and a run need not import `datasets`.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
from tqdm import tqdm

from infctx.data.store.dataset import MASK_COLUMN, STARTS_COLUMN, TOKENS_COLUMN, FlatRows, Split
from infctx.errors import UserError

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


def data_files(folder: Path) -> list[Path]:
    """The files that hold the rows of the train and test splits."""
    splits = (folder / name for name in ("train", "test"))
    return [file for split in splits if (split / _STATE_FILE).is_file() for file in _split_files(split)]


def open_split(folder: Path) -> Split:
    tables = [pa.ipc.open_stream(pa.memory_map(str(file))).read_all() for file in _split_files(folder)]
    return Split(pa.concat_tables(tables or [pa.table({})]), f"the {folder.name} split of {folder.parent}")


def write_dataset(folder: Path, splits: Mapping[str, Iterable[FlatRows]], fingerprint: str, with_starts: bool) -> None:
    for name, blocks in splits.items():
        _write_split(folder / name, blocks, fingerprint, with_starts)
    _write_json(folder / _INDEX_FILE, {"splits": list(splits)})


def _split_files(folder: Path) -> list[Path]:
    return [folder / file["filename"] for file in json.loads((folder / _STATE_FILE).read_bytes())["_data_files"]]


def _write_split(folder: Path, blocks: Iterable[FlatRows], fingerprint: str, with_starts: bool) -> None:
    folder.mkdir(parents=True)
    schema = _SCHEMA.append(pa.field(STARTS_COLUMN, pa.list_(pa.int32()))) if with_starts else _SCHEMA
    with (
        (folder / _ARROW_FILE).open("wb") as file,
        pa.ipc.new_stream(file, schema) as writer,
        tqdm(desc=f"Saving the {folder.name} split", unit=" tokens", unit_scale=True, disable=None, leave=False) as bar,
    ):
        for block in blocks:
            writer.write_batch(block.record_batch(with_starts))
            bar.update(len(block.tokens))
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


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2), encoding="utf-8")
