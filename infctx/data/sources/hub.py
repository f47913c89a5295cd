"""Open a Hugging Face dataset, on the hub or in a local repository, as a source.

The `datasets` library only says which files make up each split. They are then read like any other file, because its
own readers retype cells (007 becomes 7, NA becomes nothing) and keep a second copy of the data.
"""

import json
import logging
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from infctx import network
from infctx.config.data import DataOptions
from infctx.data.sources.arrow import read_arrow, table_rows
from infctx.data.sources.files import File
from infctx.data.sources.readers import check_parameters, cut_files, read_files, reader_for
from infctx.data.sources.repository import Listing, Repository, digest, is_local, list_dataset
from infctx.data.sources.row import Place, Row, Source
from infctx.data.types import Item
from infctx.errors import UserError

log = logging.getLogger(__name__)

_OWN_KEYS = {"split": "source_dataset_split", "streaming": "streaming", "path": "source"}
# Arguments of load_dataset that have no bearing on the rows.
_IGNORED_ARGUMENTS = ("num_proc", "keep_in_memory", "verification_mode", "save_infos", "trust_remote_code")


def hub_splits(
    options: DataOptions, parameters: dict[str, Any], known: frozenset[str], streaming: bool, wait: bool
) -> dict[str, Source]:
    repository = Repository(os.path.expanduser(str(options.source)), _arguments(options, parameters), streaming)
    with repository.user_errors():
        listing = list_dataset(repository, wait)
    if listing.is_plain:
        check_parameters(listing.kind, listing.settings)
    elif listing.kind in ("csv", "json"):
        log.warning(
            f"{repository.name} is read by the datasets library, because of {list(listing.settings) or 'its URLs'}. "
            "It may retype cells, so that 007 becomes 7 and NA is empty. Check the rows with `infctx preview`."
        )
    return {split: _split(repository, listing, split, known) for split in listing.splits}


def _arguments(options: DataOptions, parameters: dict[str, Any]) -> dict[str, Any]:
    for key, own in _OWN_KEYS.items():
        if key in parameters:
            raise UserError(f"data.source_dataset_params has {key!r}. Remove it, and set data.{own} instead.")
    if ignored := [key for key in parameters if key in _IGNORED_ARGUMENTS]:
        log.warning(f"These entries of data.source_dataset_params have no effect: {', '.join(ignored)}.")
    arguments = {key: value for key, value in parameters.items() if key not in ignored}
    for key, own in (("data_dir", "source_data_dir"), ("cache_dir", "cache_dir")):
        if value := getattr(options, own):
            if arguments.setdefault(key, value) != value:
                raise UserError(f"data.{own} and data.source_dataset_params.{key} differ. Remove one.")
            arguments[key] = os.path.expanduser(value)
    return arguments


def _split(repository: Repository, listing: Listing, split: str, known: frozenset[str]) -> Source:
    entries, kind, settings = listing.splits[split], listing.kind, listing.settings
    cut = None
    if listing.is_plain:
        files = [repository.file(url, member, settings.get("encoding")) for url, member in entries]
        read = partial(read_files, files, kind, reader_for(kind, settings, known))
        cut = partial(_with_user_errors, partial(cut_files, files, kind, settings, known), repository)
    else:
        read = partial(_resuming, partial(_library_rows, repository, listing.commit, split), repository.title)
    # The fingerprint hashes local files itself. For a URL outside the hub, only the address is known.
    contents = [("" if is_local(url) else listing.content_ids.get(url, url), member) for url, member in entries]
    return Source(
        files=list(dict.fromkeys(Path(url) for url, _ in entries if is_local(url))),
        read=partial(_with_user_errors, read, repository),
        identity=digest(kind, settings, contents),
        is_text=kind == "text",
        version_1_identity=listing.version_1_identities.get(split),
        cut=cut,
    )


def _library_rows(repository: Repository, commit: str, split: str) -> Iterator[Row]:
    """Read a split with the `datasets` library, for the formats and settings that only it knows."""
    with repository.builder(commit) as (builder, _):
        if repository.streaming:
            data = builder.as_streaming_dataset(split)
        else:
            builder.download_and_prepare()
            data = builder.as_dataset(split)
        yield from table_rows(data.with_format("arrow").iter(batch_size=256), f"{repository.name}, split {split}")


def _resuming(read: Callable[[], Iterator[Row]], what: str) -> Iterator[Row]:
    """Yield the rows of `read`. After an outage, start it again and skip the rows that were already yielded."""
    done, outage = 0, None
    while True:
        try:
            for row in islice(read(), done, None):
                done, outage = done + 1, None
                yield row
            return
        except Exception as error:
            outage = outage or network.Outage(what)
            outage.wait(error)


def _with_user_errors(read: Callable[..., Iterator[Item]], repository: Repository, *start: Place) -> Iterator[Item]:
    with repository.user_errors():
        yield from read(*start)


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
