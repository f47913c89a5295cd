"""Build Lightning's Trainer from a config, with our strategies, callbacks and checkpoint writer."""

import inspect
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import CheckpointIO, Precision, TorchCheckpointIO

from infctx.bptt.plan import Topology
from infctx.bptt.split import check_split
from infctx.config.inherit import as_list
from infctx.config.load import Config
from infctx.config.trainer import TrainerOptions
from infctx.errors import UserError
from infctx.files import discard, staging_path, writing
from infctx.training.callbacks.guards import StateGradientGuard, StepGuard
from infctx.training.callbacks.metrics import Metrics, check_monitors
from infctx.training.callbacks.progress import LossLines, StepProgressBar
from infctx.training.callbacks.stock import adapt_callbacks
from infctx.training.checkpoint import storage
from infctx.training.checkpoint.callback import CheckpointCallback
from infctx.training.checkpoint.early_stop import StayStopped
from infctx.training.checkpoint.series import SaveSettings, SaveSteps
from infctx.training.classes import TrainerClasses
from infctx.training.distributed.deepspeed import ZeroStrategy
from infctx.training.distributed.strategies import choose_strategy, traits_of
from infctx.training.hardware import Hardware, check_processes, choose_accelerator, choose_precision, device_type
from infctx.training.lightning_compat import InfctxTrainer
from infctx.weights.read import find_file, read_checkpoint
from infctx.weights.write import save_durably

log = logging.getLogger(__name__)

# These happen inside our step: Lightning refuses them under manual optimization.
_HANDLED_IN_THE_STEP = {"accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"}


def build_trainer(classes: TrainerClasses, callbacks: Sequence[Callback] = ()) -> InfctxTrainer:
    """Return the trainer for the config that `classes` has read. `callbacks` run after the config's."""
    config, options = classes.config, classes.config.trainer
    try:
        objects, saves = classes.instantiate(callbacks)
        try:
            trainer = InfctxTrainer(**_with_our_settings(config, objects, saves))
        except (ValueError, TypeError) as error:
            raise UserError(f"In the trainer settings: {error}") from error
    except RuntimeError as error:
        if (tasks := int(os.environ.get("SLURM_NTASKS", 1))) == 1 or "SLURM_NTASKS_PER_NODE" in os.environ:
            raise
        raise UserError(
            f"This SLURM job has --ntasks={tasks} but no --ntasks-per-node, so its ranks cannot be placed.\n"
            "Replace --ntasks with --nodes (trainer.num_nodes) and --ntasks-per-node (trainer.devices), and start "
            "infctx with srun. For more CPU cores, use --cpus-per-task."
        ) from error

    if type(trainer.strategy.checkpoint_io) is not TorchCheckpointIO:
        raise UserError(
            f"trainer.plugins has {type(trainer.strategy.checkpoint_io).__name__}, but infctx writes checkpoints "
            "itself, so that they are never left half written. Remove the plugin."
        )
    trainer.strategy.checkpoint_io = AtomicCheckpointIO()
    check_processes(trainer.environment, trainer.num_devices * trainer.num_nodes)
    check_split(options.sequence_parallel, config.model, trainer.world_size)
    if isinstance(trainer.strategy, ZeroStrategy):
        trainer.strategy.check_setup()
    check_monitors([*trainer.callbacks, *(settings.stock for settings in saves)], bool(config.model.preference_rows))
    return trainer


def hardware_of(trainer: InfctxTrainer) -> Hardware:
    strategy = trainer.strategy
    devices = tuple(getattr(strategy, "parallel_devices", None) or [strategy.root_device])
    topology = Topology(data_rank=trainer.global_rank, data_size=trainer.world_size)
    return Hardware(strategy.root_device, devices, trainer.precision, topology, traits_of(strategy))


def _with_our_settings(config: Config, given: dict[str, Any], saves: list[SaveSettings]) -> dict[str, Any]:
    """Return the Trainer's arguments. `given` holds the objects of the keys that name classes."""
    options, keys = config.trainer, inspect.signature(Trainer).parameters.keys() - _HANDLED_IN_THE_STEP
    arguments = {key: value for key, value in vars(options).items() if key in keys} | given
    if (accelerator := getattr(given["strategy"], "accelerator", None)) is None:
        accelerator = arguments["accelerator"] = choose_accelerator(given["accelerator"])
    precision, device = choose_precision(options.precision, accelerator), device_type(accelerator)
    strategy = choose_strategy(
        given["strategy"],
        device,
        precision=precision,
        clip_norm=options.gradient_clip_val or 0.0,
        fp32_accumulation=options.grad_accum_dtype == "fp32",
    )
    traits = traits_of(strategy)
    if traits.deepspeed_config.get("gradient_clipping") and options.clip_algorithm == "value":
        raise UserError("DeepSpeed clips by norm only. Remove trainer.gradient_clip_algorithm, or use ddp or fsdp.")
    if options.grad_accum_dtype != "fp32" and not (traits.zero_stage and "16" in precision):
        log.warning("trainer.grad_accum_dtype has no effect: only DeepSpeed's 16-bit training has the choice.")

    # Lightning expands ~ for some files and takes it literally for others.
    root = os.path.expanduser(options.default_root_dir or config.directory or ".")
    if os.path.isfile(root):
        raise UserError(f"trainer.default_root_dir is {root!r}, which is a file. Name a directory.")
    if not options.barebones and given["logger"] in (None, True):
        arguments["logger"] = CSVLogger(root)
    has_logger = not options.barebones and given["logger"] not in (False, [])
    theirs = adapt_callbacks(given["callbacks"], traits.is_sharded, has_logger, on_cpu=device == "cpu")
    callbacks = _with_our_callbacks(options, theirs, saves)
    has_precision_plugin = any(isinstance(plugin, Precision) for plugin in as_list(given["plugins"]))
    logs_every_step = options.log_every_n_steps is None and not options.barebones
    return arguments | {
        "strategy": strategy,
        "precision": None if has_precision_plugin or traits.zero_stage else precision,
        "default_root_dir": root,
        "callbacks": callbacks,
        # Lightning would add a ModelCheckpoint to a run that has no checkpoint callback.
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
        "num_sanity_val_steps": options.num_sanity_val_steps or 0,
        "log_every_n_steps": 1 if logs_every_step else options.log_every_n_steps,
        "enable_model_summary": bool(options.enable_model_summary),
        "use_distributed_sampler": False,
    }


def _with_our_callbacks(options: TrainerOptions, theirs: list[Callback], saves: list[SaveSettings]) -> list[Callback]:
    callbacks = [StepGuard(), Metrics(), *theirs, StateGradientGuard()]
    has_bar = any(isinstance(callback, ProgressBar) for callback in theirs)
    if not options.barebones and options.enable_progress_bar is not False and not has_bar:
        callbacks.append(StepProgressBar())
    elif not options.barebones and not any(isinstance(callback, StepProgressBar) for callback in theirs):
        callbacks.append(LossLines())
    if stoppers := [callback for callback in theirs if isinstance(callback, EarlyStopping)]:
        callbacks.append(StayStopped(stoppers))
    save_steps = SaveSteps(options.checkpoint_tiers or [], options.checkpoint_ratio)
    if saves:
        callbacks.append(CheckpointCallback(saves, save_steps, stoppers))
    return callbacks


class AtomicCheckpointIO(CheckpointIO):
    """Stages a file beside its target. Lightning's move from the temporary directory is not atomic across disks."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: object = None) -> None:
        staged = staging_path(path := Path(path))
        try:
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                save_durably(checkpoint, staged)
            storage.publish(staged, path)
        finally:
            discard(staged)

    def load_checkpoint(self, path: str | Path, *args: object, **kwargs: object) -> dict[str, Any]:
        """Read with our own loader. Lightning's runs any code that a file names."""
        return read_checkpoint(find_file(path))

    def remove_checkpoint(self, path: str | Path) -> None:
        storage.remove(Path(path))
