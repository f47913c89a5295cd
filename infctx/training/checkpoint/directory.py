"""A run's checkpoint directories: list and lock them, and move damaged or conflicting checkpoints aside."""

import contextlib
import logging
import os
import pickletools
import re
import secrets
import struct
import tempfile
import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from filelock import FileLock, Timeout
from lightning.pytorch.strategies import Strategy

from infctx.errors import UserError
from infctx.files import require_writable, writing
from infctx.training.checkpoint import storage
from infctx.training.checkpoint.series import DIRPATH_KEY, LAST_NAME, Series
from infctx.training.run import RunSetup
from infctx.weights.read import read_checkpoint
from infctx.weights.sharded import content_directory, is_sharded_checkpoint
from infctx.weights.tensor_files import DamagedFileError

log = logging.getLogger(__name__)

BEING_REPLACED = "being-replaced"
_LATER_STEPS = "set-aside-after-step"
_VERIFIED_PER_SAVE = 2
_LOCK_SECONDS = 5
_NETWORK_CACHE_SECONDS = 70  # NFS may take a minute to show another machine's file.

_FileIdentity = frozenset[tuple[int, int, int]]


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


class RunDirectories:
    """The directories that a run saves to. Only rank 0 changes them."""

    def __init__(self, series: list[Series]) -> None:
        self._series = series
        self.skipped_as_damaged: list[Path] = []
        self.has_saved = False
        self._locks = contextlib.ExitStack()
        self._replaced: list[Path] = []
        """The subdirectories with an earlier run's checkpoints, which go once this run has saved one of its own."""
        self._verified: set[_FileIdentity] = set()
        """The checkpoints that this run has written or read in full."""

    @property
    def paths(self) -> list[Path]:
        return list(dict.fromkeys(series.dirpath for series in self._series if series.dirpath))

    def contain(self, checkpoint: str | Path | None) -> bool:
        """Return whether the checkpoint is in these directories, so that a run that resumes from it owns them."""
        if checkpoint is None:
            return False
        path = Path(checkpoint).expanduser()
        homes = {path.parent.resolve(), path.resolve().parent}
        return any((home.parent if home.name.startswith(_LATER_STEPS) else home) in self.paths for home in homes)

    def check(self, run: RunSetup) -> None:
        """Refuse a directory that cannot be written to, or whose checkpoints this run must not delete."""
        for directory in self.paths:
            require_writable(directory, "checkpoints", f"Change {DIRPATH_KEY}.")
            if not any(directory.glob("*.ckpt")) and (archived := next(directory.glob(f"{BEING_REPLACED}-*"), None)):
                with claimed(directory):  # If the lock is free, the run that archived them was killed before it saved.
                    _unarchive(archived)
            if (run.resumed and self.contain(run.resumed.path)) or not any(directory.glob("*.ckpt")):
                continue
            if not run.config.overwrite_checkpoints:
                raise UserError(
                    f"{str(directory)!r} holds the checkpoints of an earlier run.\n"
                    "To resume that run, add --auto-resume-ckpt-dir auto. For a new run, set another "
                    "run_name (or dirpath, if the config has one), or add --overwrite-checkpoints to have them deleted."
                )
            for start in filter(None, (run.config.model.load_model, run.config.model.load_state)):
                base = Path(start).expanduser().resolve()
                if base == directory or any(base.is_relative_to(path.resolve()) for path in directory.glob("*.ckpt")):
                    raise UserError(
                        f"--overwrite-checkpoints would delete {start!r}, which this run starts from. "
                        "Export it to another directory first."
                    )

    def claim(self) -> None:
        """Create and lock the directories, and remove the temporary files that a killed run has left."""
        for directory in self.paths:
            with writing(directory):
                directory.mkdir(parents=True, exist_ok=True)
            self._locks.enter_context(claimed(directory))
            storage.remove_leftovers(directory)

    def release(self) -> None:
        while self._replaced:
            _unarchive(self._replaced.pop())
        self._locks.close()

    def require_shared(self, strategy: Strategy) -> None:
        """Check that every node sees the directories, since each rank writes its own shard. Call it on all ranks."""
        for directory in self.paths:
            marker = directory / f".shared.ckpt.{secrets.token_hex(4)}.tmp"
            if strategy.is_global_zero:
                marker.touch()
            marker, deadline = strategy.broadcast(marker), time.monotonic() + _NETWORK_CACHE_SECONDS
            while not marker.exists():
                if time.monotonic() > deadline:
                    node = getattr(strategy, "node_rank", 0)
                    raise UserError(
                        f"Node {node} does not see the first node's {str(marker.parent)!r}. "
                        f"DeepSpeed and FSDP need a {DIRPATH_KEY} on a file system that all nodes share."
                    )
                time.sleep(0.2)
            strategy.barrier()
            if strategy.is_global_zero:
                marker.unlink()

    def repair(self, last: Path, resumed: Path, step: int, needs_last: bool) -> None:
        """On resuming, archive the damaged checkpoints, and update a last.ckpt that a killed run left stale."""
        self._verified.add(_file_identity(resumed))
        (steps, errors), had_last = list_checkpoints(last.parent), os.path.lexists(last)
        suspects = [path for path, error in errors.items() if isinstance(error, DamagedFileError)]
        suspects += [path for path in self.skipped_as_damaged if path.parent.resolve() in self.paths]
        if steps.get(last, step + 1) <= step:
            suspects.append(last)
        self._archive_damaged(path.parent.resolve() / path.name for path in suspects)
        is_missing = (needs_last or had_last) and not os.path.lexists(last)
        if is_missing or steps.get(last, step) < step:
            storage.duplicate(resumed, last)
        for series in self._series:
            series.forget_missing()

    def archive_conflicting(self, run: RunSetup) -> None:
        """Archive the checkpoints that this run overwrites, or that are later than the step it resumes from."""
        resumed_from, step = run.resumed.path if run.resumed else None, run.first_step
        for directory in self.paths:
            if run.config.overwrite_checkpoints and not self.contain(resumed_from):
                if checkpoints := list(directory.glob("*.ckpt")):
                    self._replaced.append(archive(checkpoints, BEING_REPLACED))
            elif resumed_from:
                steps, errors = list_checkpoints(directory)
                later = [path for path, saved in steps.items() if saved > step] + list(errors)
                if later := [path for path in later if path.resolve() != resumed_from.resolve()]:
                    archived = archive(later, f"{_LATER_STEPS}-{step}")
                    log.warning(
                        f"The checkpoints after step {step:,} were moved to {archived}. "
                        "Delete it if you do not need them."
                    )
        for series in self._series:
            series.forget_missing()

    def record_saved(self, paths: Iterable[Path]) -> None:
        """Mark these checkpoints as verified, and delete the earlier run's that they replace."""
        self.has_saved = True
        self._verified.update(map(_file_identity, paths))
        while self._replaced:
            archived = self._replaced.pop()
            for path in archived.glob("*.ckpt"):
                storage.remove(path)
            with contextlib.suppress(OSError):  # Models that were exported into those checkpoints stay.
                archived.rmdir()

    def drop_damaged(self, series: Series) -> None:
        """Verify the checkpoint to be deleted next and the best unverified ones. Verifying all could take minutes."""
        series.forget_missing()
        paths = [series.directory / name for name in series.ranking]
        unverified = [path for path in paths if _file_identity(path) not in self._verified]
        self._archive_damaged([*unverified[:_VERIFIED_PER_SAVE], *paths[series.save_top_k - 1 :]])
        series.forget_missing()

    def _archive_damaged(self, suspects: Iterable[Path]) -> None:
        for path in sorted(set(suspects)):
            if _file_identity(path) not in self._verified and is_damaged(path):
                archived = archive([path], "damaged")
                log.warning(f"The checkpoint {path.name} is damaged. It was moved to {archived}, and no longer counts.")
            else:
                self._verified.add(_file_identity(path))


def _file_identity(path: Path) -> _FileIdentity:
    """Identify a checkpoint's files by inode, size and time, so that hard links of one checkpoint are equal."""
    files = [file.stat() for file in (path, *path.glob("*/*.pt")) if file.is_file()]
    return frozenset((file.st_ino, file.st_size, file.st_mtime_ns) for file in files)


def claimed(directory: Path) -> contextlib.AbstractContextManager[object]:
    """Lock the directory for this run. The system releases the lock however the process ends."""
    try:
        return FileLock(directory / ".lock", fallback_to_soft=False).acquire(_LOCK_SECONDS)
    except Timeout as error:
        raise UserError(
            f"Another run is saving to {str(directory)!r} right now. Stop it, or set another {DIRPATH_KEY}."
        ) from error
    except (OSError, NotImplementedError):  # Some network file systems have no locks.
        return contextlib.nullcontext()


def archive(checkpoints: list[Path], reason: str) -> Path:
    """Move checkpoints into a new subdirectory, and return it."""
    archived = Path(tempfile.mkdtemp(prefix=f"{reason}-", dir=checkpoints[0].parent))
    for path in checkpoints:
        path.rename(archived / path.name)
    return archived


def _unarchive(archived: Path) -> None:
    for path in archived.glob("*.ckpt"):
        path.rename(archived.parent / path.name)
    with contextlib.suppress(OSError):
        archived.rmdir()
