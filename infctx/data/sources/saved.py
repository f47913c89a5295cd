"""A folder written by the `save_to_disk` of a DatasetDict or a Dataset, as a source."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from infctx.data.sources.arrow import read_arrow
from infctx.data.sources.files import File
from infctx.data.sources.row import Row, Source
from infctx.errors import UserError


def is_saved(folder: Path) -> bool:
    is_single = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_single or (folder / "dataset_dict.json").is_file()


def saved_splits(folder: Path) -> dict[str, Source]:
    """A single Dataset counts as the split `train`."""
    try:
        if not (folder / "dataset_dict.json").is_file():
            return {"train": _split(folder)}
        names = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
        return {name: _split(folder / name) for name in names}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"The data set saved in {folder} is damaged: {error}\nCopy or save it again.") from error


def _split(folder: Path) -> Source:
    entries = json.loads((folder / "state.json").read_bytes())["_data_files"]
    files = [folder / entry["filename"] for entry in entries]
    return Source(files, partial(_rows, files))


def _rows(files: list[Path]) -> Iterator[Row]:
    for file in files:
        yield from read_arrow(File.at(file))
