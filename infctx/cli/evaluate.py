"""`infctx evaluate`: its arguments, and printing its results."""

import argparse
import json
import logging
import re
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infctx import api
from infctx.cli.config_flags import read_config_flags
from infctx.cli.parser import SEED, ShortErrors, add_mismatch_flag, number
from infctx.config.precision import LIGHTNING_NAMES
from infctx.console import counted
from infctx.errors import UserError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from infctx.evaluate.loss import LossResult
    from infctx.evaluate.options import Window
    from infctx.evaluate.passkey import PasskeyResult
    from infctx.weights.load import ModelFiles

log = logging.getLogger(__name__)

JSON_VERSION = 1

_LOSS_FLAGS = ("split", "rows", "window", "stride", "by_position")
_PASSKEY_FLAGS = ("lengths", "depths", "trials", "seed")
_HARDWARE_FLAGS = ("device", "devices", "precision", "ctx_len", "microbatch_size")
_LONGEST_PASSKEY = 2**27


def evaluate(arguments: list[str]) -> None:
    own, for_data = _split_data_flags(arguments)
    parser = _parser()
    args, others = parser.parse_known_intermixed_args(own)
    if others and not others[0].startswith("-"):
        raise UserError(f"{others[0]!r} is a path too many. Name one model and one file, or a directory of files.")
    if others:
        parser.error(f"unrecognized arguments: {others[0]}")
    _check(args, for_data)

    from infctx.evaluate.options import EvaluationConfig, Window

    window, config = Window.of(args.window, args.stride), _read_config(args, for_data)
    EvaluationConfig.from_config(config, args.data)  # Reports a wrong path before torch is imported.
    if args.plot:
        from infctx.figures import check_plot_path

        check_plot_path(args.plot)

    from infctx.weights.load import ModelFiles

    files = ModelFiles(args.model, args.base, state=args.state)
    if args.passkey:
        _passkey(args, files, config)
    else:
        _loss(args, files, config, window)


def _loss(args: argparse.Namespace, files: "ModelFiles", config: api.Config, window: "Window | None") -> None:
    from infctx.evaluate.report import loss_table, position_figure, position_table

    flags = _given(args, "split", "window", "stride", *_HARDWARE_FLAGS)
    result = api.evaluate(files, args.data, config=config, max_rows=args.rows, **flags)
    record = {"data": args.data, "configs": args.config, "split": result.split, "row_limit": args.rows}
    record |= {"window": args.window, "stride": window and window.stride}
    record |= {
        key: getattr(result, key) for key in ("perplexity", "loss", "bits_per_byte", "tokens", "bytes", "documents")
    }
    record["by_position"] = [asdict(one) | {"thin": one.is_thin} for one in result.by_position]
    by_position = f"\n\n{position_table(result.by_position)}" if args.by_position else ""
    _print(args, result, record, loss_table(result) + by_position)
    if (args.by_position or args.plot) and all(one.is_thin for one in result.by_position):
        log.warning(
            f"With {counted(result.documents, 'document')}, the loss by position says more about the text than about "
            "the model. Add documents, or cut a long file into many: "
            "infctx evaluate MODEL FILE --data.text_rechunk_size=4096"
        )
    if args.plot:
        rows = "all rows" if result.split == "all" else f"the {result.split} rows"
        title = f"Loss by position: {Path(args.model).name} on {Path(args.data).absolute().name if args.data else rows}"
        _save(position_figure(result.by_position, title, window), args.plot)


def _passkey(args: argparse.Namespace, files: "ModelFiles", config: api.Config) -> None:
    from infctx.evaluate.report import passkey_figure, passkey_table

    grid: dict[str, Any] = {name: list(chain(*parts)) for name, parts in _given(args, "lengths", "depths").items()}
    result = api.passkey(files, config=config, **grid, **_given(args, "trials", "seed", *_HARDWARE_FLAGS))
    record = {"seed": result.seed, "share_found": result.share_found, "cells": list(map(asdict, result.cells))}
    _print(args, result, record, passkey_table(result.cells))
    if args.plot:
        _save(passkey_figure(result.cells, f"Passkey test: {Path(args.model).name}"), args.plot)


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _print(args: argparse.Namespace, result: "LossResult | PasskeyResult", record: dict[str, Any], text: str) -> None:
    setup = result.setup
    assert setup is not None
    header = {
        "format_version": JSON_VERSION,
        "model": args.model,
        "adapter": setup.files.adapter,
        "state": setup.files.state,
    }
    header |= {"tokenizer": result.tokenizer, "device": str(setup.device), "precision": setup.precision}
    print(json.dumps(header | record, indent=2) if args.json else text, flush=True)


def _save(figure: "Figure", path: str) -> None:
    from infctx.figures import save_figure

    log.info(f"Wrote {save_figure(figure, path)}.")


def _parser() -> ShortErrors:
    parser = ShortErrors(
        prog="infctx evaluate",
        usage="%(prog)s MODEL [DATA] [-c CONFIG] [--data.KEY VALUE ...] [options]\n"
        "       %(prog)s MODEL --passkey [options]",
        description="Measure a model's loss, perplexity and bits per byte on any data, or run a passkey test.",
        epilog="Any data key of a config can be given as a flag, as in --data.custom_text_key=code. "
        "`infctx prepare --help` lists them.",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model file or a checkpoint")
    add("data", metavar="DATA", nargs="?", help="a file or directory, all of which is scored, as whole documents")
    add("-c", "--config", action="append", default=[], help="a training config or a datapack file, for its data")
    add("--tokenizer", help="a name or path, as data.tokenizer takes it; by default the model's own")
    add_mismatch_flag(parser, "tokenizer, base_model, stale_data")
    add("--state", help="a file from `export --format state` that each document starts from")
    add("--base", help="the model that a LoRA or state-tuning run started from, if it has moved")
    add("--plot", metavar="FILE", help="plot the loss by position, or the passkey test's heat map")
    add("--json", action="store_true", help="print the results as JSON")
    add("--log_level", "--log-level", help="debug, info, warning or error")

    add = parser.add_argument_group("loss").add_argument
    add("--split", choices=["test", "train", "all"], help="which of a config's rows to score (test)")
    add("--rows", type=number(int, 1), help="score only the first N rows")
    add("--by_position", "--by-position", action="store_true", help="also list the loss by position in the document")
    add("--window", type=number(int, 1), help="predict from at most this many tokens, not the whole document")
    add("--stride", type=number(int, 1), help="tokens from one window's start to the next (half a window)")

    add = parser.add_argument_group("passkey test").add_argument
    add("--passkey", action="store_true", help="hide a number in filler text, and ask for it at the end")
    add("--lengths", type=_lengths, nargs="+", help="tokens in the prompt; 4k is 4096 (512 1k 2k 4k 8k)")
    add("--depths", type=_depths, nargs="+", help="where the key lies, from 0, the start, to 100 (0 25 50 75 100)")
    add("--trials", type=number(int, 1, 10_000), help="keys for each length and depth (5)")
    add("--seed", type=SEED, help="the random seed of the keys (0)")

    add = parser.add_argument_group("speed and memory").add_argument
    add("--device", default="auto", help="cpu, cuda, cuda:1, ...; by default a GPU if there is one")
    add("--devices", type=number(int, 1, 1024), help="split even one document over this many GPUs or processes (1)")
    add("--precision", choices=LIGHTNING_NAMES, help="by default the config's; without one, 16 bits on a GPU, else 32")
    add(
        "--ctx_len",
        "--ctx-len",
        type=number(int, 1, 2**20),
        default=1024,
        help="tokens in each row of a forward pass (1024)",
    )
    add(
        "--microbatch_size",
        "--microbatch-size",
        type=number(int, 1, 1024),
        help="batch rows in a forward pass (1 on a CPU, else 8)",
    )
    return parser


def _lengths(text: str) -> list[int]:
    matches = [re.fullmatch(r"(\d{1,12})(k?)", part, re.IGNORECASE) for part in text.rstrip(",").split(",")]
    lengths = [int(match[1]) * (1024 if match[2] else 1) if match else 0 for match in matches]
    if not all(0 < length <= _LONGEST_PASSKEY for length in lengths):
        raise argparse.ArgumentTypeError(f"{text!r} is no number of tokens up to {_LONGEST_PASSKEY}, such as 500 or 4k")
    return lengths


def _depths(text: str) -> list[int]:
    parts = [part.removesuffix("%") for part in text.rstrip(",").split(",")]
    if not all(re.fullmatch(r"\d\d?|100", part) for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is no whole percentage from 0 to 100")
    return list(map(int, parts))


def _split_data_flags(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return the other arguments and the `--data.*` flags, whose values argparse would mistake for DATA."""
    own, for_data, remaining = [], [], list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if not argument.startswith("--data."):
            own.append(argument)
        elif "=" in argument:
            for_data.append(argument)
        elif remaining and not re.match(r"--|-[a-z]", remaining[0]):
            for_data.append(f"{argument}={remaining.pop(0)}")
        else:
            raise UserError(f"{argument} needs a value, as in {argument}=VALUE.")
    return own, for_data


def _check(args: argparse.Namespace, for_data: list[str]) -> None:
    for path in (args.model, args.data or ""):
        if path.endswith((".yml", ".yaml")):
            raise UserError(f"Put -c before the config, and name the model first: infctx evaluate MODEL -c {path}")
    if args.data and args.data.endswith((".pth", ".ckpt", ".safetensors")):
        raise UserError(f"{args.data!r} is a model, not data. Name one model, and then the data: evaluate MODEL DATA")
    if args.passkey:
        ignored = [f"--{name}" for name in _LOSS_FLAGS if getattr(args, name)] + (
            [repr(args.data)] if args.data else []
        )
        ignored += [flag.partition("=")[0] for flag in for_data if "tokenizer" not in flag.partition("=")[0].lower()]
        if ignored:
            raise UserError(f"{ignored[0]} has no effect with --passkey, which makes its own text. Remove one of them.")
    elif ignored := [name for name in _PASSKEY_FLAGS if getattr(args, name) is not None]:
        raise UserError(f"--{ignored[0]} is for the passkey test. Add --passkey, or remove it.")
    elif not (args.data or args.config or for_data):
        raise UserError("Nothing says what to measure. Add a file or directory, -c CONFIG, or --passkey.")


def _read_config(args: argparse.Namespace, for_data: list[str]) -> api.Config:
    arguments = [*(f"--config={path}" for path in args.config), *for_data]
    for key, value in (("log_level", args.log_level), ("data.tokenizer", args.tokenizer)):
        arguments += [f"--{key}={value}"] if value else []
    return read_config_flags(arguments, data_only=True)
