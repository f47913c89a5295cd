"""The top-level keys, which name a run, place its files and say where it starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Literal

from infctx.config.schema import check_groups, refuse
from infctx.console import showing_logs
from infctx.errors import UserError, allowing, parse_mismatches
from infctx.files import require_writable

LOG_LEVELS = ("debug", "info", "warning", "error")
SEEDS = range(2**32)
TEXT_KEYS = ("run_name", "run_dir", "log_level")
"""These keep a value such as 007 as it was typed."""
DASHED_FLAGS = ("auto-resume-ckpt-dir", "auto-resume-ckpt-mode", "overwrite-checkpoints")
"""The keys that are usually spelled with dashes, as RWKV-infctx-trainer's flags were."""
REMOTE_ADVICE = "Set it to a local or mounted directory, and copy from there, as with `aws s3 sync` or `rclone copy`."
FILE_HELP = {
    "inherit": "Other config files to build on, as in [base.yml, small-gpu.yml], relative to this file. Later ones "
    "win, this file wins over them, and flags win over all.",
    "--config": "A config file; -c for short. Of several, the later one wins, and flags win over all.",
    "--print_config": "Print the result of all files, flags and defaults, and stop. =skip_default omits the defaults.",
}

_REMEDY = "Change run_dir or run_name."


@dataclass(frozen=True, kw_only=True)
class NamingOptions:
    """The run"""

    seed_everything: bool | int = 0
    """The seed for the order of the rows, dropout and LoRA's initialization. Change it to see how much of a result is
    chance. true or false picks one at random and prints it. A resumed run keeps its checkpoint's."""
    run_name: str | None = None
    """Keep the checkpoints, logs and wandb run in run_dir/run_name, unless the config sets their paths. Give each
    experiment its own name, such as chat-lr2e-5."""
    run_dir: str | None = None
    """The directory that holds the named runs; null is runs. Without a run_name, it is this run's directory. A
    checkpoint of full training takes about 12 bytes per parameter there."""
    ckpt_path: str | None = None
    """A checkpoint to resume from as if the run had never stopped, or to validate; last is the run's last.ckpt. Changed
    settings, such as the learning rate, apply. To start a new run from its weights, use model.load_model instead."""
    log_level: str = "info"
    """debug, info, warning or error. debug lists the config files, and error hides fallbacks and dropped rows."""
    allow_mismatch: list[str] | str | None = None
    """Continue when inputs do not match. The error names the kind to list here: tokenizer (not the model's), stale_data
    (a dataset from RWKV-infctx-trainer is older than its source), base_model (an adapter or checkpoint began from
    another model), resume_data (a run resumes with other samples), optimizer (it resumes with another optimizer or
    other frozen tensors, which start without optimizer state), or lr_final (above lr_init)."""


@dataclass(frozen=True, kw_only=True)
class CommandOptions:
    """Usually given as flags"""

    auto_resume_ckpt_dir: bool | str | None = None
    """Resume from this directory, or start a new run if it holds no checkpoint. auto is the checkpoint callback's
    dirpath, or else the run directory's checkpoints/. Put it in any command that a scheduler may restart."""
    auto_resume_ckpt_mode: Literal["last", "2nd-last"] = "last"
    """last resumes from the highest step. 2nd-last takes the one before, or skips a damaged checkpoint."""
    overwrite_checkpoints: bool = False
    """Start a new run in a directory that holds another run's checkpoints, and delete them once the new run has saved
    its first. To keep them, choose another run_name or dirpath instead."""
    verbose: bool = True
    """false hides the plan that is printed before training and, in validate, the table of results."""


@dataclass(frozen=True, kw_only=True)
class RunOptions(NamingOptions, CommandOptions):
    """Every top-level key."""

    def __post_init__(self) -> None:
        check_groups("", RunOptions, self)
        for key in TEXT_KEYS:
            value = getattr(self, key)
            if value is not None and (not value.strip() or "\0" in value):
                raise UserError(f"{key} is {value!r}. Give it some text, or remove it.")
        if self.log_level.lower() not in LOG_LEVELS:
            refuse("log_level", self.log_level, f"one of {', '.join(LOG_LEVELS)}")
        if self.seed_everything not in SEEDS:
            refuse("seed_everything", self.seed_everything, f"true, or 0 to {SEEDS[-1]}")
        parse_mismatches(self.allow_mismatch)
        name = PurePath(self.run_name or "name")
        if name.is_absolute() or ".." in name.parts or not name.parts:
            raise UserError(f"run_name is {self.run_name!r}: no directory within run_dir. Put paths in run_dir.")
        if "://" in (self.run_dir or ""):
            raise UserError(f"run_dir is {self.run_dir!r}, but checkpoints need atomic renames. {REMOTE_ADVICE}")

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Apply `log_level` and `allow_mismatch` within the block."""
        with showing_logs(self.log_level), allowing(*parse_mismatches(self.allow_mismatch)):
            yield

    @property
    def directory(self) -> Path | None:
        if self.run_name is None and self.run_dir is None:
            return None
        return Path(os.path.expanduser(self.run_dir or "runs"), self.run_name or "")

    def check_directory(self) -> None:
        """Check that it can be written. Create nothing, so that a run that fails at once leaves no trace."""
        if self.directory:
            require_writable(self.directory, "the run", _REMEDY)

    def make_directory(self) -> None:
        try:
            if self.directory:
                self.directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot write the run to '{self.directory}': {error.strerror}. {_REMEDY}") from error
