"""The commands that work on a config's data alone: preview and prepare."""

import argparse
import logging
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from infctx import api
from infctx.cli.config_flags import ConfigParser
from infctx.config.data import DataOptions
from infctx.config.load import Config, read_config
from infctx.config.yaml_text import dump_config
from infctx.console import counted, exiting_on_broken_pipe, printable, wants_color
from infctx.errors import UserError
from infctx.weights.data_for_model import data_tokenizer_for

if TYPE_CHECKING:
    from infctx.weights.data_tokenizer import DataTokenizer

log = logging.getLogger(__name__)

_NO_DATA_PATH = "(not set)"  # For preview, which builds nothing. A config may get its data_path later.


def prepare(arguments: list[str]) -> None:
    description = "Tokenize a config's or a datapack's data, if that is not done yet, and print its statistics."
    config, _ = _read(ConfigParser("prepare", description, data_only=True), arguments)
    data = api.prepare(config)
    print(printable(data.describe()))
    print(f"Ready: {counted(len(data.train), 'row')} to train on and {len(data.test):,} to test on.")


@exiting_on_broken_pipe()
def preview(arguments: list[str]) -> None:
    parser = ConfigParser(
        "preview", "Show the first rows as the model will see them. Nothing is built.", data_only=True
    )
    parser.add_argument("--rows", type=int, default=3, help="How many rows to show, of each entry in a datapack.")
    parser.add_argument("--tokens", type=int, default=300, help="How many tokens of each row to show; 0 shows all.")
    parser.add_argument("--color", choices=["auto", "always", "never"], default="auto", help="Colors or brackets.")
    config, flags = _read(parser, arguments)
    if flags.rows < 1:
        raise UserError(f"--rows is {flags.rows}; it must be at least 1.")
    color = flags.color == "always" or (flags.color == "auto" and wants_color())
    expected = data_tokenizer_for(config.model.load_model)
    vocab_size, own = (expected.model.vocab_size, expected.model.tokenizer_name) if expected else (None, None)

    from infctx.data.preview import first_rows, legend, render, render_answers

    print(legend(color))
    for label, options in _sources(config, expected):
        rows, tokenizer, stats = first_rows(options, vocab_size, flags.rows, own)
        for number, row in enumerate(rows, 1):
            size = f"{len(row.tokens):,} tokens, {int(row.mask[1:].sum()):,} trained"
            print(printable(f"\n--- {label}row {number}: {size} ({tokenizer.name} tokenizer)"))
            print((render_answers if options.preference_rows else render)(row, tokenizer, color, flags.tokens))
        if not rows:
            raise UserError(f"No row is left to show: {stats.summary()}. Change the setting named, or add data.")
        if stats.has_omissions:
            log.warning(f"On the way to these rows: {stats.summary()}.")


def _read(parser: ConfigParser, arguments: list[str]) -> tuple[Config, argparse.Namespace]:
    config, flags = parser.read(arguments)
    if flags.print_config is None:
        return config, flags
    if config.datapack is None:
        parser.print_config(config, flags)
    else:
        from infctx.data.datapack.config import read_datapack

        read_datapack(config.datapack)
        print(dump_config(config.datapack), end="")
    sys.exit(0)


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
