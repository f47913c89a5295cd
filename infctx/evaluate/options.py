"""What to evaluate on, from a path, a config and overrides. Mistakes here are reported before torch is imported."""

from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any

from infctx.config.data_format import ChatOptions, ConversationOptions, FormatOptions, MultiColumnOptions, TokenOptions
from infctx.config.data_shaping import PackingOptions, SplitOptions
from infctx.config.data_storage import LoadingOptions, StorageOptions
from infctx.config.load import Config
from infctx.config.model import ModelOptions
from infctx.config.precision import read_precision
from infctx.data.sources.infer import source_keys
from infctx.errors import UserError


def _names(*groups: Any) -> set[str]:
    return {field.name for group in groups for field in fields(group)}


_FORMAT_KEYS = _names(TokenOptions, FormatOptions, MultiColumnOptions, ChatOptions, ConversationOptions)
_IGNORED_FOR_A_PATH = _names(PackingOptions, SplitOptions, StorageOptions, LoadingOptions) | {
    "source_data_dir",
    "sort_by_length",
    "sort_asc",
    "reverse_train_dataset_before_save",
}


@dataclass(frozen=True)
class Window:
    """Sliding-window evaluation, which limits the context of each prediction."""

    size: int
    """The most tokens that a prediction can depend on."""
    stride: int
    """The distance from one window's start to the next."""

    @classmethod
    def of(cls, size: int | None, stride: int | None) -> "Window | None":
        if size is None:
            if stride:
                raise UserError("--stride needs --window.")
            return None
        stride = max(1, size // 2) if stride is None else stride
        if min(size, stride) < 1:
            raise UserError(f"--window ({size}) and --stride ({stride}) must be at least 1.")
        if stride > size:
            raise UserError(f"--stride ({stride}) is above --window ({size}), which would skip tokens.")
        return cls(size, stride)


@dataclass(frozen=True)
class EvaluationConfig:
    """The parts of a config that evaluation uses."""

    data: dict[str, Any] = field(default_factory=dict)
    """The data keys that the config or an override has set."""
    datapack: dict[str, Any] | None = None
    path: str | None = None
    """A file or directory to score in full, instead of the config's data."""
    has_config: bool = False
    model: ModelOptions = field(default_factory=ModelOptions)
    precision: str | None = None

    @classmethod
    def from_config(cls, config: Config, path: str | None = None) -> "EvaluationConfig":
        data, overrides = (
            {name.removeprefix("data."): attrgetter(name)(config) for name in sorted(names) if name.startswith("data.")}
            for names in (config.stated, config.overridden)
        )
        if config.datapack or config.data.datapack_config_path:
            if path:
                raise UserError(
                    f"A datapack has no one format to read {path!r} in. Leave it out, and use --data.* flags."
                )
            if "tokenizer" in overrides:
                raise UserError("--tokenizer cannot override a datapack. Set tokenizer in its file, under default.")
        if config.datapack and (ignored := sorted(overrides.keys() - {"skip_datapath_setup"})):
            raise UserError(f"--data.{ignored[0]} cannot override a datapack. Set the key in the file, under default.")
        # A config that has only data keys says nothing about the precision.
        is_for_training = any(name.startswith(("model.", "trainer.")) for name in config.stated)
        precision = read_precision(config.trainer.precision) if is_for_training else None
        data = _keys_for_path(path, data, overrides) if path else data
        return cls(data, config.datapack, path, bool(config.stated - config.overridden), config.model, precision)

    def require_data(self) -> None:
        if not (self.datapack or any(map(self.data.get, ("datapack_config_path", "source", "data_path")))):
            raise UserError("Neither data.source nor data.data_path is set. Set one, or name a file or directory.")


def _keys_for_path(location: str, configured: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Return data keys that read all of the path as whole documents. Only the config's format keys apply."""
    if ignored := sorted(flags.keys() & _IGNORED_FOR_A_PATH):
        raise UserError(
            f"--data.{ignored[0]} has no effect on {location!r}, which is read as it is. Remove one of them."
        )
    source = source_keys(location, flags.get("source"))
    if "data_path" in source:
        return flags | source | {"skip_datapath_setup": True}
    shaping = {"text_rechunk_auto": False, "text_rechunk_force": flags.get("text_rechunk_size", 0) > 0}
    formats = {key: value for key, value in configured.items() if key in _FORMAT_KEYS}
    is_same_kind = configured.get("source") in (None, source["source"])
    if is_same_kind and (parameters := configured.get("source_dataset_params")):
        formats["source_dataset_params"] = {key: value for key, value in parameters.items() if key != "data_files"}
    return formats | shaping | flags | source | {"streaming": True}
