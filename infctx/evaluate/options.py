"""What to evaluate on, from a path, a config and overrides. Mistakes here are reported before torch is imported."""

from dataclasses import fields
from typing import NamedTuple

from infctx.config.data import LoadingOptions, PackingOptions, SplitOptions, StorageOptions
from infctx.config.data_format import ChatOptions, ConversationOptions, FormatOptions, MultiColumnOptions, TokenOptions
from infctx.config.load import Config
from infctx.data.sources.open import source_keys
from infctx.errors import UserError

_FORMAT_GROUPS = (TokenOptions, FormatOptions, MultiColumnOptions, ChatOptions, ConversationOptions)
_FORMAT_KEYS = {key.name for group in _FORMAT_GROUPS for key in fields(group)}
_IGNORED_FOR_A_PATH = {
    *(key.name for group in (PackingOptions, SplitOptions, StorageOptions, LoadingOptions) for key in fields(group)),
    *("source_data_dir", "sort_by_length", "sort_asc", "reverse_train_dataset_before_save"),
}


class Window(NamedTuple):
    """Sliding-window evaluation, which limits the context of each prediction."""

    size: int
    """The most tokens that a prediction can depend on."""
    stride: int
    """The distance from one window's start to the next."""

    @classmethod
    def of(cls, size: int | None, stride: int | None) -> "Window | None":
        require_positive(window=size, stride=stride)
        if size is None:
            if stride:
                raise UserError("--stride needs --window.")
            return None
        if stride and stride > size:
            raise UserError(f"--stride ({stride}) is above --window ({size}), which would skip tokens.")
        return cls(size, stride or max(1, size // 2))


def require_positive(**values: int | None) -> None:
    for name, value in values.items():
        if value is not None and value < 1:
            raise UserError(f"{name} ({value}) must be at least 1.")


def keys_to_read(config: Config, path: str | None = None, split: str | None = None) -> dict[str, object]:
    """Return the data keys that the config has set. With a path, return keys that read all of it as whole documents.

    Only the config's format keys then apply, and the overrides.
    """
    data = config.data
    stated, flags = (
        {key.name: getattr(data, key.name) for key in fields(data) if f"data.{key.name}" in names}
        for names in (config.stated, config.overridden)
    )
    if config.datapack or data.datapack_config_path:
        if path:
            raise UserError(f"A datapack has no one format to read {path!r} in. Leave it out, and use --data.* flags.")
        if "tokenizer" in flags:
            raise UserError("--tokenizer cannot override a datapack. Set tokenizer in its file, under default.")
    if not path:
        if not (config.datapack or data.datapack_config_path or data.source or data.data_path):
            raise UserError("Neither data.source nor data.data_path is set. Set one, or name a file or directory.")
        return stated
    if ignored := flags.keys() & _IGNORED_FOR_A_PATH:
        raise UserError(f"--data.{min(ignored)} has no effect on {path!r}, which is read as it is. Remove one of them.")
    source = source_keys(path, flags.get("source"))
    if "data_path" in source:
        return flags | source | {"skip_datapath_setup": True}
    keys = {key: value for key, value in stated.items() if key in _FORMAT_KEYS}
    if data.source in (None, source["source"]) and (parameters := data.source_dataset_params):
        keys["source_dataset_params"] = {key: value for key, value in parameters.items() if key != "data_files"}
    keys |= {"text_rechunk_auto": False, "text_rechunk_force": flags.get("text_rechunk_size", 0) > 0}
    # By default, only a saved dataset holds rows out. A file's name does not.
    if (split == "all" or (not split and "source_data_dir" in source)) and "source_validation_split" not in flags:
        keys["source_dataset_split"] = "all"
    return keys | flags | source | {"streaming": True}
