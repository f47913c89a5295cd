"""`inherit:`: find the files that a config builds on, put them in order, and merge them."""

import logging
import os
from collections.abc import Callable
from typing import Any

from infctx.errors import UserError

log = logging.getLogger(__name__)

MAX_DEPTH = 16
MAX_FILES = 64

Content = dict[str, Any]


def read_layered(path: str, read: Callable[[str], Content]) -> Content:
    """Return the config in `path`, merged with all that it inherits. `read` gives the content of one file."""
    config: Content = {}
    for name, layer in _Layers(path, read).in_order:
        log.debug(f"Applying the config {name}")
        # A section whose lines are all commented out is null, and is not meant to clear the inherited one.
        empty = {key for key, value in layer.items() if value is None and isinstance(config.get(key), dict)}
        try:
            config = merged(config, {key: value for key, value in layer.items() if key not in empty})
        except UserError as error:
            raise UserError(f"In {name}: {error}") from None
    return config


def merged(under: Content, over: Content) -> Content:
    """Return `over` laid over `under`: mappings merge, `key+` appends to a list, and anything else replaces."""
    result = dict(under)
    for key, value in over.items():
        if isinstance(key, str) and key.endswith("+"):
            # With nothing to append to, the + stays: an earlier -c may hold the list.
            target = key[:-1] if key[:-1] in result else key
            result[target] = [*as_list(result.get(target)), *as_list(value)]
        else:
            result.pop(f"{key}+", None)
            result[key] = _laid_over(key, result.get(key), value)
    return result


def as_list(entries: Any) -> list[Any]:
    """Return callbacks, loggers or plugins as a list. Lightning also takes a single one, or null."""
    return list(entries) if isinstance(entries, list) else [entries] if entries else []


def class_name(entry: Any) -> str:
    """Return the name in a class path, or in a mapping with one. The module is left out, as a class has several."""
    return str(entry.get("class_path", "") if isinstance(entry, dict) else entry).rpartition(".")[2]


def _laid_over(key: str, under: Any, over: Any) -> Any:
    if not isinstance(over, dict):
        return over
    if "init_args" in over and "class_path" not in over:
        if isinstance(under, list):
            raise UserError(
                f"`{key}:` has init_args without a class_path, but the inherited {key} is a list. "
                f"Write the whole list, or add to it with `{key}+:`."
            )
        if isinstance(under, str):
            under = {"class_path": under}
    if not isinstance(under, dict):
        return over
    if "class_path" in under and "class_path" in over and class_name(under) != class_name(over):
        return over  # The inherited arguments were meant for another class.
    return merged(under, over)


class _Layers:
    """A config's files in order. One that several inherit comes once, before all of them, so that it undoes none."""

    def __init__(self, path: str, read: Callable[[str], Content]) -> None:
        self.in_order: list[tuple[str, Content]] = []
        self._read = read
        self._positions: dict[str, int] = {}
        self._file_count = 0
        self._add([path])

    def _add(self, chain: list[str]) -> None:
        """Add the last file of `chain`, in which each inherits the next, after all that it inherits."""
        path, start = chain[-1], len(self.in_order)
        layer = self._read_last(chain)
        for parent in _parents(path, layer.pop("inherit", None)):
            identity = _identity(parent)
            if identity in map(_identity, chain):
                circle = " -> ".join([*chain, parent])
                raise UserError(f"These configs inherit in a circle: {circle}. Remove one of the entries.")
            if identity not in self._positions:
                self._add([*chain, parent])
            elif self._positions[identity] >= start:  # This very list names it after a file that builds on it.
                self.in_order.append(self.in_order[self._positions[identity]])
        self._positions[_identity(path)] = len(self.in_order)
        self.in_order.append((path, layer))

    def _read_last(self, chain: list[str]) -> Content:
        self._file_count += 1
        if len(chain) > MAX_DEPTH + 1:
            raise UserError(
                f"{chain[0]} inherits through more than {MAX_DEPTH} levels, down to {chain[-1]}. Join some."
            )
        if self._file_count > MAX_FILES:
            raise UserError(f"{chain[0]} is made of more than {MAX_FILES} files. Join some.")
        try:
            return self._read(chain[-1])
        except UserError as error:
            if len(chain) == 1:
                raise
            raise UserError(f"{error}\nThat is in {chain[-1]}, which {chain[-2]} inherits.") from None


def _parents(path: str, entries: Any) -> list[str]:
    entries = [] if entries is None else entries if isinstance(entries, list) else [entries]
    if len(entries) > MAX_FILES:
        raise UserError(f"{path} inherits more than {MAX_FILES} files. Join some.")
    for entry in entries:
        if not isinstance(entry, str) or not entry or "\0" in entry or "://" in entry:
            raise UserError(f"In {path}, `inherit:` has {entry!r}. It takes the path of a local YAML file, or a list.")
    path = os.path.expanduser(path)
    directory = os.path.dirname(os.path.realpath(path) if os.path.islink(path) else path)
    return [os.path.join(directory, os.path.expanduser(entry)) for entry in entries]


def _identity(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))
