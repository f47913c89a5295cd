"""Turn the command line into arguments for LightningCLI."""

import json
from collections.abc import Callable
from typing import Any

import yaml

from infctx.config.keys import check_key, check_top_level, checked_keys
from infctx.config.load import read_config
from infctx.config.overrides import SECTIONS, split_flags
from infctx.config.trainer_classes import drop_obsolete_logger_arguments, fit_to_flags
from infctx.config.yaml_text import read_flag
from infctx.errors import UserError


def expand_configs(arguments: list[str], read: Callable[[str], dict[str, Any]] = read_config) -> list[str]:
    """The command line for jsonargparse: each config file's checked content, and then the flags, so that those win."""
    configs, flags = [], []
    for name, value in split_flags(arguments):
        section, _, key = name.removeprefix("--").partition(".")
        if name in ("-c", "--config") and value is not None:
            config = read(value)
            configs.append(config | {key: checked_keys(key, config[key]) for key in SECTIONS if key in config})
            drop_obsolete_logger_arguments(config.get("trainer", {}))
            if isinstance(kinds := config.get("allow_mismatch"), list):
                configs[-1]["allow_mismatch"] = ",".join(map(str, kinds)) or None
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
