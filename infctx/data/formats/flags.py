"""Flags by which data marks a row, a turn or a part of a turn as not to be trained."""

from infctx.data.formats.cells import Cells, plain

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
