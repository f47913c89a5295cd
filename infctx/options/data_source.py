"""The `data:` keys that say what to read."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """Where the data comes from."""

    source: str | None = None
    """The kind of files to build from: text, json (one array, or one object per line) or csv.
    With null, nothing is built and data_path must already hold a data set."""

    source_data_dir: str | None = None
    """The file to read, or a folder to search, subfolders included, for files of the source's kind."""

    source_dataset_params: dict[str, Any] | None = None
    """Details of how to read the files. {sample_by: line} makes each line of a text file a document, where the
    default is one document per file. {delimiter: ";"} sets the separator of a CSV file.
    {data_files: "**/*.py"} picks the files in source_data_dir by a pattern instead of by their extension."""
