"""`fit` and `validate` through LightningCLI."""

import inspect
import logging
import os
import secrets
import signal
import sys
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import jsonargparse
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from infctx.cli.parser import ShortErrors, shorten
from infctx.config.help_texts import CHECKPOINT_HELP, FLAG_HELP, LIGHTNING_HELP, TOP_LEVEL_HELP
from infctx.config.keys import restore_text
from infctx.config.top_level import RUN_KEYS, RunOptions
from infctx.config.yaml_text import set_up_jsonargparse
from infctx.errors import UserError
from infctx.training.callbacks.guards import require_finite_validation
from infctx.training.callbacks.loggers import check_log_folders, start_loggers
from infctx.training.callbacks.resolved_config import ResolvedConfig
from infctx.training.callbacks.wandb_run import WandbRun
from infctx.training.checkpoint.choice import Resumption
from infctx.training.checkpoint.entries import keep_every_tier, take_save_settings
from infctx.training.datamodule import RWKVDataModule
from infctx.training.distributed.deepspeed_config import check_json
from infctx.training.distributed.signals import RunStopped, requeue_slurm_job
from infctx.training.distributed.strategies import require_deepspeed
from infctx.training.ending import describe_end, describe_stop
from infctx.training.hardware import device_type
from infctx.training.memory_advice import advising_on_memory, warn_if_short_of_memory
from infctx.training.module import RWKVModule
from infctx.training.run_directory import placed
from infctx.training.schedule import check_rate
from infctx.training.setup_errors import explaining_set_up_errors
from infctx.training.trainer import SAVE_SETTINGS, InfctxTrainer
from infctx.weights.metadata import ModelMetadata
from infctx.weights.read import CHECKPOINT_KEY

log = logging.getLogger(__name__)

_SEEDS = range(2**32)


def run_lightning(arguments: list[str], cli_class: "type[InfctxCLI] | None" = None) -> "InfctxCLI":
    # Reading the docstrings takes a second, and only the help shows them.
    jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=bool({"-h", "--help"} & set(arguments)))
    set_up_jsonargparse()
    level = log.getEffectiveLevel()
    _set_lightning_level(level)
    try:
        with warnings.catch_warnings():
            if level >= logging.ERROR:
                warnings.simplefilter("ignore")
            warnings.filterwarnings("ignore", "Total length of .* is zero")  # The plan says that there is no test row.
            warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")  # DeepSpeed's calls.
            warnings.filterwarnings("ignore", "FSDP2-wrapped .* returned a view")  # Nothing changes a state in place.
            warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`")  # The config picks the callbacks.
            warnings.filterwarnings("ignore", module="jsonargparse|lightning.pytorch.(cli|utilities._pytree)")
            # skip_none has a new name in 4.49.
            warnings.filterwarnings("ignore", module="infctx.training.callbacks.resolved_config")
            return (cli_class or InfctxCLI)(
                RWKVModule,
                RWKVDataModule,
                trainer_class=InfctxTrainer,
                parser_class=_Parser,
                parser_kwargs={"prog": "infctx"},
                save_config_callback=None,
                seed_everything_default=0,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
                args=arguments,
            )
    except MisconfigurationException as error:
        raise UserError(f"In the trainer settings: {error}") from error
    except SIGTERMException:  # It would otherwise end the process with status 0.
        sys.exit(128 + signal.SIGTERM)


def _set_lightning_level(level: int) -> None:
    for name in ("pytorch", "fabric"):
        logging.getLogger(f"lightning.{name}").setLevel(max(level, logging.INFO))
    # The plan says what Lightning's start-up lines and tips would.
    start_up = logging.INFO if level <= logging.DEBUG else max(level, logging.WARNING)
    for name in ("pytorch.utilities.rank_zero", "fabric.utilities.rank_zero", "fabric.utilities.distributed"):
        logging.getLogger(f"lightning.{name}").setLevel(start_up)


class _Parser(ShortErrors, LightningArgumentParser):
    def _known_names(self) -> Iterable[str]:
        yield from super()._known_names()
        for common_class in (ModelCheckpoint, CSVLogger, WandbLogger):
            yield from inspect.signature(common_class).parameters

    def format_help(self, *args: Any, **kwargs: Any) -> str:
        """With our explanations in place of Lightning's, which speak of batches and of other defaults."""
        texts = FLAG_HELP | {f"--{key}": text for key, text in TOP_LEVEL_HELP.items()}
        texts |= {f"--trainer.{key}": text for key, text in LIGHTNING_HELP.items()}
        for action in self._actions:
            for flag in texts.keys() & action.option_strings:
                action.help = texts[flag]
        flagless = {"inherit (in a config file)": TOP_LEVEL_HELP["inherit"]}
        flagless |= {f"--trainer.callbacks.init_args.{key}": text for key, text in CHECKPOINT_HELP.items()}
        entries = (f"  {name}\n{textwrap.indent(textwrap.fill(text, 54), ' ' * 24)}" for name, text in flagless.items())
        return "\n".join(
            [super().format_help(*args, **kwargs), "Layering, and ModelCheckpoint's main keys:", *entries, ""]
        )


class InfctxCLI(LightningCLI):
    trainer: InfctxTrainer
    model: RWKVModule
    datamodule: RWKVDataModule

    def __init__(self, *classes: Any, **settings: Any) -> None:
        self._command = settings["args"][0]
        super().__init__(*classes, **settings)

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the one that runs, as each parser takes a while to build."""
        return {self._command: LightningCLI.subcommands()[self._command] | {"weights_only"}}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for key in RUN_KEYS:
            kind = str | list[str] | None if key == "allow_mismatch" else str | None
            parser.add_argument(f"--{key}", type=kind, default=getattr(RunOptions, key))
        parser.add_argument("--auto-resume-ckpt-dir", type=str | bool | None)
        parser.add_argument("--auto-resume-ckpt-mode", choices=["last", "2nd-last"], default="last")
        parser.add_argument("--overwrite-checkpoints", type=bool, nargs="?", const=True, default=False)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        # The parent would warn that `args` differs from sys.argv, whose config files have been read into it.
        self.config = parser.parse_args(args)
        settings = self.config[self.config.subcommand]
        restore_text(settings.data, args)
        if not any("save_top_k" in argument for argument in args):  # The parser has filled in the defaults.
            keep_every_tier(settings.trainer)
        self.run_options = RunOptions.from_arguments(args)
        for key in RUN_KEYS:
            settings[key] = getattr(self.run_options, key)

    def _parse_ckpt_path(self) -> None:
        """Nothing: the parent lets a checkpoint's settings override the config."""

    def _set_seed(self) -> None:
        settings = self.config[self.config.subcommand]
        if isinstance(settings.seed_everything, bool):
            # The variable is how a rank that Lightning starts learns the first one's choice.
            settings.seed_everything = int(os.environ.get("PL_GLOBAL_SEED") or secrets.choice(_SEEDS))
        if settings.seed_everything not in _SEEDS:
            raise UserError(f"seed_everything is {settings.seed_everything}; it must be true, or 0 to {_SEEDS[-1]}.")
        seed_everything(settings.seed_everything, verbose=False)

    def instantiate_classes(self) -> None:
        strategy = self.config[self.config.subcommand].trainer.strategy
        if "DeepSpeed" in str(getattr(strategy, "class_path", "")):
            require_deepspeed(device_type(self.config[self.config.subcommand].trainer.accelerator) == "cpu")
            check_json(strategy.init_args.get("config") or os.environ.get("PL_DEEPSPEED_CONFIG_PATH"))
        # The saved config must not name the run folder's paths, or it could not be run under another name.
        settings = self.config[self.config.subcommand]
        self.config[self.config.subcommand] = placed(settings, self.run_options)
        self._save_settings = take_save_settings(self.config[self.config.subcommand].trainer, self.run_options)
        try:
            with explaining_set_up_errors():
                super().instantiate_classes()
        except ValueError as error:  # How jsonargparse reports a callback or logger that refuses its arguments.
            raise UserError(shorten(str(error))) from error
        self.config[self.config.subcommand] = settings
        # Instantiating reads the text once more, so the data's options are taken from the restored config.
        self.datamodule = RWKVDataModule(**settings.data.as_dict())
        self.resumption = Resumption(self.trainer, self.model, self.datamodule)
        self.wandb_run = WandbRun(self.trainer, self.run_options.run_name)
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        callbacks.append(self.wandb_run)
        if not settings.trainer.fast_dev_run:
            callbacks.append(ResolvedConfig(self._parser(self.subcommand), settings))

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        try:
            return super().instantiate_trainer(**kwargs, **{SAVE_SETTINGS: self._save_settings})
        except (ValueError, TypeError) as error:
            raise UserError(f"In the trainer settings: {error}") from error

    def fit(self, ckpt_path: str | None, **modules: Any) -> None:
        """Everything that can be wrong with the settings is found before the data is built."""
        trainer, keeper = self.trainer, self.trainer.checkpoint_keeper
        with self._as_team():
            ckpt_path = self._begin_fit(ckpt_path)
            if keeper and trainer.is_global_zero:
                keeper.directories.check(ckpt_path, str(self.model.options.load_model))
            self._load_data(ckpt_path)
            warn_if_short_of_memory(self.model, trainer, self.datamodule)
            trainer.fit(ckpt_path=ckpt_path, **modules)
            if trainer.is_global_zero:
                require_finite_validation(self.model.record, trainer.precision, has_trained=True)
                print(describe_end(self.model, trainer))

    def validate(self, ckpt_path: str | None, **modules: Any) -> None:
        with self._as_team():
            ckpt_path = self._checkpoint(ckpt_path)
            self._load_data(ckpt_path)
            self.trainer.validate(ckpt_path=ckpt_path, **modules)
            if self.trainer.is_global_zero:
                require_finite_validation(self.model.record, self.trainer.precision, has_trained=False)

    def _begin_fit(self, ckpt_path: str | None) -> str | None:
        """Returns the checkpoint to resume from."""
        check_rate(self.model.options)
        if keeper := self.trainer.checkpoint_keeper:
            keeper.directories.overwrites = self.config.fit.overwrite_checkpoints
        return self._checkpoint(ckpt_path)

    @contextmanager
    def _as_team(self) -> Iterator[None]:
        """A stopped run exits as the signal would have made it, so that a scheduler sees that it is unfinished."""
        trainer, stop = self.trainer, None
        with trainer.join_team(), advising_on_memory(self.model, trainer):
            try:
                self.model.open_model()
                if trainer.is_global_zero and not trainer.is_trial:
                    self.run_options.make_folder()
                    check_log_folders(trainer)
                yield
            except RunStopped as stopped:
                stop = stopped.signal
                if trainer.is_global_zero:
                    print(describe_stop(trainer, stop), flush=True)
                    # Without auto-resume, the same command would start again, or even delete what was just saved.
                    if stop == trainer.requeue_signal and trainer.resume_directory:
                        requeue_slurm_job()
        if stop:
            sys.exit(128 + stop)

    def _suit_data_to_model(self, ckpt_path: str | None) -> None:
        options = self.model.options
        files = (ckpt_path, options.load_adapter, options.load_state, options.load_model)
        self.datamodule.suit_model(ModelMetadata.read(self.model.model.spec.vocab_size, *files))

    def _load_data(self, ckpt_path: str | None) -> None:
        self._suit_data_to_model(ckpt_path)
        self.model.model.backend_on(self.trainer.strategy.root_device, self.trainer.compute_dtype)
        self.datamodule.load(self.model.model.spec.vocab_size)
        self.resumption.check_data()
        self.wandb_run.start()
        start_loggers(self.trainer)

    def _checkpoint(self, ckpt_path: str | None) -> str | None:
        """Return the checkpoint to go on from."""
        settings, keeper = self.config[self.config.subcommand], self.trainer.checkpoint_keeper
        self.resumption.choose(ckpt_path, settings.auto_resume_ckpt_dir, settings.auto_resume_ckpt_mode == "2nd-last")
        if (path := self.resumption.path) is None:
            return None
        checkpoint = self.resumption.open(trains=self.config.subcommand == "fit")
        if self.config.subcommand == "fit":
            settings.seed_everything = checkpoint[CHECKPOINT_KEY]["seed"]  # The one that the run will use.
            if not settings.overwrite_checkpoints or (keeper and keeper.directories.hold(path)):
                self.wandb_run.continue_from(checkpoint)
        return str(path)
