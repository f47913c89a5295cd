"""Open a directory that `save_to_disk` wrote for a Dataset or a DatasetDict."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from infctx.data.sources.arrow import read_arrow
from infctx.data.sources.files import File
from infctx.data.sources.row import Row, Source
from infctx.errors import UserError


def is_saved(directory: Path) -> bool:
    is_single = (directory / "state.json").is_file() and (directory / "dataset_info.json").is_file()
    return is_single or (directory / "dataset_dict.json").is_file()


def saved_splits(directory: Path) -> dict[str, Source]:
    """Return the splits of a `save_to_disk` directory. A single Dataset counts as the split `train`."""
    try:
        if not (directory / "dataset_dict.json").is_file():
            return {"train": _saved_split(directory)}
        names = json.loads((directory / "dataset_dict.json").read_bytes())["splits"]
        return {name: _saved_split(directory / name) for name in names}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"The dataset saved in {directory} is damaged: {error}\nCopy or save it again.") from error


def _saved_split(directory: Path) -> Source:
    entries = json.loads((directory / "state.json").read_bytes())["_data_files"]
    files = [directory / entry["filename"] for entry in entries]
    return Source(files, partial(_saved_rows, files))


def _saved_rows(files: list[Path]) -> Iterator[Row]:
    for file in files:
        yield from read_arrow(File.at(file))
