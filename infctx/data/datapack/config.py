"""Read and check the three sections of a datapack file."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from infctx.config.data import DataOptions
from infctx.config.load import data_options
from infctx.errors import UserError, did_you_mean

log = logging.getLogger(__name__)


_SECTIONS = ("datapack", "default", "dataset")
_MIXING_MODES = ("concat", "shuffle")
_STORAGE_KEYS = ("data_path_storage_options", "cache_dir")
_DATAPACK_KEYS = ("mixing_mode", "data_path", "packing_batchsize", *_STORAGE_KEYS)
_OBSOLETE_KEYS = ("batchsize", "mixed_batch_percentage", "preload_only")
_AMOUNT_KEYS = ("dataset_weight", "dataset_share")
_ENTRY_KEYS = ("name", *_AMOUNT_KEYS)
MAX_WEIGHT = 10_000


@dataclass(frozen=True)
class Entry:
    label: str
    """For messages, such as "entry 0 (wiki)"."""
    name: str
    """For metrics: the name that the file gives it, or else its number."""
    weight: float
    share: float | None
    """Its share of the datapack's training tokens, which takes the place of the weight."""
    options: DataOptions

    @property
    def amount(self) -> object:
        """The weight or the share, for a fingerprint."""
        return self.weight if self.share is None else {"share": self.share}


@dataclass(frozen=True)
class Datapack:
    options: DataOptions
    """Where the mixed dataset is kept."""
    mixing_mode: str
    entries: list[Entry]
    skip_setup: bool = False
    """Whether to use a datapack that is already built without looking at its entries."""


def read_datapack(config: dict[str, Any], skip_setup: bool = False) -> Datapack:
    """Check a parsed datapack file. No data is read."""
    config = _mapping(config, "file")
    _check_keys(config, _SECTIONS, "The datapack file")
    own, default = (_mapping(config.get(name), f"section {name!r}") for name in ("datapack", "default"))
    listed = config.get("dataset")
    if not isinstance(listed, list) or not listed:
        raise UserError("The datapack needs a section 'dataset' that lists its datasets, each after a dash.")
    overrides = [_mapping(keys, f"entry {index}") for index, keys in enumerate(listed)]
    sections = [own, default, *overrides]
    if obsolete := [key for key in _OBSOLETE_KEYS if any(key in section for section in sections)]:
        log.warning(f"These datapack keys have no effect and can be removed: {', '.join(obsolete)}.")
    for section in sections:
        for key in obsolete:
            section.pop(key, None)

    _check_keys(own, _DATAPACK_KEYS, "The section 'datapack'")
    if (mode := own.pop("mixing_mode", None)) not in _MIXING_MODES:
        raise UserError(
            f"datapack.mixing_mode is {mode!r}. Set it to shuffle, which mixes the rows of all entries, "
            "or to concat, which saves one entry after another."
        )
    if not own.get("data_path"):
        raise UserError("datapack.data_path is not set. Name a new directory for the mixed dataset.")
    if (group_size := own.pop("packing_batchsize", None)) is not None:
        default = {"packing_batchsize": group_size, **default}
    with naming("section 'datapack'"):
        options = data_options(own)
    datapack = Datapack(options, mode, [_entry(i, default, keys) for i, keys in enumerate(overrides)], skip_setup)
    _check_directories(datapack)
    _check_shares(datapack.entries)
    return datapack


@contextmanager
def naming(part: str) -> Iterator[None]:
    """Prefix a UserError with the part of the datapack that it concerns."""
    try:
        yield
    except UserError as error:
        raise UserError(f"In the datapack's {part}: {error}") from None


def _entry(index: int, default: dict[str, Any], own: dict[str, Any]) -> Entry:
    label = f"entry {index} ({own['name']})" if own.get("name") else f"entry {index}"
    if own.get("data_path") and own.keys() <= {"data_path", *_STORAGE_KEYS, *_ENTRY_KEYS}:
        # It is built already, so the shared settings for building do not concern it.
        default = {key: value for key, value in default.items() if key in (*_STORAGE_KEYS, *_ENTRY_KEYS)}
    if any(own.get(key) is not None for key in _AMOUNT_KEYS):
        default = {key: value for key, value in default.items() if key not in _AMOUNT_KEYS}
    keys = default | own
    with naming(label):
        if not own.get("data_path"):
            if not default.get("data_path"):
                raise UserError(
                    "data_path is not set. Name a directory under default; each entry gets a subdirectory of it."
                )
            keys["data_path"] = f"{str(default['data_path']).rstrip('/')}/{index}/"
        for key in ("streaming", "datapack_config_path"):
            if keys.get(key):
                raise UserError(f"{key} is {keys[key]!r}, but it does not work inside a datapack. Remove it.")
        if all(keys.get(key) is not None for key in _AMOUNT_KEYS):
            raise UserError("dataset_weight and dataset_share are both set. Remove one.")
        weight, share = _weight(keys.get("dataset_weight")), _share(keys.get("dataset_share"))
        options = data_options({key: keys[key] for key in keys if key not in _ENTRY_KEYS})
        return Entry(label, str(own.get("name") or index), weight, share, options)


def _number(value: object) -> float:
    try:
        return float(str(value))  # Plain YAML reads 5e-1 as text.
    except ValueError:
        return math.nan


def _weight(value: object) -> float:
    if value is None:
        return 1.0
    if not 0 < _number(value) <= MAX_WEIGHT:
        raise UserError(
            f"dataset_weight is {value!r}. Give a number above 0 and at most {MAX_WEIGHT}: 0.5 takes half of the "
            "entry's training rows, and 2 takes each twice."
        )
    return _number(value)


def _share(value: object) -> float | None:
    if value is None:
        return None
    if not 0 < _number(value) <= 1:
        raise UserError(
            f"dataset_share is {value!r}. Give a number above 0 and at most 1: with 0.2, a fifth of the datapack's "
            "training tokens come from this entry."
        )
    return _number(value)


def _check_shares(entries: list[Entry]) -> None:
    total = round(sum(entry.share or 0 for entry in entries), 9)
    others = [entry.label for entry in entries if entry.share is None]
    if others and total >= 1:
        raise UserError(
            f"The datapack's dataset_share values add up to {total:g}, which leaves nothing for its "
            f"{', '.join(others)}. Lower them."
        )
    if not others and not 0.99 <= total <= 1.01:  # Three thirds may be written as 0.33.
        raise UserError(
            f"The datapack's dataset_share values add up to {total:g}. Make them add up to 1, or leave the key out "
            "of one entry, which then takes the rest."
        )


def _check_directories(datapack: Datapack) -> None:
    """Stop if one dataset lies inside another's directory, which a build would replace."""
    places = [("section 'datapack'", datapack.options, True)]
    places += [(entry.label, entry.options, entry.options.source is not None) for entry in datapack.entries]
    directories = [_comparable(str(options.data_path)) for _, options, _ in places]
    for index, (label, options, is_built) in enumerate(places):
        for other, directory in enumerate(directories):
            if is_built and other != index and directory.is_relative_to(directories[index]):
                raise UserError(
                    f"The datapack's {label} is built in {options.data_path}, which also holds the data_path of its "
                    f"{places[other][0]}. Give them separate directories, side by side."
                )


def _comparable(data_path: str) -> PurePosixPath:
    return PurePosixPath(data_path if "://" in data_path else Path(data_path).expanduser().resolve().as_posix())


def _mapping(value: object, part: str) -> dict[str, Any]:
    """Return a copy of a section. The error does not quote the value, which may hold storage credentials."""
    if value is not None and not isinstance(value, dict):
        raise UserError(f"The datapack's {part} must be lines of `key: value`, but it is a {type(value).__name__}.")
    return dict(value or {})


def _check_keys(keys: Iterable[str], known: tuple[str, ...], where: str) -> None:
    for key in keys:
        if key not in known:
            raise UserError(f"{where} has {key!r}, but takes only {', '.join(known)}.{did_you_mean(str(key), known)}")
