"""Save a run's last completed step when a signal or an error ends it.

After a signal, all ranks stop at the same point and save normally. After an error, some ranks may be blocked in a
collective that will never finish. So each rank has a thread that saves without collectives, and these threads
synchronize through the coordinator's store. They also save a run that got a signal but is stuck, as in a network read.
"""

import contextlib
import logging
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from infctx.errors import RunStopped, first_line
from infctx.files import discard, writing
from infctx.network import Unreachable
from infctx.training.checkpoint import storage
from infctx.training.checkpoint.callback import CheckpointCallback
from infctx.training.distributed.sharded import ShardedStrategy
from infctx.training.lightning_compat import InfctxTrainer
from infctx.training.module import RWKVModule

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_STUCK_SECONDS = 10  # Schedulers send SIGKILL about 30 seconds after SIGTERM.
_JOIN_SECONDS = 5
_UPDATE_SECONDS = 60
_SAVE_SECONDS = 30 * 60
_STEP, _PRESENT, _WRITTEN, _DONE = (f"rescue/{name}" for name in ("step", "present", "written", "over"))


class EmergencySave:
    def __init__(self, trainer: InfctxTrainer, module: RWKVModule, checkpoints: CheckpointCallback) -> None:
        self._trainer, self._checkpoints = trainer, checkpoints
        self._record, self._weights = module.record, module.weights_lock
        self._sharded = trainer.strategy if isinstance(trainer.strategy, ShardedStrategy) else None
        self._failed_mid_update = self._has_failed = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="rescue", daemon=True)

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Run the training loop within this context."""
        checkpoints, coordinator = self._checkpoints, self._trainer.coordinator
        self._thread.start()
        # A killed rank's shard is lost, so only an unsharded run can be saved then.
        coordinator.before_exit = lambda: self._finish(saves=self._sharded is None)
        try:
            yield
        except RunStopped:
            self._finish()
            checkpoints.save_stopped(self._trainer)
            raise
        except BaseException as error:
            self._failed_mid_update = self._weights.is_changing
            traceback.clear_frames(error.__traceback__)  # They hold the activations, and memory may be short.
            self._finish(saves=not checkpoints.is_saving)
            if coordinator.stop_signal and isinstance(error, Unreachable):  # The signal interrupted the retries.
                if self._trainer.world_size == 1:
                    raise RunStopped(coordinator.stop_signal) from error
                coordinator.abort(128 + coordinator.stop_signal, "Stopped while waiting for the network.\n")
            raise
        finally:
            coordinator.before_exit = None
            self._wake.set()
        self._finish()

    def _finish(self, saves: bool = False) -> None:
        self._has_failed |= saves
        self._wake.set()
        self._thread.join(_SAVE_SECONDS)

    def _watch(self) -> None:
        """Save once this rank fails or is stuck, or another rank posts a step to save."""
        coordinator, stuck = self._trainer.coordinator, 0.0
        with contextlib.suppress(dist.DistError):  # Rank 0 is gone, and the store with it.
            while coordinator.peek(_STEP) is None and stuck < _STUCK_SECONDS:
                if self._wake.wait(_POLL_SECONDS):
                    if not self._has_failed:
                        return
                    break
                stuck = stuck + _POLL_SECONDS if coordinator.stop_signal and not self._checkpoints.is_saving else 0
            coordinator.post(_STEP, self._trainer.global_step)
            self._rescue(coordinator.peek(_STEP) or 0)

    def _rescue(self, step: int) -> None:
        trainer, coordinator = self._trainer, self._trainer.coordinator
        writers = trainer.world_size if self._sharded else 1
        writes = trainer.global_rank < writers
        coordinator.count(_PRESENT, int(writes))
        if not self._wait(lambda: coordinator.count(_PRESENT) == writers, _JOIN_SECONDS):
            return
        has_written = False
        if writes:
            try:
                has_written = self._save_if_consistent(step)
            except Exception as error:  # The error that ends the run matters more than this one.
                log.error(f"Step {step:,} could not be saved: {first_line(error)}")
            if trainer.is_global_zero or not has_written:
                coordinator.post(_DONE, 1)
        self._wait(lambda: False, _SAVE_SECONDS)  # Exiting now would end the ranks that are still writing.

    def _save_if_consistent(self, step: int) -> bool:
        trainer, checkpoints, lock = self._trainer, self._checkpoints, self._weights.lock

        def is_between_updates() -> bool:
            return trainer.global_step >= step and lock.acquire(blocking=False)

        # A rank may be a moment behind the one that failed, or in the middle of its update.
        if not self._wait(lambda: self._failed_mid_update or is_between_updates(), _UPDATE_SECONDS):
            return False
        if self._failed_mid_update:
            log.warning("The error came in the middle of an update, so this step cannot be saved.")
            return False
        try:
            is_ahead, step = trainer.global_step != step, trainer.global_step
            if (self._sharded and is_ahead) or checkpoints.saved_step is None or step == self._record.skipped_steps:
                return False
            paths = checkpoints.paths_after_failure(step, has_diverged=self._record.nonfinite_in_a_row > 0)
            if (is_new := step != checkpoints.saved_step) and not self._write(paths[0]):
                return False
            if trainer.is_global_zero:
                if is_new:
                    for path in paths[1:]:
                        storage.duplicate(paths[0], path)
                    checkpoints.directories.record_saved(paths)
                name = f", as {paths[-1]}" if is_new else ""
                log.warning(f"The run is saved up to step {step:,}{name}. {checkpoints.how_to_resume(trainer)}")
            return True
        finally:
            lock.release()

    def _write(self, path: Path) -> bool:
        trainer, coordinator = self._trainer, self._trainer.coordinator
        with self._weights.reading(trainer.strategy.root_device), torch.no_grad():
            checkpoint = trainer.dump_checkpoint()
            if self._sharded is None:
                trainer.strategy.checkpoint_io.save_checkpoint(checkpoint, path)
                return True
            staged = path.with_name(".rescue.ckpt.shards.tmp")
            with writing(path):
                self._sharded.write_own_shard(checkpoint, staged)
        coordinator.count(_WRITTEN, 1)
        if trainer.is_global_zero:
            if not self._wait(lambda: coordinator.count(_WRITTEN) == trainer.world_size, _SAVE_SECONDS):
                discard(staged)
                return False
            storage.publish(staged, path)
        return True

    def _wait(self, condition: Callable[[], bool], seconds: float) -> bool:
        """Return False if the time runs out, or the save has ended, before the condition holds."""
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline or self._trainer.coordinator.peek(_DONE):
                return False
            time.sleep(_POLL_SECONDS / 10)
        return True
