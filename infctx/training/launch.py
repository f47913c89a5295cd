"""`train` and `validate`: run a config from start to end. The commands and the Python API both call these."""

import logging
import math
import os
import secrets
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from infctx.bptt.objective import Objective
from infctx.config.load import Config
from infctx.config.run import SEEDS
from infctx.errors import RunStopped, UserError
from infctx.ops.devices import is_out_of_memory
from infctx.training.callbacks.loggers import ResolvedConfig, RunId, WandbRun, check_log_directories, start_loggers
from infctx.training.callbacks.metrics import require_finite_validation, require_some_update
from infctx.training.callbacks.samples import make_samples
from infctx.training.checkpoint.callback import CheckpointCallback
from infctx.training.checkpoint.emergency import EmergencySave
from infctx.training.datamodule import RWKVDataModule
from infctx.training.distributed.coordinator import DistributedCoordinator, requeue_slurm_job
from infctx.training.hardware import environment_variables
from infctx.training.lightning_compat import InfctxTrainer, timeout_of
from infctx.training.module import RWKVModule
from infctx.training.planning import build_run, set_up_run
from infctx.training.run import Run, RunRecord
from infctx.training.sizing import memory_advice
from infctx.training.summary import ShowPlan, describe_end, describe_stop
from infctx.training.trainer import TrainerClasses, build_trainer, hardware_of
from infctx.training.workload import Sizes

_SEED_VARIABLE = "PL_GLOBAL_SEED"
"""Tells the ranks that Lightning starts which seed the first one picked."""
_has_run_on_several_ranks = False


@dataclass(frozen=True)
class TrainResult:
    steps: int
    """The optimizer steps of the whole run, including those before it resumed."""
    train_loss: float | None
    """The last step's loss, or None if no step was left to train."""
    validation_loss: float | None
    """The last validation's loss, if there was one."""
    last_checkpoint: Path | None
    best_checkpoint: Path | None
    """None unless a `ModelCheckpoint` or `EarlyStopping` ranks by a metric. Only the main rank knows it."""
    log_dir: str | None
    """Where resolved-config.yaml and the first logger's files are."""
    is_main_rank: bool
    """With several devices, every rank returns from `train`. Export or print on this one only."""


@dataclass(frozen=True)
class ValidationResult:
    loss: float
    metrics: dict[str, float]
    log_dir: str | None
    is_main_rank: bool


def train(config: Config, callbacks: Sequence[Callback] = (), objective: Objective | None = None) -> TrainResult:
    """Train as `infctx fit` does. With several devices, Lightning runs the calling script again for each rank."""
    if not isinstance(objective, Objective | None):
        raise UserError(
            f"objective is {objective!r:.80}. Pass an instance of api.Objective, as in objective=MyObjective(). "
            "For DPO and its relatives, set model.objective."
        )
    if objective and config.model.preference_rows:
        raise UserError(f"model.objective is {config.model.objective}, and another objective was passed. Remove one.")
    threshold = config.model.token_loss_threshold
    objective = objective or Objective(threshold)
    if threshold not in (0, objective.loss_threshold):
        raise UserError(
            f"model.token_loss_threshold is {threshold}, but the objective decides that. "
            "Remove the key, and give the objective a loss_threshold."
        )
    trainer, record, log_dir = _launch(config, callbacks, objective, trains=True)
    checkpoints, loss = CheckpointCallback.of(trainer), trainer.callback_metrics.get("train/loss")
    return TrainResult(
        steps=trainer.global_step,
        train_loss=None if loss is None else float(loss),
        validation_loss=record.validation_loss,
        last_checkpoint=checkpoints.main.last_path if checkpoints and checkpoints.main.last_path.exists() else None,
        best_checkpoint=Path(checkpoints.best.best_model_path) if checkpoints and checkpoints.best else None,
        log_dir=log_dir,
        is_main_rank=trainer.is_global_zero,
    )


def validate(config: Config, callbacks: Sequence[Callback] = ()) -> ValidationResult:
    """Measure the loss on the config's validation rows, as `infctx validate` does."""
    trainer, record, log_dir = _launch(config, callbacks, Objective(), trains=False)
    assert record.validation_loss is not None
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
    return ValidationResult(record.validation_loss, metrics, log_dir, trainer.is_global_zero)


@contextmanager
def lightning_context(config: Config) -> Iterator[int]:
    """Apply the config's log level and seed to Lightning, and turn its errors into ours. Yield the seed."""
    seed = config.seed_everything
    if isinstance(seed, bool):
        seed = int(os.environ.get(_SEED_VARIABLE) or secrets.choice(SEEDS))
    with config.applied(), warnings.catch_warnings(), environment_variables(**{_SEED_VARIABLE: str(seed)}):
        _quiet_libraries(logging.getLevelNamesMapping()[config.log_level.upper()])
        seed_everything(seed, verbose=False)
        try:
            yield seed
        except MisconfigurationException as error:
            raise UserError(f"In the trainer settings: {error}") from error
        except SIGTERMException:  # It would end the process with status 0.
            raise RunStopped(signal.SIGTERM) from None
        except SystemExit as stop:
            if isinstance(stop.__context__, KeyboardInterrupt):  # Ctrl-C before the first step becomes SystemExit.
                raise KeyboardInterrupt from None
            raise


def _quiet_libraries(level: int) -> None:
    for name in ("pytorch", "fabric"):
        logging.getLogger(f"lightning.{name}").setLevel(max(level, logging.INFO))
    # The plan says what Lightning's start-up lines and tips would.
    start_up = logging.INFO if level <= logging.DEBUG else max(level, logging.WARNING)
    for name in ("pytorch.utilities.rank_zero", "fabric.utilities.rank_zero", "fabric.utilities.distributed"):
        logging.getLogger(f"lightning.{name}").setLevel(start_up)
    if level >= logging.ERROR:
        warnings.simplefilter("ignore")
    warnings.filterwarnings("ignore", "Total length of .* is zero")  # The plan says that there is no validation row.
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")  # DeepSpeed's calls.
    warnings.filterwarnings("ignore", "FSDP2-wrapped .* returned a view")  # Nothing changes a state in place.
    warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`")  # The config picks the callbacks.
    # Later versions of jsonargparse have renamed methods that the earliest supported one needs.
    warnings.filterwarnings("ignore", module="jsonargparse|infctx.training.trainer|lightning.pytorch.utilities._pytree")


def _launch(
    config: Config, callbacks: Sequence[Callback], objective: Objective, trains: bool
) -> tuple[InfctxTrainer, RunRecord, str | None]:
    """Build the run and let Lightning finish it. Return the trainer, the run's record and the log directory."""
    if not isinstance(callbacks, Sequence) or not all(isinstance(callback, Callback) for callback in callbacks):
        raise UserError(f"callbacks is {callbacks!r:.80}. Pass a list of Callback instances, as in [MyCallback()].")
    with lightning_context(config) as seed:
        classes = TrainerClasses(config)
        trainer = build_trainer(classes, callbacks)
        with _coordinating(config, trainer), _advising_on_memory(config, trainer):
            setup, checkpoints = set_up_run(config, trainer, seed, trains), CheckpointCallback.of(trainer)
            # Everything that can be wrong with the settings is found before the data is built.
            if trainer.is_global_zero and not trainer.fast_dev_run:
                config.make_directory()
                check_log_directories(trainer)
            if trains and trainer.is_global_zero and checkpoints:
                checkpoints.directories.check(setup)
            setup.start.model.backend_on(setup.hardware.device, setup.hardware.compute_dtype)

            run = build_run(setup, trainer)
            module, samples = RWKVModule(run, objective), make_samples(run)
            resolved = ResolvedConfig(replace(classes.resolved_config(), seed_everything=run.seed).as_dict())
            _start_logging(run, trainer, checkpoints)
            last = (None if trainer.fast_dev_run else resolved, ShowPlan() if config.verbose else None, samples)
            trainer.callbacks += filter(None, last)

            data, path = RWKVDataModule(run, module.record), str(run.resumed.path) if run.resumed else None
            if trains:
                trainer.epoch_loop.final_validation_step = run.total_steps if run.validates else None
                if run.validates_at_start:
                    trainer.num_sanity_val_steps = math.inf
                if checkpoints:
                    trainer.around_loop = EmergencySave(trainer, module, checkpoints).guarding
                trainer.fit(module, datamodule=data, ckpt_path=path)
                require_some_update(module.record, trainer.global_step if module.has_started_training else 0)
            else:
                trainer.validate(module, datamodule=data, ckpt_path=path, verbose=config.verbose)
            if trainer.is_global_zero:
                require_finite_validation(module.record, trainer.precision, has_trained=trains)
                if trains:
                    print(describe_end(module, trainer))
    return trainer, module.record, resolved.log_dir


@contextmanager
def _advising_on_memory(config: Config, trainer: InfctxTrainer) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        module = trainer.lightning_module
        sizes = module.sizes if isinstance(module, RWKVModule) else Sizes().within(config)
        cause = ". ".join(str(error).strip().partition("\n")[0].split(". ")[:3]).rstrip(".") or "on the host"
        raise UserError(f"Out of memory ({cause}).\n{memory_advice(config, hardware_of(trainer), sizes)}") from error


def _start_logging(run: Run, trainer: InfctxTrainer, checkpoints: CheckpointCallback | None) -> None:
    config, resumed = run.config, run.resumed if run.trains else None
    is_own = resumed and checkpoints and checkpoints.directories.contain(resumed.path)
    saved = resumed.log_ids if resumed and (is_own or not config.overwrite_checkpoints) else {}
    # Under another name the run is a branch, with its own curves.
    ids = {key: state for key, state in saved.items() if state["run_name"] == config.run_name}
    trainer.callbacks += [
        WandbRun(trainer, config.run_name, ids.get("WandbRun", {})),
        RunId(config.run_name, checkpoints.directory if checkpoints else None, ids.get("RunId", {})),
    ]
    start_loggers(trainer)


@contextmanager
def _coordinating(config: Config, trainer: InfctxTrainer) -> Iterator[None]:
    """Coordinate the ranks for the whole run, including data preparation. `RunStopped` is raised after shutdown."""
    if trainer.world_size > 1:
        _check_launch(trainer)
        timeout, join_timeout = timeout_of(trainer.strategy), config.trainer.join_timeout
        trainer.coordinator = DistributedCoordinator(trainer.environment, timeout, trainer.num_devices, join_timeout)
    stop = None
    with trainer.coordinator:
        try:
            yield
        except RunStopped as stopped:
            stop, checkpoints = stopped.signal, CheckpointCallback.of(trainer)
            if trainer.is_global_zero:
                print(describe_stop(trainer, stop), flush=True)
                # Without auto-resume, the same command would start again, or even delete what was just saved.
                if stop == trainer.requeue_signal and checkpoints and checkpoints.resume_directory:
                    requeue_slurm_job()
    if stop:
        raise RunStopped(stop)


def _check_launch(trainer: InfctxTrainer) -> None:
    """Refuse to start several ranks where running the program again for each of them cannot work."""
    global _has_run_on_several_ranks
    try:
        trainer.environment.validate_settings(trainer.num_devices, trainer.num_nodes)
    except ValueError as error:
        raise UserError(f"In the trainer settings: {error}") from error
    has_script = os.path.isfile(getattr(sys.modules["__main__"], "__file__", ""))
    if trainer.num_devices > 1 and not trainer.environment.creates_processes_externally and not has_script:
        raise UserError(
            f"A run on {trainer.num_devices} devices starts a process for each, which a notebook or an interactive "
            "session cannot do. Set trainer.devices to 1, or run it from a script or with `infctx fit`."
        )
    if _has_run_on_several_ranks:
        raise UserError("A process can take part in only one run on several devices. Start each from its own script.")
    _has_run_on_several_ranks = True
