"""`inherit:`: find the files that a config builds on, put them in order, and merge them."""

import os
from collections.abc import Callable
from typing import Any

from infctx.errors import UserError

MAX_DEPTH = 16
MAX_FILES = 64

Content = dict[str, Any]


def layers_of(top: str, read: Callable[[str], Content]) -> list[tuple[str, Content]]:
    """Return a config's files in order. One that several inherit comes once, before them all, so it undoes none."""
    layers: list[tuple[str, Content]] = []
    positions: dict[str, int] = {}

    def add(chain: list[str]) -> None:
        """Add the last file of `chain`, in which each inherits the next, after all that it inherits."""
        path, start = chain[-1], len(layers)
        try:
            layer = read(path)
        except UserError as error:
            origin = f"\nThat is in {path}, which {chain[-2]} inherits." if len(chain) > 1 else ""
            raise UserError(f"{error}{origin}") from None
        parents = _parents(path, layer.pop("inherit", None))
        if len(chain) > MAX_DEPTH + 1 or max(len(positions) + len(chain), len(parents)) > MAX_FILES:
            raise UserError(f"{top} is made of more than {MAX_FILES} files or more than {MAX_DEPTH} levels. Join some.")
        for parent in parents:
            identity = _identity(parent)
            if identity in map(_identity, chain):
                circle = " -> ".join([*chain, parent])
                raise UserError(f"These configs inherit in a circle: {circle}. Remove one of the entries.")
            if identity not in positions:
                add([*chain, parent])
            elif positions[identity] >= start:  # This very list names it after a file that builds on it.
                layers.append(layers[positions[identity]])
        positions[_identity(path)] = len(layers)
        layers.append((path, layer))

    add([top])
    return layers


def _parents(path: str, entries: Any) -> list[str]:
    if not isinstance(entries, list):
        entries = [] if entries is None else [entries]
    for entry in entries:
        if not isinstance(entry, str) or not entry or "\0" in entry or "://" in entry:
            raise UserError(f"In {path}, `inherit:` has {entry!r}. It takes the path of a local YAML file, or a list.")
    path = os.path.expanduser(path)
    directory = os.path.dirname(os.path.realpath(path) if os.path.islink(path) else path)
    return [os.path.join(directory, os.path.expanduser(entry)) for entry in entries]


def _identity(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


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
            result[key] = merged_value(key, result.get(key), value)
    return result


def merged_value(key: str, under: object, over: object) -> object:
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


def as_list(entries: object) -> list[Any]:
    """Return callbacks, loggers or plugins as a list. Lightning also takes a single one, or null."""
    if isinstance(entries, list):
        return list(entries)
    return [entries] if entries else []


def class_name(entry: object) -> str:
    """Return the name in a class path, or in a mapping with one. The module is left out, as a class has several."""
    return str(entry.get("class_path", "") if isinstance(entry, dict) else entry).rpartition(".")[2]
