"""Read the option dataclasses as a schema: their keys, types and ranges, and the help under each field."""

import ast
import inspect
from collections.abc import Callable, Iterator
from dataclasses import MISSING, fields
from functools import cache
from itertools import pairwise
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, NoReturn, Union, get_args, get_origin, get_type_hints

from infctx.errors import UserError


class Range(NamedTuple):
    """The numbers that a key takes. Put it in the field's `Annotated` type, and `check_groups` enforces it."""

    wording: str
    contains: Callable[[float], bool]


_NOT_NEGATIVE = Range("0 or more", lambda value: value >= 0)
PositiveInt = Annotated[int, Range("at least 1", lambda value: value >= 1)]
NonNegativeInt = Annotated[int, _NOT_NEGATIVE]
PositiveFloat = Annotated[float, Range("more than 0", lambda value: value > 0)]
NonNegativeFloat = Annotated[float, _NOT_NEGATIVE]
Fraction = Annotated[float, Range("between 0 and 1", lambda value: 0 <= value <= 1)]
FractionAbove0 = Annotated[float, Range("more than 0 and at most 1", lambda value: 0 < value <= 1)]
FractionBelow1 = Annotated[float, Range("at least 0 and less than 1", lambda value: 0 <= value < 1)]


class Key(NamedTuple):
    name: str
    type: object
    default: object
    range: Range | None
    help: str = ""


@cache
def keys_of(options: type) -> dict[str, Key]:
    """Return the keys of an option class by name, in the order in which its groups are listed, without their help."""
    keys, types = {}, get_type_hints(options)
    for field in (field for group in (*options.__bases__, options) if group is not object for field in fields(group)):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        ranges = (get_args(kind)[1] for kind in (field.type, *get_args(field.type)) if get_origin(kind) is Annotated)
        keys[field.name] = Key(field.name, types[field.name], default, next(ranges, None))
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


def describe_type(kind: object) -> str:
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
    return kind.__name__ if isinstance(kind, type) and kind is not NoneType else "null"


def check_groups(prefix: str, kind: type, options: object) -> None:
    """Refuse a number outside its field's `Range`, and run the `__post_init__` of each group that `kind` is made of."""
    for key in keys_of(kind).values():
        value = getattr(options, key.name)
        if key.range and isinstance(value, int | float) and not key.range.contains(value):
            others = map(describe_type, get_args(key.type)[1:])
            refuse(prefix + key.name, value, ", or ".join([key.range.wording, *others]))
    for group in kind.__bases__:
        if check := getattr(group, "__post_init__", None):
            check(options)


def refuse(key: str, value: object, requirement: str) -> NoReturn:
    raise UserError(f"{key} is {value!r}; it must be {requirement}.")
