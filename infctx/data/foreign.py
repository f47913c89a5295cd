"""A dataset that another program saved, such as RWKV-infctx-trainer. Nothing records what it was made from."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from infctx.config.data import DataOptions
from infctx.console import without_warnings
from infctx.data.sources.open import open_source
from infctx.data.store.arrow_files import data_files
from infctx.data.store.fingerprint import is_local
from infctx.errors import UserError
from infctx.mismatch import Mismatch, report_mismatch


def check_not_stale(folder: Path, sources: Iterable[DataOptions], key: str) -> None:
    """Stop if a local source file is newer than the dataset in `folder`, which the option `key` names."""
    saved = max((file.stat().st_mtime_ns for file in data_files(folder)), default=None)
    files = (file for options in sources for file in _local_files(options))
    if saved is not None and (newer := next((file for file in files if file.stat().st_mtime_ns > saved), None)):
        report_mismatch(
            Mismatch.STALE_DATA,
            f"{newer} is newer than the dataset in {folder}, which another program built. "
            "infctx never rebuilds such a dataset, so changes to the file are not trained.",
            f"To build from the source, name a new folder in {key}. "
            "To use the saved dataset as it is, set data.skip_datapath_setup: true.",
        )


def _local_files(options: DataOptions) -> list[Path]:
    if options.source is not None and is_local(options):
        with suppress(UserError), without_warnings():  # The dataset does not need its source.
            return open_source(options).files
    return []
