"""Collect a config's keys from files, dictionaries and flags, later ones winning, and check their names and types."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from infctx.config.data import DataOptions
from infctx.config.inherit import Content, as_list, class_name, merged_value
from infctx.config.model import ModelOptions
from infctx.config.run import RunOptions
from infctx.config.schema import describe_type, keys_of
from infctx.config.trainer import CLASS_KEYS, TrainerOptions
from infctx.config.yaml_text import read_flag, read_yaml
from infctx.errors import UserError, did_you_mean, parse_mismatches

SECTIONS: dict[str, type] = {"trainer": TrainerOptions, "model": ModelOptions, "data": DataOptions}
KEYS = keys_of(RunOptions) | {
    f"{section}.{name}": key for section, options in SECTIONS.items() for name, key in keys_of(options).items()
}
"""Every key, by its dotted name."""

_FLAG = re.compile(r"(--|-[a-z])[^\s=]*(=|\Z)")
_ARGUMENT_GROUPS = ("init_args", "dict_kwargs")
_KEYS_WITH_CREDENTIALS = (
    *("trainer", *_ARGUMENT_GROUPS),
    *("data", "data_path_storage_options", "source_dataset_params", "autoTokenizer"),
)


def split_flags(arguments: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Yield (name, value) pairs from `--name=value` and `--name value`. Anything else comes with the value None."""
    remaining = list(arguments)
    while remaining:
        name, equals, value = remaining.pop(0).partition("=")
        if equals:
            yield name, value
        elif name.startswith("-") and remaining and not _FLAG.match(remaining[0]):
            yield name, remaining.pop(0)
        else:
            yield name, None


def check_top_level(key: str) -> None:
    """Refuse the top-level keys that are mistakes even in a file whose other keys are not read."""
    if key in ("optimizer", "lr_scheduler"):
        raise UserError(f"{key} is not a top-level key. Use model.optimizer, and for the schedule the model.lr_* keys.")
    if key != "inherit" and (suggestion := did_you_mean(key, ["inherit"])):
        raise UserError(f"{key} is not a key.{suggestion}")


def check_key(section: str, path: str) -> None:
    """Refuse a misspelled or misplaced key of a section."""
    key = path.partition(".")[0].rstrip("+")
    if f"{section}.{key}" in KEYS:
        return
    if other := next((other for other in SECTIONS if f"{other}.{key}" in KEYS), None):
        remedy = f" It belongs under `{other}:`."
    elif key in KEYS or key == "inherit":
        remedy = " It belongs at the top level, without indentation."
    elif key == "multi_column_masking":
        remedy = " Use multi_column_train_mask, in which true marks a trained column: the opposite of what you have."
    else:
        remedy = did_you_mean(key, keys_of(SECTIONS[section])) or " `infctx fit --help` lists the keys."
    raise UserError(f"{section}.{key} is not a key.{remedy}")


def _unknown_key(name: str) -> UserError:
    suggestion = did_you_mean(name.lstrip("-"), [*KEYS, *SECTIONS]) or " See --help."
    return UserError(f"{name} is not a key or argument here.{suggestion}")


class Settings:
    """The values that have been given so far, by dotted name. They get their types last."""

    def __init__(self) -> None:
        self.values: dict[str, object] = {}
        self.overridden: set[str] = set()
        self._flag_named_callback = False
        """Until a flag names a callback, `--trainer.callbacks.init_args.*` goes to the checkpoint callback."""

    def update(self, config: Content) -> None:
        """Lay a config file's content over the settings."""
        for name, value in config.items():
            if name in SECTIONS:
                self.update({f"{name}.{key}": item for key, item in value.items()})
            else:
                self._set(str(name), value)

    def override(self, name: str, value: object) -> None:
        """Apply a flag or an override from Python. `name` is a dotted path, with a final + to append to a list."""
        if name in SECTIONS:
            if isinstance(value, str) and (_names_file(value) or os.path.isfile(value)):
                value = read_yaml(value)
            for key, item in _typed(name, value, Content).items():
                self.override(f"{name}.{key}", item)
            return
        if name.rstrip("+") == "allow_mismatch" and value is not None:  # Each error's remedy adds one kind.
            name = "allow_mismatch"
            kinds = (parse_mismatches(_typed(name, one, KEYS[name].type)) for one in (self.values.get(name), value))
            value = sorted({kind.value for given in kinds for kind in given})
        self._set(name, value)
        self.overridden.add(".".join(name.rstrip("+").split(".")[:2]))

    def apply_flag(self, flag: str, text: str | None) -> None:
        if flag in ("-c", "--config"):
            raise UserError(f"{flag} needs the path of a config.")
        if flag.endswith((".yml", ".yaml")) and text is None:
            raise UserError(f"Put -c before the config: -c {flag}")
        if flag == "--inherit":
            raise UserError("inherit is a key of a config file. On the command line, give -c once for each file.")
        name = flag.removeprefix("--")
        if "." not in name:
            name = name.replace("-", "_")
        section, _, path = name.partition(".")
        check_top_level(section)
        if not flag.startswith("--") or (section not in SECTIONS and name.rstrip("+") not in KEYS):
            raise _unknown_key(flag)
        if path:
            check_key(section, path)
        if text is None:
            if name != "overwrite_checkpoints":
                raise UserError(f"{flag} needs a value, as in {flag}=VALUE.")
            text = "true"
        read_flag(flag, text)  # Refuses a value that is past the limits.
        self.override(name, None if text in ("null", "Null", "NULL") else text)
        self._flag_named_callback |= name.rstrip("+") == "trainer.callbacks" and text != "null"

    def typed_section(self, section: str) -> Content:
        """Return the arguments for a section's option class. The top level is the section without a name."""
        arguments = {}
        for name, value in self.values.items():
            if name.rpartition(".")[0] == section:
                key = KEYS[name]
                if value is not None or NoneType in get_args(key.type):
                    arguments[key.name] = _typed(name, value, key.type)
                elif section in ("model", "data") and key.default != "":  # Elsewhere, null stands for the default.
                    raise UserError(f"{name} is empty or null. Give it a value, or remove it to get the default.")
        return arguments

    def _set(self, name: str, value: object) -> None:
        section, _, path = name.rstrip("+").partition(".")
        if section not in SECTIONS:
            if name not in KEYS:
                raise _unknown_key(f"{name}.{next(iter(value))}" if isinstance(value, dict) and value else name)
            self.values[name] = value
            return
        check_key(section, path)
        key, _, inner = path.partition(".")
        label, takes_class = f"{section}.{key}", key in (*CLASS_KEYS, "optimizer")
        current = self.values.get(label)
        if inner in _ARGUMENT_GROUPS and key in CLASS_KEYS:
            for argument, item in _typed(name, value, Content).items():
                self._set(f"{name}.{argument}", item)
            return
        if takes_class and not inner:
            value = read_yaml(str(value)) if _names_file(value) else read_flag(label, value)

        if inner and takes_class:
            value = self._with_class_argument(label, current, name.removeprefix(f"{label}."), value)
        elif inner:
            value = _with_entry(_typed(label, current or {}, Content), inner, read_flag(label, value))
        elif name.endswith("+"):
            earlier = [] if current is None else as_list(_typed(label, current, KEYS[label].type))
            added = read_flag(label, value)
            value = [*earlier, *(added if isinstance(added, list) else [value])]
        elif takes_class:
            value = _with_class(key, current, value)
        self.values[label] = value

    def _with_class_argument(self, label: str, current: object, path: str, value: object) -> object:
        """Set an argument of the key's class or, in a list, of its last class."""
        key, entries = label.partition(".")[2], as_list(None if current is True else current)
        if key == "callbacks" and path.startswith("init_args.") and not self._flag_named_callback:
            if not any(map(_saves_checkpoints, entries)):
                entries.append("lightning.pytorch.callbacks.ModelCheckpoint")
            entries.sort(key=_saves_checkpoints)
        last = entries[-1] if entries else {}
        if path == "class_path":
            last = _with_class(key, last, {"class_path": value})
        elif not entries and key != "optimizer":
            wanted = "a logger" if key == "logger" else f"a class under {label}"
            raise UserError(f"--{label}.{path} needs {wanted} in the config. Add one, or leave the flag out.")
        else:
            path = path if path.partition(".")[0] in _ARGUMENT_GROUPS else f"init_args.{path}"
            # jsonargparse knows the types of these arguments, and reads their text accordingly.
            is_typed_later = key != "optimizer" and path.startswith("init_args.") and path.count(".") == 1
            loaded = read_flag(label, value)
            if not is_typed_later or (path.endswith("+") and isinstance(loaded, list)):
                value = loaded
            last = _with_entry(last if isinstance(last, dict) else {"class_path": last}, path, value)
        return [*entries[:-1], last] if isinstance(current, list) or len(entries) > 1 else last


def _with_class(key: str, current: object, given: object) -> object:
    """Return the entry that replaces `current`. It keeps the earlier `init_args` if the class stays the same."""
    if isinstance(given, str) and isinstance(current, dict) and class_name(given) == class_name(current):
        return current
    if isinstance(given, list):  # As in LightningCLI, each entry replaces the one at its position, or the only one.
        if not isinstance(current, list) or len(current) != len(given):
            current = [current if isinstance(current, dict) else None] * len(given)
        return [_with_class(key, under, entry) for under, entry in zip(current, given, strict=True)]
    if key == "optimizer":
        given = {"class_path": given} if isinstance(given, str) else given
        return current if isinstance(current, dict) and given == {"class_path": current.get("class_path")} else given
    return merged_value(key, current, given)


def _with_entry(mapping: object, path: str, value: object) -> Content:
    """Return a copy of a nested mapping with the value at a dotted path. A final + appends to a list."""
    entries = mapping if isinstance(mapping, dict) else {}
    key, _, inner = path.partition(".")
    if inner:
        value = _with_entry(entries.get(key), inner, value)
    elif key.endswith("+"):
        key, value = key[:-1], [*as_list(entries.get(key[:-1])), *as_list(value)]
    return entries | {key: value}


def _names_file(value: object) -> bool:
    return isinstance(value, str) and value.endswith((".yml", ".yaml", ".json"))


def _saves_checkpoints(callback: object) -> bool:
    return class_name(callback).endswith("Checkpoint")


def _typed(name: str, value: object, kind: object) -> Any:
    """Return the value of the key `name` as that type. Text is read as YAML only where the type takes no text first."""
    try:
        return _convert(name, value, kind)
    except ValueError:
        if name.rpartition(".")[2] in _KEYS_WITH_CREDENTIALS:
            raise UserError(f"{name} must be a mapping of names to values.") from None
        raise UserError(f"In {name}: Expected {describe_type(kind)}. Got value: {value}") from None


def _convert(name: str, value: object, kind: object) -> object:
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
    if kind not in (str, NoneType) and origin is not Literal:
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
    if origin is None and isinstance(kind, type) and isinstance(value, kind):
        return value
    raise ValueError
