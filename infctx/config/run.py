"""The top-level keys, which name a run, place its files and say where it starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Literal

from infctx.console import showing_logs
from infctx.errors import UserError
from infctx.mismatch import Mismatch, allowing, parse_mismatches

LOG_LEVELS = ("debug", "info", "warning", "error")
SEEDS = range(2**32)
TEXT_KEYS = ("run_name", "run_dir", "log_level")
"""These keep a value such as 007 as it was typed."""
DASHED_FLAGS = ("auto-resume-ckpt-dir", "auto-resume-ckpt-mode", "overwrite-checkpoints")
"""The keys that are usually spelled with dashes, as RWKV-infctx-trainer's flags were."""
REMOTE_ADVICE = (
    "Set it to a local or mounted directory, and copy the checkpoints from there, "
    "as with `aws s3 sync` or `rclone copy`."
)
FILE_HELP = {
    "inherit": "Other config files to build on, as in [base.yml, small-gpu.yml], relative to this file. Later ones "
    "win, this file wins over them, and flags win over all. Use it to keep only what differs in each run's file.",
    "--config": "A config file; -c for short. It may be given more than once: the later file wins, and flags win over "
    "all files.",
    "--print_config": "Print the result of all files, flags and defaults, and stop. Use it to see which value a run "
    "would get. With =skip_default it leaves the defaults out.",
}
_DEFAULT_RUN_DIR = "runs"


@dataclass(frozen=True, kw_only=True)
class NamingOptions:
    """The run"""

    seed_everything: bool | int = 0
    """The random seed for the order of the rows, dropout and LoRA's initialization, so the same number repeats a run.
    Change it to see how much of a result is chance. true or false picks a random seed and prints it. A resumed run
    keeps its checkpoint's seed."""
    run_name: str | None = None
    """Keep the checkpoints, logs and wandb run in run_dir/run_name, unless the config sets their paths. Give each
    experiment its own name, such as chat-lr2e-5."""
    run_dir: str | None = None
    """The directory that holds the named runs; null is runs. Without a run_name, it is this run's directory. Pick a
    disk with room: a checkpoint of full training takes about 12 bytes per parameter."""
    ckpt_path: str | None = None
    """A checkpoint to resume from as if the run had never stopped, or to validate; last is the run's last.ckpt. The
    config overrides the checkpoint's settings, so a changed learning rate applies. To start a new run from a
    checkpoint's weights, give it as model.load_model instead."""
    log_level: str = "info"
    """The lowest level of messages to show: debug, info, warning or error. Try debug to see which config files are
    applied. error also hides warnings about fallbacks and dropped rows."""
    allow_mismatch: list[str] | str | None = None
    """Continue when inputs do not match, which is otherwise an error. The error names the kind to list here: tokenizer
    (it is not the model's), stale_data (a dataset built by RWKV-infctx-trainer is older than its source), base_model
    (an adapter or checkpoint was trained from another model), resume_data (the samples differ from those of the
    checkpoint's run), optimizer (a run resumes with another one, which starts without state) or lr_final (it is above
    lr_init)."""


@dataclass(frozen=True, kw_only=True)
class CommandOptions:
    """Usually given as flags"""

    auto_resume_ckpt_dir: bool | str | None = None
    """Resume from the checkpoint with the highest step in this directory, or start a new run if it holds none. auto is
    the checkpoint callback's dirpath, or else the run directory's checkpoints/. Put it in any command that a scheduler
    may restart."""
    auto_resume_ckpt_mode: Literal["last", "2nd-last"] = "last"
    """last takes the highest step. 2nd-last takes the one before, or skips a damaged checkpoint, and repeats the steps
    since."""
    overwrite_checkpoints: bool = False
    """Start a new run in a directory that holds another run's checkpoints, and delete them once the new run has saved
    its first. To keep them, choose another run_name or dirpath instead."""
    verbose: bool = True
    """false hides the plan that is printed before training and, in validate, the table of results."""


@dataclass(frozen=True, kw_only=True)
class RunOptions(NamingOptions, CommandOptions):
    """Every top-level key."""

    def __post_init__(self) -> None:
        for key in TEXT_KEYS:
            value = getattr(self, key)
            if value is not None and (not value.strip() or "\0" in value):
                raise UserError(f"{key} is {value!r}. Give it some text, or remove it.")
        if self.log_level.lower() not in LOG_LEVELS:
            raise UserError(f"log_level is {self.log_level!r}; it must be one of {', '.join(LOG_LEVELS)}.")
        if self.seed_everything not in SEEDS:
            raise UserError(f"seed_everything is {self.seed_everything}; it must be true, or 0 to {SEEDS[-1]}.")
        parse_mismatches(self.allow_mismatch)
        name = PurePath(self.run_name or "name")
        if name.is_absolute() or ".." in name.parts or not name.parts:
            raise UserError(
                f"run_name is {self.run_name!r}, which is no directory within run_dir. Put paths in run_dir."
            )
        if "://" in (self.run_dir or ""):
            raise UserError(f"run_dir is {self.run_dir!r}, but checkpoints need atomic renames. {REMOTE_ADVICE}")

    @property
    def allowed_mismatches(self) -> frozenset[Mismatch]:
        return parse_mismatches(self.allow_mismatch)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Apply `log_level` and `allow_mismatch` within the block."""
        with showing_logs(self.log_level), allowing(*self.allowed_mismatches):
            yield

    @property
    def directory(self) -> Path | None:
        if self.run_name is None and self.run_dir is None:
            return None
        return Path(os.path.expanduser(self.run_dir or _DEFAULT_RUN_DIR), self.run_name or "")

    def check_directory(self) -> None:
        """Check that it can be written. Create nothing, so that a run that fails at once leaves no trace."""
        if self.directory is None:
            return
        try:
            nearest = next(path for path in (self.directory, *self.directory.parents) if path.exists())
        except OSError as error:
            raise self._unwritable(str(error.strerror)) from error
        if not nearest.is_dir():
            raise self._unwritable(f"{str(nearest)!r} is a file")
        if not os.access(nearest, os.W_OK):
            raise self._unwritable(f"{str(nearest)!r} is read-only")

    def make_directory(self) -> None:
        try:
            if self.directory is not None:
                self.directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._unwritable(str(error.strerror)) from error

    def _unwritable(self, cause: str) -> UserError:
        directory = str(self.directory)
        return UserError(f"Cannot write to the run directory {directory!r}: {cause}. Change run_dir or run_name.")
