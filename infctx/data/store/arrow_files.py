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


def holds_dataset(directory: Path) -> bool:
    return (directory / _INDEX_FILE).is_file()


def open_dataset(directory: Path, name: str | None = None) -> tuple[Split, Split]:
    """Map the train split and the test split, which may be empty. Messages use `name` in place of the directory."""
    try:
        names = json.loads((directory / _INDEX_FILE).read_bytes())["splits"]
        if "train" not in names:
            raise UserError(
                f"The dataset in data.data_path ({directory}) has the splits {names}. Name one of them 'train'."
            )
        train = _open_split(directory / "train", f"the train split of {name or directory}")
        if "test" not in names:
            return train, Split(pa.table({}))
        return train, _open_split(directory / "test", f"the test split of {name or directory}")
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
        raise UserError(
            f"The dataset in data.data_path ({directory}) is damaged: {error}\nCopy or build it again."
        ) from error


def data_files(directory: Path) -> list[Path]:
    """The files that hold the rows of the train and test splits."""
    splits = (directory / name for name in ("train", "test"))
    return [file for split in splits if (split / _STATE_FILE).is_file() for file in _split_files(split)]


def _open_split(directory: Path, name: str) -> Split:
    tables = [pa.ipc.open_stream(pa.memory_map(str(file))).read_all() for file in _split_files(directory)]
    return Split(pa.concat_tables(tables or [pa.table({})]), name)


def write_dataset(
    directory: Path, splits: Mapping[str, Iterable[FlatRows]], fingerprint: str, with_starts: bool
) -> None:
    for name, blocks in splits.items():
        _write_split(directory / name, blocks, fingerprint, with_starts)
    _write_json(directory / _INDEX_FILE, {"splits": list(splits)})


def _split_files(directory: Path) -> list[Path]:
    return [directory / file["filename"] for file in json.loads((directory / _STATE_FILE).read_bytes())["_data_files"]]


def _write_split(directory: Path, blocks: Iterable[FlatRows], fingerprint: str, with_starts: bool) -> None:
    directory.mkdir(parents=True)
    schema = _SCHEMA.append(pa.field(STARTS_COLUMN, pa.list_(pa.int32()))) if with_starts else _SCHEMA
    with (
        (directory / _ARROW_FILE).open("wb") as file,
        pa.ipc.new_stream(file, schema) as writer,
        tqdm(
            desc=f"Saving the {directory.name} split", unit=" tokens", unit_scale=True, disable=None, leave=False
        ) as bar,
    ):
        for block in blocks:
            writer.write_batch(block.record_batch(with_starts))
            bar.update(len(block.tokens))
    state: dict[str, Any] = {
        "_data_files": [{"filename": _ARROW_FILE}],
        "_fingerprint": f"{fingerprint[:16]}-{directory.name}",
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": None,
    }
    _write_json(directory / _STATE_FILE, state)
    _write_json(directory / "dataset_info.json", {})


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2), encoding="utf-8")
