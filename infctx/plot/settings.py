"""What the config of a log says about the checkpoints that its run read and wrote."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from infctx.config.inherit import as_list, class_name
from infctx.config.top_level import RunOptions
from infctx.errors import UserError
from infctx.plot.wandb_file import WANDB_SUFFIX, read_start

# Only the first logger gets the first file; the others have the same settings in the second.
_FILES = ("resolved-config.yaml", "hparams.yaml")
_DAMAGE = (OSError, ValueError, TypeError, KeyError, AttributeError, yaml.YAMLError, UserError)
_OWN_FOLDER = ("auto", "true", "last")
_RECIPE_KEYS_OF_TRAINER = ("target_batch_size", "gradient_clip_val", "max_steps", "max_epochs")


@dataclass(frozen=True)
class Settings:
    """The defaults stand for a log without a config."""

    seed: int | None = None
    log_interval: int | None = None
    saves_to: list[Path] = field(default_factory=list)
    resumes_from: list[Path] = field(default_factory=list)
    """Folders, in the order in which the run looked for a checkpoint."""
    recipe: list[Any] | None = None
    """The settings that shape the curves."""
    title: str = ""
    """The name that wandb shows."""

    def saves_in(self, *folders: Path) -> bool:
        return any(_is_same_folder(own, other) for own in self.saves_to for other in folders)


def read_settings(log_file: Path) -> Settings:
    """The curves can be drawn without them, whatever has become of the config."""
    folder = log_file.parent
    if log_file.suffix == WANDB_SUFFIX:
        with suppress(*_DAMAGE):
            title, config = read_start(log_file)
            return replace(_interpret(config, folder), title=title)
    for name in _FILES:
        with suppress(*_DAMAGE):
            return _interpret(yaml.safe_load((folder / name).read_bytes()), folder)
    return Settings()


def _interpret(config: dict[str, Any], log_folder: Path) -> Settings:
    trainer = config["trainer"]
    run_folder = RunOptions(config.get("run_name"), config.get("run_dir")).folder
    unplaced = (run_folder or Path(*log_folder.absolute().parts[-2:])) / "checkpoints"
    savers = [entry for entry in as_list(trainer.get("callbacks")) if class_name(entry).endswith("Checkpoint")]
    saves_to = [Path(saver.get("init_args", {}).get("dirpath") or unplaced) for saver in savers] or [unplaced]
    resumes_from = []
    for source in filter(None, (config.get("auto_resume_ckpt_dir"), config.get("ckpt_path"))):
        resumes_from += saves_to if str(source).lower() in _OWN_FOLDER else [checkpoint_folder(Path(source))]
    recipe = [config.get("model"), config.get("data"), *map(trainer.get, _RECIPE_KEYS_OF_TRAINER)]
    interval = int(trainer.get("log_every_n_steps") or 1)
    return Settings(config.get("seed_everything"), interval, saves_to, resumes_from, recipe)


def checkpoint_folder(path: Path) -> Path:
    """`path` is that folder, or a checkpoint that is in it or has been set aside in it."""
    folder = path.parent if path.suffix == ".ckpt" else path
    return folder.parent if folder.name.startswith("set-aside-") else folder


def _is_same_folder(first: Path, second: Path) -> bool:
    """Where the runs were started is not recorded, so a relative path also matches an absolute one that ends in it."""
    first, second = (Path(os.path.normpath(os.path.expanduser(path))) for path in (first, second))
    if os.path.realpath(first) == os.path.realpath(second):
        return True
    short, long = sorted(([part for part in path.parts if part != ".."] for path in (first, second)), key=len)
    return long[-len(short) :] == short
