"""List a directory's checkpoints by step without loading them, and find the one to resume from."""

import contextlib
import logging
import pickletools
import re
import struct
from itertools import islice
from pathlib import Path

from infctx.errors import UserError
from infctx.training.checkpoint import storage
from infctx.training.checkpoint.series import LAST_NAME
from infctx.weights.read import read_checkpoint
from infctx.weights.sharded import content_directory, is_sharded_checkpoint
from infctx.weights.tensor_files import DamagedFileError

log = logging.getLogger(__name__)


def list_checkpoints(directory: Path) -> tuple[dict[Path, int], dict[Path, UserError]]:
    """Return each checkpoint's step, and the errors of those that cannot be opened. CRCs are not checked."""
    steps, errors = {}, {}
    for path in sorted(directory.glob("*.ckpt")):
        try:
            steps[path] = _step_of(path)
        except UserError as error:
            errors[path] = error
    return steps, errors


def is_damaged(path: Path) -> bool:
    """Read the whole checkpoint to find out. Other errors, such as a newer format, do not count."""
    try:
        _step_of(path)
        read_checkpoint(path)
    except UserError as error:
        return isinstance(error, DamagedFileError)
    return False


def _step_of(path: Path) -> int:
    if path.is_dir() and not is_sharded_checkpoint(path):
        raise DamagedFileError(f"The checkpoint {str(path)!r} is incomplete: it has no file `latest`.")
    with contextlib.suppress(OSError, ValueError, IndexError, struct.error):
        if path.is_dir():  # Format 1 has no marker, but its usual names hold the step.
            names = [marker.name for marker in content_directory(path).glob(storage.STEP_MARKER.format("*"))]
            return int(re.findall(r"\bstep=(\d+)", " ".join([*names, path.name]))[0])
        # The step is near the start of the pickle, which is the zip's first entry and is not compressed.
        with path.open("rb") as file:
            start = file.read(1024)
        name_size, extra_size = struct.unpack_from("<HH", start, 26)
        opcodes = islice(pickletools.genops(start[30 + name_size + extra_size :]), 12)
        values = [value for opcode, value, _ in opcodes if opcode.name.startswith(("BINUNICODE", "BININT"))]
        return int(str(values[values.index("global_step") + 1]))
    return read_checkpoint(path, tensors=False)["global_step"]


def find_checkpoint(directory: Path, second_last: bool = False) -> tuple[Path | None, list[Path]]:
    """Return the intact checkpoint with the highest or second highest step, and the damaged ones that were skipped."""
    if directory.is_file():
        raise UserError(
            f"--auto-resume-ckpt-dir is {str(directory)!r}, a file. Name its directory, or use --ckpt_path."
        )
    steps, errors = list_checkpoints(directory)
    skipped_step = max(steps.values(), default=None) if second_last and not errors else None
    found = weights_only = None
    # Where a step has two names, the one that is not last.ckpt wins, as nothing will replace it.
    for path in sorted(steps, key=lambda path: (steps[path] == skipped_step, -steps[path], path.name == LAST_NAME)):
        try:
            if path.is_dir() or "optimizer_states" in read_checkpoint(path, tensors=False):
                step, found = read_checkpoint(path)["global_step"], path
                break
            weights_only = weights_only or path
        except UserError as error:
            errors[path] = error
    # Only damage may be skipped: skipping a newer format would lose its steps.
    if other := next((error for error in errors.values() if not isinstance(error, DamagedFileError)), None):
        raise UserError(f"{other}\nOr move it out of {str(directory)!r}, to resume from another checkpoint.") from other
    if found is None and errors:
        raise UserError(
            f"{next(iter(errors.values()))}\nNo checkpoint in {str(directory)!r} can be resumed. "
            "Restore one from a copy or, to start over, move them all out of that directory."
        )
    if found is None:
        return weights_only, []  # Opening it explains why it cannot be resumed.
    for damage in errors.values():
        log.warning(f"{damage}\nIt is skipped: the newest whole checkpoint is {found.name}, of step {step:,}.")
    return found, list(errors)
