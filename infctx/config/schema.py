"""Read the option dataclasses as a schema: their keys, the help under each field, and values of the field's type."""

import ast
import inspect
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import MISSING, fields
from functools import cache
from itertools import pairwise
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

from infctx.config.yaml_text import read_flag
from infctx.errors import UserError

_KEYS_WITH_CREDENTIALS = (
    *("trainer", "init_args", "dict_kwargs"),
    *("data", "data_path_storage_options", "source_dataset_params", "autoTokenizer"),
)


class Key(NamedTuple):
    name: str
    type: Any
    default: object
    help: str = ""


class WrongType(UserError):
    """A value does not have its key's type."""

    def __init__(self, name: str, value: object, kind: Any) -> None:
        self.key = name.rpartition(".")[2]
        self.is_secret = self.key in _KEYS_WITH_CREDENTIALS
        if self.is_secret:
            super().__init__(f"{name} must be a mapping of names to values.")
        else:
            super().__init__(f"In {name}: Expected {describe_type(kind)}. Got value: {value}")


@cache
def keys_of(options: type) -> dict[str, Key]:
    """Return the keys of an option class by name, in the order in which its groups are listed, without their help."""
    keys = {}
    for field in (field for group in (*options.__bases__, options) if group is not object for field in fields(group)):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        keys[field.name] = Key(field.name, field.type, default)
    return keys


def documented_groups(options: type) -> Iterator[tuple[str, list[Key]]]:
    """Yield the heading and the keys of each base class of `options`, with the docstring under each field as help."""
    for group in options.__bases__:
        texts = {}
        for statements in pairwise(ast.parse(inspect.getsource(group)).body[0].body):  # type: ignore[attr-defined]
            match statements:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    texts[name] = " ".join(text.split())
        keys = [key._replace(help=texts.get(name, "")) for name, key in keys_of(group).items()]
        yield str(group.__doc__).rstrip("."), keys


def accepts_null(kind: Any) -> bool:
    return NoneType in get_args(kind)


def describe_type(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return " or ".join(map(describe_type, arguments))
    if origin is Literal:
        return f"one of {list(arguments)}" if len(arguments) > 1 else str(arguments[0])
    if origin is list:
        return f"list[{describe_type(arguments[0])}]"
    if origin is tuple:
        return f"[{', '.join(map(describe_type, arguments))}]"
    if origin is dict:
        return "mapping" if arguments[1] is Any else f"mapping[{describe_type(arguments[1])}]"
    return "null" if kind is NoneType else str(kind.__name__)


def typed(name: str, value: object, kind: Any) -> Any:
    """Return the value of the key `name` as that type. Text is read as YAML only where the type takes no text first."""
    try:
        return _convert(name, value, kind)
    except ValueError:
        raise WrongType(name, value, kind) from None


def _convert(name: str, value: object, kind: Any) -> object:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin in (Union, UnionType):
        for member in arguments:
            with suppress(ValueError):
                return _convert(name, value, member)
        raise ValueError
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and kind in (int, float) and re.fullmatch(r"[-+]?\d+", value):
        value = int(value)  # YAML would read 010 as octal.
    if isinstance(value, str) and kind not in (str, NoneType) and origin is not Literal:
        value = read_flag(name, value)

    if origin is Literal and value in arguments:
        return value
    if origin is list and isinstance(value, list | tuple):
        return [_convert(name, item, arguments[0]) for item in value]
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(_convert(name, item, member) for item, member in zip(value, arguments, strict=True))
    if origin is dict and isinstance(value, dict):
        return {key: _convert(name, item, arguments[1]) for key, item in value.items()}
    if kind in (int, float) and isinstance(value, bool):
        raise ValueError
    if kind is float and isinstance(value, int | float):
        return float(value)
    if origin is None and isinstance(value, kind):
        return value
    raise ValueError
