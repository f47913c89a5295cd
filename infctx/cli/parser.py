"""Argument parsers whose complaints are short user errors, with the nearest valid name."""

import argparse
import re
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from infctx.errors import UserError, did_you_mean
from infctx.mismatch import allow, parse_mismatches

_UNKNOWN_NAME = re.compile(
    r"(?:unrecognized arguments: |does not accept option '|Option '(?=\S+ is not accepted))([^\s'=]+)"
)


class ShortErrors(argparse.ArgumentParser):
    """An argparse parser by itself; for jsonargparse, put it first among a parser's parents."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # An abbreviation would let a misspelt flag pass as another.
        super().__init__(*args, **{**kwargs, "allow_abbrev": False})

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(shorten(message, self._known_names())) from ex

    def _known_names(self) -> Iterable[str]:
        for action in self._actions:
            yield from (option.lstrip("-") for option in action.option_strings)
            if isinstance(action, argparse._SubParsersAction):
                for parser in action.choices.values():
                    yield from parser._known_names()


def add_mismatch_flag(parser: argparse.ArgumentParser, kinds: str) -> None:
    """Add `--allow_mismatch` to a command that reads no training config. `kinds` lists those that it can meet."""
    parser.add_argument(
        "--allow_mismatch",
        metavar="KINDS",
        type=lambda text: allow(parse_mismatches(text)),
        help=f"go ahead with inputs that do not belong together: {kinds}",
    )


def number(kind: Callable[[str], float], minimum: float, maximum: float = float("inf")) -> Callable[[str], float]:
    """An argparse `type` that also checks the range."""

    def number(text: str) -> float:
        value = kind(text)
        if not minimum <= value <= maximum:
            wanted = f"at least {minimum}" if maximum == float("inf") else f"between {minimum} and {maximum}"
            raise argparse.ArgumentTypeError(f"{text} is not {wanted}")
        return value

    return number


SEED = number(int, 0, 2**63 - 1)


def shorten(message: str, known_names: Iterable[str] = ()) -> str:
    """One or two sentences from argparse's or jsonargparse's account, which lists every type that it tried."""
    key = match[1] if (match := re.match(r'Parser key "([^"]+)"', message)) else None
    if unknown := _UNKNOWN_NAME.search(message):
        suggestion = did_you_mean(unknown[1].lstrip("-"), known_names) or " See --help."
        return f"{unknown[1]} is not a key or argument here.{suggestion}"
    if key and key.endswith(("storage_options", "source_dataset_params")):  # The value may hold credentials.
        return f"{key} must be a mapping of names to values."
    lines = [line.strip(" -") for line in re.sub(r"<class '([^']+)'>", r"\1", message).splitlines()]
    if key is None and "Union subtypes" not in message:
        return message
    lines = [line for line in lines[1:] if not line.startswith(("Does not validate", "Subtypes:", "Errors:", "Given"))]
    causes = [line for line in lines if not re.fullmatch(r"Expected a \S+", line)]
    if not causes:
        wanted = " or ".join(line.removeprefix("Expected a ").replace("NoneType", "null") for line in lines)
        causes = [f"Expected {wanted}. Got value: {message.rpartition('Given value: ')[2]}"]
    cause = " ".join(dict.fromkeys(causes)).replace("Expected a ", "Expected ").replace("typing.Literal", "one of ")
    return f"In {key or 'the trainer settings'}: {cause}"
