"""Read a config and the command line's overrides, and check their keys, without importing torch."""

import copy
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

import yaml

from infctx.errors import UserError, did_you_mean
from infctx.options.data import DataOptions
from infctx.options.model import ModelOptions

log = logging.getLogger(__name__)

_SECTION_KEYS = {
    section: {option.name: option.type for option in fields(options)}
    for section, options in (("model", ModelOptions), ("data", DataOptions))
}
# A config copied from a page or a chat often has its file name as the first line.
_CAPTION = re.compile(rb"\A[\w.-]+\.ya?ml(?=\r?\n)")
_COMMON_TRAINER_KEYS = (
    "target_batch_size",
    "microbatch_size",
    "max_epochs",
    "max_steps",
    "precision",
    "gradient_clip_val",
)
_SECRET_KEYS = ("data_path_storage_options", "storage_options", "token", "use_auth_token")
_DROPPED_WANDB_ARGUMENTS = ("magic",)
_CHECKPOINT_CALLBACK = "lightning.pytorch.callbacks.ModelCheckpoint"


class _Loader(yaml.SafeLoader):
    """Reads `6e-4` as a number, leaves dates as text, and refuses a key that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key {key.value!r} is given twice, and only one could count"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes the text `6e-4`, so that it is not read back as a number."""


for _class in (_Loader, _Dumper):
    _class.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]*\d\.?[eE][-+]?\d+$"), list("-+.0123456789")
    )
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_config(path: str) -> dict[str, Any]:
    """The config in a YAML file, with its `model:` and `data:` keys checked and obsolete keys taken out."""
    try:
        config = yaml.load(_CAPTION.sub(b"", Path(path).expanduser().read_bytes()), _Loader)
    except OSError as error:
        raise UserError(f"Cannot read the config {path!r}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line} is not valid YAML: {error.problem}.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path!r} is not a YAML file in UTF-8: {str(error).splitlines()[0]}.") from error
    if not isinstance(config, dict):
        raise UserError(f"{path!r} is not a config: it should hold the sections trainer, model and data.")
    for section in ("trainer", *_SECTION_KEYS):
        keys = config.pop(section, None)
        if keys is not None and not isinstance(keys, dict):
            raise UserError(
                f"In {path}, `{section}:` is {keys!r}. It should be followed by indented `key: value` lines."
            )
        if keys:
            config[section] = _checked_keys(section, keys)
    _drop_obsolete_logger_arguments(config.get("trainer", {}))
    return config


def dump_config(config: dict[str, Any]) -> str:
    """Everything that shows or saves a config comes through here, so this is where credentials are taken out."""
    config = _without_secrets(config)
    return yaml.dump(config, Dumper=_Dumper, allow_unicode=True, sort_keys=False)


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: None if key in _SECRET_KEYS else _without_secrets(item) for key, item in value.items()}
    return [_without_secrets(item) for item in value] if isinstance(value, list) else value


def restore_text(data: Any, expanded: list[str]) -> None:
    """Undo jsonargparse's second reading of the text under `data:`, which turns "#" into null and "007" into 7."""
    for argument in expanded:
        if argument.startswith("--config="):
            _restore_text(data, yaml.safe_load(argument.removeprefix("--config=")).get("data", {}), expanded)


def _restore_text(data: Any, typed: dict[str, Any], flags: Sequence[str] = ()) -> None:
    overridden = {match[1] for flag in flags if (match := re.match(r"--data\.(\w+)", flag))}
    for key in typed.keys() - overridden:
        if _SECTION_KEYS["data"][key] in (str | None, dict[str, Any] | None) and isinstance(
            typed[key], str | dict | None
        ):
            data[key] = typed[key]


def data_options(keys: dict[str, Any]) -> DataOptions:
    """Options from keys that do not come through the command line's parser, such as a datapack entry's."""
    from jsonargparse import ArgumentError, ArgumentParser

    keys = _checked_keys("data", keys)
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(DataOptions, "data")
    try:
        data = parser.parse_object({"data": copy.deepcopy(keys)}).data
        _restore_text(data, keys)
        return DataOptions(**data.as_dict())
    except ArgumentError as error:
        key = match[1] if (match := re.search(r'"data\.(\w+)"', str(error))) else "?"
        value = "" if "options" in key or "params" in key else f" is {keys.get(key)!r}, which"  # It may be a secret.
        raise UserError(f"{key}{value} has the wrong type. `infctx prepare --help` gives the right one.") from None


def expand_configs(arguments: list[str], read: Callable[[str], dict[str, Any]] = read_config) -> list[str]:
    """The command line for jsonargparse: each config file's checked content, and then the flags, so that those win."""
    configs, flags = [], []
    for name, value in _options(arguments):
        section, _, key = name.removeprefix("--").partition(".")
        if name in ("-c", "--config") and value is not None:
            configs.append(read(value))
        elif name.endswith((".yml", ".yaml")) and value is None:
            raise UserError(f"Put -c before the config: -c {name}")
        else:
            _check_key(section, key.split(".")[0].rstrip("+"), _scalar(value))
            flags.append(name if value is None else f"{name}={value}")
    if not configs and not flags:
        raise UserError("No config was given. Name one with -c CONFIG; config-example.yaml is one to start from.")
    if configs and any(flag.startswith("--trainer.callbacks.init_args.") for flag in flags):
        _put_checkpoint_callback_last(configs)
    has_logger = any(config.get("trainer", {}).get("logger") for config in configs)
    logger_flags = [flag.partition("=")[0] for flag in flags if flag.startswith("--trainer.logger")]
    if logger_flags and not has_logger and all(".init_args." in flag for flag in logger_flags):
        raise UserError(f"{logger_flags[0]} needs a logger in the config. Add one, or leave the flag out.")
    # With every scalar quoted and tagged, the second reading cannot give a value another type.
    return ["--config=" + yaml.safe_dump(config, default_style='"', sort_keys=False) for config in configs] + flags


def _options(arguments: list[str]) -> Iterator[tuple[str, str | None]]:
    """(name, value) pairs from `--name=value` and `--name value`; anything else comes with the value None."""
    remaining = list(arguments)
    while remaining:
        name, equals, value = remaining.pop(0).partition("=")
        if equals:
            yield name, value
        elif name.startswith("-") and remaining and not re.match(r"--|-[a-z]", remaining[0]):
            yield name, remaining.pop(0)
        else:
            yield name, None


def _scalar(text: str | None) -> Any:
    try:
        return yaml.load(text, _Loader) if text else ""
    except (yaml.YAMLError, ValueError):
        return text


def _checked_keys(section: str, keys: dict[str, Any]) -> dict[str, Any]:
    # Where the default is no text, null means the same.
    keys = {
        key: value for key, value in keys.items() if value is not None or getattr(DataOptions, str(key), None) != ""
    }
    for key, value in keys.items():
        _check_key(section, str(key), value)
    return keys


def _check_key(section: str, key: str, value: Any) -> None:
    """Refuse a key that is misspelt, misplaced or empty."""
    for other, keys in (*_SECTION_KEYS.items(), ("trainer", _COMMON_TRAINER_KEYS)):
        if key in keys and section != other and section in ("trainer", *_SECTION_KEYS):
            raise UserError(f"{section}.{key} is not a key. It belongs under `{other}:`.")
    if section not in _SECTION_KEYS or not key:
        return
    if key in _SECTION_KEYS[section]:
        if value is None and type(None) not in get_args(_SECTION_KEYS[section][key]):
            raise UserError(f"{section}.{key} is empty or null. Give it a value, or remove it to get the default.")
        return
    if (section, key) == ("data", "multi_column_masking"):
        raise UserError(
            "data.multi_column_masking is not a key. Use multi_column_train_mask, in which true marks a column "
            "that is trained: the opposite of what you have."
        )
    suggestion = did_you_mean(key, _SECTION_KEYS[section]) or " `infctx fit --help` lists the keys."
    raise UserError(f"{section}.{key} is not a key.{suggestion}")


def as_list(entries: Any) -> list[Any]:
    """Lightning takes callbacks, loggers and plugins as a list, as a single one or as null."""
    return list(entries) if isinstance(entries, list) else [entries] if entries else []


def _drop_obsolete_logger_arguments(trainer: dict[str, Any]) -> None:
    for logger in as_list(trainer.get("logger")):
        arguments = logger.get("init_args") if isinstance(logger, dict) else None
        for name in _DROPPED_WANDB_ARGUMENTS:
            if isinstance(arguments, dict) and name in arguments:
                del arguments[name]
                log.warning(f"trainer.logger.init_args.{name} has no effect: wandb has dropped it.")


def _put_checkpoint_callback_last(configs: list[dict[str, Any]]) -> None:
    """Make `--trainer.callbacks.init_args.*` reach the checkpoint callback: jsonargparse gives it to the last one."""
    config = next((config for config in reversed(configs) if "callbacks" in config.get("trainer", {})), configs[-1])
    trainer = config.setdefault("trainer", {})
    callbacks = as_list(trainer.get("callbacks"))

    def saves(callback: Any) -> bool:
        return str(callback.get("class_path") if isinstance(callback, dict) else callback).endswith("Checkpoint")

    if not any(map(saves, callbacks)):
        callbacks.append({"class_path": _CHECKPOINT_CALLBACK})
    trainer["callbacks"] = sorted(callbacks, key=saves)
