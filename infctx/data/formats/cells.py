"""Read the cells of a row, or the fields of a turn, by name in any letter case, and the flags among them."""

import json
import re
from collections.abc import Container, Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeVar

from infctx.data.sources.row import AS_TYPED, Row, plain
from infctx.errors import UserError

Value = TypeVar("Value")

ANSWER_NAMES = ("answer", "response", "output", "completion", "target", "solution", "summary", "chosen")
SPEAKER_FIELDS = ("role", "from", "speaker", "author", "sender")
TURN_IDS = ("name", "id", "tool_call_id")

as_json = json.JSONEncoder(ensure_ascii=False).encode

_TURN_METADATA = frozenset((*SPEAKER_FIELDS, *TURN_IDS, "type"))
_NAME_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_JSON_START = re.compile(r"\s*[\[{]")
# Ignoring a column named text must not also empty the turns.
_NEVER_HIDDEN_IN_TURNS = frozenset(("role", "from", "content", "value", "text", "parts", "type", "input", "output"))

# The fields by which data marks a row, a turn or a part of a turn as not to be trained.
WEIGHTS = ("weight", "loss_weight", "loss_scale", "sample_weight")
_TRUE_TRAINS = (
    *WEIGHTS,
    *("loss_mask", "step_loss_mask", "train_mask", "completion_mask", "assistant_mask", "turn_mask"),
    *("train", "training", "trainable", "is_trainable", "train_on", "should_train", "do_train", "learn"),
    *("loss", "kto_tag", "label"),
    *(f"{verb}_loss" for verb in ("compute", "calculate", "has", "use", "with", "need", "apply")),
)
_TRUE_MASKS = (
    *("masked", "is_masked", "ignore", "ignored", "skip", "exclude", "excluded", "no_train", "do_not_train"),
    *("no_loss", "ignore_loss", "skip_loss", "mask_loss"),
)
FLAGS = frozenset((*_TRUE_TRAINS, *_TRUE_MASKS))
TRAINS_WHEN = {name + plural: name in _TRUE_TRAINS for name in FLAGS for plural in ("", "s")}
MASK_LISTS = frozenset((*TRAINS_WHEN, "mask", "masks"))
_BOOLEANS = {"true": True, "false": False}
_FLAG_VALUES = _BOOLEANS | {"1": True, "1.0": True, "0": False, "0.0": False, "yes": True, "no": False}


def name_words(name: str) -> list[str]:
    """Split a name such as model_response or imageURL into lowercase words."""
    return [word.lower() for word in _NAME_WORD.findall(name)]


def names_an_answer(name: str) -> bool:
    """Judge by the last word, so that model_response is an answer and response_id is not."""
    return any(word in (*ANSWER_NAMES, "reply") for word in name_words(name)[-1:])


def by_plain_name(key: str, mapping: Mapping[str, Value] | None) -> dict[str, Value]:
    """Return the mapping of the option `key` with normalized names."""
    result: dict[str, Value] = {}
    for name, value in (mapping or {}).items():
        if result.setdefault(plain(name), value) != value:
            raise UserError(f"data.{key} has {name!r} twice, since letter case and spaces do not count. Keep one.")
    return result


def adding(**keys: object) -> str:
    """Return the end of a remedy: the config lines that set these keys."""
    return "add this under data:" + "".join(f"\n  {key}: {as_json(value)}" for key, value in keys.items())


@lru_cache(maxsize=256)
def _spellings(names: tuple[str, ...], ignored: frozenset[str], is_nested: bool) -> dict[str, list[str]]:
    hidden = ignored - _NEVER_HIDDEN_IN_TURNS if is_nested else ignored
    spellings: dict[str, list[str]] = {}
    for name in names:
        if plain(name) not in hidden:
            spellings.setdefault(plain(name), []).append(name)
    return spellings


class Cells:
    """A row, or the object `values` at a `place` in it, such as "turn 2 of 'messages'".

    Methods take plain names, and note which have been read.
    """

    __slots__ = ("_row", "ignored", "names", "nested", "place", "read", "values")

    def __init__(
        self, row: Row, ignored: frozenset[str] = frozenset(), values: dict[str, Any] | None = None, place: str = ""
    ) -> None:
        self._row, self.ignored, self.place = row, ignored, place
        self.values = row.cells if values is None else values
        self.names = _spellings(tuple(self.values), ignored, place != "")
        self.read: set[str] = set()
        self.nested: list[Cells] = []
        """Every object of the row that has been opened, at any depth."""

    def swapped(self, first: str, second: str) -> "Cells":
        """Return an unread copy of the row in which two columns have exchanged their cells."""
        exchanged = {self.names[first][0]: self.get(second), self.names[second][0]: self.get(first)}
        return self.holding(self.values | exchanged)

    def holding(self, values: dict[str, Any]) -> "Cells":
        """Return an unread row at the same line, with other cells."""
        return Cells(self._row, self.ignored, values)

    @property
    def has_unread(self) -> bool:
        return len(self.values) != len(self.names) or not self.read.issuperset(self.names)

    def forget_reads(self) -> None:
        """Start over, after a layout has turned out not to fit."""
        self.read.clear()
        self.nested.clear()

    def error(self, message: str) -> UserError:
        return self._row.error(f"in {self.place}, {message}" if self.place else message)

    def unreadable(self, problem: str) -> UserError:
        return self.error(f"{problem}. Correct it, or convert the rows with data.row_function.")

    def ignoring(self, *names: str) -> str:
        """Return the remedy that ignores these fields as well as those that are ignored already."""
        return adding(ignore_fields=sorted({*self.ignored, *names}))

    def called(self, name: str) -> str:
        return f"the {'field' if self.place else 'column'} {self.names[name][0]!r}"

    def get(self, name: str) -> Any:
        spellings = self.names.get(name)
        if spellings is None:
            return None
        if len(spellings) > 1:
            first, second, *_ = spellings
            raise self.error(f"{first!r} and {second!r} differ only in letter case or spaces. Rename or remove one.")
        return self.values[spellings[0]]

    def take(self, name: str) -> Any:
        """Return a cell, and note that it has been read."""
        self.read.add(name)
        return self.get(name)

    def texts_read(self) -> set[str]:
        """Return every text that has been read of this row, at any depth."""
        opened = {id(each.values) for each in self.nested}
        read = [each.get(name) for each in (self, *self.nested) for name in each.read]
        # Turns that were opened from JSON text would otherwise bring their unread fields with them.
        read = [cell for cell in read if not (opened and isinstance(cell, str) and cell.startswith("[{"))]
        return {leaf for leaf in leaves(read, opened) if isinstance(leaf, str)}

    def first(self, names: Iterable[str]) -> str | None:
        """Return the first of these names whose cell is filled."""
        for name in names:
            if name in self.names and not is_empty(self.get(name)):
                return name
        return None

    def has_any(self, names: Iterable[str]) -> bool:
        return not self.names.keys().isdisjoint(names)

    def text(self, name: str) -> str:
        cell = self.take(name)
        if isinstance(cell, str):
            return str(cell) if cell.isascii() else self.checked(name, str(cell))
        if cell is None or isinstance(cell, bool | int | float):
            return "" if cell is None else json.dumps(cell)
        kind = "an object" if isinstance(cell, dict) else "a list"
        raise self.unreadable(f"{self.called(name)} holds {kind}, where a string is needed")

    def checked(self, name: str, text: str) -> str:
        """Return a cell's text, or raise if it is not valid Unicode."""
        if not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError as error:
                half = f"{text[error.start]!a}, which is half of a character (a cut emoji, perhaps)"
                raise self.error(f"{self.called(name)} holds {half}. Remove it.") from error
        return text

    def objects(self, name: str, noun: str) -> list["Cells"]:
        """Open the objects in a list, which a table holds as JSON text. `noun` is their name in errors."""
        items, fault = self.take(name), ""
        if isinstance(items, str):
            try:
                items = json.loads(items, strict=False, **AS_TYPED)
            except (ValueError, RecursionError) as error:
                fault = f" ({error}). JSON is written with double quotes"
        if is_empty(items):
            return []
        items = [items] if isinstance(items, dict) else items
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            wanted = f"a list of {noun}s, each an object in braces"
            raise self.error(f"{self.called(name)} must hold {wanted}, but holds {str(items)[:60]!r}{fault}.")
        within = self.place or repr(self.names[name][0])
        opened = [Cells(self._row, self.ignored, item, f"{noun} {n} of {within}") for n, item in enumerate(items, 1)]
        self.nested += opened
        for each in opened:
            each.nested = self.nested
        return opened


def is_empty(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or (isinstance(cell, list | dict) and not cell)


def is_filled(cell: object) -> bool:
    """Return whether a cell holds anything at any depth. A CSV file holds an empty list as the text []."""
    if isinstance(cell, list | dict):
        return any(map(is_filled, cell.values() if isinstance(cell, dict) else cell))
    return not is_empty(cell) and not (isinstance(cell, str) and cell in ("[]", "{}"))


def leaves(value: object, skipped: Container[int] = ()) -> list[object]:
    """Return the values at any depth, apart from those that say who speaks and the objects with a `skipped` id."""
    found, pending = [], [value]
    for item in pending:
        if isinstance(item, list):
            pending += item
        elif isinstance(item, dict):
            if id(item) not in skipped:
                pending += [inner for key, inner in item.items() if key not in _TURN_METADATA]
        elif item is not None:
            found.append(item)
    return found


def parsed(cell: Any) -> Any:
    """Return the list or object that a cell holds as JSON text, and any other cell as it is."""
    if not isinstance(cell, str) or not _JSON_START.match(cell):
        return cell
    try:
        return json.loads(cell, strict=False, **AS_TYPED)
    except (ValueError, RecursionError):
        return cell


def as_flag(value: object, *, numbers: bool = True) -> bool | None:
    """Read true or false, also as the text of a CSV cell. With `numbers`, 1, 0, yes and no count too."""
    if isinstance(value, str) and len(value) < 8:
        return (_FLAG_VALUES if numbers else _BOOLEANS).get(plain(value))
    return value if isinstance(value, bool) else None


def is_trained(cells: Cells, *, strict: bool = True) -> bool:
    """Read the flags of a turn or a part. With `strict`, a weight other than 0 or 1 is an error."""
    trained = True
    for name in sorted(FLAGS.intersection(cells.names)):
        value = cells.get(name)
        if (flag := as_flag(value, numbers=name != "label")) is not None:
            cells.read.add(name)
            trained &= flag == TRAINS_WHEN[name]
        elif strict and name in WEIGHTS and isinstance(value, str) and value.strip():
            raise cells.error(
                f"the {name} is {value!r:.40}, but must be 1 or true to train it, or else 0 or false.\n"
                f"To train it whatever its {name} is, {cells.ignoring(name)}"
            )
    return trained


def row_flag(cells: Cells, *, has_answer: bool) -> str | None:
    """Return the flag that marks the whole row as untrained, as in "label: false"."""
    if FLAGS.isdisjoint(cells.names):  # Most rows have none, and this test is quicker.
        return None
    for name in sorted(FLAGS.intersection(cells.names) - cells.read):
        value = cells.get(name)
        # A number under these two names is a class or a score.
        flag = as_flag(value, numbers=name not in ("label", "loss"))
        if flag is None or (name == "label" and not has_answer):
            continue
        if name == "label" and isinstance(value, str) and plain(value) in map(plain, cells.texts_read()):
            continue  # A label that the answer repeats is a class, and not a rating.
        cells.read.add(name)
        if flag != TRAINS_WHEN[name]:
            return f"{name}: {plain(value)}"
    return None
