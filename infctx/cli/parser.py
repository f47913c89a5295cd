"""The commands' argument parser, whose complaints are short user errors, and the flags that they share."""

import argparse
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from infctx.errors import UserError, allow, did_you_mean, parse_mismatches


class ShortErrors(argparse.ArgumentParser):
    """Raises a UserError in place of printing the usage, and suggests the nearest flag for an unknown one."""

    def __init__(self, prog: str, description: str, usage: str | None = None, epilog: str | None = None) -> None:
        # An abbreviation would let a misspelled flag pass as another.
        super().__init__(prog, usage, description, epilog, allow_abbrev=False)

    def parse_args(self, args: Sequence[str]) -> argparse.Namespace:  # type: ignore[override]
        """Parse arguments in any order, so that flags may come between the positional ones."""
        parsed, unknown = self.parse_known_intermixed_args(args)
        if unknown:
            name = unknown[0].partition("=")[0]
            known = (option.lstrip("-") for action in self._actions for option in action.option_strings)
            suggestion = did_you_mean(name.lstrip("-"), known) or " See --help."
            self.error(f"{name} is not a key or argument here.{suggestion}")
        return parsed

    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def flag_adder(parser: argparse.ArgumentParser, heading: str | None = None) -> Callable[..., argparse.Action]:
    """Return a function that adds a flag with its help, spelled both with underscores and with dashes."""
    add = (parser.add_argument_group(heading) if heading else parser).add_argument
    return lambda flag, help, **settings: add(*dict.fromkeys([flag, flag.replace("_", "-")]), help=help, **settings)


def add_model_flags(parser: argparse.ArgumentParser, config_help: str) -> None:
    """Add the flags that `evaluate` and `generate` share."""
    parser.add_argument("-c", "--config", action="append", default=[], help=config_help)
    add = flag_adder(parser)
    add("--tokenizer", "neox, world, bytes, a vocabulary file, or a Hugging Face name or path (the model's own)")
    add("--state", "a file from `export --format state` that each text starts from")
    add("--base", "the model that a run of LoRA, MiSS or state tuning started from, if it has moved")
    add("--device", "cpu, cuda, cuda:1, ...; by default a GPU if there is one", default="auto")


def add_mismatch_flag(parser: argparse.ArgumentParser, kinds: str) -> None:
    """Add `--allow_mismatch` to a command that reads no training config. `kinds` lists those that it can meet."""
    parser.add_argument(
        "--allow_mismatch",
        metavar="KINDS",
        type=lambda text: allow(parse_mismatches(text)),
        help=f"go ahead with inputs that do not belong together: {kinds}",
    )


def number(kind: Callable[[str], float], minimum: float, maximum: float = math.inf) -> Callable[[str], float]:
    """Return an argparse `type` that also checks the range."""

    def number(text: str) -> float:
        value = kind(text)
        if not minimum <= value <= maximum:
            wanted = f"at least {minimum}" if maximum == math.inf else f"between {minimum} and {maximum}"
            raise argparse.ArgumentTypeError(f"{text} is not {wanted}")
        return value

    return number


SEED = number(int, 0, 2**63 - 1)


def check_apart(output: Path, flag: str, source: str) -> None:
    """Refuse an output that would replace the data, or be read as a part of it the next time."""
    data = Path(source).expanduser()
    if os.path.exists(output) and os.path.exists(data) and output.samefile(data):
        raise UserError(f"{flag} would replace {source!r}, which is the input. Name a new file.")
    if Path(os.path.realpath(output)).is_relative_to(os.path.realpath(data)) and os.path.isdir(data):
        raise UserError(f"{flag} lies in {source!r}, all of which is read as input. Name a file outside it.")
