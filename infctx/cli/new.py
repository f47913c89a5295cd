"""`infctx new`: write a recipe as a config of the user's own."""

import os
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import yaml

from infctx.cli.parser import ShortErrors
from infctx.errors import UserError, did_you_mean
from infctx.files import atomic_file, writing

_EXAMPLE = "infctx new lora --model model.pth --data my-chats.jsonl"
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


def new(arguments: list[str]) -> None:
    parser = ShortErrors(
        prog="infctx new",
        description="Write a recipe as a short config, RECIPE.yaml, to edit and train with.",
        epilog=f"Example: {_EXAMPLE}",
    )
    add = parser.add_argument
    add("recipe", metavar="RECIPE", nargs="?", help="leave it out to list the recipes")
    add("directory", metavar="DIR", nargs="?", default=".", help="where to write it and train; by default here")
    add("--model", help="the model to start from: a file, a directory, or hf://owner/repository/file.pth")
    add("--data", help="a file or directory to train on")
    add("--data.source", dest="source", help="a Hugging Face dataset, or the files' kind if their names do not tell it")
    add("--force", action="store_true", help="replace a config of that name")
    args = parser.parse_args(arguments)
    if "" in (args.model, args.data, args.source):
        raise UserError("--model, --data and --data.source cannot be empty. Give a value, or leave the flag out.")
    if args.recipe is None:
        if arguments:
            raise UserError(f"Name a recipe, as in: {_EXAMPLE}\n`infctx new` lists them.")
        print("\n".join(f"  {name:<14}{Recipe.read(name).summary}" for name in recipe_names()))
        print(f"\nTo write one as a config: {_EXAMPLE}")
        return

    recipe, directory = Recipe.read(args.recipe), Path(os.path.expanduser(args.directory))
    path = directory / f"{args.recipe}.yaml"
    if os.path.lexists(path) and not args.force:
        raise UserError(f"{str(path)!r} exists. Name another directory, or add --force to replace it.")
    if args.model:
        _use_model(recipe, args.model, directory)
    if args.data or args.source:
        _use_data(recipe, args.data and _seen_from(directory, args.data), args.source)
    recipe.comment += [
        "#",
        "# Paths are relative to the directory in which you run these. `infctx fit --help` explains every key, and",
        f"# `infctx check -c {path.name}` shows the rows, the plan and the memory that it needs, without training.",
    ]
    with writing(path), atomic_file(path) as temporary:
        temporary.write_text(recipe.text(), encoding="utf-8")

    print(f"Wrote {str(path)!r}.")
    expected = [] if args.model or _makes_its_model(recipe) else [("model", "load_model")]
    for section, key in expected + ([] if args.data or args.source else [("data", "source_data_dir")]):
        if (name := recipe.get(section, key)) and not (directory / str(name)).exists():
            print(f"Its {section}, {name}, is not there yet. Add it, or change {section}.{key} in the config.")
    moving = [] if directory.samefile(".") else [f"cd {shlex.quote(str(directory))}"]
    print("\n  ".join(["Next:", *moving, *recipe.commands]))


def _seen_from(directory: Path, location: str) -> str:
    """A config's paths are relative to where it is run, which is its directory."""
    if directory.resolve() == Path.cwd():
        return location
    return str(Path(os.path.expanduser(location)).absolute())


def _makes_its_model(recipe: Recipe) -> bool:
    return any(command.startswith("infctx init ") for command in recipe.commands)


def _use_model(recipe: Recipe, model: str, directory: Path) -> None:
    if not model.startswith("hf:"):
        if not (os.path.exists(os.path.expanduser(model)) or _makes_its_model(recipe)):
            hint = did_you_mean(model, map(str, Path(model).parent.glob("*")))
            remedy = hint or " For one on the Hugging Face hub, write hf://owner/repository/file.pth."
            raise UserError(f"The model {model!r} does not exist.{remedy}")
        if os.path.exists(os.path.expanduser(model)):
            recipe.comment = [line for line in recipe.comment if "  infctx init " not in line]
        model = _seen_from(directory, model)
    recipe.rename_in_commands(str(recipe.get("model", "load_model")), model)
    recipe.set("model", "load_model", model)


def _use_data(recipe: Recipe, location: str | None, source: str | None) -> None:
    from infctx.data.sources.files import EXTENSIONS
    from infctx.data.sources.open import source_keys

    if location is None and source in EXTENSIONS:
        raise UserError(f"--data.source={source} says what kind the files are. Name them with --data.")
    keys = {"source": str(source)} if location is None else source_keys(location, source)
    if "data_path" in keys:  # A prepared dataset is trained on as it is.
        recipe.entries = {key: text for key, text in recipe.entries.items() if key[:-1] != ("data",)}
    for name, value in ({"source_data_dir": None} | keys).items():
        recipe.set("data", name, value)
    if recipe.get("data", "text_rechunk_size") and keys["source"] != "text":
        recipe.set("data", "text_rechunk_force", True)
