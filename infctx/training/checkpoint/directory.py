"""Lock a run's checkpoint directories, and move damaged or conflicting checkpoints to archive subdirectories."""

import contextlib
import logging
import os
import secrets
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout
from lightning.pytorch.strategies import Strategy

from infctx.errors import UserError
from infctx.training.checkpoint import storage
from infctx.training.checkpoint.listing import damage_of, list_checkpoints
from infctx.training.checkpoint.series import Series
from infctx.weights.tensor_files import DamagedFileError

log = logging.getLogger(__name__)

BEING_REPLACED = "being-replaced"
_LATER_STEPS = "set-aside-after-step"
_DAMAGED = "damaged"
_LOCK_SECONDS = 5
_NETWORK_CACHE_SECONDS = 70  # NFS may take a minute to show another machine's file.

_FileIdentity = frozenset[tuple[int, int, int]]


class RunDirectories:
    """The directories that a run saves to. Only rank 0 changes them."""

    def __init__(self, series: list[Series]) -> None:
        self._series = series
        self.overwrites = False
        """Whether this run replaces the checkpoints that it finds, once it has saved one of its own."""
        self.skipped_as_damaged: list[Path] = []
        """The damaged checkpoints that auto-resume has skipped."""
        self.has_saved = False
        self._locks = contextlib.ExitStack()
        self._replaced: list[Path] = []
        self._verified: set[_FileIdentity] = set()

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

    def check(self, resumed_from: str | Path | None, base_model: str) -> None:
        for directory in self.paths:
            _check_directory(directory, self.contain(resumed_from), base_model, self.overwrites)

    def claim(self) -> None:
        for directory in self.paths:
            self._locks.enter_context(claimed(directory))
            storage.remove_leftovers(directory)

    def release(self) -> None:
        while self._replaced:
            _unarchive(self._replaced.pop())
        self._locks.close()

    def require_shared(self, strategy: Strategy) -> None:
        """Check that every node sees the directories, since each rank writes its own shard. Call it on all ranks."""
        for directory in self.paths:
            _require_shared(directory, strategy)

    def repair(self, last: Path, resumed: Path, step: int, needs_last: bool) -> None:
        """On resuming, archive the damaged checkpoints, and update a last.ckpt that a killed run left stale."""
        self._verified.add(_file_identity(resumed))
        listing, had_last = list_checkpoints(last.parent), os.path.lexists(last)
        suspects = [path for path, error in listing.errors.items() if isinstance(error, DamagedFileError)]
        suspects += [path for path in self.skipped_as_damaged if path.parent.resolve() in self.paths]
        if listing.steps.get(last, step + 1) <= step:
            suspects.append(last)
        self.archive_damaged({path.parent.resolve() / path.name for path in suspects})
        is_missing = (needs_last or had_last) and not os.path.lexists(last)
        if is_missing or listing.steps.get(last, step) < step:
            storage.duplicate(resumed, last)
        for series in self._series:
            series.forget_missing()

    def archive_conflicting(self, resumed_from: str | Path | None, step: int) -> None:
        """Archive the checkpoints that this run overwrites, or that are later than the step it resumes from."""
        for directory in self.paths:
            if self.overwrites and not self.contain(resumed_from):
                if checkpoints := list(directory.glob("*.ckpt")):
                    self._replaced.append(set_aside(checkpoints, BEING_REPLACED))
            elif resumed_from:
                listing = list_checkpoints(directory)
                later = [path for path, saved in listing.steps.items() if saved > step] + list(listing.errors)
                if later := [path for path in later if path.resolve() != Path(resumed_from).resolve()]:
                    aside = set_aside(later, f"{_LATER_STEPS}-{step}")
                    log.warning(
                        f"The checkpoints after step {step:,} were moved to {aside}. Delete it if you do not need them."
                    )
        for series in self._series:
            series.forget_missing()

    def record_saved(self, paths: Iterable[Path]) -> None:
        """Mark these checkpoints as verified, and delete the earlier run's that they replace."""
        self.has_saved = True
        self._verified.update(map(_file_identity, paths))
        while self._replaced:
            aside = self._replaced.pop()
            for path in aside.glob("*.ckpt"):
                storage.remove(path)
            with contextlib.suppress(OSError):  # Models that were exported into those checkpoints stay.
                aside.rmdir()

    def is_verified(self, path: Path) -> bool:
        """Whether this run has written or verified the checkpoint, and it has not changed since."""
        return _file_identity(path) in self._verified

    def archive_damaged(self, suspects: Iterable[Path]) -> None:
        for path in sorted(suspects):
            if self.is_verified(path):
                continue
            if damage_of(path):
                aside = set_aside([path], _DAMAGED)
                log.warning(f"The checkpoint {path.name} is damaged. It was moved to {aside}, and no longer counts.")
            else:
                self._verified.add(_file_identity(path))


def _file_identity(path: Path) -> _FileIdentity:
    """Identify a checkpoint's files by inode, size and time, so that hard links of one checkpoint are equal."""
    files = [file.stat() for file in (path, *path.glob("*/*.pt")) if file.is_file()]
    return frozenset((file.st_ino, file.st_size, file.st_mtime_ns) for file in files)


def _check_directory(directory: Path, is_resumed: bool, base_model: str, overwrites: bool) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise UserError(
            f"Cannot write checkpoints to {str(directory)!r}: {error.strerror}. "
            "Change trainer.callbacks.init_args.dirpath."
        ) from error
    if not any(directory.glob("*.ckpt")):
        for aside in list(directory.glob(f"{BEING_REPLACED}-*"))[:1]:
            with claimed(directory):  # If the lock is free, the run that archived them was killed before it saved.
                _unarchive(aside)
    if is_resumed or not any(directory.glob("*.ckpt")):
        return
    if not overwrites:
        raise UserError(
            f"{str(directory)!r} holds the checkpoints of an earlier run.\n"
            "To resume that run, add --auto-resume-ckpt-dir auto. For a new run, set another "
            "run_name (or dirpath, if the config has one), or add --overwrite-checkpoints to have them deleted."
        )
    base = Path(base_model).expanduser().resolve()
    if base == directory or any(path.resolve() in (base, *base.parents) for path in directory.glob("*.ckpt")):
        raise UserError(
            f"--overwrite-checkpoints would delete {base_model!r}, which this run starts from. "
            "Export it to another directory first."
        )


@contextlib.contextmanager
def claimed(directory: Path) -> Iterator[None]:
    """Lock the directory for this run. The system releases the lock however the process ends."""
    lock = FileLock(directory / ".lock", fallback_to_soft=False)
    try:
        lock.acquire(_LOCK_SECONDS)
    except Timeout as error:
        raise UserError(
            f"Another run is saving to {str(directory)!r} right now. Stop it, or set another "
            "trainer.callbacks.init_args.dirpath."
        ) from error
    except (OSError, NotImplementedError):  # Some network file systems have no locks.
        pass
    try:
        yield
    finally:
        lock.release()


def _require_shared(directory: Path, strategy: Strategy) -> None:
    """Create a file on rank 0, and wait until every rank sees it."""
    marker = directory / f".shared.ckpt.{secrets.token_hex(4)}.tmp"
    if strategy.is_global_zero:
        marker.touch()
    marker, deadline = strategy.broadcast(marker), time.monotonic() + _NETWORK_CACHE_SECONDS
    while not marker.exists():
        if time.monotonic() > deadline:
            raise UserError(
                f"Node {getattr(strategy, 'node_rank', 0)} does not see the first node's {str(marker.parent)!r}. "
                "DeepSpeed and FSDP need a trainer.callbacks.init_args.dirpath on a file system that all nodes share."
            )
        time.sleep(0.2)
    strategy.barrier()
    if strategy.is_global_zero:
        marker.unlink()


def set_aside(checkpoints: list[Path], reason: str) -> Path:
    """Move checkpoints into a new subdirectory, and return it."""
    aside = Path(tempfile.mkdtemp(prefix=f"{reason}-", dir=checkpoints[0].parent))
    for path in checkpoints:
        path.rename(aside / path.name)
    return aside


def _unarchive(aside: Path) -> None:
    for path in aside.glob("*.ckpt"):
        path.rename(aside.parent / path.name)
    with contextlib.suppress(OSError):
        aside.rmdir()
