"""Build a `Run` from a config. Every check comes before Lightning starts, so a refused run has saved nothing."""

import logging
import math
import os
from dataclasses import replace
from pathlib import Path

from lightning.pytorch.callbacks import Timer

from infctx.config.load import Config
from infctx.config.model import ModelOptions
from infctx.data.prepare import prepare_data
from infctx.data.sampler import TokenBatches
from infctx.data.store.prepared import PreparedData
from infctx.data.streaming import StreamedData
from infctx.errors import UserError
from infctx.model.spec import ModelSpec
from infctx.training.callbacks.averaging import WeightAverage
from infctx.training.checkpoint import resume
from infctx.training.checkpoint.callback import CheckpointCallback
from infctx.training.checkpoint.directory import find_checkpoint
from infctx.training.hardware import Hardware
from infctx.training.lightning_compat import InfctxTrainer
from infctx.training.optimizer import Defaults
from infctx.training.preference import check_preference_run
from infctx.training.run import Batch, Run, RunSetup
from infctx.training.schedule import Schedules, check_learning_rate
from infctx.training.starting_model import StartingModel
from infctx.training.trainer import hardware_of
from infctx.weights.data_tokenizer import DataTokenizer
from infctx.weights.metadata import ModelMetadata
from infctx.weights.read import find_file

log = logging.getLogger(__name__)

_DEFAULT_MAX_EPOCHS = 1000
"""Lightning's default for a run without any limit."""


def set_up_run(
    config: Config,
    trainer: InfctxTrainer,
    seed: int,
    trains: bool,
    hardware: Hardware | None = None,
    spec: ModelSpec | None = None,
) -> RunSetup:
    """Open the model and the checkpoint, and check all that needs no data.

    To plan a run, `hardware` may stand in for the trainer's, and `spec` for the model's file and any checkpoint.
    """
    options, hardware = config.model, hardware or hardware_of(trainer)
    start = StartingModel(options, hardware.strategy, spec)
    if hardware.device.type != "cuda" and options.substep_cuda_cache_clear:
        log.warning("model.substep_cuda_cache_clear has no effect without a GPU.")
    if not options.bptt_learning and (options.bptt_learning_range > 0 or options.bptt_truncated_learning):
        log.warning("With model.bptt_learning false, bptt_learning_range and bptt_truncated_learning have no effect.")
    if trains:
        check_learning_rate(options)
        if config.data.streaming and trainer.max_steps < 1:
            raise UserError("data.streaming needs trainer.max_steps, since a stream's length is unknown. Set it.")

    path = None if spec else _choose_checkpoint(config, trainer)
    resumed = resume.open_checkpoint(path, start, trains) if path else None
    files = (str(path) if path else None, options.load_adapter, options.load_state, options.load_model)
    vocab_size = start.model.spec.vocab_size
    data_tokenizer = DataTokenizer(ModelMetadata(vocab_size) if spec else ModelMetadata.read(vocab_size, *files))
    continued = resumed.record if resumed and trains else None
    return RunSetup(
        config=config,
        trains=trains,
        seed=continued.seed if continued else seed,
        hardware=hardware,
        batch=Batch.of(config.trainer, hardware.topology, continued),
        start=start,
        resumed=resumed,
        data_options=data_tokenizer.suit(config.data),
        data_tokenizer=data_tokenizer,
        average=next((callback for callback in trainer.callbacks if isinstance(callback, WeightAverage)), None),
        compiles=trains and _compiles(options, hardware),
    )


def build_run(setup: RunSetup, trainer: InfctxTrainer) -> Run:
    """Load the data, building it if needed, and work out the run's length and schedules."""
    run = _load_data(setup)
    check_preference_run(run)
    if resumed := run.resumed:
        resume.check_same_reference(run, resumed)
    can_validate = bool(trainer.limit_val_batches and len(run.data.test))
    if not run.trains:
        if len(run.data.test) == 0:
            raise UserError("The dataset has no validation rows. Set data.test_split or data.validation_data_dir.")
        if not can_validate:
            raise UserError("trainer.limit_val_batches is 0, so there is nothing to validate on. Remove it.")
        return run

    batch, available = run.batch, trainer.max_steps
    if run.train_rows:
        available = len(run.token_batches or range(0, run.train_rows, batch.samples_per_step))
    steps_per_epoch, total_steps = _run_length(trainer, available)
    if resumed:
        resume.check_same_samples(run, resumed, total_steps)
    validates = _check_validation(trainer, steps_per_epoch, total_steps, can_validate)
    if checkpoints := CheckpointCallback.of(trainer):
        checkpoints.save_steps.includes(1, total_steps)  # Refuses a checkpoint_ratio in a run without an end.
    if run.average:
        run.average.warn_if_slow(total_steps)

    schedules = Schedules.of(run.config.model, steps_per_epoch, total_steps, run.longest_row)
    defaults = Defaults.of(run.spec.arch, run.start.optimizer_class)
    if resumed:  # The run continues from the checkpoint's learning rate, with the defaults that it began with.
        defaults = Defaults(**resumed.record.defaults or {})
        if resumed.record.schedules:
            schedules = schedules.resumed(resumed.record.schedules, resumed.step, resumed.path.parent)
        elif resumed.learning_rate is not None:
            schedules = schedules.resumed_at_lr(resumed.learning_rate, resumed.step)
    return replace(
        run,
        available_steps=available,
        steps_per_epoch=steps_per_epoch,
        total_steps=total_steps,
        validates=validates,
        schedules=schedules,
        defaults=defaults,
    )


def _compiles(options: ModelOptions, hardware: Hardware) -> bool:
    is_wanted = options.torch_compile
    if is_wanted is None:
        is_wanted = os.environ.get("RWKV_TORCH_COMPILE", "0").lower() in ("1", "true")
    if is_wanted and hardware.strategy.zero_stage == 3:
        log.warning("torch.compile is left off: it cannot follow how DeepSpeed's stage 3 gathers weights.")
        return False
    return is_wanted


def _choose_checkpoint(config: Config, trainer: InfctxTrainer) -> Path | None:
    """Return the checkpoint to start from. One that auto-resume finds is later than `ckpt_path`, and so wins."""
    checkpoints, setting = CheckpointCallback.of(trainer), str(config.auto_resume_ckpt_dir or False)

    def own_directory(needed_by: str) -> Path:
        if checkpoints is None or checkpoints.directory is None:
            raise UserError(
                f"{needed_by} needs a checkpoint directory. Set run_name, or trainer.callbacks.init_args.dirpath."
            )
        return Path(checkpoints.directory)

    if setting.lower() != "false" and not trainer.fast_dev_run:  # A resumed fast_dev_run would have no steps left.
        is_own = setting.lower() in ("auto", "true")
        directory = own_directory("--auto-resume-ckpt-dir auto") if is_own else Path(setting).expanduser()
        path, damaged = find_checkpoint(directory, second_last=config.auto_resume_ckpt_mode == "2nd-last")
        if checkpoints:
            checkpoints.resume_directory, checkpoints.directories.skipped_as_damaged = directory, damaged
        if path:
            return path
        log.info(f"There is no checkpoint in {directory} yet.")
    if not config.ckpt_path:
        return None
    return find_file(own_directory("ckpt_path: last") if config.ckpt_path == "last" else config.ckpt_path)


def _load_data(setup: RunSetup) -> Run:
    options = setup.data_options
    data: PreparedData | StreamedData
    if options.streaming:
        data = StreamedData(options, setup.spec.vocab_size, setup.resumed_data)
    else:
        data = prepare_data(options, setup.spec.vocab_size, resumed=setup.resumed_data)
        setup.data_tokenizer.check(data, options)
    shuffles = options.dataloader_shuffle_training and not data.is_sorted and not setup.config.trainer.overfit_batches
    by_tokens = None
    if (tokens := setup.batch.tokens_per_step) and isinstance(data, PreparedData):
        by_tokens = TokenBatches(data.train.lengths, tokens, shuffles)
    return Run(**vars(setup), data=data, shuffles=shuffles, token_batches=by_tokens)


def _run_length(trainer: InfctxTrainer, available: int) -> tuple[int, int | None]:
    """Return the steps of an epoch and of the run. Lightning's own estimate builds a resumed run's loader too early."""
    limit = trainer.limit_train_batches
    steps = min(available, limit) if isinstance(limit, int) else int(available * limit)
    if steps < 1:
        raise UserError(f"trainer.limit_train_batches is {limit}, which leaves none of the {available:,} steps.")
    if (epochs := trainer.max_epochs) is None:
        has_limit = trainer.max_steps != -1 or any(isinstance(callback, Timer) for callback in trainer.callbacks)
        epochs = -1 if has_limit else _DEFAULT_MAX_EPOCHS
    total = min((limit for limit in (trainer.max_steps, epochs * steps) if limit >= 0), default=None)
    if total is not None and max(trainer.min_steps or 0, (trainer.min_epochs or 0) * steps) > total:
        log.warning(f"The run ends after {total:,} steps: min_steps and min_epochs only hold off early stopping.")
    return steps, total


def _check_validation(trainer: InfctxTrainer, steps_per_epoch: int, total: int | None, can_validate: bool) -> bool:
    """Return whether the run validates. An interval that is longer than the run is a way to turn that off."""
    interval = trainer.validation_interval
    interval_steps = interval if isinstance(interval, int) and trainer.limit_val_batches else 0
    if interval_steps > steps_per_epoch and trainer.check_val_every_n_epoch:
        raise UserError(
            f"trainer.val_check_interval is {interval} optimizer steps, but an epoch has only {steps_per_epoch:,}. "
            "Lower it, or set trainer.check_val_every_n_epoch to null to count across epochs."
        )
    is_watched = any(one.strict and one.monitor.startswith("validation/") for one in trainer.early_stopping_callbacks)
    if is_watched and not can_validate:
        remedy = "Set data.test_split" if trainer.limit_val_batches else "Remove trainer.limit_val_batches"
        raise UserError(f"EarlyStopping watches validation, but this run has none. {remedy}, or remove the callback.")
    if total is None:
        return can_validate
    if interval_steps > total:
        log.warning(f"The run ends after {total:,} steps, before trainer.val_check_interval: it never validates.")
        return False
    return can_validate and (trainer.check_val_every_n_epoch or 1) <= math.ceil(total / steps_per_epoch)
