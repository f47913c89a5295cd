"""Whatever ends a run, save its last whole step.

Ranks that were told to stop do so together, and save as at any other step. After an error they may be anywhere, some
waiting in a collective that will never finish. So each rank has a thread that saves without collectives, and these
threads agree through the team's store. They also save a run that was told to stop but is stuck, as in a network read.
"""

import contextlib
import logging
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
import torch.distributed as dist

from infctx.errors import first_line
from infctx.network import Unreachable
from infctx.training.checkpoint import storage
from infctx.training.checkpoint.callback import CheckpointCallback
from infctx.training.distributed.sharded import ShardedStrategy
from infctx.training.distributed.signals import RunStopped
from infctx.training.ending import describe_resuming
from infctx.weights.write import writing

if TYPE_CHECKING:
    from infctx.training.module import RWKVModule
    from infctx.training.trainer import InfctxTrainer

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_STUCK_SECONDS = 10  # Schedulers send SIGKILL about 30 seconds after SIGTERM.
_ANSWER_SECONDS = 5
_UPDATE_SECONDS = 60
_SAVE_SECONDS = 30 * 60
_STEP, _PRESENT, _WRITTEN, _OVER = (f"rescue/{name}" for name in ("step", "present", "written", "over"))


class WayOut:
    def __init__(self, trainer: "InfctxTrainer") -> None:
        self._trainer = trainer
        self._weights = threading.Lock()
        """Held while the weights change, and while the thread saves them."""
        self._is_changing = self._is_torn = self._has_failed = False
        self._changed: torch.cuda.Event | None = None
        self._wake = threading.Event()

    def begin_change(self) -> None:
        """From here to `end_change`, an error leaves weights that must not be saved."""
        if not self._is_changing:
            self._weights.acquire()
            self._is_changing = True

    def end_change(self) -> None:
        if (device := self._trainer.strategy.root_device).type == "cuda":
            self._changed = torch.cuda.current_stream(device).record_event()
        if self._is_changing:
            self._is_changing = False
            self._weights.release()

    @contextlib.contextmanager
    def changing_weights(self) -> Iterator[None]:
        self.begin_change()
        yield
        self.end_change()

    @contextlib.contextmanager
    def guarding(self, keeper: CheckpointCallback) -> Iterator[None]:
        """A context for the training loop."""
        self._keeper, team = keeper, self._trainer.team
        self._thread = threading.Thread(target=self._watch, name="rescue", daemon=True)
        self._thread.start()
        # If a rank was killed, its shard is gone. But under ddp, rank 0 has everything.
        team.before_exit = lambda: self._finish(rescues=self._sharded is None)
        try:
            yield
        except RunStopped:
            self._finish()
            keeper.save_stopped(self._trainer)
            raise
        except BaseException as error:
            self._is_torn = self._is_changing
            traceback.clear_frames(error.__traceback__)  # They hold the activations, and memory may be short.
            self._finish(rescues=not keeper.is_saving)
            if team.stop_signal and isinstance(error, Unreachable):  # The signal has cut its retries short.
                if self._trainer.world_size == 1:
                    raise RunStopped(team.stop_signal) from error
                team.abort(128 + team.stop_signal, "Stopped while waiting for the network.\n")
            raise
        finally:
            team.before_exit = None
            self._wake.set()
        self._finish()

    @property
    def _sharded(self) -> ShardedStrategy | None:
        return strategy if isinstance(strategy := self._trainer.strategy, ShardedStrategy) else None

    def _finish(self, rescues: bool = False) -> None:
        self._has_failed |= rescues
        self._wake.set()
        self._thread.join(_SAVE_SECONDS)

    def _watch(self) -> None:
        team, stuck = self._trainer.team, 0.0
        with contextlib.suppress(dist.DistError):  # Rank 0 is gone, and the store with it.
            while team.peek(_STEP) is None and stuck < _STUCK_SECONDS:
                if self._wake.wait(_POLL_SECONDS):
                    if not self._has_failed:
                        return
                    break
                stuck = stuck + _POLL_SECONDS if team.stop_signal and not self._keeper.is_saving else 0
            team.post(_STEP, self._trainer.global_step)
            self._rescue(team.peek(_STEP) or 0)

    def _rescue(self, step: int) -> None:
        trainer, team = self._trainer, self._trainer.team
        writers = trainer.world_size if self._sharded else 1
        writes = trainer.global_rank < writers
        team.count(_PRESENT, int(writes))
        if not self._wait(lambda: team.count(_PRESENT) == writers, _ANSWER_SECONDS):
            return
        has_written = False
        if writes:
            try:
                has_written = self._save_if_whole(step)
            except Exception as error:  # The error that ends the run matters more than this one.
                log.error(f"Step {step:,} could not be saved: {first_line(error)}")
            if trainer.is_global_zero or not has_written:
                team.post(_OVER, 1)
        self._wait(lambda: False, _SAVE_SECONDS)  # A rank that left now would end the others.

    def _save_if_whole(self, step: int) -> bool:
        trainer = self._trainer
        # A rank may be a moment behind the one that failed, or in the middle of its update.
        if not self._wait(
            lambda: self._is_torn or (trainer.global_step >= step and self._weights.acquire(blocking=False)),
            _UPDATE_SECONDS,
        ):
            return False
        if self._is_torn:
            log.warning("The error came in the middle of an update, so this step cannot be saved.")
            return False
        try:
            record = cast("RWKVModule", trainer.lightning_module).record
            if (self._sharded and trainer.global_step != step) or self._keeper.saved_step is None:
                return False
            if (step := trainer.global_step) == record.skipped_steps:
                return False
            paths = self._keeper.paths_after_failure(step, has_diverged=record.nonfinite_in_a_row > 0)
            is_new = step != self._keeper.saved_step
            if is_new and not self._write(paths):
                return False
            if trainer.is_global_zero:
                self._report(step, paths if is_new else [])
            return True
        finally:
            self._weights.release()

    def _write(self, paths: list[Path]) -> bool:
        trainer, team = self._trainer, self._trainer.team
        with self._own_cuda_stream(), torch.no_grad():
            checkpoint = trainer.dump_checkpoint()
            if self._sharded is None:
                trainer.strategy.checkpoint_io.save_checkpoint(checkpoint, paths[0])
                return True
            staged = paths[0].with_name(".rescue.ckpt.shards.tmp")
            with writing(paths[0]):
                self._sharded.write_own_shard(checkpoint, staged)
        team.count(_WRITTEN, 1)
        if not trainer.is_global_zero:
            return True
        if not self._wait(lambda: team.count(_WRITTEN) == trainer.world_size, _SAVE_SECONDS):
            storage.discard(staged)
            return False
        storage.publish(staged, paths[0])
        return True

    def _report(self, step: int, paths: list[Path]) -> None:
        for path in paths[1:]:
            storage.duplicate(paths[0], path)
        if paths:
            self._keeper.directories.note_saved(paths)
        name = f", as {paths[-1]}" if paths else ""
        log.warning(f"The run is saved up to step {step:,}{name}. {describe_resuming(self._trainer)}")

    def _wait(self, condition: Callable[[], bool], seconds: float) -> bool:
        """Return False if the time runs out, or the rescue is over, before the condition holds."""
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline or self._trainer.team.peek(_OVER):
                return False
            time.sleep(_POLL_SECONDS / 10)
        return True

    @contextlib.contextmanager
    def _own_cuda_stream(self) -> Iterator[None]:
        """The main thread's stream may be waiting for a collective, and a copy to the host would queue behind it."""
        if self._changed is None:
            yield
            return
        device = self._trainer.strategy.root_device
        with torch.cuda.device(device), torch.cuda.stream(stream := torch.cuda.Stream(device)):
            stream.wait_event(self._changed)
            yield
