"""Read a config and the command line's overrides, and check their keys, without importing torch."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import yaml

from infctx.config.inherit import as_list, read_layered
from infctx.config.keys import SECTIONS, check_key, check_top_level, checked_keys, data_options, restore_text
from infctx.config.top_level import RUN_KEYS
from infctx.config.trainer_classes import drop_obsolete_logger_arguments, fit_to_flags
from infctx.config.yaml_text import Extent, dump_config, read_flag, read_yaml
from infctx.errors import UserError

__all__ = ["as_list", "data_options", "dump_config", "expand_configs", "is_datapack", "read_config", "restore_text"]


def is_datapack(config: dict[str, Any]) -> bool:
    return "datapack" in config or "dataset" in config


def read_config(path: str) -> dict[str, Any]:
    """The config in a YAML file and those that it inherits, with its keys checked and obsolete ones taken out."""
    config = read_layered(path, partial(_read_layer, total=Extent()))
    for section in SECTIONS:
        if keys := config.pop(section, None):
            config[section] = checked_keys(section, keys)
    drop_obsolete_logger_arguments(config.get("trainer", {}))
    return config


def _read_layer(path: str, total: Extent) -> dict[str, Any]:
    """Names are checked here, where the file is known. Values are checked later: another file may yet replace them."""
    content = read_yaml(path, ("inherit", *RUN_KEYS), total)
    if not isinstance(content, dict):
        raise UserError(f"{path!r} is not a config: it should hold the sections trainer, model and data.")
    if isinstance(kinds := content.get("allow_mismatch"), list):
        content["allow_mismatch"] = ",".join(map(str, kinds)) or None
    layer: dict[str, Any] = {}
    for name, value in content.items():
        section, _, key = str(name).partition(".")
        check_top_level(section)
        if section not in SECTIONS:
            layer[name] = value
            continue
        keys = {key: value} if key else {} if value is None else value
        if not isinstance(keys, dict):
            raise UserError(
                f"In {path}, `{section}:` is {keys!r}. It should be followed by indented `key: value` lines."
            )
        for key in keys:
            check_key(section, str(key).rstrip("+"), "")
        layer[section] = layer.get(section, {}) | keys
    return layer


def expand_configs(arguments: list[str], read: Callable[[str], dict[str, Any]] = read_config) -> list[str]:
    """The command line for jsonargparse: each config file's checked content, and then the flags, so that those win."""
    configs, flags = [], []
    for name, value in _options(arguments):
        section, _, key = name.removeprefix("--").partition(".")
        if name in ("-c", "--config") and value is not None:
            configs.append(read(value))
        elif name.endswith((".yml", ".yaml")) and value is None:
            raise UserError(f"Put -c before the config: -c {name}")
        elif name == "--inherit":
            raise UserError("inherit is a key of a config file. On the command line, give -c once for each file.")
        else:
            check_top_level(section)
            check_key(section, key.split(".")[0].rstrip("+"), read_flag(name, value))
            flags.append(name if value is None else f"{name}={value}")
    if not configs and not flags:
        raise UserError("No config was given. Name one with -c CONFIG; config-example.yaml is one to start from.")
    flags = fit_to_flags(configs, _fold_optimizer_flags(configs, flags))
    # With every scalar quoted and tagged, the second reading cannot give a value another type.
    return ["--config=" + yaml.safe_dump(config, default_style='"', sort_keys=False) for config in configs] + flags


def _fold_optimizer_flags(configs: list[dict[str, Any]], flags: list[str]) -> list[str]:
    """Make one flag of `--model.optimizer.*`: to jsonargparse that key is a plain mapping, and no class."""
    given = (config["model"]["optimizer"] for config in configs if "optimizer" in config.get("model", {}))
    optimizer, others = [None, *given][-1], []
    for flag in flags:
        name, _, text = flag.partition("=")
        if not f"{name}.".startswith("--model.optimizer."):
            others.append(flag)
            continue
        key, value = name.removeprefix("--model.optimizer").lstrip("."), read_flag(name, text)
        current = optimizer if isinstance(optimizer, dict) else {}
        if not key and not isinstance(value, str):
            optimizer = value
        elif key in ("", "class_path"):
            optimizer = current if current.get("class_path") == value else {"class_path": value}
        else:
            arguments = (current.get("init_args") or {}) | {key.removeprefix("init_args."): value}
            optimizer = current | {"init_args": value if key == "init_args" else arguments}
    if len(others) < len(flags):
        for config in configs:
            config.get("model", {}).pop("optimizer", None)
        others.append(f"--model.optimizer={json.dumps(optimizer)}")
    return others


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
