"""The arguments of the commands that read a config: -c, a flag for each key, --print_config and their help."""

import argparse
import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import Any

from infctx.cli.parser import ShortErrors
from infctx.config.load import Config, load_config
from infctx.config.overrides import SECTIONS, split_flags
from infctx.config.run import DASHED_FLAGS, FILE_HELP, RunOptions
from infctx.config.schema import Key, describe_type, documented_groups
from infctx.config.trainer import CHECKPOINT_HELP, CLASS_KEYS
from infctx.config.yaml_text import dump_config
from infctx.errors import UserError
from infctx.mismatch import allow

_logger = logging.getLogger("infctx")

DATA_COMMAND_KEYS = ("log_level", "allow_mismatch", "model.load_model")
"""What the commands that only read data use besides the keys under `data:`."""


def flag_of(key: str) -> str:
    """Return the usual spelling of the flag for a dotted key."""
    dashed = key.replace("_", "-")
    return f"--{dashed if dashed in DASHED_FLAGS else key}"


def read_config_flags(arguments: list[str], data_only: bool = False) -> Config:
    """Load the config that the arguments give, and apply its `log_level` and `allow_mismatch` to the command."""
    with _holding_logs():
        config = load_config(arguments, data_only=data_only)
        _logger.setLevel(config.log_level.upper())
    allow(config.allowed_mismatches)
    return config


@contextmanager
def _holding_logs() -> Iterator[None]:
    """Hold the log messages of the block back, and then show those of the level that it has set."""
    held = BufferingHandler(sys.maxsize)
    handlers, propagates, level = _logger.handlers, _logger.propagate, _logger.level
    _logger.handlers, _logger.propagate = [held], False
    _logger.setLevel(logging.DEBUG)
    try:
        yield
    except BaseException:
        _logger.setLevel(level)
        raise
    finally:
        _logger.handlers, _logger.propagate = handlers, propagates
        for record in held.buffer:
            if _logger.isEnabledFor(record.levelno):
                _logger.handle(record)


class ConfigParser(ShortErrors):
    """Parses a command's own flags, and leaves -c and the keys to `load_config`."""

    def __init__(self, command: str, description: str, data_only: bool = False) -> None:
        usage = "%(prog)s -c CONFIG [--KEY=VALUE ...]"
        super().__init__(prog=f"infctx {command}", usage=usage, description=description)
        self._data_only = data_only
        self.add_argument(
            "--print_config", nargs="?", const="", metavar="skip_default", help=FILE_HELP["--print_config"]
        )

    def read(self, arguments: list[str]) -> tuple[Config, argparse.Namespace]:
        """Return the config and the command's own flags."""
        if not arguments:
            raise UserError("No config was given. Name one with -c CONFIG; config-example.yaml is one to start from.")
        own, rest = self.parse_known_args(arguments)
        for flag, name in split_flags(rest):
            if flag in (f"--trainer.{key}.help" for key in CLASS_KEYS) and not self._data_only:
                from infctx.training.classes import print_class_help

                print_class_help(flag, name)
        if own.print_config not in (None, "", "skip_default"):
            raise UserError(f"--print_config has {own.print_config!r}. It takes no value, or skip_default.")
        return read_config_flags(rest, self._data_only), own

    def print_config(self, config: Config, own: argparse.Namespace) -> None:
        """Print the keys that this command uses."""
        content = config.as_dict(skip_defaults=own.print_config == "skip_default")
        shown: dict[str, Any] = {}
        for name, value in content.items():
            if name in SECTIONS:
                if keys := {key: item for key, item in value.items() if self._uses(f"{name}.{key}")}:
                    shown[name] = keys
            elif self._uses(name):
                shown[name] = value
        print(dump_config(shown), end="")

    def format_help(self) -> str:
        """Add a flag for each key first. Reading their docstrings takes a moment, so only the help does."""
        self.add_argument("-c", "--config", help=FILE_HELP["--config"])
        self.add_argument_group("inherit (in a config file)", FILE_HELP["inherit"])
        for section, options in {"": RunOptions, **SECTIONS}.items():
            for heading, keys in documented_groups(options):
                group = self.add_argument_group(heading)
                for key in keys:
                    if self._uses(name := f"{section}.{key.name}".lstrip(".")):
                        group.add_argument(flag_of(name), metavar="VALUE", help=_help(key))
        if not self._data_only:
            group = self.add_argument_group("ModelCheckpoint's main keys")
            for name, text in CHECKPOINT_HELP.items():
                group.add_argument(f"--trainer.callbacks.init_args.{name}", metavar="VALUE", help=text)
        return super().format_help()

    def _uses(self, key: str) -> bool:
        return not self._data_only or key.startswith("data.") or key in DATA_COMMAND_KEYS


def _help(key: Key) -> str:
    return f"{key.help} (type: {describe_type(key.type)}, default: {json.dumps(key.default)})".replace("%", "%%")
