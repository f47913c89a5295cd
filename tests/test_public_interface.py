"""What users' configs, commands and programs rely on, held against public_interface.txt.

To add what is new to that list: python -m tests.test_public_interface
"""

import argparse
import contextlib
import functools
import inspect
import json
import pkgutil
import re
import runpy
import sys
from dataclasses import fields
from pathlib import Path
from typing import Literal, get_args, get_origin
from unittest import mock

import infctx.cli.lightning_cli
import pytest
from infctx.config.help_texts import TOP_LEVEL_HELP
from infctx.config.keys import SECTIONS

import infctx
from infctx.cli import _COMMANDS, main
from infctx.cli.parser import ShortErrors
from infctx.cli.prebuild import prebuild
from infctx.config.data import DataOptions
from infctx.config.model import ModelOptions
from infctx.data.datapack import config as datapack_config
from infctx.training.trainer import InfctxTrainer

ROOT = Path(__file__).parent.parent
LIST = ROOT / "tests/public_interface.txt"
PROMISE = (
    "infctx promises that a config, a command line or a call that works today keeps working, with the same meaning. "
    "These were removed or changed. If users gain by that, delete their lines from the list, and give the upgrade "
    "step in CHANGELOG.md.\n"
)
# Besides `infctx.__all__`, those that the docs and the notebooks use.
FUNCTIONS = (
    "infctx.cli:main",
    "infctx.generate:generate_text",
    "infctx.model.rwkv:RWKV.forward",
    "infctx.model.state:LayerState",
    "infctx.ops.wkv:wkv4",
    "infctx.ops.wkv:wkv6",
    "infctx.ops.wkv:wkv7",
    "infctx.tokenizer:load_tokenizer",
)
REQUIRES = " requires only:"
ANY_FLAG = "--log_level=info"  # Without one, a command that takes a config stops before it builds its parser.


class Parsing(BaseException):
    """Ends a command as it is about to parse its arguments."""


def parser_of(command, *arguments):
    """The parser that a command builds, and the arguments that it would give it."""

    def stop(parser, args=None, *_, **__):
        raise Parsing(parser, args)

    methods = dict.fromkeys(("parse_args", "parse_known_args", "parse_intermixed_args"), stop)
    with mock.patch.multiple(ShortErrors, **methods), pytest.raises(Parsing) as parsing:
        command(*arguments)
    return parsing.value.args


def shown(value):
    return json.dumps(value, default=str)


def innermost(parser):
    """Lightning keeps the flags in the parser of its one subcommand."""
    actions = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    return next((subparser for action in actions for subparser in action.choices.values()), parser)


@functools.cache
def command_parser(name):
    return innermost(parser_of(main, [name, ANY_FLAG])[0])


def key_entries():
    parser = command_parser("fit")
    defaults = {action.dest: action.default for action in parser._actions if not action.dest.endswith(".help")}
    for name, default in (defaults | {"inherit": None}).items():
        if name in TOP_LEVEL_HELP or (name.partition(".")[0] in SECTIONS and "." in name):
            yield f"key {name} = {shown(default)}"
    types = {f"trainer.{name}": key.annotation for name, key in inspect.signature(InfctxTrainer).parameters.items()}
    for section, options in (("model", ModelOptions), ("data", DataOptions)):
        types |= {f"{section}.{key.name}": key.type for key in fields(options)}
    for name, kind in types.items():
        for literal in (one for one in (kind, *get_args(kind)) if get_origin(one) is Literal):
            yield from (f"key {name} accepts {shown(choice)}" for choice in get_args(literal))


def datapack_entries():
    yield from (f"datapack section {name}" for name in datapack_config._SECTIONS)
    yield from (f"datapack key {name}" for name in (*datapack_config._DATAPACK_KEYS, *datapack_config._OBSOLETE_KEYS))
    yield from (f"datapack key mixing_mode accepts {shown(mode)}" for mode in datapack_config._MIXING_MODES)
    yield from (f"datapack entry key {name}" for name in datapack_config._ENTRY_KEYS)


def variable_entries():
    """Those that the manual names and the source reads."""
    manual, source = ("".join(map(Path.read_text, ROOT.glob(files))) for files in ("docs/*.md", "infctx/**/*.py"))
    names = set(re.findall(r"\b(?:INFCTX|RWKV)_[A-Z_]+", manual))
    return (f"environment variable {name}" for name in names if f'"{name}"' in source)


def flag_entries(command, parser):
    required, position = [], 0
    for action in parser._actions:
        position += not action.option_strings
        for flag in action.option_strings or [f"argument-{position}"]:
            if "." in flag:  # The keys have entries of their own.
                yield f"{command} {flag.partition('.')[0]}.KEY"
                continue
            values = {0: "no value", None: "a value", "?": "an optional value"}.get(action.nargs, "several values")
            is_needed = action.required and action.nargs != "*"
            has_default = not is_needed and action.default is not argparse.SUPPRESS
            yield f"{command} {flag} takes {values}{f' = {shown(action.default)}' * has_default}"
            yield from (f"{command} {flag} accepts {shown(choice)}" for choice in action.choices or ())
            required += [flag] * is_needed
    yield " ".join([command + REQUIRES, *sorted(required)])


def command_entries():
    for name in _COMMANDS:
        yield from flag_entries(f"infctx {name}", command_parser(name))
    yield from flag_entries("python -m infctx.cli.prebuild", parser_of(prebuild, [])[0])


def launcher_entries():
    for script in [*ROOT.glob("*.py"), *ROOT.glob("RWKV-v5/*.py")]:
        words = ["fit"] * (script.name == "lightning_trainer.py")
        with mock.patch.object(sys, "argv", [str(script), *words, *[ANY_FLAG] * len(words)]):
            parser, presets = parser_of(runpy.run_path, str(script), None, "__main__")
        name = " ".join([script.relative_to(ROOT).as_posix(), *words])
        yield f"{name} starts from the arguments {shown([one for one in presets if one != ANY_FLAG])}"
        yield from flag_entries(name, innermost(parser))


def signature_entries(name, function):
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    for position, one in enumerate(parameters, 1):
        place = "by name" if one.kind is one.KEYWORD_ONLY else f"at position {position}"
        yield f"{name}() takes {one.name} {place}{f' = {one.default!r}' * (one.default is not one.empty)}"
    yield " ".join([f"{name}(){REQUIRES}", *sorted(one.name for one in parameters if one.default is one.empty)])


def function_entries():
    for path in (*(f"infctx:{name}" for name in infctx.__all__), *FUNCTIONS):
        with contextlib.suppress(ImportError, AttributeError):  # Its entries are then reported as gone.
            name, function = path.replace(":", "."), pkgutil.resolve_name(path)
            if inspect.isclass(function) and issubclass(function, Exception):
                yield f"{name} is an exception"
            else:
                yield from signature_entries(name, function)


def current_entries():
    kinds = (key_entries, datapack_entries, variable_entries, command_entries, launcher_entries, function_entries)
    return {entry for entries in kinds for entry in entries()}


def broken(frozen, current):
    """Requiring less than before is the one change that harms nobody."""
    required = {name: set(rest.split()) for name, has, rest in (one.partition(REQUIRES) for one in current) if has}

    def is_eased(entry):
        name, _, before = entry.partition(REQUIRES)
        return name in required and required[name] <= set(before.split())

    return sorted(entry for entry in frozen - current if not is_eased(entry))


def read_entries(file):
    return set(file.read_text(encoding="utf-8").splitlines())


def add_entries(file, entries):
    """Never drops one."""
    frozen = read_entries(file)
    file.write_text("".join(f"{entry}\n" for entry in sorted(frozen | entries)), encoding="utf-8")
    return sorted(entries - frozen)


@pytest.fixture(scope="module")
def current():
    return current_entries()


def test_nothing_public_is_removed_or_changed(current):
    if lost := broken(read_entries(LIST), current):
        pytest.fail(PROMISE + "\n".join(lost), pytrace=False)


def test_whatever_is_new_is_on_the_list(current):
    if new := sorted(current - read_entries(LIST)):
        advice = "These are new. To promise them to users, run: python -m tests.test_public_interface\n"
        pytest.fail(advice + "\n".join(new), pytrace=False)


@pytest.mark.parametrize(
    ("changed", "harms"),
    [
        (lambda path, size=1, extra=None, *, fast=False: 0, False),
        (lambda path, size=2, *, fast=False: 0, True),
        (lambda path, extra=None, size=1, *, fast=False: 0, True),
        (lambda path, size=1: 0, True),
        (lambda file, size=1, *, fast=False: 0, True),
        (lambda path, size=1, *, fast=False, needed: 0, True),
    ],
)
def test_a_change_to_a_function_counts_if_it_breaks_a_call(changed, harms):
    frozen = set(signature_entries("f", lambda path, size=1, *, fast=False: 0))
    assert bool(broken(frozen, set(signature_entries("f", changed)))) == harms


@pytest.mark.parametrize(
    ("size", "other", "harms"),
    [
        ({"choices": [1, 2, 3]}, {}, False),
        ({"choices": [1]}, {}, True),
        ({"default": 2}, {}, True),
        ({}, {"required": True}, True),
    ],
)
def test_a_change_to_a_command_counts_if_it_breaks_a_command_line(size, other, harms):
    before, after = ShortErrors(), ShortErrors()
    before.add_argument("--size", default=1, choices=[1, 2])
    after.add_argument("--size", **{"default": 1, "choices": [1, 2]} | size)
    after.add_argument("--other", **other)
    assert bool(broken(set(flag_entries("c", before)), set(flag_entries("c", after)))) == harms


def test_adding_to_the_list_keeps_what_is_on_it(tmp_path):
    (file := tmp_path / "list.txt").write_text("key a = 1\n")
    assert add_entries(file, {"key a = 2"}) == ["key a = 2"]
    assert broken(read_entries(file), {"key a = 2"}) == ["key a = 1"]


if __name__ == "__main__":
    entries = current_entries()
    if lost := broken(read_entries(LIST), entries):
        sys.exit(PROMISE + "\n".join(lost))
    print("\n".join(add_entries(LIST, entries)) or "Nothing is new.")
