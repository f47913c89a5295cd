"""Read and write YAML, within limits that keep a mistaken file from taking all time or memory."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import yaml

from infctx.errors import UserError

MAX_BYTES = 2**20
MAX_NESTING = 32
MAX_VALUES = 50_000

# A config copied from a page or a chat often has its file name as the first line.
_CAPTION = re.compile(rb"\A[\w.-]+\.ya?ml(?=\r?\n)")
_SECRET_KEYS = ("data_path_storage_options", "storage_options", "token", "use_auth_token", "api_key")
# PyYAML reads 6e-4 and -.5 as text.
_FLOAT = re.compile(r"[-+]?((\d[\d_]*(\.[\d_]*)?|\.\d+)[eE][-+]?\d+|\.\d+)$")
_TAG = "tag:yaml.org,2002:"


class TooLarge(yaml.YAMLError):
    """Its text completes a sentence about the YAML that passed a limit."""


@dataclass
class Extent:
    """The size of a value once its aliases are written out."""

    values: int = 0
    characters: int = 0
    nesting: int = 0

    def add(self, other: "Extent") -> None:
        self.values += other.values
        self.characters += other.characters
        self.nesting = max(self.nesting, other.nesting)
        if self.values > MAX_VALUES:
            raise TooLarge(f"has more than {MAX_VALUES:,} keys and values, with its aliases (*name) written out")
        if self.characters > MAX_BYTES:
            raise TooLarge(f"has more than {MAX_BYTES:,} characters, with its aliases (*name) written out")
        if self.nesting > MAX_NESTING:
            raise TooLarge(f"is nested more than {MAX_NESTING} levels deep")


class _Loader(yaml.SafeLoader):
    """Reads `6e-4` as a number, leaves dates as text, and refuses a key that is given twice."""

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


def read_yaml(path: str, text_keys: Collection[str] = (), total: Extent | None = None) -> Any:
    """Return a file's content. The top-level `text_keys` keep 007 as typed, and `total` sums a config's files."""
    try:
        with Path(path).expanduser().open("rb") as file:
            content = _CAPTION.sub(b"", raw := file.read(MAX_BYTES + 1))
        if len(raw) > MAX_BYTES:
            raise TooLarge(f"is larger than {MAX_BYTES:,} bytes")
        extent = measure(content)
        try:
            (total or Extent()).add(extent)
        except TooLarge as error:
            raise UserError(f"With {path!r}, the config {error}, over all its files.") from error
        return _load(content, text_keys)
    except OSError as error:
        raise UserError(f"Cannot read the config {path!r}: {error.strerror}.") from error
    except TooLarge as error:
        raise UserError(f"{path!r} {error}. That is past the limits of a config; is it the right file?") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line} is not valid YAML: {error.problem}.") from error
    except (yaml.YAMLError, ValueError, LookupError) as error:
        raise UserError(f"{path!r} is not a YAML file in UTF-8: {str(error).splitlines()[0]}.") from error


def read_flag(name: str, text: str | None) -> Any:
    """Return the value of a flag, or its text where that is no YAML."""
    try:
        measure(text or "")
        return yaml.load(text, _Loader) if text else ""
    except TooLarge as error:
        raise UserError(f"The value of {name} {error}.") from error
    except (yaml.YAMLError, ValueError, LookupError):
        return text


def measure(content: str | bytes) -> Extent:
    """Measure YAML from the parser's events, so that it stops at a limit before anything is built or expanded."""
    total = Extent()
    anchored: dict[str, Extent] = {}
    unclosed: list[tuple[str | None, Extent]] = []
    for event in yaml.parse(content, _Loader):
        anchor = getattr(event, "anchor", None)
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((anchor, Extent(1)))
            total.add(Extent(1, nesting=len(unclosed)))
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, part = unclosed.pop()
            part.nesting += 1
        elif isinstance(event, yaml.NodeEvent):
            if isinstance(event, yaml.ScalarEvent):
                part = Extent(1, len(event.value))
            elif any(anchor == name for name, _ in unclosed):
                raise TooLarge(f"never ends, since the alias *{anchor} lies within the value that it stands for")
            else:
                part = anchored.get(str(anchor), Extent())
            total.add(Extent(part.values, part.characters, len(unclosed) + part.nesting))
        else:
            continue
        if anchor:
            anchored[anchor] = part
        if unclosed:
            unclosed[-1][1].add(part)
    return total


def _load(content: bytes, text_keys: Collection[str]) -> Any:
    loader = _Loader(content)
    root = loader.get_single_node()
    if isinstance(root, yaml.MappingNode):
        root.value = [(key, _as_text(node) if str(key.value) in text_keys else node) for key, node in root.value]
    return None if root is None else copy_containers(loader.construct_document(root))


def _as_text(node: yaml.Node) -> yaml.Node:
    if isinstance(node, yaml.ScalarNode) and node.tag != f"{_TAG}null":
        return yaml.ScalarNode(f"{_TAG}str", node.value)
    return node


def copy_containers(value: Any) -> Any:
    """Copy nested dictionaries and lists, so that no change reaches a YAML alias or the caller's own objects."""
    if isinstance(value, dict):
        return {key: copy_containers(item) for key, item in value.items()}
    return [copy_containers(item) for item in value] if isinstance(value, list) else value


def dump_config(config: dict[str, Any]) -> str:
    """Return a config as YAML, without credentials. Everything that shows or saves a config calls this."""
    config = _without_secrets(config)
    return yaml.dump(config, Dumper=_Dumper, allow_unicode=True, sort_keys=False)


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: None if key in _SECRET_KEYS else _without_secrets(item) for key, item in value.items()}
    return [_without_secrets(item) for item in value] if isinstance(value, list) else value
