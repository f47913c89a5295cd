"""The data keys that a file or folder stands for when it is named by itself."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from infctx.config.data_format import ChatOptions, ConversationOptions, FormatOptions, MultiColumnOptions, TokenOptions
from infctx.config.data_shaping import PackingOptions, SplitOptions
from infctx.config.data_storage import LoadingOptions, StorageOptions
from infctx.data.sources.files import extension, kind_of
from infctx.data.sources.saved import is_saved
from infctx.data.sources.search import walk
from infctx.data.store.manifest import MANIFEST_FILE
from infctx.errors import UserError, did_you_mean


def _names(*groups: Any) -> set[str]:
    return {field.name for group in groups for field in fields(group)}


_FORMAT_KEYS = _names(TokenOptions, FormatOptions, MultiColumnOptions, ChatOptions, ConversationOptions)
_IDLE_KEYS = _names(PackingOptions, SplitOptions, StorageOptions, LoadingOptions) | {
    "source_data_dir",
    "sort_by_length",
    "sort_asc",
    "reverse_train_dataset_before_save",
}


def keys_for_path(location: str, configured: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """All of the path, as whole documents. Of a config's keys, those count that say how a row becomes tokens."""
    if idle := sorted(flags.keys() & _IDLE_KEYS):
        raise UserError(f"--data.{idle[0]} has no effect on {location!r}, which is read as it is. Remove one of them.")
    path = Path(location).expanduser()
    is_stem = Path(f"{path}.idx").is_file()
    if not (path.exists() or is_stem):
        neighbours = map(str, path.parent.glob("*"))
        hint = did_you_mean(location, neighbours) or " For a Hugging Face data set, use --data.source=NAME."
        raise UserError(f"The data {location!r} does not exist.{hint}")
    if (path / MANIFEST_FILE).is_file():
        return flags | {"data_path": location, "skip_datapath_setup": True}
    if is_saved(path):
        place = {"source": str(path.absolute())}
    else:
        kind = flags.get("source") or ("binidx" if is_stem else _kind(path))
        place = {"source": kind, "source_data_dir": location}
    shaping = {"text_rechunk_auto": False, "text_rechunk_force": flags.get("text_rechunk_size", 0) > 0}
    formats = {key: value for key, value in configured.items() if key in _FORMAT_KEYS}
    if configured.get("source") == place["source"] and (parameters := configured.get("source_dataset_params")):
        formats["source_dataset_params"] = {key: value for key, value in parameters.items() if key != "data_files"}
    return formats | shaping | flags | place | {"streaming": True}


def _kind(path: Path) -> str:
    try:
        files = list(walk(path)) if path.is_dir() else [path]
    except OSError as error:
        raise UserError(f"The folder {str(path)!r} cannot be read: {error}") from error
    kinds = {"tsv" if extension(file) == ".tsv" else kind for file in files if (kind := kind_of(file))}
    if len(kinds) > 1:
        raise UserError(
            f"{str(path)!r} holds files of several kinds: {', '.join(sorted(kinds))}. "
            f"Choose one, as in --data.source={min(kinds)}."
        )
    return kinds.pop() if kinds else "text"
