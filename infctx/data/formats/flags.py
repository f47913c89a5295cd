"""Flags and masks by which data marks a row, a turn or a part of a turn as not to be trained."""

import json

from infctx.data.formats.cells import Cells, parsed, plain
from infctx.data.formats.types import Turn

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
_TRAINS_WHEN = dict.fromkeys(_TRUE_TRAINS, True) | dict.fromkeys(_TRUE_MASKS, False)
FLAGS = frozenset(_TRAINS_WHEN)
_LISTS = _TRAINS_WHEN | {f"{name}s": trains_when for name, trains_when in _TRAINS_WHEN.items()}
MASK_LISTS = frozenset((*_LISTS, "mask", "masks"))
_BOOLEANS = {"true": True, "false": False}
_VALUES = _BOOLEANS | {"1": True, "1.0": True, "0": False, "0.0": False, "yes": True, "no": False}


def as_flag(value: object, *, numbers: bool = True) -> bool | None:
    """Read true or false, also as the text of a CSV cell. With `numbers`, 1, 0, yes and no count too."""
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and len(value) < 8:
        return (_VALUES if numbers else _BOOLEANS).get(plain(value))
    return None


def is_trained(cells: Cells, *, strict: bool = True) -> bool:
    """Read the flags of a turn or a part. With `strict`, a weight other than 0 or 1 is an error."""
    if FLAGS.isdisjoint(cells.names):
        return True
    trained = True
    for name in sorted(FLAGS.intersection(cells.names)):
        value = cells.get(name)
        if (flag := as_flag(value, numbers=name != "label")) is not None:
            cells.read.add(name)
            trained &= flag == _TRAINS_WHEN[name]
        elif strict and name in WEIGHTS and isinstance(value, str) and value.strip():
            raise cells.error(
                f"the {name} is {value!r:.40}, but must be 1 or true to train it, or else 0 or false.\n"
                f"To train it whatever its {name} is, add this under data:\n  {ignoring(cells, name)}"
            )
    return trained


def ignoring(cells: Cells, *names: str) -> str:
    """Return the config line that ignores these fields as well as those that are ignored already."""
    return f"ignore_fields: {json.dumps(sorted({*cells.ignored, *names}), ensure_ascii=False)}"


def row_flag(cells: Cells, *, has_answer: bool) -> str | None:
    """Return the flag that marks the whole row as untrained, as in "label: false"."""
    if FLAGS.isdisjoint(cells.names):
        return None
    for name in sorted(FLAGS.intersection(cells.names) - cells.read):
        value = cells.get(name)
        # A number under these two names is a class or a score.
        flag = as_flag(value, numbers=name not in ("label", "loss"))
        if flag is None or (name == "label" and not (has_answer and _judges_the_answer(cells, value))):
            continue
        cells.read.add(name)
        if flag != _TRAINS_WHEN[name]:
            return f"{name}: {plain(value)}"
    return None


def _judges_the_answer(cells: Cells, label: object) -> bool:
    """Return False for a text label that the answer repeats, which is a class and not a rating."""
    return isinstance(label, bool) or plain(label) not in map(plain, cells.texts_read())


def with_row_masks(turns: list[Turn], cells: Cells) -> list[Turn]:
    """Apply the row's lists that have a flag for each turn, or for each answer. Any other list stays unread."""
    for name in cells.names:
        if name not in MASK_LISTS:
            continue
        if not isinstance(values := parsed(cells.get(name)), list):
            continue
        flags = [as_flag(value, numbers=name not in ("label", "labels")) for value in values]
        answers = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
        if None in flags or len(flags) not in (len(turns), len(answers)):
            continue
        by_turn = dict(enumerate(flags) if len(flags) == len(turns) else zip(answers, flags, strict=True))
        trains_when = _LISTS.get(name)
        if trains_when is None:
            trains_when = mask_meaning([(turns[index].role, flag) for index, flag in by_turn.items()])
        if trains_when is not None:
            cells.read.add(name)
            turns = [turn if by_turn.get(index) == trains_when else masked(turn) for index, turn in enumerate(turns)]
    return turns


def mask_meaning(flags: list[tuple[str, bool | None]]) -> bool | None:
    """Return the value of a bare `mask` that trains a turn, or None if the turns' roles do not show it.

    Tools disagree on whether true keeps a turn or hides it. The value that the user's turns have is the untrained one.
    """
    asked = {flag for role, flag in flags if role == "user"}
    answered = {flag for role, flag in flags if role == "assistant"}
    return next((value for value in (True, False) if asked == {not value} and value in answered), None)


def masked(turn: Turn) -> Turn:
    return turn._replace(train=False)
