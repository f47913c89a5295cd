"""A checkpoint folder belongs to one run: these keep others' checkpoints in it from being replaced or mixed in."""

import contextlib
import logging
import secrets
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from infctx.errors import UserError
from infctx.training.checkpoint import storage
from infctx.training.checkpoint.resume import steps_saved_in

log = logging.getLogger(__name__)

BEING_REPLACED = "being-replaced"
_SET_ASIDE = "set-aside-after-step"
_LOCK_SECONDS = 5
_NETWORK_CACHE_SECONDS = 70  # NFS may take a minute to show another machine's file.


def is_resumed_in(folder: Path, resumed_from: str | Path | None) -> bool:
    if resumed_from is None:
        return False
    home = Path(resumed_from).expanduser().resolve().parent
    return folder.resolve() == (home.parent if home.name.startswith(_SET_ASIDE) else home)


def check_folder(folder: Path, is_resumed: bool, base_model: str, overwrites: bool) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"Cannot write checkpoints to {str(folder)!r}: {error.strerror}. "
            "Change trainer.callbacks.init_args.dirpath."
        ) from error
    if not any(folder.glob("*.ckpt")):
        for aside in list(folder.glob(f"{BEING_REPLACED}-*"))[:1]:
            with claimed(folder):  # If that is free, the run that was to replace them was killed.
                bring_back(aside)
    if is_resumed or not any(folder.glob("*.ckpt")):
        return
    if not overwrites:
        raise UserError(
            f"{str(folder)!r} holds the checkpoints of an earlier run.\n"
            "To go on with that run, add --auto-resume-ckpt-dir auto. For a new run, set another "
            "trainer.callbacks.init_args.dirpath, or add --overwrite-checkpoints to have them deleted."
        )
    base = Path(base_model).expanduser().resolve()
    if base == folder.resolve() or any(path.resolve() in (base, *base.parents) for path in folder.glob("*.ckpt")):
        raise UserError(
            f"--overwrite-checkpoints would delete {base_model!r}, which this run starts from. "
            "Export it to another folder first."
        )


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """The lock goes with the process, however that ends."""
    lock = FileLock(folder / ".lock", fallback_to_soft=False)
    try:
        lock.acquire(_LOCK_SECONDS)
    except Timeout as error:
        raise UserError(
            f"Another run is saving to {str(folder)!r} right now. Stop it, or set another "
            "trainer.callbacks.init_args.dirpath."
        ) from error
    except (OSError, NotImplementedError):  # Some network file systems have no locks.
        pass
    try:
        yield
    finally:
        lock.release()


def require_shared(folder: Path, strategy: Any) -> None:
    """On all ranks. Each writes its own shard, and shards on different disks make no checkpoint."""
    mark = folder / f".shared.ckpt.{secrets.token_hex(4)}.tmp"
    if strategy.is_global_zero:
        mark.touch()
    mark, deadline = strategy.broadcast(mark), time.monotonic() + _NETWORK_CACHE_SECONDS
    while not mark.exists():
        if time.monotonic() > deadline:
            raise UserError(
                f"Node {strategy.node_rank} does not see the first node's {str(mark.parent)!r}. DeepSpeed and FSDP "
                "need a trainer.callbacks.init_args.dirpath on a file system that all nodes share."
            )
        time.sleep(0.2)
    strategy.barrier()
    if strategy.is_global_zero:
        mark.unlink()


def set_aside(checkpoints: list[Path], reason: str) -> list[Path]:
    """Returns the subfolder that they have moved to, if there were any."""
    if not checkpoints:
        return []
    aside = Path(tempfile.mkdtemp(prefix=f"{reason}-", dir=checkpoints[0].parent))
    for path in checkpoints:
        path.rename(aside / path.name)
    return [aside]


def bring_back(aside: Path) -> None:
    for path in aside.glob("*.ckpt"):
        path.rename(aside.parent / path.name)
    with contextlib.suppress(OSError):
        aside.rmdir()


def catch_up(last: Path, resumed: Path, step: int, is_due: bool) -> None:
    """A run that was killed between saving a step and making it last.ckpt may have no later step to mend that."""
    saved = steps_saved_in(last.parent)[0].get(last)
    if (is_due and not last.exists()) or (saved is not None and saved < step):
        storage.duplicate(resumed, last)


def remove_set_aside(aside: Path) -> None:
    for path in aside.glob("*.ckpt"):
        storage.remove(path)
    with contextlib.suppress(OSError):  # Models that were exported into those checkpoints stay.
        aside.rmdir()


def set_later_steps_aside(folder: Path, step: int) -> None:
    """A run that goes back to an earlier step must neither replace the later ones nor be taken for them."""
    steps, _ = steps_saved_in(folder)
    later = [path for path in sorted(folder.glob("*.ckpt")) if steps.get(path, step + 1) > step]
    for aside in set_aside(later, f"{_SET_ASIDE}-{step}"):
        log.warning(f"The checkpoints after step {step:,} were moved to {aside}. Delete it if you do not need them.")
