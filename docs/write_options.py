"""Rewrite the model and data keys of config-example.yaml and docs/options.md from the options' docstrings."""

import ast
import inspect
import json
import textwrap
from collections.abc import Iterator
from dataclasses import MISSING, fields
from itertools import pairwise
from pathlib import Path

from infctx.options.data import DataOptions
from infctx.options.model import ModelOptions

ROOT = Path(__file__).parent.parent
SECTIONS = {"model": ModelOptions, "data": DataOptions}
# The keys that the example sets. It shows the others as comments, with their defaults.
EXAMPLE_VALUES = {
    "load_model": "model.pth",
    "ctx_len": "2048",
    "lr_init": "6e-4",
    "lr_final": "6e-5",
    "warmup_steps": "10",
    "data_path": "datapath",
    "source": "text",
    "source_data_dir": "my-texts",
}


def groups(options: type) -> Iterator[tuple[str, list[tuple[str, str, str]]]]:
    """Each group's heading, with the name, default and explanation of its keys."""
    for group in options.__bases__:
        body = ast.parse(inspect.getsource(group)).body[0].body
        texts = {
            first.target.id: " ".join(second.value.value.split())
            for first, second in pairwise(body)
            if isinstance(first, ast.AnnAssign)
        }
        defaults = {key.name: key.default_factory() if key.default is MISSING else key.default for key in fields(group)}
        keys = [(name, json.dumps(default).strip('"'), texts[name]) for name, default in defaults.items()]
        yield group.__doc__.rstrip("."), keys


def example_lines() -> Iterator[str]:
    for section, options in SECTIONS.items():
        yield f"\n{section}:"
        for heading, keys in groups(options):
            yield f"  # ---- {heading}\n"
            for name, default, text in keys:
                yield textwrap.fill(text, 110, initial_indent="  # ", subsequent_indent="  # ")
                yield f"  {name}: {EXAMPLE_VALUES[name]}\n" if name in EXAMPLE_VALUES else f"  # {name}: {default}\n"


def manual_lines() -> Iterator[str]:
    for section, options in SECTIONS.items():
        yield f"\n## `{section}:`"
        for heading, keys in groups(options):
            yield f"\n### {heading}\n\n| Key | Default | Meaning |\n|---|---|---|"
            for name, default, text in keys:
                escaped = "".join(f"\\{character}" if character in "|<*" else character for character in text)
                yield f"| `{name}` | `{default}` | {escaped} |"


def contents() -> dict[Path, str]:
    """What each file should hold. The part above the first section is written by hand and kept."""
    files = {"config-example.yaml": example_lines(), "docs/options.md": manual_lines()}
    texts = {}
    for name, lines in files.items():
        heading, *rest = lines
        kept = (ROOT / name).read_text(encoding="utf-8").partition(heading + "\n")[0].rstrip()
        texts[ROOT / name] = "\n".join([kept, heading, *rest]).rstrip().replace("\n\n\n", "\n\n") + "\n"
    return texts


if __name__ == "__main__":
    for path, text in contents().items():
        path.write_text(text, encoding="utf-8")
