"""Convert a value from a file or a flag to the type of its key."""

import os
import re
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from infctx.config.schema import describe_type
from infctx.config.yaml_text import read_flag
from infctx.errors import UserError

_KEYS_WITH_CREDENTIALS = (
    *("trainer", "init_args", "dict_kwargs"),
    *("data", "data_path_storage_options", "source_dataset_params", "autoTokenizer"),
)


class WrongType(UserError):
    """A value does not have its key's type."""

    def __init__(self, name: str, value: object, kind: Any) -> None:
        self.key = name.rpartition(".")[2]
        self.is_secret = self.key in _KEYS_WITH_CREDENTIALS
        if self.is_secret:
            super().__init__(f"{name} must be a mapping of names to values.")
        else:
            super().__init__(f"In {name}: Expected {describe_type(kind)}. Got value: {value}")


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
