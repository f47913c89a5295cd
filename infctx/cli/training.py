"""The commands that work on a config, and their flags: -c, one for each key, and --print_config."""

import argparse
import json
import logging
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from infctx import api
from infctx.cli.parser import ShortErrors, number
from infctx.config.data import DataOptions
from infctx.config.load import Config, load_config, read_config
from infctx.config.overrides import KEYS, SECTIONS, split_flags
from infctx.config.run import DASHED_FLAGS, FILE_HELP, RunOptions
from infctx.config.schema import describe_type, documented_groups
from infctx.config.trainer import CHECKPOINT_HELP, CLASS_KEYS
from infctx.config.yaml_text import dump_config
from infctx.console import counted, exiting_on_broken_pipe, ignoring_output_errors, printable, wants_color
from infctx.errors import UserError, allow, parse_mismatches

if TYPE_CHECKING:
    from infctx.weights.data_tokenizer import DataTokenizer

log = logging.getLogger(__name__)

_DATA_KEYS = ["log_level", "allow_mismatch", "model.load_model", *(key for key in KEYS if key.startswith("data."))]
_NO_DATA_PATH = "(not set)"  # For preview, which builds nothing. A config may get its data_path later.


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


@ignoring_output_errors()
def fit(arguments: list[str]) -> None:
    config, _ = ConfigParser("fit", "Train a model.").read(arguments)
    api.train(config)


@ignoring_output_errors()
def validate(arguments: list[str]) -> None:
    config, _ = ConfigParser("validate", "Measure the loss on a config's validation rows.").read(arguments)
    api.validate(config)


@exiting_on_broken_pipe()
def check(arguments: list[str]) -> None:
    description = (
        "Try everything short of training: this machine and its kernels, the config, the model against the tokenizer, "
        "a few rows, the plan, and the memory and disk that the run will need. It takes the arguments of `infctx fit`, "
        "and ends with status 2 if that would fail. Data of up to 50 MB is built, which `fit` then reuses."
    )
    parser = ConfigParser("check", description, lists_keys=False)
    add = parser.add_argument_group("to plan for a machine or a model that you do not have yet").add_argument
    add("--gpu-memory", metavar="GB", type=number(float, 1, 10_000), help="estimate for GPUs with this much each")
    add("--gpus", metavar="N", type=number(int, 1, 1024), help="how many a node has; by default trainer.devices, or 1")
    add("--size", help="a published RWKV-7 in place of model.load_model: 0.1B, 0.4B, 1.5B, 2.9B, 7.2B or 13.3B")
    config, own = parser.read(arguments)
    config.data.require_data_path()
    config.check_directory()
    if own.gpus and not own.gpu_memory:
        raise UserError("--gpus needs --gpu-memory, as in --gpu-memory 24. For this machine, set trainer.devices.")

    from infctx.check.machine import PlannedMachine
    from infctx.check.run import check_run

    machine = PlannedMachine(own.gpu_memory, own.gpus) if own.gpu_memory else None
    problems = check_run(config, wants_color(), machine, own.size)
    print(flush=True)
    if problems:
        raise UserError("\nError: ".join(problems))
    if machine or own.size:
        print("It fits, by the estimate. Check again once you have the machine and the model.")
    else:
        print("No problem was found. To train, run the same command with `fit` in place of `check`.")


def prepare(arguments: list[str]) -> None:
    description = "Tokenize a config's or a datapack's data, if that is not done yet, and print its statistics."
    config, _ = ConfigParser("prepare", description, data_only=True).read(arguments)
    data = api.prepare(config)
    print(data.describe())
    print(f"Ready: {counted(len(data.train), 'row')} to train on and {len(data.test):,} to validate on.")


@exiting_on_broken_pipe()
def preview(arguments: list[str]) -> None:
    description = "Show the first rows as the model will see them. Nothing is built."
    parser = ConfigParser("preview", description, data_only=True)
    parser.add_argument("--rows", type=number(int, 1), default=3, help="how many to show, of each entry in a datapack")
    parser.add_argument("--tokens", type=int, default=300, help="how many tokens of each row to show; 0 shows all")
    parser.add_argument("--color", choices=["auto", "always", "never"], default="auto", help="colors, or brackets")
    config, flags = parser.read(arguments)

    from infctx.data.preview import first_rows, legend, render, render_answers
    from infctx.weights.data_for_model import data_tokenizer_for

    color = flags.color == "always" or (flags.color == "auto" and wants_color())
    expected = data_tokenizer_for(config.model.load_model)
    vocab_size, own = (expected.model.vocab_size, expected.model.tokenizer_name) if expected else (None, None)
    print(legend(color))
    for label, options in _sources(config, expected):
        rows, tokenizer, stats = first_rows(options, vocab_size, flags.rows, own)
        for position, row in enumerate(rows, 1):
            size = f"{len(row.tokens):,} tokens, {int(row.mask[1:].sum()):,} trained"
            print(printable(f"\n--- {label}row {position}: {size} ({tokenizer.name} tokenizer)"))
            print((render_answers if options.preference_rows else render)(row, tokenizer, color, flags.tokens))
        if not rows:
            raise UserError(f"No row is left to show: {stats.summary()}. Change the setting named, or add data.")
        if stats.has_omissions:
            log.warning(f"On the way to these rows: {stats.summary()}.")


def _sources(config: Config, tokenizer: "DataTokenizer | None") -> Iterator[tuple[str, DataOptions]]:
    """Yield a label and the options for the config's one source, or for each entry of its datapack."""
    from infctx.data.datapack.config import read_datapack

    datapack, options = config.datapack, config.data
    # With skip_datapath_setup, training takes the saved mix whatever its entries say now.
    if datapack is None and options.datapack_config_path and not options.skip_datapath_setup:
        datapack = read_config(options.datapack_config_path)
    if datapack is None:
        if options.source and not options.data_path:
            options = replace(options, data_path=_NO_DATA_PATH, skip_datapath_setup=False)
        options.require_data_path()
        yield "", tokenizer.suit(options) if tokenizer else options
        return
    for name in ("datapack", "default"):
        if isinstance(section := datapack.get(name) or {}, dict) and not section.get("data_path"):
            datapack = datapack | {name: section | {"data_path": f"{_NO_DATA_PATH}/{name}"}}
    if tokenizer:
        tokenizer.check_datapack(datapack, skip_setup=False)
    yield from ((f"{entry.label}, ", entry.options) for entry in read_datapack(datapack).entries)
