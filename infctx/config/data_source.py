"""The `data:` keys that name the source."""

import os
from dataclasses import dataclass
from typing import Any

_FILE_KINDS = ("text", "json", "csv", "tsv", "parquet", "binidx")


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """Where the data comes from."""

    source: str | None = None
    """What to build the dataset from: a file type (text, json, csv, tsv, parquet or binidx), with the files in
    source_data_dir; the name of a Hugging Face dataset, such as openai/gsm8k; or a directory that holds one, as
    downloaded or as saved by save_to_disk. With null, nothing is built and data_path must already hold a dataset."""

    source_data_dir: str | None = None
    """The file to read, or a directory to search, subdirectories included, for files of the source's type. They may be
    compressed (gz, bz2, xz, zst or zip). A file such as test.jsonl beside train.jsonl is held out for validation. For a
    Hugging Face dataset, this is the subdirectory to read."""

    source_dataset_params: dict[str, Any] | None = None
    """Options for reading the source. {sample_by: line} makes each line of a text file a document, not each file.
    {delimiter: ";"} sets a CSV file's separator. {data_files: "**/*.py"} picks files by a pattern, not by extension.
    For a Hugging Face dataset, these are arguments of load_dataset, such as {name: main} to choose a subset."""

    source_dataset_split: str = "train"
    """The split of a Hugging Face dataset to train on. A range of its rows may follow the name, as in train[:1000].
    With all, no split or file is held out for its name."""

    source_validation_split: str | None = None
    """The split of a Hugging Face dataset to validate on, which is never trained on. By default it is the split named
    validation, or else test; without either, test_split holds out some rows."""

    validation_data_dir: str | None = None
    """A file or directory, of the same type as the source, with the rows to validate on. They are never trained on, and
    replace the rows that test_split would hold out."""

    cache_dir: str | None = None
    """The directory in which Hugging Face datasets are kept once downloaded. The default is Hugging Face's own,
    usually ~/.cache/huggingface. Set it if that disk is small."""

    def __post_init__(self) -> None:
        kind = str(self.source).lower()
        # A dataset in a directory called JSON stays that dataset.
        if kind in _FILE_KINDS and not os.path.isdir(f"{self.source}/{self.source_data_dir or ''}"):
            object.__setattr__(self, "source", kind)
