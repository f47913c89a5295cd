"""Collect a config's keys from files, dictionaries and flags, later ones winning, and refuse misplaced keys."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from infctx.config.data import DataOptions
from infctx.config.inherit import as_list, class_name, merged
from infctx.config.model import ModelOptions
from infctx.config.run import RunOptions
from infctx.config.schema import describe_type, keys_of
from infctx.config.trainer import CLASS_KEYS, TrainerOptions
from infctx.config.yaml_text import read_flag, read_yaml
from infctx.errors import UserError, did_you_mean
from infctx.mismatch import parse_mismatches

SECTIONS: dict[str, type] = {"trainer": TrainerOptions, "model": ModelOptions, "data": DataOptions}
_CHECKPOINT_CALLBACK = "lightning.pytorch.callbacks.ModelCheckpoint"
_FILE_SUFFIXES = (".yml", ".yaml", ".json")
_FLAG = re.compile(r"(--|-[a-z])[^\s=]*(=|\Z)")
_ARGUMENT_GROUPS = ("init_args", "dict_kwargs")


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
        raise UserError(
            f"`{key}` is not a top-level key here. Choose the optimizer with model.optimizer, and the schedule with "
            "model.lr_init, model.lr_final, model.lr_type and the other model.lr_* keys."
        )
    if key != "inherit" and (suggestion := did_you_mean(key, ["inherit"])):
        raise UserError(f"{key} is not a key.{suggestion}")


def check_key(section: str, key: str) -> None:
    """Refuse a misspelled or misplaced key of a section."""
    key = key.partition(".")[0].rstrip("+")
    if key in keys_of(SECTIONS[section]):
        return
    for other, options in SECTIONS.items():
        if key in keys_of(options):
            raise UserError(f"{section}.{key} is not a key. It belongs under `{other}:`.")
    if key in (*keys_of(RunOptions), "inherit"):
        raise UserError(f"{section}.{key} is not a key. It belongs at the top level, without indentation.")
    if (section, key) == ("data", "multi_column_masking"):
        raise UserError(
            "data.multi_column_masking is not a key. Use multi_column_train_mask, in which true marks a column "
            "that is trained: the opposite of what you have."
        )
    suggestion = did_you_mean(key, keys_of(SECTIONS[section])) or " `infctx fit --help` lists the keys."
    raise UserError(f"{section}.{key} is not a key.{suggestion}")


def unknown_key(name: str) -> UserError:
    known = [f"{section}.{key}" for section, options in SECTIONS.items() for key in keys_of(options)]
    suggestion = did_you_mean(name.lstrip("-"), [*keys_of(RunOptions), *SECTIONS, *known]) or " See --help."
    return UserError(f"{name} is not a key or argument here.{suggestion}")


class Settings:
    """The keys that have been given so far, by section. The top level is the section without a name."""

    def __init__(self) -> None:
        self.sections: dict[str, dict[str, Any]] = {section: {} for section in ("", *SECTIONS)}
        self.overridden: set[str] = set()
        self._flag_named_callback = False
        """Until a flag names a callback, `--trainer.callbacks.init_args.*` goes to the checkpoint callback."""

    def update(self, config: Mapping[str, Any]) -> None:
        """Lay a config file's content over the settings."""
        for name, value in config.items():
            if name in SECTIONS:
                self.update({f"{name}.{key}": item for key, item in value.items()})
            else:
                self._set(str(name), value)

    def override(self, name: str, value: Any) -> None:
        """Apply a flag or an override from Python. `name` is a dotted path, with a final + to append to a list."""
        if name in SECTIONS:
            is_file = _names_file(value) or (isinstance(value, str) and os.path.isfile(value))
            keys = read_yaml(value) if is_file else value
            for key, item in typed(name, keys, dict[str, Any]).items():
                self.override(f"{name}.{key}", item)
            return
        if name.rstrip("+") == "allow_mismatch" and value is not None:  # Each error's remedy adds one kind.
            values = (self.sections[""].get("allow_mismatch"), value)
            kinds = (parse_mismatches(typed(name, one, list[str] | str | None)) for one in values)
            name, value = "allow_mismatch", sorted(kind.value for kind in frozenset().union(*kinds))
        self._set(name, value)
        self.overridden.add(".".join(name.rstrip("+").split(".")[:2]))

    def apply_flag(self, flag: str, text: str | None) -> None:
        if flag.endswith((".yml", ".yaml")) and text is None:
            raise UserError(f"Put -c before the config: -c {flag}")
        if flag == "--inherit":
            raise UserError("inherit is a key of a config file. On the command line, give -c once for each file.")
        name = flag.removeprefix("--")
        if "." not in name:
            name = name.replace("-", "_")
        section, _, key = name.partition(".")
        check_top_level(section)
        if not flag.startswith("--") or (section not in SECTIONS and name.rstrip("+") not in keys_of(RunOptions)):
            raise unknown_key(flag)
        if text is None and name != "overwrite_checkpoints":
            if key:
                check_key(section, key)
            raise UserError(f"{flag} needs a value, as in {flag}=VALUE.")
        read_flag(flag, text)  # Refuses a value that is past the limits.
        self.override(name, True if text is None else None if text in ("null", "Null", "NULL") else text)
        self._flag_named_callback |= name.rstrip("+") == "trainer.callbacks" and text != "null"

    def _set(self, name: str, value: Any) -> None:
        section, _, path = name.rstrip("+").partition(".")
        if section not in SECTIONS:
            if name not in keys_of(RunOptions):
                first = f".{next(iter(value))}" if isinstance(value, dict) and value else ""
                raise unknown_key(name + first)
            self.sections[""][name] = value
            return
        check_key(section, path)
        key, _, inner = path.partition(".")
        keys, label, kind = self.sections[section], f"{section}.{key}", keys_of(SECTIONS[section])[key].type
        takes_class = key in CLASS_KEYS or label == "model.optimizer"
        if takes_class and not inner and isinstance(value, str):
            value = read_yaml(value) if _names_file(value) else read_flag(label, value)

        if inner in _ARGUMENT_GROUPS and key in CLASS_KEYS:
            for argument, item in typed(name, value, dict[str, Any]).items():
                self._set(f"{name}.{argument}", item)
        elif inner and takes_class:
            path = f"{inner}+" if name.endswith("+") else inner
            keys[key] = self._with_class_argument(label, keys.get(key), path, value)
        elif inner:
            current = typed(label, keys.get(key) or {}, dict[str, Any])
            keys[key] = _with_entry(current, inner, _loaded(label, value))
        elif name.endswith("+"):
            current = as_list(typed(label, keys[key], kind)) if keys.get(key) is not None else []
            added = _loaded(label, value)
            keys[key] = [*current, *(added if isinstance(added, list) else [value])]
        elif takes_class:
            keys[key] = _with_class(key, keys.get(key), value)
        else:
            keys[key] = value

    def _with_class_argument(self, label: str, current: Any, path: str, value: Any) -> Any:
        """Set an argument of the key's class or, in a list, of its last class."""
        entries = as_list(None if current is True else current)
        if label == "trainer.callbacks" and path.startswith("init_args.") and not self._flag_named_callback:
            if not any(map(_saves_checkpoints, entries)):
                entries.append(_CHECKPOINT_CALLBACK)
            entries.sort(key=_saves_checkpoints)
        if path == "class_path":
            last = _with_class(label.partition(".")[2], entries[-1] if entries else None, {"class_path": value})
        elif not entries and label != "model.optimizer":
            wanted = "a logger" if label == "trainer.logger" else f"a class under {label}"
            raise UserError(f"--{label}.{path} needs {wanted} in the config. Add one, or leave the flag out.")
        else:
            last = entries[-1] if entries else {}
            path = path if path.partition(".")[0] in _ARGUMENT_GROUPS else f"init_args.{path}"
            # jsonargparse knows the types of these arguments, and reads their text accordingly.
            is_typed_later = label != "model.optimizer" and path.startswith("init_args.") and path.count(".") == 1
            loaded = _loaded(label, value)
            value = value if is_typed_later and not (path.endswith("+") and isinstance(loaded, list)) else loaded
            last = _with_entry(last if isinstance(last, dict) else {"class_path": last}, path, value)
        return [*entries[:-1], last] if isinstance(current, list) or len(entries) > 1 else last


def _with_class(key: str, current: Any, given: Any) -> Any:
    """Return the entry that replaces `current`. It keeps the earlier `init_args` if the class stays the same."""
    if isinstance(given, str) and isinstance(current, dict) and class_name(given) == class_name(current):
        return current
    if isinstance(given, list):  # As in LightningCLI, each entry replaces the one at its position, or the only one.
        is_aligned = isinstance(current, list) and len(current) == len(given)
        earlier = current if is_aligned else [current if isinstance(current, dict) else None] * len(given)
        return [_with_class(key, under, entry) for under, entry in zip(earlier, given, strict=True)]
    if key == "optimizer":
        given = {"class_path": given} if isinstance(given, str) else given
        is_same = isinstance(current, dict) and given == {"class_path": current.get("class_path")}
        return current if is_same else given
    return merged({key: current}, {key: given})[key]


def _with_entry(mapping: Any, path: str, value: object) -> dict[str, Any]:
    """Return a copy of a nested mapping with the value at a dotted path. A final + appends to a list."""
    mapping, (key, _, inner) = mapping if isinstance(mapping, dict) else {}, path.partition(".")
    if inner:
        return mapping | {key: _with_entry(mapping.get(key), inner, value)}
    if key.endswith("+"):
        key, value = key[:-1], [*as_list(mapping.get(key[:-1])), *as_list(value)]
    return mapping | {key: value}


def _loaded(label: str, value: object) -> Any:
    return read_flag(label, value) if isinstance(value, str) else value


def _names_file(value: object) -> bool:
    return isinstance(value, str) and value.endswith(_FILE_SUFFIXES)


def _saves_checkpoints(callback: object) -> bool:
    return class_name(callback).endswith("Checkpoint")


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
