"""Lightning's Trainer, with this trainer's batch settings and defaults."""

import logging
import math
import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ProgressBar, Timer
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.plugins import Precision, TorchCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import Strategy

from infctx.config.inherit import as_list
from infctx.errors import UserError
from infctx.training.callbacks.guards import StateGradientGuard
from infctx.training.callbacks.metrics import check_monitors
from infctx.training.callbacks.progress import LossLines, StepProgressBar
from infctx.training.callbacks.stock import adapt_callbacks
from infctx.training.checkpoint.callback import CheckpointCallback
from infctx.training.checkpoint.early_stop import StayStopped
from infctx.training.checkpoint.emergency import WayOut
from infctx.training.checkpoint.plugin import AtomicCheckpointIO
from infctx.training.checkpoint.save_steps import SaveSteps
from infctx.training.checkpoint.settings import SaveSettings
from infctx.training.distributed.coordinator import Alone, Team
from infctx.training.distributed.sharded import ShardedStrategy
from infctx.training.distributed.signals import catching, stop_signals
from infctx.training.distributed.strategies import choose_strategy, keep_ddp_on_default_stream
from infctx.training.hardware import COMPUTE_DTYPES, check_processes, choose_accelerator, choose_precision, device_type

log = logging.getLogger(__name__)

SAVE_SETTINGS = "save_settings"
"""The argument that holds the config's ModelCheckpoint entries. It is not in the signature, since it is no key."""


class _EpochLoop(_TrainingEpochLoop):
    trainer: Any
    starts_with_validation = False
    """Whether the run resumes from a step whose validation was cut short."""

    @property
    def done(self) -> bool:
        return not self.starts_with_validation and super().done

    @property
    def validates_next(self) -> bool:
        return self._should_check_val_fx(self.trainer.fit_loop._data_fetcher)

    def advance(self, data_fetcher: Any) -> None:
        if self.starts_with_validation:
            self._batches_that_stepped = self.global_step - 1  # It numbers the log's rows.
        else:
            super().advance(data_fetcher)

    def on_advance_end(self, data_fetcher: Any) -> None:
        super().on_advance_end(data_fetcher)
        self.starts_with_validation = False

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        """Also after the run's last step, wherever in an epoch or an interval that falls."""
        if self.starts_with_validation:
            return True
        trainer = self.trainer
        is_end = trainer.global_step == trainer.lightning_module.total_steps
        return super()._should_check_val_fx(data_fetcher) or (is_end and trainer.validates())


class _RunLoop(_FitLoop):
    epoch_loop: _EpochLoop

    @property
    def done(self) -> bool:
        return not self.epoch_loop.starts_with_validation and super().done


class InfctxTrainer(Trainer):
    """One Lightning batch is one optimizer step, so every setting that counts batches counts optimizer steps."""

    def __init__(
        self,
        *,
        strategy: str | Strategy = "auto",
        target_batch_size: int | None = -1,
        microbatch_size: int | None = 1,
        accumulate_grad_batches: int | None = 1,
        strict_batch_size: bool = False,
        val_batch_size: int | None = None,
        val_microbatch_size: int | None = None,
        checkpoint_tiers: list[tuple[int, int]] | None = None,
        checkpoint_ratio: float | None = None,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
        precision: int | str | None = "bf16",
        grad_accum_dtype: Literal["fp32", "16-bit"] = "fp32",
        max_nonfinite_steps: int = 3,
        join_timeout: int = 300,
        num_sanity_val_steps: int | None = None,
        log_every_n_steps: int | None = None,
        enable_model_summary: bool | None = None,
        use_distributed_sampler: bool = False,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            strategy: How devices share the work. With auto or ddp each holds the whole model, which communicates least.
                If that does not fit, try deepspeed_stage_1, deepspeed_stage_2, then deepspeed_stage_3 or fsdp: each
                shares out more and communicates more. deepspeed_stage_2_offload and deepspeed_stage_3_offload also use
                the host's memory, and so help on one GPU too. See docs/scaling.md.
            target_batch_size: Samples per optimizer step over all devices, rounded down to a multiple of their number
                (at least one each). More gives steadier and fewer updates, and needs no more memory. Start with 32 to
                fine-tune, and a few hundred to pre-train. -1 leaves it to accumulate_grad_batches.
            microbatch_size: How many segments of ctx_len tokens a device computes side by side. More keeps a GPU busier
                and needs more memory: start with 1, and double it while that fits. With target_batch_size set, the
                result stays the same.
            accumulate_grad_batches: Instead of target_batch_size, for configs from other trainers: a step has this x
                microbatch_size x devices samples, so the result then changes with the hardware. Setting both is an
                error.
            strict_batch_size: Stop with an error, instead of rounding, if the devices do not divide target_batch_size.
                Turn it on when runs on different machines must be comparable.
            val_batch_size: Samples per validation batch, which is what limit_val_batches counts. null is a training
                step's. Set it to validate on the same rows whatever the training batch is; it costs no memory.
            val_microbatch_size: microbatch_size for validation, which keeps nothing for a backward pass and so has
                memory to spare. null is the same as in training. Try twice that if validation takes long.
            checkpoint_tiers: Save every so many steps until that step, as in [[2, 10], [10, 100], [1000, 400000]]; the
                last tier goes on to the end. Use it to study how a model learns early on. Mind the disk: unless a
                ModelCheckpoint states a save_top_k, all are kept.
            checkpoint_ratio: Save after each such share of the run, so that 0.1 gives ten checkpoints however long it
                is. They are kept like those of checkpoint_tiers.
            gradient_clip_val: Scale a step's gradient down to this size (norm) when it is larger, so that one odd batch
                cannot wreck the model. Start with 1.0, and lower it if the loss has spikes. 0 does not clip. null is
                1.0 for RWKV-7, as in RWKV-LM, and 0 for the older generations.
            gradient_clip_algorithm: norm (the default) keeps the gradient's direction. value limits each entry on its
                own, and is not available under DeepSpeed. Rarely changed.
            precision: The number format of matmuls. Keep bf16; a GPU without it, such as a T4, gets 16, which is fp16
                with loss scaling. Both keep the trained weights, the state and the gradients in 32 bits. 32 is finer
                and needs more time and memory, and 64 is for checks. A CPU gets 32 in place of 16, and of bf16 if it
                lacks the instructions. Each such change gets a warning.
            grad_accum_dtype: Under DeepSpeed, what a step's gradient is added up in. 16-bit halves its memory, but long
                sums lose small terms. Try it only if a run just fails to fit.
            max_nonfinite_steps: A step whose loss or gradient is NaN or infinite is skipped, and so many in a row end
                the run. Before you raise it, try a lower rate: skipped steps teach nothing.
            join_timeout: Seconds that a run on several nodes waits for all of them to start, so that one which fails at
                once does not keep the others waiting. Building the data does not count. Raise it if nodes start slowly.
            num_sanity_val_steps: Validation batches to run before training; null is none. Try 2 to learn at once
                whether validation fits in memory.
            log_every_n_steps: Log the metrics of every so-manyth step; null is every step. Try 10 or 50 on a very long
                run, for smaller logs that may miss a spike.
            enable_model_summary: true prints Lightning's table of layers at the start. The plan has the parameter
                counts in any case.
            use_distributed_sampler: Has no effect: samples are always shared out to the devices exactly once.
        """
        self.target_batch_size = -1 if target_batch_size is None else target_batch_size
        self.microbatch_size = 1 if microbatch_size is None else microbatch_size
        self.accumulation = 1 if accumulate_grad_batches is None else accumulate_grad_batches
        self.clip_value = gradient_clip_val or 0.0
        self.sets_clip_value = gradient_clip_val is not None
        self.clip_algorithm = (gradient_clip_algorithm or "norm").lower()
        self.max_nonfinite_steps = max_nonfinite_steps
        self.join_timeout = join_timeout
        self.val_batch_size = val_batch_size
        self.val_microbatch_size = self.microbatch_size if val_microbatch_size is None else val_microbatch_size
        self.resumes = False
        self.team = Alone()
        save_steps = SaveSteps(checkpoint_tiers or [], checkpoint_ratio)
        entries: list[SaveSettings] = kwargs.pop(SAVE_SETTINGS, [])
        self.is_trial = bool(kwargs.get("fast_dev_run"))
        self.resume_directory: Path | None = None
        """Where this command looks for a checkpoint by itself."""
        self.way_out = WayOut(self)
        self._check_settings()
        if (accelerator := getattr(strategy, "accelerator", None)) is None:
            accelerator = kwargs["accelerator"] = choose_accelerator(kwargs.get("accelerator", "auto"))
        precision = choose_precision(precision, accelerator)
        strategy = choose_strategy(
            strategy,
            device_type(accelerator),
            precision=precision,
            clip_norm=self.clip_value,
            fp32_accumulation=grad_accum_dtype == "fp32",
        )
        is_zero = getattr(strategy, "strategy_name", "").startswith("deepspeed")
        if is_zero and (from_json := strategy.config["gradient_clipping"]):  # type: ignore[union-attr]
            self.clip_value, self.sets_clip_value = from_json, True
        if is_zero and self.clip_value and self.clip_algorithm == "value":
            raise UserError("DeepSpeed clips by norm only. Remove trainer.gradient_clip_algorithm, or use ddp or fsdp.")
        if grad_accum_dtype != "fp32" and not (is_zero and "16" in precision):
            log.warning("trainer.grad_accum_dtype has no effect: only DeepSpeed's 16-bit training has the choice.")

        for key in ("val_check_interval", "check_val_every_n_epoch"):
            if kwargs.get(key) == 0:
                raise UserError(f"trainer.{key} is 0. To turn validation off, set trainer.limit_val_batches to 0.")
        # Lightning expands ~ for some files and takes it literally for others.
        root = kwargs["default_root_dir"] = os.path.expanduser(kwargs.get("default_root_dir") or ".")
        if os.path.isfile(root):
            raise UserError(f"trainer.default_root_dir is {root!r}, which is a file. Name a folder.")

        barebones = kwargs.get("barebones", False)
        callbacks = adapt_callbacks(
            as_list(kwargs.get("callbacks")),
            is_sharded=isinstance(strategy, ShardedStrategy),
            has_logger=not barebones and kwargs.get("logger") not in (False, []),
            on_cpu=device_type(accelerator) == "cpu",
        )
        callbacks.append(StateGradientGuard())
        has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        if not barebones and kwargs.get("enable_progress_bar") is not False and not has_bar:
            callbacks.append(StepProgressBar())
        elif not barebones and not any(isinstance(callback, StepProgressBar) for callback in callbacks):
            callbacks.append(LossLines())
        stoppers = [callback for callback in callbacks if isinstance(callback, EarlyStopping)]
        if stoppers:
            callbacks.append(StayStopped(stoppers))
        self.checkpoint_keeper = CheckpointCallback(entries, save_steps, stoppers) if entries else None
        if self.checkpoint_keeper:
            callbacks.append(self.checkpoint_keeper)
        # Lightning would add a ModelCheckpoint to a run that has no checkpoint callback.
        kwargs["enable_checkpointing"] = any(isinstance(callback, Checkpoint) for callback in callbacks)
        if not barebones and kwargs.get("logger") in (None, True):
            kwargs["logger"] = CSVLogger(root)
        kwargs["callbacks"] = callbacks
        has_precision_plugin = any(isinstance(plugin, Precision) for plugin in as_list(kwargs.get("plugins")))

        # Accumulation and clipping happen inside the step: Lightning refuses both under manual optimization.
        super().__init__(
            strategy=strategy,
            precision=None if has_precision_plugin or is_zero else precision,
            num_sanity_val_steps=num_sanity_val_steps or 0,
            log_every_n_steps=1 if log_every_n_steps is None and not barebones else log_every_n_steps,
            enable_model_summary=bool(enable_model_summary),
            use_distributed_sampler=False,
            **kwargs,
        )
        keep_ddp_on_default_stream(self.strategy)
        epoch_loop = _EpochLoop(self, self.min_steps, self.max_steps)
        self.fit_loop = _RunLoop(self, self.min_epochs, self.max_epochs)
        self.fit_loop.epoch_loop = epoch_loop
        if type(self.strategy.checkpoint_io) is not TorchCheckpointIO:
            raise UserError(
                f"trainer.plugins has {type(self.strategy.checkpoint_io).__name__}, but infctx writes checkpoints "
                "itself, so that they are never left half written. Remove the plugin."
            )
        self.strategy.checkpoint_io = AtomicCheckpointIO()
        check_processes(self.environment, self.num_devices * self.num_nodes)
        if strict_batch_size and self.target_batch_size not in (-1, self.samples_per_step):
            raise UserError(
                f"trainer.target_batch_size is {self.target_batch_size}, which {self.world_size} devices cannot share "
                f"evenly (trainer.strict_batch_size). Set it to a multiple, such as {self.samples_per_step}."
            )
        if is_zero:
            self.strategy.check_setup()  # type: ignore[attr-defined]
        check_monitors([*self.callbacks, *(entry.stock for entry in entries)])  # type: ignore[attr-defined]

    def _check_settings(self) -> None:
        if self.target_batch_size < 1 and self.target_batch_size != -1:
            raise UserError(f"trainer.target_batch_size is {self.target_batch_size}; it must be at least 1, or -1.")
        for key, value in (
            ("microbatch_size", self.microbatch_size),
            ("accumulate_grad_batches", self.accumulation),
            ("val_batch_size", 1 if self.val_batch_size is None else self.val_batch_size),
            ("val_microbatch_size", self.val_microbatch_size),
            ("max_nonfinite_steps", self.max_nonfinite_steps),
            ("join_timeout", self.join_timeout),
        ):
            if value < 1:
                raise UserError(f"trainer.{key} is {value}; it must be at least 1.")
        if self.target_batch_size > 0 and self.accumulation > 1:
            raise UserError(
                f"trainer.target_batch_size ({self.target_batch_size}) and trainer.accumulate_grad_batches "
                f"({self.accumulation}) both set the batch size. Keep target_batch_size and remove the other."
            )
        if not self.clip_value >= 0:
            raise UserError(f"trainer.gradient_clip_val is {self.clip_value}; it must be 0 or more, or null.")
        if self.clip_algorithm not in ("norm", "value"):
            raise UserError(f"trainer.gradient_clip_algorithm is {self.clip_algorithm!r}; it must be norm or value.")

    @property
    def environment(self) -> Any:
        return self._accelerator_connector.cluster_environment

    def join_team(self) -> Alone:
        """A context for the whole run, data preparation included."""
        if self.world_size > 1:
            try:
                self.environment.validate_settings(self.num_devices, self.num_nodes)
            except ValueError as error:
                raise UserError(f"In the trainer settings: {error}") from error
            timeout = self.strategy._timeout  # type: ignore[attr-defined]
            self.team = Team(self.environment, timeout, self.num_devices, self.join_timeout)
        return self.team

    @property
    def requeue_signal(self) -> int | None:
        """The signal with which SLURM announces the end of a job that may be requeued."""
        if isinstance(self.environment, SLURMEnvironment) and self.environment.auto_requeue:
            return self.environment.requeue_signal or signal.SIGUSR1
        return None

    @property
    def is_out_of_time(self) -> bool:
        timers = [callback for callback in self.callbacks if isinstance(callback, Timer)]  # type: ignore[attr-defined]
        return any((left := timer.time_remaining()) is not None and left <= 0 for timer in timers)

    def _run(self, model: Any, ckpt_path: Any = None, weights_only: bool | None = None) -> Any:
        self.resumes = bool(ckpt_path)
        try:
            self.team.assemble(getattr(self.strategy.launcher, "procs", []))
            return super()._run(model, ckpt_path, weights_only)
        except KeyboardInterrupt:  # Before the first step. Lightning would exit with status 1.
            sys.exit(128 + signal.SIGINT)

    def _run_stage(self) -> Any:
        """Lightning's handlers would end a run without saving, or hang it unless every rank got the signal."""
        keeper = self.checkpoint_keeper if self.state.fn == "fit" else None
        signals = {*stop_signals(), self.requeue_signal or signal.SIGTERM}
        with catching(list(signals), self.team), self.way_out.guarding(keeper) if keeper else nullcontext():
            return super()._run_stage()

    def _teardown(self) -> None:
        """Hide the optimizers from Lightning, which would copy their state to a host that may have no room for it."""
        optimizers, self.strategy.optimizers = self.strategy.optimizers, []
        super()._teardown()
        self.strategy.optimizers = optimizers

    def save_checkpoint(self, filepath: Any, weights_only: bool | None = None, storage_options: Any = None) -> None:
        if "://" in str(filepath):
            raise UserError(f"A checkpoint cannot go to {filepath!r}: it needs a local or mounted folder.")
        super().save_checkpoint(filepath, bool(weights_only), storage_options)

    def dump_checkpoint(self) -> dict[str, Any]:
        """Return what `save_checkpoint` would write, without its collectives."""
        return self._checkpoint_connector.dump_checkpoint(weights_only=False)

    @property
    def compute_dtype(self) -> torch.dtype:
        return COMPUTE_DTYPES[self.precision]

    @property
    def samples_per_step(self) -> int:
        if self.target_batch_size > 0:
            return max(1, self.target_batch_size // self.world_size) * self.world_size
        return self.accumulation * self.microbatch_size * self.world_size

    def steps_per_epoch(self, rows: int) -> int:
        steps, limit = math.ceil(rows / self.samples_per_step), self.limit_train_batches
        limited = min(steps, limit) if isinstance(limit, int) else int(steps * limit)
        if limited < 1:
            raise UserError(f"trainer.limit_train_batches is {limit}, which leaves none of the {steps:,} steps.")
        return limited

    def check_run_length(self, rows: int) -> None:
        interval, steps = getattr(self, "val_check_interval", None), self.steps_per_epoch(rows)
        if isinstance(interval, int) and interval > steps and self.check_val_every_n_epoch and self.limit_val_batches:
            raise UserError(
                f"trainer.val_check_interval is {interval} optimizer steps, but an epoch has only {steps:,}. "
                "Lower it, or set trainer.check_val_every_n_epoch to null to count across epochs."
            )
        is_watched = any(s.strict and s.monitor.startswith("validation/") for s in self.early_stopping_callbacks)
        if is_watched and not self._can_validate:
            remedy = "Remove trainer.limit_val_batches" if not self.limit_val_batches else "Set data.test_split"
            raise UserError(
                f"EarlyStopping watches validation, but this run has none. {remedy}, or remove the callback."
            )
        total = self.total_steps(rows)
        if total is not None and isinstance(interval, int) and interval > total and self.limit_val_batches:
            log.warning(f"The run ends after {total:,} steps, before trainer.val_check_interval: it never validates.")
        if total is not None and max(self.min_steps or 0, (self.min_epochs or 0) * steps) > total:
            log.warning(f"The run ends after {total:,} steps: min_steps and min_epochs only hold off early stopping.")

    @property
    def _can_validate(self) -> bool:
        return bool(self.limit_val_batches and len(self.datamodule.data.test))  # type: ignore[attr-defined]

    def validates(self) -> bool:
        """Whether `fit` does at all. An interval longer than the run is a way to turn validation off."""
        datamodule = self.datamodule  # type: ignore[attr-defined]
        if not self._can_validate:
            return False
        rows, interval = datamodule.rows_per_epoch, getattr(self, "val_check_interval", None)
        if (total := self.total_steps(rows)) is None:
            return True
        epochs = math.ceil(total / self.steps_per_epoch(rows))
        return not (isinstance(interval, int) and interval > total) and (self.check_val_every_n_epoch or 1) <= epochs

    def total_steps(self, rows: int) -> int | None:
        """Where the run ends, unless the clock or a callback ends it first; None if nothing else would."""
        # Lightning's `estimated_stepping_batches` builds the loader too early for a resumed run.
        epochs = -1 if self.max_epochs is None else self.max_epochs
        limits = [limit for limit in (self.max_steps, epochs * self.steps_per_epoch(rows)) if limit >= 0]
        return min(limits, default=None)
