"""Build Lightning's Trainer from a config, with our strategies and callbacks. Only this file uses jsonargparse.

`ModelCheckpoint` entries are not instantiated. They become the settings of our own checkpoint callback.
"""

import inspect
import logging
import os
import pkgutil
import re
from collections.abc import Sequence
from dataclasses import fields, replace
from enum import Enum
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser, Namespace
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint, ProgressBar
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from lightning.pytorch.plugins import Precision, TorchCheckpointIO
from lightning.pytorch.strategies import DeepSpeedStrategy

from infctx.bptt.plan import Topology
from infctx.bptt.split import check_split
from infctx.config.inherit import as_list, class_name
from infctx.config.load import Config
from infctx.config.trainer import CLASS_KEYS, TrainerOptions
from infctx.config.yaml_text import copy_containers
from infctx.errors import UserError, did_you_mean, first_line
from infctx.training.callbacks.metrics import Metrics, StateGradientGuard, StepGuard, check_monitors
from infctx.training.callbacks.progress import LossLines, StepProgressBar
from infctx.training.callbacks.stock import StayStopped, adapt_callbacks
from infctx.training.checkpoint import storage
from infctx.training.checkpoint.callback import CheckpointCallback
from infctx.training.checkpoint.series import SaveSettings, SaveSteps
from infctx.training.distributed.deepspeed import ZeroStrategy, require_deepspeed
from infctx.training.distributed.deepspeed_config import check_json
from infctx.training.distributed.strategies import choose_strategy, traits_of
from infctx.training.hardware import Hardware, check_processes, choose_accelerator, choose_precision, device_type
from infctx.training.lightning_compat import InfctxTrainer, checkpoint_arguments
from infctx.training.run import Batch

log = logging.getLogger(__name__)

_UNPLACED = "."
"""wandb's default save_dir. A logger that has it is moved into the run directory, if there is one."""
_LOGGERS_THAT_NEED_A_DIRECTORY = ("CSVLogger", "TensorBoardLogger")
_UNKNOWN_ARGUMENT = re.compile(
    r"(?:does not accept option '|(?:Option|Key) '(?=\S+ is not (?:accepted|expected)))([^\s'=]+)"
)
# These happen inside our step: Lightning refuses them under manual optimization.
_HANDLED_IN_THE_STEP = {"accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"}


class TrainerClasses:
    """A config's class entries, checked against the classes' signatures and completed with their defaults."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._has_tiers = bool(config.trainer.checkpoint_tiers or config.trainer.checkpoint_ratio)
        self._default_directory = str(config.directory / "checkpoints") if config.directory else None
        self._parser = _class_parser()
        entries = {key: copy_containers(getattr(config.trainer, key)) for key in CLASS_KEYS}
        logger = entries["logger"]
        entries["logger"] = list(map(_with_save_dir, logger)) if isinstance(logger, list) else _with_save_dir(logger)
        try:
            self._parsed = self._parser.parse_object({"trainer": entries})
        except ArgumentError as error:
            raise UserError(_shortened(str(error))) from error

        given = (entry.get("init_args") or {} for entry in as_list(config.trainer.callbacks) if isinstance(entry, dict))
        keeps_all = self._has_tiers and not any("save_top_k" in arguments for arguments in given)
        for entry in as_list(self._parsed.trainer.callbacks):
            for name, value in entry.get("init_args", Namespace()).items():
                if isinstance(value, Enum) and isinstance(value, str):  # jsonargparse cannot dump Timer's default.
                    entry.init_args[name] = value.value
            if keeps_all and _class_of(entry) is ModelCheckpoint and entry.init_args.monitor in (None, "step"):
                entry.init_args.save_top_k = -1  # Lightning's default would delete all of the chosen steps but one.

    def resolved_config(self) -> Config:
        """Return the config with every argument of these classes. It names no path within the run directory."""
        entries = yaml.safe_load(self._parser.dump(self._parsed, skip_none=False))["trainer"]
        return replace(self.config, trainer=replace(self.config.trainer, **entries))

    def instantiate(self, callbacks: Sequence[Callback]) -> tuple[dict[str, Any], list[SaveSettings]]:
        """Return the Trainer's arguments for these keys, with `callbacks` added, and the checkpoint settings."""
        parsed = self._parsed.clone()
        trainer = parsed.trainer
        if isinstance(trainer.strategy, Namespace) and issubclass(_class_of(trainer.strategy), DeepSpeedStrategy):
            require_deepspeed(device_type(trainer.accelerator) == "cpu")
            check_json(trainer.strategy.init_args.get("config") or os.environ.get("PL_DEEPSPEED_CONFIG_PATH"))
        for logger in as_list(trainer.logger) if self.config.directory else []:
            arguments = getattr(logger, "init_args", Namespace())
            if "save_dir" in arguments and arguments.save_dir in (None, _UNPLACED):
                arguments.save_dir = str(arguments.get("dir") or self.config.directory)
        saves: list[SaveSettings] = []
        trainer.callbacks = [entry for entry in as_list(trainer.callbacks) if self._extract_save(entry, saves)]
        added = [callback for callback in callbacks if self._extract_save(callback, saves)]
        saves = self._with_default(saves)
        try:
            objects = self._parser.instantiate_classes(parsed).trainer
        except ModuleNotFoundError as error:  # A logger or a callback whose library is optional.
            cause = first_line(error)
            raise UserError(f"A class under trainer: needs a package that is not installed. {cause}") from error
        except ValueError as error:  # How jsonargparse reports a class that refuses its arguments.
            raise UserError(_shortened(str(error))) from error
        return {key: objects[key] for key in CLASS_KEYS} | {"callbacks": [*objects.callbacks, *added]}, saves

    def _extract_save(self, callback: Namespace | Callback, saves: list[SaveSettings]) -> bool:
        """Add a `ModelCheckpoint`'s settings to `saves`. Return whether Lightning should still run the callback."""
        kind, attributes = type(callback), vars(callback)
        if isinstance(callback, Namespace):
            kind, attributes = _class_of(callback), vars(callback.get("init_args", Namespace()))
        if not issubclass(kind, ModelCheckpoint):
            return True
        if kind is not ModelCheckpoint and self.config.trainer.fast_dev_run:
            return False
        given = checkpoint_arguments(attributes)
        arguments = {field.name: given[field.name] for field in fields(SaveSettings) if field.name in given}
        arguments["dirpath"] = arguments.get("dirpath") or self._default_directory
        if not arguments.get("monitor") and arguments.get("save_top_k", 1) > 1:
            arguments |= {"monitor": "step", "mode": "max"}  # Lightning refuses to keep several without a ranking.
        settings = SaveSettings(**arguments)
        if (settings.monitor, settings.mode) == ("step", "min") and settings.save_top_k > 0:
            log.info("With the monitor step, the latest checkpoints are kept, although the mode is not max.")
        if kind is ModelCheckpoint:
            saves.append(settings)
            return False
        if settings.train_time_interval is not None:
            raise UserError(
                f"{kind.__module__}.{kind.__name__} would never save: Lightning ignores train_time_interval under "
                "manual optimization. Use every_n_train_steps, or ModelCheckpoint itself."
            )
        saves.append(replace(settings, save_top_k=0))  # Our callback writes last.ckpt in the subclass's place.
        changes = {"dirpath": settings.dirpath, "save_last": False, "save_on_exception": False}
        attributes |= {key: value for key, value in changes.items() if key in attributes}
        return True

    def _with_default(self, saves: list[SaveSettings]) -> list[SaveSettings]:
        """Give a run without a `ModelCheckpoint` the default one, unless saving is off."""
        options = self.config.trainer
        is_off = options.enable_checkpointing is False or options.barebones
        if is_off and (saves or self._has_tiers):
            key = "barebones" if options.barebones else "enable_checkpointing"
            wish = "callbacks has a ModelCheckpoint" if saves else "checkpoint_tiers or checkpoint_ratio is set"
            raise UserError(f"trainer.{key} turns checkpoints off, but trainer.{wish}. Remove one of the two.")
        if is_off or options.fast_dev_run:
            return []
        default = SaveSettings(self._default_directory)
        return saves or [replace(default, save_top_k=-1, every_n_epochs=0) if self._has_tiers else default]


def print_class_help(flag: str, name: str | None) -> None:
    """Print a class's arguments and exit, as for `--trainer.callbacks.help=EarlyStopping`."""
    try:
        _class_parser().parse_args([f"{flag}={name}" if name else flag])
    except ArgumentError as error:
        raise UserError(_shortened(str(error))) from error


def _class_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="infctx", exit_on_error=False)
    others = set(inspect.signature(Trainer).parameters) - set(CLASS_KEYS)
    parser.add_class_arguments(Trainer, "trainer", skip={*others}, fail_untyped=False, instantiate=False)
    return parser


def _class_of(entry: Namespace) -> type:
    found = pkgutil.resolve_name(entry.class_path)
    return found if isinstance(found, type) else object


def _with_save_dir(logger: object) -> object:
    if class_name(logger) not in _LOGGERS_THAT_NEED_A_DIRECTORY:
        return logger
    logger = logger if isinstance(logger, dict) else {"class_path": logger}
    arguments = logger.get("init_args") or {}
    return logger | {"init_args": {"save_dir": _UNPLACED} | arguments} if isinstance(arguments, dict) else logger


def _shortened(message: str) -> str:
    """Reword jsonargparse's error, which has only a text and lists every type that it tried, as a sentence or two."""
    if unknown := _UNKNOWN_ARGUMENT.search(message):
        known = {
            name for kind in (ModelCheckpoint, CSVLogger, WandbLogger) for name in inspect.signature(kind).parameters
        }
        if unknown[1] in known:
            return f"{unknown[1]} is an argument of another class than the one that it is given to. Check class_path."
        return f"{unknown[1]} is not a key or argument here.{did_you_mean(unknown[1], known) or ' See --help.'}"
    key = match[1] if (match := re.match(r'Parser key "([^"]+)"', message)) else None
    if key is None and "Union subtypes" not in message:
        return message
    lines = [line.strip(" -") for line in re.sub(r"<class '([^']+)'>", r"\1", message).splitlines()]
    lines = [line for line in lines[1:] if not line.startswith(("Does not validate", "Subtypes:", "Errors:", "Given"))]
    causes = [line for line in lines if not re.fullmatch(r"Expected a \S+", line)]
    if not causes:
        wanted = " or ".join(line.removeprefix("Expected a ").replace("NoneType", "null") for line in lines)
        causes = [f"Expected {wanted}. Got value: {message.rpartition('Given value: ')[2]}"]
    cause = " ".join(dict.fromkeys(causes)).replace("Expected a ", "Expected ").replace("typing.Literal", "one of ")
    return f"In {key or 'the trainer settings'}: {cause}"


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
    trainer.strategy.checkpoint_io = storage.AtomicCheckpointIO()
    check_processes(trainer.environment, trainer.num_devices * trainer.num_nodes)
    check_split(options.sequence_parallel, config.model, trainer.world_size)
    samples = Batch.of(options, hardware_of(trainer).topology).samples_per_step
    if options.strict_batch_size and 0 < samples < options.target_batch_size:
        raise UserError(
            f"trainer.target_batch_size is {options.target_batch_size}, which {trainer.world_size} devices cannot "
            f"share evenly (trainer.strict_batch_size). Set it to a multiple, such as {samples}."
        )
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
