"""List a directory's checkpoints by step without loading them, and find the one to resume from."""

import contextlib
import logging
import pickletools
import re
import struct
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from infctx.errors import UserError
from infctx.training.checkpoint.series import LAST_NAME
from infctx.weights.read import read_checkpoint
from infctx.weights.sharded import content_directory, is_sharded_checkpoint
from infctx.weights.tensor_files import DamagedFileError

log = logging.getLogger(__name__)

STEP_MARKER = "step={}"
"""The name of an empty file that records the step in a sharded checkpoint."""


@dataclass
class Listing:
    steps: dict[Path, int] = field(default_factory=dict)
    """Each checkpoint's step. The files have not been checked for damage."""
    errors: dict[Path, UserError] = field(default_factory=dict)


def list_checkpoints(directory: Path) -> Listing:
    listing = Listing()
    for path in sorted(directory.glob("*.ckpt")):
        try:
            listing.steps[path] = _step_of(path)
        except UserError as error:
            listing.errors[path] = error
    return listing


def damage_of(path: Path) -> DamagedFileError | None:
    """Read the checkpoint and return its damage, if any. Other errors, such as a newer format, do not count."""
    try:
        _require_pointer(path)
        read_checkpoint(path)
    except UserError as error:
        return error if isinstance(error, DamagedFileError) else None
    return None


def _require_pointer(path: Path) -> None:
    if path.is_dir() and not is_sharded_checkpoint(path):
        raise DamagedFileError(f"The checkpoint {str(path)!r} is incomplete: it has no file `latest`.")


def _step_of(path: Path) -> int:
    _require_pointer(path)
    with contextlib.suppress(OSError, ValueError, IndexError, struct.error):
        return _step_in_marker(path) if path.is_dir() else _step_in_pickle(path)
    return read_checkpoint(path, tensors=False)["global_step"]


def _step_in_marker(path: Path) -> int:
    """Read the step from the marker file. Format 1 has none, but its usual names hold the step."""
    names = [marker.name for marker in content_directory(path).glob(STEP_MARKER.format("*"))]
    return int(re.findall(r"\bstep=(\d+)", " ".join([*names, path.name]))[0])


def _step_in_pickle(path: Path) -> int:
    """Read the step from the start of the pickle, which is the zip's first entry and is not compressed."""
    with path.open("rb") as file:
        start = file.read(1024)
    name_size, extra_size = struct.unpack_from("<HH", start, 26)
    opcodes = islice(pickletools.genops(start[30 + name_size + extra_size :]), 12)
    values = [value for opcode, value, _ in opcodes if opcode.name.startswith(("BINUNICODE", "BININT"))]
    return int(str(values[values.index("global_step") + 1]))


def find_checkpoint(directory: Path, second_last: bool = False) -> tuple[Path | None, list[Path]]:
    """Return the intact checkpoint with the highest or second highest step, and the damaged ones that were skipped."""
    if directory.is_file():
        raise UserError(
            f"--auto-resume-ckpt-dir is {str(directory)!r}, a file. Name its directory, or use --ckpt_path."
        )
    listing = list_checkpoints(directory)
    steps, damaged = listing.steps, {path: _require_damage(error, directory) for path, error in listing.errors.items()}
    skipped_step = max(steps.values(), default=None) if second_last and not damaged else None
    # Where a step has two names, the one that is not last.ckpt wins, as nothing will replace it.
    order = sorted(steps, key=lambda path: (steps[path] == skipped_step, -steps[path], path.name == LAST_NAME))
    weights_only = None
    for path in order:
        try:
            if "optimizer_states" not in read_checkpoint(path, tensors=False) and not path.is_dir():
                weights_only = weights_only or path
                continue
            step = read_checkpoint(path)["global_step"]
        except UserError as error:
            damaged[path] = _require_damage(error, directory)
            continue
        for damage in damaged.values():
            log.warning(f"{damage}\nIt is skipped: the newest whole checkpoint is {path.name}, of step {step:,}.")
        return path, list(damaged)
    if damaged:
        raise UserError(
            f"{next(iter(damaged.values()))}\nNo checkpoint in {str(directory)!r} can be resumed. "
            "Restore one from a copy or, to start over, move them all out of that directory."
        )
    return weights_only, []  # Opening a weights-only checkpoint raises an error that explains the problem.


def _require_damage(error: UserError, directory: Path) -> DamagedFileError:
    """Return the error if it is damage, and otherwise raise it: skipping a newer format would lose its steps."""
    if not isinstance(error, DamagedFileError):
        raise UserError(f"{error}\nOr move it out of {str(directory)!r}, to resume from another checkpoint.") from error
    return error
