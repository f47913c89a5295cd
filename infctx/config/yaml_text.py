"""Read and write YAML, within limits that keep a mistaken file from taking all time or memory."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum
from itertools import chain
from pathlib import Path, PurePath
from typing import Any

import yaml

from infctx.errors import UserError, first_line

MAX_BYTES = 2**20
MAX_NESTING = 32
MAX_VALUES = 50_000

# A config copied from a page or a chat often has its file name as the first line.
_CAPTION = re.compile(rb"\A[\w.-]+\.ya?ml(?=\r?\n)")
_SECRET_KEYS = ("data_path_storage_options", "storage_options", "token", "use_auth_token", "api_key")
# PyYAML reads 6e-4 and -.5 as text.
_FLOAT = re.compile(r"[-+]?((\d[\d_]*(\.[\d_]*)?|\.\d+)[eE][-+]?\d+|\.\d+)$")
_TAG = "tag:yaml.org,2002:"
_TOO_DEEP = f"is nested more than {MAX_NESTING} levels deep"


class _TooLarge(Exception):
    """Its text completes a sentence about the YAML that passed a limit."""


@dataclass
class Extent:
    """The size of a config's files so far, with their aliases written out."""

    values: int = 0
    characters: int = 0

    def add(self, node: yaml.Node, parents: tuple[yaml.Node, ...] = ()) -> None:
        """Count a node and all below it. This stops at a limit, so it is quick even where aliases multiply."""
        self.values += 1
        self.characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self.values > MAX_VALUES or self.characters > MAX_BYTES:
            limit = f"{MAX_VALUES:,} keys and values" if self.values > MAX_VALUES else f"{MAX_BYTES:,} characters"
            raise _TooLarge(f"has more than {limit}, counting its aliases (*name) and the config's other files")
        if node in parents:
            raise _TooLarge("never ends, since an alias (*name) lies within the value that it stands for")
        if isinstance(node, yaml.CollectionNode):
            if len(parents) == MAX_NESTING:
                raise _TooLarge(_TOO_DEEP)
            for child in chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value:
                self.add(child, (*parents, node))


class _Loader(yaml.SafeLoader):
    """Reads `6e-4` as a number, leaves dates as text, and refuses a key that is given twice."""

    _nodes = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self._nodes += 1
        if self._nodes > MAX_VALUES:  # Parsing the rest could take many seconds.
            raise _TooLarge(f"has more than {MAX_VALUES:,} keys and values")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key {key.value!r} is given twice, but may appear only once"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes the text `6e-4`, so that it is not read back as a number."""


for _class in (_Loader, _Dumper):
    _class.add_implicit_resolver(f"{_TAG}float", _FLOAT, list("-+.0123456789"))
_Loader.add_constructor(f"{_TAG}timestamp", lambda _, node: node.value)
_Dumper.add_multi_representer(Enum, lambda dumper, member: dumper.represent_data(member.value))
_Dumper.add_multi_representer(PurePath, lambda dumper, path: dumper.represent_data(str(path)))


def read_yaml(path: str, text_keys: Collection[str] = (), total: Extent | None = None) -> object:
    """Return a file's content. The top-level `text_keys` keep 007 as typed, and `total` sums a config's files."""
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise _TooLarge(f"is larger than {MAX_BYTES:,} bytes")
        return _load(_CAPTION.sub(b"", content), total or Extent(), text_keys)
    except OSError as error:
        raise UserError(f"Cannot read the config {path!r}: {error.strerror}.") from error
    except _TooLarge as error:
        raise UserError(f"{path!r} {error}. That is past the limits of a config; is it the right file?") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line} is not valid YAML: {error.problem}.") from error
    except (yaml.YAMLError, ValueError, LookupError) as error:
        raise UserError(f"{path!r} is not a YAML file in UTF-8: {first_line(error)}.") from error


def read_flag(name: str, value: object) -> object:
    """Read the text of a flag as YAML. Text that is no YAML, and any other value, is returned as it is."""
    try:
        return _load(value, Extent()) if isinstance(value, str) and value else value
    except _TooLarge as error:
        raise UserError(f"The value of {name} {error}.") from error
    except (yaml.YAMLError, ValueError, LookupError):
        return value


def _load(content: str | bytes, total: Extent, text_keys: Collection[str] = ()) -> object:
    loader = _Loader(content)
    try:
        root = loader.get_single_node()  # An alias is still a reference here, so nothing has multiplied yet.
    except RecursionError:
        raise _TooLarge(_TOO_DEEP) from None
    if root is None:
        return None
    total.add(root)
    if isinstance(root, yaml.MappingNode):
        root.value = [(key, _as_text(node) if str(key.value) in text_keys else node) for key, node in root.value]
    return copy_containers(loader.construct_document(root))


def _as_text(node: yaml.Node) -> yaml.Node:
    if isinstance(node, yaml.ScalarNode) and node.tag != f"{_TAG}null":
        return yaml.ScalarNode(f"{_TAG}str", node.value)
    return node


def copy_containers(value: Any, hidden: Collection[str] = ()) -> Any:
    """Copy nested dictionaries and lists, so that no change reaches an alias or the caller. `hidden` keys get None."""
    if isinstance(value, dict):
        return {key: None if key in hidden else copy_containers(item, hidden) for key, item in value.items()}
    return [copy_containers(item, hidden) for item in value] if isinstance(value, list) else value


def dump_config(config: dict[str, Any]) -> str:
    """Return a config as YAML, without credentials. Everything that shows or saves a config calls this."""
    return yaml.dump(copy_containers(config, _SECRET_KEYS), Dumper=_Dumper, allow_unicode=True, sort_keys=False)
