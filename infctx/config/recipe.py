"""The recipes in the package. They are merged as text, so that each key keeps its comment and its spelling."""

import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import yaml

from infctx.errors import UserError, did_you_mean

RECIPES = Path(__file__).parent.parent / "recipes"

Key = tuple[str, ...]

# A key's comment lines, its own line, and any lines after it that are neither, such as a list's items.
_ENTRY = re.compile(r"(?m)^(?: *#.*\n)*(?P<indent> *)(?P<name>\w+):.*\n(?: *[^\w\s#].*\n)*")
_COMMAND = "#   "


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


@dataclass
class Recipe:
    comment: list[str]
    """The opening lines: a summary, then prose, and commands that are indented."""
    entries: dict[Key, str]
    """The text of each key, without the keys below it."""

    @classmethod
    def read(cls, name: str) -> "Recipe":
        """Read a recipe, with all that it inherits merged in."""
        if name not in recipe_names():
            hint = did_you_mean(name, recipe_names()) or " `infctx new` lists them."
            raise UserError(f"There is no recipe {name!r}.{hint}")
        comment, _, body = (RECIPES / f"{name}.yaml").read_text(encoding="utf-8").partition("\n\n")
        entries: dict[Key, str] = {}
        key: Key = ()
        for entry in _ENTRY.finditer(body):
            key = (*key[: len(entry["indent"]) // 2], entry["name"])
            entries[key] = entry[0]
        if inherit := entries.pop(("inherit",), None):
            entries = cls.read(Path(yaml.safe_load(inherit)["inherit"]).stem).entries | entries
        return cls(comment.splitlines(), entries)

    @property
    def summary(self) -> str:
        return self.comment[0].removeprefix("# ")

    @property
    def commands(self) -> list[str]:
        return [line.removeprefix(_COMMAND) for line in self.comment if line.startswith(_COMMAND)]

    def get(self, section: str, name: str) -> object:
        return yaml.safe_load(self.entries.get((section, name), "{}")).get(name)

    def set(self, section: str, name: str, value: str | bool | None) -> None:
        """Give a key another value, without the comment on its earlier one. None removes the key."""
        if value is None:
            self.entries.pop((section, name), None)
        elif isinstance(value, bool):
            self.entries[section, name] = f"  {name}: {str(value).lower()}\n"
        else:
            quoted = yaml.safe_dump(value, default_style='"', allow_unicode=True, width=sys.maxsize)
            self.entries[section, name] = f"  {name}: {quoted}"

    def rename_in_commands(self, old: str, new: str) -> None:
        # A comment has no escapes: a line break in the name would end it.
        word = shlex.quote(new) if new.isprintable() else "MODEL"
        for number, line in enumerate(self.comment):
            if line.startswith(_COMMAND):
                self.comment[number] = " ".join(word if part == old else part for part in line.split(" "))

    def text(self) -> str:
        places = {key: place for place, key in enumerate(self.entries)}
        keys = sorted(places, key=lambda key: [places[key[:depth]] for depth in range(1, len(key) + 1)])
        sections = {key[:1] for key in keys if len(key) > 1}
        return "\n".join([*self.comment, "", "".join("\n" * (key in sections) + self.entries[key] for key in keys)])
