"""Code that relies on private names of Lightning and DDP. Check this file when upgrading Lightning or torch."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from lightning.fabric.utilities.types import Steppable
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import DeviceStatsMonitor, EarlyStopping, WeightAveraging
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.plugins import Precision
from lightning.pytorch.plugins.environments import ClusterEnvironment, SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, Strategy
from torch.nn.parallel import DistributedDataParallel

from infctx.errors import UserError
from infctx.training.distributed.coordinator import Coordinator, catching, stop_signals
from infctx.training.hardware import COMPUTE_DTYPES


class EpochLoop(_TrainingEpochLoop):
    """Also validates after the run's last step, and before the first step of a run that was stopped in validation."""

    final_validation_step: int | None = None
    starts_with_validation = False

    @property
    def done(self) -> bool:
        return not self.starts_with_validation and super().done

    @property
    def validates_next(self) -> bool:
        return self._should_check_val_fx(cast(_DataFetcher, self.trainer.fit_loop._data_fetcher))

    def set_logged_step(self, step: int) -> None:
        """Set the number of the log's next row. Lightning's own count slips when a run resumes at a validation."""
        self._batches_that_stepped = step

    def advance(self, data_fetcher: _DataFetcher) -> None:
        if self.starts_with_validation:
            self.set_logged_step(self.global_step - 1)
        else:
            super().advance(data_fetcher)

    def on_advance_end(self, data_fetcher: _DataFetcher) -> None:
        super().on_advance_end(data_fetcher)
        self.starts_with_validation = False

    def _should_check_val_fx(self, data_fetcher: _DataFetcher) -> bool:
        if self.starts_with_validation:
            return True
        return super()._should_check_val_fx(data_fetcher) or self.global_step == self.final_validation_step


class _RunLoop(_FitLoop):
    epoch_loop: EpochLoop

    @property
    def done(self) -> bool:
        return not self.epoch_loop.starts_with_validation and super().done


class InfctxTrainer(Trainer):
    """Lightning's Trainer, with exact resuming and clean stops. `build_trainer` makes one from a config."""

    callbacks: list[Callback]
    fast_dev_run: bool | int

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.coordinator = Coordinator()
        self.around_loop: Callable[[], AbstractContextManager[object]] = nullcontext
        """Makes the context that the training loop runs in."""
        self.epoch_loop = EpochLoop(self, self.min_steps, self.max_steps)
        self.fit_loop = _RunLoop(self, self.min_epochs, self.max_epochs)
        self.fit_loop.epoch_loop = self.epoch_loop
        # Lightning builds DDP on a side stream, for CUDA graphs. Each backward pass then warns, and waits for it.
        if isinstance(self.strategy, DDPStrategy) and type(self.strategy)._setup_model is DDPStrategy._setup_model:
            self.strategy._setup_model = partial(_wrap_in_ddp, self.strategy)  # type: ignore[method-assign]

    @staticmethod
    def of(trainer: Trainer) -> "InfctxTrainer":
        """Narrow the type of a hook's argument."""
        assert isinstance(trainer, InfctxTrainer)
        return trainer

    @property
    def compute_dtype(self) -> torch.dtype:
        return COMPUTE_DTYPES[self.precision]

    @property
    def environment(self) -> ClusterEnvironment:
        return self._accelerator_connector.cluster_environment

    @property
    def validation_interval(self) -> int | float | None:
        """`val_check_interval` in steps or as a fraction of an epoch. Lightning leaves it unset if it is a time."""
        return getattr(self, "val_check_interval", None)

    def log_directory(self) -> str:
        """Return where the first logger writes, or else the root directory. Call it on all ranks."""
        return os.path.expanduser(self.log_dir or self.default_root_dir)

    @property
    def requeue_signal(self) -> int | None:
        """The signal with which SLURM announces the end of a job that may be requeued."""
        if isinstance(self.environment, SLURMEnvironment) and self.environment.auto_requeue:
            return self.environment.requeue_signal or signal.SIGUSR1
        return None

    def save_checkpoint(
        self, filepath: str | Path, weights_only: bool | None = None, storage_options: object = None
    ) -> None:
        if "://" in str(filepath):
            raise UserError(f"A checkpoint cannot go to {filepath!r}: it needs a local or mounted directory.")
        super().save_checkpoint(filepath, bool(weights_only), storage_options)

    def dump_checkpoint(self) -> dict[str, Any]:
        """Return what `save_checkpoint` would write, without its collectives."""
        return self._checkpoint_connector.dump_checkpoint(weights_only=False)

    def _run(
        self, model: LightningModule, ckpt_path: str | Path | None = None, weights_only: bool | None = None
    ) -> Any:
        try:
            self.coordinator.wait_for_ranks(getattr(self.strategy.launcher, "procs", []))
            return super()._run(model, ckpt_path, weights_only)
        except KeyboardInterrupt:  # Lightning's handler would ignore SIGINT from here on. `train` raises it again.
            sys.exit(128 + signal.SIGINT)

    def _run_stage(self) -> Any:
        """Replace Lightning's signal handlers, which end a run without saving, or hang unless every rank is told."""
        signals = {*stop_signals(), self.requeue_signal or signal.SIGTERM}
        with catching(list(signals), self.coordinator), self.around_loop():
            return super()._run_stage()

    def _teardown(self) -> None:
        """Hide the optimizers from Lightning, which would copy their state to a host that may have no room for it."""
        optimizers, self.strategy.optimizers = self.strategy.optimizers, []
        super()._teardown()
        self.strategy.optimizers = optimizers


def _wrap_in_ddp(strategy: DDPStrategy, model: torch.nn.Module) -> DistributedDataParallel:
    return DistributedDataParallel(model, device_ids=strategy.determine_ddp_device_ids(), **strategy._ddp_kwargs)


def exclude_buffers_from_ddp(module: LightningModule) -> None:
    """Keep DDP from broadcasting the buffers, which never change, at every step."""
    module._ddp_params_and_buffers_to_ignore = [name for name, _ in module.named_buffers()]  # type: ignore[assignment]


def unscale_before_step(optimizer: torch.optim.Optimizer) -> None:
    """Have Lightning unscale fp16 gradients. A fused optimizer would do so within its step, too late for clipping."""
    optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]


def timeout_of(strategy: Strategy) -> timedelta:
    """Return how long a strategy for several ranks lets a collective wait."""
    return strategy._timeout  # type: ignore[attr-defined]


def start_method_of(strategy: Strategy | str) -> str:
    """Return how a strategy starts its ranks. A name such as ddp_spawn says so itself."""
    return strategy if isinstance(strategy, str) else getattr(strategy, "_start_method", "popen")


def checkpoints_activations(strategy: FSDPStrategy) -> bool:
    return bool(strategy._activation_checkpointing_kwargs)


def run_closure(plugin: Precision, model: LightningModule, optimizer: Steppable, closure: Callable[[], object]) -> None:
    """Run an optimizer's closure and then the `on_before_optimizer_step` hooks."""
    plugin._wrap_closure(model, optimizer, closure)


def checks_at_epoch_end(stopper: EarlyStopping) -> bool:
    return bool(stopper._check_on_train_epoch_end)


def wants_cpu_stats(monitor: DeviceStatsMonitor) -> bool | None:
    return monitor._cpu_stats


def averaging_arguments(callback: WeightAveraging) -> tuple[torch.device | int | None, dict[str, Any]]:
    """Return the device of the average, and the other arguments for `AveragedModel`."""
    return callback._device, callback._kwargs


def checkpoint_arguments(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return a `ModelCheckpoint`'s attributes under the names of its arguments. It keeps some of them private."""
    return {name.removeprefix("_"): value for name, value in attributes.items()}


def wandb_arguments(logger: WandbLogger) -> dict[str, Any]:
    """Return a copy of the arguments that the logger will give to `wandb.init`."""
    return dict(logger._wandb_init)


def set_wandb_arguments(logger: WandbLogger, arguments: dict[str, Any]) -> None:
    logger._wandb_init, logger._name, logger._id = arguments, arguments["name"], arguments["id"]


def align_loops(checkpoint: dict[str, Any], steps_per_epoch: int, before_validation: bool = False) -> None:
    """Derive Lightning's epoch and batch counters from the step count, as the order of the rows is.

    The saved ones depend on the hook that saved them: a run that stopped in mid-epoch counts that epoch as done.
    """
    step = checkpoint["global_step"]
    epoch, position = divmod(step, steps_per_epoch)
    if before_validation and position == 0:  # That epoch is not over yet.
        epoch, position = epoch - 1, steps_per_epoch

    def counters(begun: int, finished: int) -> dict[str, int]:
        return {"ready": begun, "started": begun, "processed": finished, "completed": finished}

    def batches(total: int, current: int) -> dict[str, object]:
        is_last = current == steps_per_epoch
        return {"total": counters(total, total), "current": counters(current, current), "is_last_batch": is_last}

    checkpoint["loops"]["fit_loop"] |= {
        "epoch_progress": dict.fromkeys(("total", "current"), counters(epoch + (position > 0), epoch)),
        "epoch_loop.batch_progress": batches(step, position),
        "epoch_loop.val_loop.batch_progress": batches(0, 0),
    }
