"""The arguments of the commands that read a config: -c, a flag for each key, --print_config and their help."""

import argparse
import json
import logging
import sys

from infctx.cli.parser import ShortErrors
from infctx.config.load import Config, load_config
from infctx.config.overrides import KEYS, SECTIONS, split_flags
from infctx.config.run import DASHED_FLAGS, FILE_HELP, RunOptions
from infctx.config.schema import describe_type, documented_groups
from infctx.config.trainer import CHECKPOINT_HELP, CLASS_KEYS
from infctx.config.yaml_text import dump_config
from infctx.errors import UserError, allow, parse_mismatches

_DATA_KEYS = ["log_level", "allow_mismatch", "model.load_model", *(key for key in KEYS if key.startswith("data."))]


def flag_of(key: str) -> str:
    """Return the usual spelling of the flag for a dotted key."""
    dashed = key.replace("_", "-")
    return f"--{dashed if dashed in DASHED_FLAGS else key}"


def read_config_flags(arguments: list[str], data_only: bool = False) -> Config:
    """Load the config that the arguments give, and apply its `log_level` and `allow_mismatch` to the command."""
    config = load_config(arguments, data_only=data_only)
    logging.getLogger("infctx").setLevel(config.log_level.upper())
    allow(parse_mismatches(config.allow_mismatch))
    return config


class ConfigParser(ShortErrors):
    """Parses a command's own flags, and leaves -c and the keys to `load_config`."""

    def __init__(self, command: str, description: str, data_only: bool = False, lists_keys: bool = True) -> None:
        super().__init__(f"infctx {command}", description, "%(prog)s -c CONFIG [--KEY=VALUE ...]")
        self._data_only, self._lists_keys = data_only, lists_keys
        self._keys = _DATA_KEYS if data_only else list(KEYS)
        self.add_argument(
            "--print_config", nargs="?", const="", metavar="skip_default", help=FILE_HELP["--print_config"]
        )

    def read(self, arguments: list[str]) -> tuple[Config, argparse.Namespace]:
        """Return the config and the command's own flags, or print what they ask for and exit."""
        if not arguments:
            raise UserError("No config was given. Name one with -c CONFIG; `infctx new` writes one to start from.")
        own, rest = self.parse_known_args(arguments)
        for flag, name in split_flags(rest):
            if flag in (f"--trainer.{key}.help" for key in CLASS_KEYS) and not self._data_only:
                from infctx.training.trainer import print_class_help

                print_class_help(flag, name)
        if own.print_config not in (None, "", "skip_default"):
            raise UserError(f"--print_config has {own.print_config!r}. It takes no value, or skip_default.")
        config = read_config_flags(rest, self._data_only)
        if own.print_config is not None:
            print(self._config_text(config, skip_defaults=bool(own.print_config)), end="")
            sys.exit(0)
        return config, own

    def _config_text(self, config: Config, skip_defaults: bool) -> str:
        if config.datapack:
            from infctx.data.datapack.config import read_datapack

            read_datapack(config.datapack)  # Refuses its mistakes.
            return dump_config(config.datapack)
        if not self._data_only:
            from infctx.training.launch import lightning_context
            from infctx.training.trainer import TrainerClasses

            with lightning_context(config):
                resolved = TrainerClasses(config).resolved_config()
            config = config if skip_defaults else resolved
        return dump_config(config.as_dict(skip_defaults, self._keys))

    def format_help(self) -> str:
        """Add a flag for each key first. Reading their docstrings takes a moment, so only the help does."""
        self.add_argument("-c", "--config", help=FILE_HELP["--config"])
        if self._lists_keys:
            self._add_keys()
        return super().format_help()

    def _add_keys(self) -> None:
        self.add_argument_group("inherit (in a config file)", FILE_HELP["inherit"])
        for section, options in {"": RunOptions, **SECTIONS}.items():
            for heading, keys in documented_groups(options):
                group = self.add_argument_group(heading)
                for key in keys:
                    if (name := f"{section}.{key.name}".lstrip(".")) in self._keys:
                        text = f"{key.help} (type: {describe_type(key.type)}, default: {json.dumps(key.default)})"
                        group.add_argument(flag_of(name), metavar="VALUE", help=text.replace("%", "%%"))
        if not self._data_only:
            group = self.add_argument_group("ModelCheckpoint's main keys")
            for name, text in CHECKPOINT_HELP.items():
                group.add_argument(f"--trainer.callbacks.init_args.{name}", metavar="VALUE", help=text)
