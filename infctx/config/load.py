"""Load a config once, from files, a dictionary or a command line, into typed objects. This needs no torch."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter

from infctx.config.data import DataOptions
from infctx.config.inherit import Content, as_list, layers_of, merged
from infctx.config.model import ModelOptions
from infctx.config.overrides import KEYS, SECTIONS, Settings, check_key, check_top_level, split_flags
from infctx.config.run import DASHED_FLAGS, TEXT_KEYS, RunOptions
from infctx.config.trainer import TrainerOptions
from infctx.config.yaml_text import Extent, copy_containers, read_yaml
from infctx.console import showing_logs
from infctx.errors import UserError

log = logging.getLogger(__name__)

FileOrContent = str | os.PathLike[str] | Mapping[str, object]
ConfigSource = FileOrContent | Sequence[str]
_DICTIONARY = "<dictionary>"


@dataclass(frozen=True, kw_only=True)
class Config(RunOptions):
    """A whole config, laid out like its YAML file: the top-level keys and the three sections."""

    trainer: TrainerOptions = field(default_factory=TrainerOptions)
    model: ModelOptions = field(default_factory=ModelOptions)
    data: DataOptions = field(default_factory=DataOptions)
    datapack: Content | None = field(default=None, repr=False)
    """The content of a datapack file that was given in place of a config."""
    stated: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    """The dotted names of the keys that a file, a flag or an override has set."""
    overridden: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    """Those of them that a flag or an override has set."""

    def as_dict(self, skip_defaults: bool = False, names: Iterable[str] = KEYS) -> Content:
        """Return the keys with these dotted names, in the form that `load_config` reads."""
        content: Content = {}
        for name in names:
            value, (section, _, key) = attrgetter(name)(self), name.rpartition(".")
            if name == "data.preference_rows" and self.model.preference_rows:
                continue  # It follows from the objective, which the next reader may override.
            if not skip_defaults or value != KEYS[name].default:
                (content.setdefault(section, {}) if section else content)[key] = copy_containers(value)
        return content


def load_config(
    source: ConfigSource | Config = (), overrides: Mapping[str, object] | None = None, *, data_only: bool = False
) -> Config:
    """Load and check a config.

    Args:
        source: The path of a YAML file, a dictionary with the same content, another Config, or a list of
            command-line arguments such as `["-c", "run.yml", "--model.ctx_len=4096"]`.
        overrides: Values that win over the source, by dotted name, as in `{"model.ctx_len": 4096}`.
        data_only: Accept a datapack file too, and skip unknown top-level keys, as commands that do not train do.
    """
    notes: list[str] = []  # They wait for the config's own log_level.
    files, flags = [], []
    if isinstance(source, Config):
        files = [source.as_dict(skip_defaults=True), source.datapack or {}]
    elif isinstance(source, str | os.PathLike | Mapping):
        files = [read_config(source, notes.append)]
    elif not isinstance(source, Sequence):
        raise UserError(f"The config is {source!r:.80}. Pass the path of a YAML file, a dictionary or a Config.")
    else:
        for flag, text in split_flags(source):
            if flag in ("-c", "--config") and text is not None:
                files.append(read_config(text, notes.append))
            else:
                flags.append((flag, text))

    settings, datapack = Settings(), None
    for content in files:
        if data_only:
            datapack = content if is_datapack(content) else datapack
            content = {name: value for name, value in content.items() if name in SECTIONS or name in KEYS}
        settings.update(content)
    for flag, text in flags:
        settings.apply_flag(flag, text)
    for name, value in (overrides or {}).items():
        settings.override(name, copy_containers(value))

    ignored = sorted(key for key in settings.overridden - {"data.skip_datapath_setup"} if key.startswith("data."))
    if datapack and ignored:
        raise UserError(f"--{ignored[0]} cannot override a datapack. Set the key in the file, under default.")
    model = ModelOptions(**settings.typed_section("model"))
    if model.preference_rows:
        settings.values["data.preference_rows"] = model.preference_rows
    config = Config(
        **settings.typed_section(""),
        trainer=TrainerOptions(**settings.typed_section("trainer")),
        model=model,
        data=DataOptions(**settings.typed_section("data")),
        datapack=datapack,
        stated=frozenset(settings.values),
        overridden=frozenset(settings.overridden),
    )
    with showing_logs(config.log_level):
        for note in notes:
            log.debug(note)
        _drop_obsolete_logger_arguments(config.trainer)
    return config


@contextmanager
def applying(
    source: ConfigSource | Config, overrides: Mapping[str, object] | None = None, data_only: bool = False
) -> Iterator[Config]:
    """Load a config, unless `load_config` made it, and apply its `log_level` and `allow_mismatch` within the block."""
    if not isinstance(source, Config) or not source.stated or overrides:
        source = load_config(source, overrides, data_only=data_only)
    with source.applied():
        yield source


def read_config(source: FileOrContent, report: Callable[[str], None] = log.debug) -> Content:
    """Return the content of a config or datapack file, merged with what it inherits. Only key names are checked."""
    total = Extent()

    def read(path: str) -> Content:
        if isinstance(source, Mapping) and path == _DICTIONARY:
            return _checked_layer(path, copy_containers(dict(source)))
        return _checked_layer(path, read_yaml(path, ("inherit", *TEXT_KEYS), total))

    config: Content = {}
    for path, layer in layers_of(_DICTIONARY if isinstance(source, Mapping) else os.fspath(source), read):
        report(f"Applying the config {path}")
        # A section whose lines are all commented out is null, and is not meant to clear the inherited one.
        kept = {key: value for key, value in layer.items() if value is not None or type(config.get(key)) is not dict}
        try:
            config = merged(config, kept)
        except UserError as error:
            raise UserError(f"In {path}: {error}") from None
    return {key: value for key, value in config.items() if value or key not in SECTIONS}


def _checked_layer(path: str, content: object) -> Content:
    """Check the names of one file's keys, while the file is known. Another file may yet replace the values."""
    if not isinstance(content, dict):
        raise UserError(f"{path!r} is not a config: it should hold the sections trainer, model and data.")
    layer: Content = {}
    for name, value in content.items():
        section, _, key = str(name).partition(".")
        if section not in SECTIONS:
            check_top_level(section)
            layer[name.replace("-", "_") if name in DASHED_FLAGS else name] = value
            continue
        keys = {key: value} if key else value
        if not isinstance(keys, dict | None):
            raise UserError(f"In {path}, `{section}:` is {keys!r}. It takes indented `key: value` lines.")
        for key in keys or {}:
            check_key(section, str(key))
        layer[section] = layer.get(section, {}) | (keys or {})
    return layer


def is_datapack(config: Mapping[str, object]) -> bool:
    return "datapack" in config or "dataset" in config


def data_options(keys: Mapping[str, object]) -> DataOptions:
    """Return the options for `data:` keys that come from elsewhere than a config, such as a datapack entry."""
    settings = Settings()
    settings.update({"data": copy_containers(dict(keys))})
    options = DataOptions(**settings.typed_section("data"))
    options.require_data_path()
    return options


def _drop_obsolete_logger_arguments(trainer: TrainerOptions) -> None:
    for logger in as_list(trainer.logger):
        arguments = logger.get("init_args") if isinstance(logger, dict) else None
        if isinstance(arguments, dict) and "magic" in arguments:
            del arguments["magic"]
            log.warning("trainer.logger.init_args.magic has no effect: wandb has dropped it.")
