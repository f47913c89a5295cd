"""Argument parsers whose complaints are short user errors, with the nearest valid name."""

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
