"""Load a config once, from files, a dictionary or a command line, into typed objects. This needs no torch."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_args

from infctx.config.data import DataOptions
from infctx.config.inherit import as_list, read_layered
from infctx.config.model import ModelOptions
from infctx.config.overrides import SECTIONS, Settings, WrongType, check_key, check_top_level, split_flags, typed
from infctx.config.run import DASHED_FLAGS, TEXT_KEYS, RunOptions
from infctx.config.schema import keys_of
from infctx.config.trainer import TrainerOptions
from infctx.config.yaml_text import Extent, copy_containers, read_yaml
from infctx.console import showing_logs
from infctx.errors import UserError

log = logging.getLogger(__name__)

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Sequence[str]
_DICTIONARY = "<dictionary>"


@dataclass(frozen=True, kw_only=True)
class Config(RunOptions):
    """A whole config, laid out like its YAML file: the top-level keys and the three sections."""

    trainer: TrainerOptions = field(default_factory=TrainerOptions)
    model: ModelOptions = field(default_factory=ModelOptions)
    data: DataOptions = field(default_factory=DataOptions)
    datapack: dict[str, Any] | None = field(default=None, repr=False)
    """The content of a datapack file that was given in place of a config."""
    stated: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    """The dotted names of the keys that a file, a flag or an override has set."""
    overridden: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    """Those of them that a flag or an override has set."""

    def as_dict(self, skip_defaults: bool = False) -> dict[str, Any]:
        """Return the keys in the form that `load_config` reads."""

        def values(options: object, kind: type) -> dict[str, Any]:
            keys = keys_of(kind).values()
            chosen = (key.name for key in keys if not skip_defaults or getattr(options, key.name) != key.default)
            return {name: copy_containers(getattr(options, name)) for name in chosen}

        sections = {name: values(getattr(self, name), kind) for name, kind in SECTIONS.items()}
        if self.model.preference_rows:  # It follows from the objective, which the next reader may override.
            sections["data"].pop("preference_rows", None)
        return values(self, RunOptions) | {name: keys for name, keys in sections.items() if keys}


def load_config(
    source: ConfigSource | Config = (), overrides: Mapping[str, Any] | None = None, *, data_only: bool = False
) -> Config:
    """Load and check a config.

    Args:
        source: The path of a YAML file, a dictionary with the same content, another Config, or a list of
            command-line arguments such as `["-c", "run.yml", "--model.ctx_len=4096"]`.
        overrides: Values that win over the source, by dotted name, as in `{"model.ctx_len": 4096}`.
        data_only: Accept a datapack file too, and skip unknown top-level keys, as commands that do not train do.
    """
    flags: list[tuple[str, str | None]] = []
    if isinstance(source, Config):
        files = [source.as_dict(skip_defaults=True), *filter(None, [source.datapack])]
    elif isinstance(source, str | os.PathLike | Mapping):
        files = [read_config(source)]
    else:
        files = []
        for name, value in split_flags(source):
            if name in ("-c", "--config") and value is not None:
                files.append(read_config(value))
            elif name in ("-c", "--config"):
                raise UserError(f"{name} needs the path of a config.")
            else:
                flags.append((name, value))

    settings, datapack = Settings(), None
    for content in files:
        if data_only:
            datapack = content if is_datapack(content) else datapack
            content = {key: value for key, value in content.items() if key in SECTIONS or key in keys_of(RunOptions)}
        settings.update(content)
    for name, value in flags:
        settings.apply_flag(name, value)
    for name, value in (overrides or {}).items():
        settings.override(name, copy_containers(value))

    ignored = sorted(key for key in settings.overridden - {"data.skip_datapath_setup"} if key.startswith("data."))
    if datapack and ignored:
        raise UserError(f"--{ignored[0]} cannot override a datapack. Set the key in the file, under default.")
    _drop_obsolete_logger_arguments(settings.sections["trainer"])
    model = ModelOptions(**_typed_keys("model", settings.sections["model"]))
    if model.preference_rows:
        settings.sections["data"]["preference_rows"] = model.preference_rows
    return Config(
        **_typed_keys("", settings.sections[""]),
        trainer=TrainerOptions(**_typed_keys("trainer", settings.sections["trainer"])),
        model=model,
        data=DataOptions(**_typed_keys("data", settings.sections["data"])),
        datapack=datapack,
        stated=frozenset(f"{name}.{key}".lstrip(".") for name, keys in settings.sections.items() for key in keys),
        overridden=frozenset(settings.overridden),
    )


@contextmanager
def applying(
    source: ConfigSource | Config, overrides: Mapping[str, object] | None = None, data_only: bool = False
) -> Iterator[Config]:
    """Load a config, unless `load_config` made it, and apply its `log_level` and `allow_mismatch` within the block."""
    if isinstance(source, Config) and source.stated and not overrides:
        config = source
    else:
        with showing_logs():
            config = load_config(source, overrides, data_only=data_only)
    with config.applied():
        yield config


def read_config(source: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of a config or datapack file, merged with what it inherits. Only key names are checked."""
    given = copy_containers(dict(source)) if isinstance(source, Mapping) else None
    path = _DICTIONARY if isinstance(source, Mapping) else os.fspath(source)
    config = read_layered(path, partial(_read_layer, given=given, total=Extent()))
    return {key: value for key, value in config.items() if value or key not in SECTIONS}


def is_datapack(config: Mapping[str, Any]) -> bool:
    return "datapack" in config or "dataset" in config


def data_options(keys: Mapping[str, Any]) -> DataOptions:
    """Return the options for `data:` keys that come from elsewhere than a config, such as a datapack entry."""
    settings = Settings()
    settings.update({"data": copy_containers(dict(keys))})
    try:
        options = DataOptions(**_typed_keys("data", settings.sections["data"]))
    except WrongType as error:
        value = "" if error.is_secret else f" is {keys.get(error.key)!r}, which"
        raise UserError(
            f"{error.key}{value} has the wrong type. `infctx prepare --help` gives the right one."
        ) from None
    options.require_data_path()
    return options


def _read_layer(path: str, given: dict[str, Any] | None, total: Extent) -> dict[str, Any]:
    """Read one file. Names are checked here, where the file is known; another file may yet replace the values."""
    content = given if path == _DICTIONARY else read_yaml(path, ("inherit", *TEXT_KEYS), total)
    if not isinstance(content, dict):
        raise UserError(f"{path!r} is not a config: it should hold the sections trainer, model and data.")
    layer: dict[str, Any] = {}
    for name, value in content.items():
        section, _, key = str(name).partition(".")
        check_top_level(section)
        if section not in SECTIONS:
            layer[name.replace("-", "_") if name in DASHED_FLAGS else name] = value
            continue
        keys = {key: value} if key else {} if value is None else value
        if not isinstance(keys, dict):
            raise UserError(
                f"In {path}, `{section}:` is {keys!r}. It should be followed by indented `key: value` lines."
            )
        for key in keys:
            check_key(section, str(key))
        layer[section] = layer.get(section, {}) | keys
    return layer


def _typed_keys(section: str, values: dict[str, Any]) -> dict[str, Any]:
    keys = keys_of(SECTIONS.get(section, RunOptions))
    result: dict[str, Any] = {}
    for key, value in ((keys[name], value) for name, value in values.items()):
        name = f"{section}.{key.name}".lstrip(".")
        if value is not None or type(None) in get_args(key.type):
            result[key.name] = typed(name, value, key.type)
        elif section in ("model", "data") and key.default != "":  # Elsewhere, null stands for the default.
            raise UserError(f"{name} is empty or null. Give it a value, or remove it to get the default.")
    return result


def _drop_obsolete_logger_arguments(trainer: dict[str, Any]) -> None:
    for logger in as_list(trainer.get("logger")):
        arguments = logger.get("init_args") if isinstance(logger, dict) else None
        if isinstance(arguments, dict) and "magic" in arguments:
            del arguments["magic"]
            log.warning("trainer.logger.init_args.magic has no effect: wandb has dropped it.")
