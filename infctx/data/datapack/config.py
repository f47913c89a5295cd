"""Read and check the three sections of a datapack file."""

import logging
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import PurePath

from infctx.config.data import DataOptions
from infctx.config.load import data_options
from infctx.data.store.directory import is_remote, local_directory
from infctx.errors import UserError, did_you_mean

log = logging.getLogger(__name__)

MAX_WEIGHT = 10_000
_AMOUNTS = {
    "dataset_weight": (MAX_WEIGHT, "0.5 takes half of the entry's training rows, and 2 takes each twice"),
    "dataset_share": (1, "with 0.2, a fifth of the datapack's training tokens come from this entry"),
}
_SECTIONS = ("datapack", "default", "dataset")
_MIXING_MODES = ("concat", "shuffle")
_STORAGE_KEYS = ("data_path_storage_options", "cache_dir")
_DATAPACK_KEYS = ("mixing_mode", "data_path", "packing_batchsize", *_STORAGE_KEYS)
_OBSOLETE_KEYS = ("batchsize", "mixed_batch_percentage", "preload_only")
_ENTRY_KEYS = ("name", *_AMOUNTS)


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
    """Where the mixed dataset is kept, and whether it is used without looking at the entries."""
    mixing_mode: str
    entries: list[Entry]


def read_datapack(config: Mapping[str, object], skip_setup: bool = False) -> Datapack:
    """Check a parsed datapack file. No data is read."""
    _check_keys(_mapping(config, "file"), _SECTIONS, "The datapack file")
    own, default = (_mapping(config.get(name), f"section {name!r}") for name in ("datapack", "default"))
    if not isinstance(listed := config.get("dataset"), list) or not listed:
        raise UserError("The datapack needs a section 'dataset' that lists its datasets, each after a dash.")
    overrides = [_mapping(keys, f"entry {index}") for index, keys in enumerate(listed)]
    sections = [own, default, *overrides]
    if obsolete := [key for key in _OBSOLETE_KEYS if any(key in section for section in sections)]:
        log.warning(f"These datapack keys have no effect and can be removed: {', '.join(obsolete)}.")
    own, default, *overrides = (_without(section, obsolete) for section in sections)

    _check_keys(own, _DATAPACK_KEYS, "The section 'datapack'")
    if (mode := own.pop("mixing_mode", None)) not in _MIXING_MODES:
        raise UserError(
            f"datapack.mixing_mode is {mode!r}. Set it to shuffle, which mixes the rows of all entries, "
            "or to concat, which saves one entry after another."
        )
    if not own.get("data_path"):
        raise UserError("datapack.data_path is not set. Name a new directory for the mixed dataset.")
    if (group_size := own.pop("packing_batchsize", None)) is not None:
        default.setdefault("packing_batchsize", group_size)
    with naming("section 'datapack'"):
        options = replace(data_options(own), skip_datapath_setup=skip_setup)
    entries = [_entry(index, default, keys) for index, keys in enumerate(overrides)]
    _check_directories(options, entries)
    _check_shares(entries)
    return Datapack(options, str(mode), entries)


@contextmanager
def naming(part: str) -> Iterator[None]:
    """Prefix a UserError with the part of the datapack that it concerns."""
    try:
        yield
    except UserError as error:
        raise UserError(f"In the datapack's {part}: {error}") from None


def _entry(index: int, default: dict[str, object], own: dict[str, object]) -> Entry:
    label = f"entry {index} ({own['name']})" if own.get("name") else f"entry {index}"
    if own.get("data_path") and own.keys() <= {"data_path", *_STORAGE_KEYS, *_ENTRY_KEYS}:
        # It is built already, so the shared settings for building do not concern it.
        default = {key: value for key, value in default.items() if key in (*_STORAGE_KEYS, *_ENTRY_KEYS)}
    if any(own.get(key) is not None for key in _AMOUNTS):
        default = _without(default, _AMOUNTS)
    keys = default | own
    with naming(label):
        if not own.get("data_path"):
            if not (parent := default.get("data_path")):
                raise UserError("data_path is not set. Name a directory under default; each entry gets a subdirectory.")
            keys["data_path"] = f"{str(parent).rstrip('/')}/{index}/"
        for key in ("streaming", "datapack_config_path"):
            if keys.get(key):
                raise UserError(f"{key} is {keys[key]!r}, but it does not work inside a datapack. Remove it.")
        weight, share = (_amount(key, keys.get(key)) for key in _AMOUNTS)
        if weight and share:
            raise UserError("dataset_weight and dataset_share are both set. Remove one.")
        options = data_options(_without(keys, _ENTRY_KEYS))
    return Entry(label, str(own.get("name") or index), weight or 1.0, share, options)


def _amount(key: str, value: object) -> float | None:
    most, example = _AMOUNTS[key]
    if value is None:
        return None
    with suppress(ValueError):
        if 0 < (number := float(str(value))) <= most:  # Plain YAML reads 5e-1 as text.
            return number
    raise UserError(f"{key} is {value!r}. Give a number above 0 and at most {most}: {example}.")


def _check_shares(entries: list[Entry]) -> None:
    total = round(sum(entry.share or 0 for entry in entries), 9)
    fact = f"The datapack's dataset_share values add up to {total:g}"
    others = [entry.label for entry in entries if entry.share is None]
    if others and total >= 1:
        raise UserError(f"{fact}, which leaves nothing for its {', '.join(others)}. Lower them.")
    if not others and not 0.99 <= total <= 1.01:  # Three thirds may be written as 0.33.
        raise UserError(f"{fact}. Make them add up to 1, or leave the key out of one entry, which then takes the rest.")


def _check_directories(mixed: DataOptions, entries: list[Entry]) -> None:
    """Stop if one dataset lies inside another's directory, which a build would replace."""
    named = [("section 'datapack'", mixed), *((entry.label, entry.options) for entry in entries)]
    places = [(label, options, _place(options)) for label, options in named]
    for (label, options, outer), (other, _, inner) in permutations(places, 2):
        if (options is mixed or options.source is not None) and inner.is_relative_to(outer):
            raise UserError(
                f"The datapack's {label} is built in {options.data_path}, which also holds the data_path of its "
                f"{other}. Give them separate directories, side by side."
            )


def _place(options: DataOptions) -> PurePath:
    return PurePath(str(options.data_path)) if is_remote(options.data_path) else local_directory(options)


def _mapping(value: object, part: str) -> dict[str, object]:
    if value is not None and not isinstance(value, dict):  # The value is not quoted, since it may hold credentials.
        raise UserError(f"The datapack's {part} must be lines of `key: value`, but it is a {type(value).__name__}.")
    return value or {}


def _without(section: dict[str, object], keys: Container[str]) -> dict[str, object]:
    return {key: value for key, value in section.items() if key not in keys}


def _check_keys(keys: Iterable[str], known: tuple[str, ...], where: str) -> None:
    for key in keys:
        if key not in known:
            raise UserError(f"{where} has {key!r}, but takes only {', '.join(known)}.{did_you_mean(str(key), known)}")
