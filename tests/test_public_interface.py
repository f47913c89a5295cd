"""The keys, flags, variables and calls that the user docs show must match public_interface.txt.

To write that list again: python -m tests.test_public_interface
"""

import inspect
import json
import pkgutil
import re
from pathlib import Path
from typing import Literal, get_args, get_origin
from unittest import mock

import pytest

from infctx import api
from infctx.cli import _COMMANDS, main
from infctx.cli.launchers import dragon_test
from infctx.cli.models import merge
from infctx.cli.parser import ShortErrors
from infctx.cli.prebuild import prebuild
from infctx.cli.training import flag_of
from infctx.config.overrides import SECTIONS
from infctx.config.run import RunOptions
from infctx.config.schema import keys_of
from infctx.config.trainer import LightningOptions
from infctx.data.datapack import config as datapack
from infctx.evaluate.measurement import Hardware, Setup

ROOT = Path(__file__).parent.parent
LIST = ROOT / "tests/public_interface.txt"
CALLS = (
    *(f"infctx.api.{name}" for name in api.__all__ if name.islower()),
    "infctx.api.ModelFiles",
    "infctx.api.Objective.example_weights",
    "infctx.api.Objective.loss",
    "infctx.api.TextModel",
    "infctx.api.TextModel.generate",
    "infctx.load_model",
    "infctx.cli.main",
    "infctx.generate.generate_text",
    "infctx.model.state.LayerState",
    "infctx.ops.wkv.wkv4",
    "infctx.ops.wkv.wkv6",
    "infctx.ops.wkv.wkv7",
    "infctx.tokenizer.load_tokenizer",
)
ADVICE = """\
Lines with - were removed or changed. If that breaks a config, a command line or a call, give the upgrade step in
CHANGELOG.md. Lines with + are new promises. To accept them all, run: python -m tests.test_public_interface
"""


class Parsing(BaseException):
    """Stops a command when it is about to parse its arguments."""


def parser_of(command, *arguments):
    def stop(parser, *_, **__):
        raise Parsing(parser)

    methods = dict.fromkeys(("parse_args", "parse_known_args"), stop)
    with mock.patch.multiple(ShortErrors, **methods), pytest.raises(Parsing) as parsing:
        command([*arguments, "--any"])
    return parsing.value.args[0]


def entry(name, default, choices):
    return f"{name} = {json.dumps(default, default=str)}" + (f" of {', '.join(sorted(choices))}" if choices else "")


def keys():
    for section, options in {"": RunOptions, **SECTIONS}.items():
        for key in keys_of(options).values():
            if options is not SECTIONS["trainer"] or key.name not in keys_of(LightningOptions):
                literals = [kind for kind in (key.type, *get_args(key.type)) if get_origin(kind) is Literal]
                flag = flag_of(f"{section}.{key.name}".lstrip("."))
                yield entry(f"key {flag}", key.default, [choice for kind in literals for choice in get_args(kind)])
    yield f"datapack sections {', '.join(datapack._SECTIONS)}"
    yield f"datapack keys {', '.join(datapack._DATAPACK_KEYS + datapack._OBSOLETE_KEYS)}"
    yield f"datapack mixing modes {', '.join(datapack._MIXING_MODES)}"
    yield f"datapack entry keys {', '.join(datapack._ENTRY_KEYS)}"


def variables():
    manual, source = ("".join(map(Path.read_text, ROOT.glob(files))) for files in ("docs/*.md", "infctx/**/*.py"))
    return (f"variable {name}" for name in re.findall(r"\b(?:INFCTX|RWKV)_[A-Z_]+", manual) if f'"{name}"' in source)


def commands():
    parsers = {f"infctx {name}": parser_of(main, name) for name in _COMMANDS}
    parsers["python -m infctx.cli.prebuild"] = parser_of(prebuild)
    parsers |= {"RWKV-v5/dragon_test.py": parser_of(dragon_test), "RWKV-v5/merge_model.py": parser_of(merge)}
    for command, parser in parsers.items():
        positions = [action for action in parser._actions if not action.option_strings]
        for action in parser._actions:
            name = " ".join(action.option_strings) or f"argument {positions.index(action) + 1}"
            if action.required:
                yield f"{command} {name} is required"
            elif action.dest != "help":
                yield entry(f"{command} {name}", action.default, action.choices)
    yield from (f"script {path.relative_to(ROOT)}" for path in (*ROOT.glob("*.py"), *ROOT.glob("RWKV-v5/*.py")))


def calls():
    yield from (f"infctx.api.{name}" for name in api.__all__ if not name.islower())
    for name in CALLS:
        parameters = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
        yield f"{name}{inspect.Signature([one.replace(annotation=one.empty) for one in parameters])}"
    defaults = inspect.signature(Setup).parameters
    yield from (entry(f"**hardware {name}", defaults[name].default, None) for name in Hardware.__annotations__)


def interface():
    return {*keys(), *variables(), *commands(), *calls()}


def test_the_public_interface_is_the_listed_one():
    listed, current = set(LIST.read_text().splitlines()), interface()
    if changes := [f"{'-' if line in listed else '+'} {line}" for line in sorted(listed ^ current)]:
        pytest.fail(ADVICE + "\n".join(changes), pytrace=False)


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in sorted(interface())))
