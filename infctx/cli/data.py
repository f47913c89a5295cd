"""The commands that work on a config's data alone: preview and prepare."""

import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jsonargparse

from infctx.cli.notices import expand_and_set_level
from infctx.cli.parser import ShortErrors
from infctx.config.data import DataOptions
from infctx.config.help_texts import TOP_LEVEL_HELP
from infctx.config.keys import restore_text
from infctx.config.load import data_options, is_datapack, read_config
from infctx.config.yaml_text import dump_config, set_up_jsonargparse
from infctx.console import counted, encodable, exiting_on_broken_pipe, printable, wants_color
from infctx.errors import UserError
from infctx.weights.targets import is_on_hub

if TYPE_CHECKING:
    from infctx.weights.data_tokenizer import DataTokenizer

log = logging.getLogger(__name__)

_NO_DATA_PATH = "(not set)"  # For preview, which builds nothing. A config may get its data_path later.


class DataParser(ShortErrors, jsonargparse.ArgumentParser):
    """Reads a training config, of which only `data`, `model.load_model` and `log_level` count, or a datapack file."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(prog=f"infctx {command}", description=description)
        self.datapack: dict[str, Any] | None = None
        self.add_argument("-c", "--config", action="config", help="A training config or a datapack file.")
        self.add_argument("--model.load_model", type=str | None, help="Its vocabulary picks the default tokenizer.")
        self.add_argument("--log_level", type=str | None, default="info", help=TOP_LEVEL_HELP["log_level"])
        self.add_argument("--allow_mismatch", type=str | list[str] | None, help=TOP_LEVEL_HELP["allow_mismatch"])

    def read(self, arguments: list[str]) -> Any:
        jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=bool({"-h", "--help"} & set(arguments)))
        set_up_jsonargparse()
        self.add_class_arguments(DataOptions, "data")
        expanded = expand_and_set_level(arguments, self._data_part)
        if self.datapack is not None:
            self._check_datapack(self.datapack, expanded)
        parsed = self.parse_args(expanded)
        restore_text(parsed.data, expanded)
        return parsed

    def _data_part(self, path: str) -> dict[str, Any]:
        config = read_config(path)
        if is_datapack(config):
            self.datapack = config
        part = {"data": config.get("data", {}), "model": {"load_model": config.get("model", {}).get("load_model")}}
        return part | {key: config[key] for key in ("log_level", "allow_mismatch") if key in config}

    def _check_datapack(self, config: dict[str, Any], flags: list[str]) -> None:
        from infctx.data.datapack.build import read_datapack

        if idle := [
            flag.partition("=")[0] for flag in flags if flag.startswith("--data.") and "skip_datapath" not in flag
        ]:
            raise UserError(f"{idle[0]} cannot override a datapack. Set the key in the file, under default.")
        if "--print_config" in flags:
            read_datapack(config, data_options)
            print(dump_config(config), end="")
            sys.exit(0)


def prepare(arguments: list[str]) -> None:
    parser = DataParser("prepare", "Tokenize a config's data, if that is not done yet, and give an account of it.")
    parsed = parser.read(arguments)
    options = None if parser.datapack else DataOptions(**parsed.data.as_dict())
    if options:
        options.require_data_path()
    if options and options.streaming:
        raise UserError("data.streaming is true, so there is nothing to prepare. `infctx preview` shows the rows.")

    from infctx.data.loading import load_data, load_datapack
    from infctx.data.stats import describe

    suiting = _data_tokenizer(parsed.model.load_model)
    vocab_size = suiting.model.vocab_size if suiting else None
    if options:
        options = suiting.suit(options) if suiting else options
        data = load_data(options, vocab_size)
    else:
        if suiting:
            suiting.check_datapack(parser.datapack or {}, parsed.data.skip_datapath_setup)
        data = load_datapack(parser.datapack or {}, vocab_size, parsed.data.skip_datapath_setup)
    if suiting:
        suiting.check(data, options)
    _show(printable(describe(data)))
    _show(f"Ready: {counted(len(data.train), 'row')} to train on and {len(data.test):,} to test on.")


@exiting_on_broken_pipe()
def preview(arguments: list[str]) -> None:
    parser = DataParser("preview", "Show the first rows as the model will see them. Nothing is built.")
    parser.add_argument("--rows", type=int, default=3, help="How many rows to show, of each entry in a datapack.")
    parser.add_argument("--tokens", type=int, default=300, help="How many tokens of each row to show; 0 shows all.")
    parser.add_argument("--color", choices=["auto", "always", "never"], default="auto", help="Colors or brackets.")
    parsed = parser.read(arguments)
    if parsed.rows < 1:
        raise UserError(f"--rows is {parsed.rows}; it must be at least 1.")
    color = parsed.color == "always" or (parsed.color == "auto" and wants_color())
    suiting = _data_tokenizer(parsed.model.load_model)
    vocab_size, own = (suiting.model.vocab_size, suiting.model.tokenizer_name) if suiting else (None, None)

    from infctx.data.first_rows import first_rows
    from infctx.data.preview import legend, render

    _show(legend(color))
    for label, options in _parts(parser.datapack, parsed, suiting):
        rows, tokenizer, account = first_rows(options, vocab_size, parsed.rows, own)
        for number, row in enumerate(rows, 1):
            size = f"{len(row.tokens):,} tokens, {int(row.mask[1:].sum()):,} trained"
            _show(printable(f"\n--- {label}row {number}: {size} ({tokenizer.name} tokenizer)"))
            _show(render(row, tokenizer, color, parsed.tokens))
        if not rows:
            raise UserError(f"No row is left to show: {account.summary()}. Change the setting named, or add data.")
        if account.has_omissions:
            log.warning(f"On the way to these rows: {account.summary()}.")


def _show(text: str) -> None:
    print(encodable(text))


def _parts(
    datapack: dict[str, Any] | None, parsed: Any, suiting: "DataTokenizer | None"
) -> Iterator[tuple[str, DataOptions]]:
    from infctx.data.datapack.build import read_datapack

    # With skip_datapath_setup, training takes the saved mix whatever its entries say now.
    if datapack is None and parsed.data.datapack_config_path and not parsed.data.skip_datapath_setup:
        datapack = read_config(parsed.data.datapack_config_path)
    if datapack is None:
        keys = parsed.data.as_dict()
        if keys["source"] and not keys["data_path"]:
            keys |= {"data_path": _NO_DATA_PATH, "skip_datapath_setup": False}
        options = DataOptions(**keys)
        yield "", suiting.suit(options) if suiting else options
        return
    for name in ("datapack", "default"):
        if isinstance(section := datapack.get(name) or {}, dict) and not section.get("data_path"):
            datapack = datapack | {name: section | {"data_path": f"{_NO_DATA_PATH}/{name}"}}
    if suiting:
        suiting.check_datapack(datapack, skip_setup=False)
    yield from ((f"{entry.label}, ", entry.options) for entry in read_datapack(datapack, data_options).entries)


def _data_tokenizer(model: str | None) -> "DataTokenizer | None":
    """None without a model: the data may well be prepared before that is there."""
    if model is None:
        return None
    if not is_on_hub(model) and not Path(model).expanduser().exists():
        log.warning(f"model.load_model {model!r} does not exist yet, so the data cannot be checked against it.")
        return None

    from infctx.weights.data_tokenizer import DataTokenizer
    from infctx.weights.load import load_spec
    from infctx.weights.metadata import ModelMetadata

    return DataTokenizer(ModelMetadata.read(load_spec(model).vocab_size, model))
