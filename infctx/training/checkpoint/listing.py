"""Which step each checkpoint in a directory holds, found without loading hundreds of them."""

import contextlib
import pickletools
import re
import struct
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from infctx.errors import UserError
from infctx.weights.integrity import DamagedFileError
from infctx.weights.read import read_checkpoint
from infctx.weights.sharded import content_folder, is_checkpoint_folder

STEP_MARKER = "step={}"
"""An empty file beside the shards of a checkpoint directory."""


@dataclass
class Listing:
    steps: dict[Path, int] = field(default_factory=dict)
    """These have not been checked for damage."""
    faults: dict[Path, UserError] = field(default_factory=dict)


def list_checkpoints(directory: Path) -> Listing:
    listing = Listing()
    for path in sorted(directory.glob("*.ckpt")):
        try:
            listing.steps[path] = _step_of(path)
        except UserError as fault:
            listing.faults[path] = fault
    return listing


def damage_of(path: Path) -> DamagedFileError | None:
    """Read the whole checkpoint. One that is unreadable for another reason does not count as damaged."""
    try:
        _require_pointer(path)
        read_checkpoint(path)
    except UserError as fault:
        return fault if isinstance(fault, DamagedFileError) else None
    return None


def _require_pointer(path: Path) -> None:
    if path.is_dir() and not is_checkpoint_folder(path):
        raise DamagedFileError(f"The checkpoint {str(path)!r} is incomplete: it has no file `latest`.")


def _step_of(path: Path) -> int:
    _require_pointer(path)
    with contextlib.suppress(OSError, ValueError, IndexError, struct.error):
        return _marked_step(path) if path.is_dir() else _leading_step(path)
    return read_checkpoint(path, tensors=False)["global_step"]


def _marked_step(path: Path) -> int:
    """Format 1 has no marker, but its usual names hold the step."""
    names = [marker.name for marker in content_folder(path).glob(STEP_MARKER.format("*"))]
    return int(re.findall(r"\bstep=(\d+)", " ".join([*names, path.name]))[0])


def _leading_step(path: Path) -> int:
    """The pickle is the zip's first entry, uncompressed, and Lightning's dictionary starts with epoch and step."""
    with path.open("rb") as file:
        start = file.read(1024)
    name_size, extra_size = struct.unpack_from("<HH", start, 26)
    opcodes = islice(pickletools.genops(start[30 + name_size + extra_size :]), 12)
    values = [value for opcode, value, _ in opcodes if opcode.name.startswith(("BINUNICODE", "BININT"))]
    return int(str(values[values.index("global_step") + 1]))
