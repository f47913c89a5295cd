"""The commands that read a config: fit, validate and prepare."""

import logging
from pathlib import Path

from infctx.cli.parser import ShortErrors
from infctx.errors import UserError
from infctx.options.config_file import expand_configs, read_config

log = logging.getLogger(__name__)


def fit(arguments: list[str]) -> None:
    _run_lightning("fit", arguments)


def validate(arguments: list[str]) -> None:
    _run_lightning("validate", arguments)


def _run_lightning(subcommand: str, arguments: list[str]) -> None:
    # Checked before the slow imports, so that a misspelt key is reported at once.
    expanded = expand_configs(arguments)

    from infctx.cli.lightning_cli import run_lightning

    run_lightning([subcommand, *expanded])


def prepare(arguments: list[str]) -> None:
    from jsonargparse import ArgumentParser

    from infctx.options.data import DataOptions

    class Parser(ShortErrors, ArgumentParser):
        pass

    parser = Parser(prog="infctx prepare", description="Tokenize a config's data, if that is not done yet.")
    parser.add_argument("-c", "--config", action="config", help="The config. Only data and model.load_model count.")
    parser.add_argument("--model.load_model", type=str | None, help="Its vocabulary picks the default tokenizer.")
    parser.add_class_arguments(DataOptions, "data")
    parsed = parser.parse_args(expand_configs(arguments, _read_data_config))
    options = DataOptions(**parsed.data.as_dict())

    from infctx.data.prepare import prepare

    data = prepare(options, _vocabulary_size(parsed.model.load_model))
    print(f"{options.data_path} is ready: {len(data.train):,} rows to train on and {len(data.test):,} to test on.")


def _read_data_config(path: str) -> dict[str, object]:
    config = read_config(path)
    if "datapack" in config:
        raise UserError(f"{path} is a datapack, and datapacks are not supported yet.")
    return {"data": config.get("data", {}), "model": {"load_model": config.get("model", {}).get("load_model")}}


def _vocabulary_size(model: str | None) -> int | None:
    """None without a model: the data may well be prepared before that is there."""
    if model is None:
        return None
    if not Path(model).expanduser().exists():
        log.warning(f"model.load_model {model!r} does not exist yet, so the data cannot be checked against it.")
        return None

    from infctx.weights.load import load_spec

    return load_spec(model).vocab_size
