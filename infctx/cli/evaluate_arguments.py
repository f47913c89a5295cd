"""The arguments of `infctx evaluate`: its own, and the config and `--data.*` flags among them."""

import argparse
import logging
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from infctx.cli.parser import SEED, ShortErrors, add_mismatch_flag, number
from infctx.config.precision import LIGHTNING_NAMES, read_precision
from infctx.console import without_warnings
from infctx.errors import UserError

log = logging.getLogger(__name__)

_PASSKEY_DEFAULTS = {"lengths": [512, 1024, 2048, 4096, 8192], "depths": [0, 25, 50, 75, 100], "trials": 5, "seed": 0}
_LOSS_ARGUMENTS = ("split", "rows", "window", "stride", "by_position")
_LONGEST_PASSKEY = 2**27


@dataclass
class Settings:
    """What the configs and the `--data.*` flags say."""

    data: dict[str, Any] = field(default_factory=dict)
    """The data keys, after the flags."""
    flags: dict[str, Any] = field(default_factory=dict)
    """Those of them that the command line set."""
    datapack: dict[str, Any] | None = None
    precision: str | None = None


def read_arguments(arguments: list[str]) -> tuple[argparse.Namespace, Settings]:
    own, for_data = _set_apart(arguments)
    parser = _parser()
    args, others = parser.parse_known_intermixed_args(own)
    if others and not others[0].startswith("-"):
        raise UserError(f"{others[0]!r} is a path too many. Name one model and one file, or a folder of files.")
    if others:
        parser.error(f"unrecognized arguments: {others[0]}")
    _check(args, for_data)
    for_data += [f"--config={path}" for path in args.config]
    for_data += [f"--log_level={args.log_level}"] if args.log_level else []
    settings = _read_settings(for_data, args) if for_data else Settings()
    if args.tokenizer:
        if settings.datapack or settings.data.get("datapack_config_path"):
            raise UserError("--tokenizer cannot override a datapack. Set tokenizer in its file, under default.")
        settings.data["tokenizer"] = settings.flags["tokenizer"] = args.tokenizer
    return args, settings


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
    add("data", metavar="DATA", nargs="?", help="a file or folder, all of which is scored, as whole documents")
    add("-c", "--config", action="append", default=[], help="a training config or a datapack file, for its data")
    add("--tokenizer", help="a name or path, as data.tokenizer takes it; by default the model's own")
    add_mismatch_flag(parser, "tokenizer, base_model, stale_data")
    add("--state", help="a file from `export --format state` that each document starts from")
    add("--base", help="the model that a LoRA or state-tuning run started from, if it has moved")
    add("--plot", metavar="FILE", help="draw the loss by position, or the passkey test's heat map")
    add("--json", action="store_true", help="print the results as JSON")
    add("--log_level", "--log-level", help="debug, info, warning or error")

    add = parser.add_argument_group("loss").add_argument
    add("--split", choices=["test", "train", "all"], help="which of a config's rows to score (test)")
    add("--rows", type=number(int, 1), help="score only the first so many rows")
    add("--by_position", "--by-position", action="store_true", help="also list the loss by position in the document")
    add("--window", type=number(int, 1), help="predict from at most this many tokens, not the whole document")
    add("--stride", type=number(int, 1), help="from one window's start to the next (half a window)")

    add = parser.add_argument_group("passkey test").add_argument
    add("--passkey", action="store_true", help="hide a number in dull text, and ask for it at the end")
    add("--lengths", type=_lengths, nargs="+", help="tokens in the prompt; 4k is 4096 (512 1k 2k 4k 8k)")
    add("--depths", type=_depths, nargs="+", help="where the key lies, from 0, the start, to 100 (0 25 50 75 100)")
    add("--trials", type=number(int, 1, 10_000), help="keys for each length and depth (5)")
    add("--seed", type=SEED, help="for other keys (0)")

    add = parser.add_argument_group("speed and memory").add_argument
    add("--device", default="auto", help="cpu, cuda, cuda:1, ...; by default a GPU if there is one")
    add("--precision", choices=LIGHTNING_NAMES, help="by default the config's; without one, 16 bits on a GPU, else 32")
    add("--ctx_len", "--ctx-len", type=number(int, 1, 2**20), default=1024, help="tokens read in one go (1024)")
    add(
        "--microbatch_size",
        "--microbatch-size",
        type=number(int, 1, 1024),
        help="how many stretches of ctx_len tokens are read side by side (1 on a CPU, else 8)",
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


def _set_apart(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The others, and the `--data.*` flags, whose values argparse would take for DATA."""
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
    """Also fills in the defaults that depend on other arguments."""
    for path in (args.model, args.data or ""):
        if path.endswith((".yml", ".yaml")):
            raise UserError(f"Put -c before the config, and name the model first: infctx evaluate MODEL -c {path}")
    if args.data and args.data.endswith((".pth", ".ckpt", ".safetensors")):
        raise UserError(f"{args.data!r} is a model, not data. Name one model, and then the data: evaluate MODEL DATA")
    if args.passkey:
        idle = [f"--{name}" for name in _LOSS_ARGUMENTS if getattr(args, name)] + [repr(args.data)] * bool(args.data)
        idle += [flag.partition("=")[0] for flag in for_data if "tokenizer" not in flag.partition("=")[0].lower()]
        if idle:
            raise UserError(f"{idle[0]} has no effect with --passkey, which makes its own text. Remove one of them.")
        for name in ("lengths", "depths"):
            setattr(args, name, [value for part in getattr(args, name) or () for value in part] or None)
        vars(args).update({name: value for name, value in _PASSKEY_DEFAULTS.items() if getattr(args, name) is None})
        return
    if idle := [name for name in _PASSKEY_DEFAULTS if getattr(args, name) is not None]:
        raise UserError(f"--{idle[0]} is for the passkey test. Add --passkey, or remove it.")
    if not (args.data or args.config or for_data):
        raise UserError("Nothing says what to measure. Add a file or folder, -c CONFIG, or --passkey.")
    args.rows = args.rows and min(args.rows, sys.maxsize)
    if args.stride and not args.window:
        raise UserError("--stride needs --window.")
    if args.window:
        args.stride = args.stride or max(1, args.window // 2)
        if args.stride > args.window:
            raise UserError(f"--stride ({args.stride}) is above --window ({args.window}), which would skip tokens.")


def _read_settings(arguments: list[str], args: argparse.Namespace) -> Settings:
    from infctx.cli.data import DataParser

    parser = DataParser("evaluate", "")
    data = parser.read(arguments).data.as_dict()
    sections = _other_sections(args.config)
    flagged = {match[1] for argument in arguments if (match := re.match(r"--data\.(\w+)", argument))}
    settings = Settings(data, {key: data[key] for key in flagged}, parser.datapack)
    _warn_of_unused_model_keys(sections["model"], args)
    if any(sections.values()) and not args.precision:  # A config of data keys alone says nothing of it.
        settings.precision = read_precision(sections["trainer"].get("precision"))
    return settings


def _other_sections(paths: list[str]) -> dict[str, dict[str, Any]]:
    """The data's parser passes over them."""
    from infctx.config.load import read_config

    with without_warnings():  # The first reading has given them.
        configs = list(map(read_config, paths))
    return {
        name: {k: v for config in configs for k, v in config.get(name, {}).items()} for name in ("trainer", "model")
    }


def _warn_of_unused_model_keys(keys: dict[str, Any], args: argparse.Namespace) -> None:
    """A checkpoint of the run holds its adapter and its state, but the model that it started from does not."""
    is_start = Path(str(keys.get("load_model"))).expanduser().resolve() == Path(args.model).expanduser().resolve()
    remedies = {
        "quantization": "The matrices are not quantized, so `infctx validate` gives a slightly different loss.",
        "load_adapter": is_start and "Evaluate a checkpoint of the run, or a model with the adapter merged in.",
        "load_state": is_start and not args.state and "Name the file with --state.",
    }
    for key, remedy in remedies.items():
        if keys.get(key) and remedy:
            log.warning(f"model.{key} is not applied: {args.model!r} is measured as it is. {remedy}")
