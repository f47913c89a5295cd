"""The top-level keys that name a run, place its files and say how much it tells."""

import os
from dataclasses import dataclass, fields
from pathlib import Path, PurePath
from typing import Any

import yaml

from infctx.errors import UserError
from infctx.mismatch import parse_mismatches

LOG_LEVELS = ("debug", "info", "warning", "error")
REMOTE_ADVICE = (
    "Set it to a local or mounted folder, and copy the checkpoints from there, as with `aws s3 sync` or `rclone copy`."
)
_DEFAULT_RUN_DIR = "runs"


@dataclass(frozen=True)
class RunOptions:
    run_name: str | None = None
    run_dir: str | None = None
    log_level: str = "info"
    allow_mismatch: str | None = None

    @classmethod
    def from_arguments(cls, expanded: list[str]) -> "RunOptions":
        """From the result of `expand_configs`, not from the parser, which would read a name such as #1 as null."""
        values: dict[str, Any] = {}
        for name, equals, text in (argument.partition("=") for argument in expanded):
            if name == "--config" and equals:
                values |= {key: value for key, value in yaml.safe_load(text).items() if key in RUN_KEYS}
            elif equals and name.removeprefix("--") in RUN_KEYS:
                key = name.removeprefix("--")
                if key == "allow_mismatch" and values.get(key) and text != "null":  # Each error's remedy adds one.
                    text = f"{values[key].strip('[]')},{text.strip('[]')}"
                values[key] = None if text == "null" else text
        return cls(**{key: value for key, value in values.items() if value is not None})

    def __post_init__(self) -> None:
        for key in RUN_KEYS:
            value = getattr(self, key)
            if value is not None and not (isinstance(value, str) and value.strip() and "\0" not in value):
                raise UserError(f"{key} is {value!r}. Give it some text, or remove it.")
        if self.log_level.lower() not in LOG_LEVELS:
            raise UserError(f"log_level is {self.log_level!r}; it must be one of {', '.join(LOG_LEVELS)}.")
        parse_mismatches(self.allow_mismatch)
        name = PurePath(self.run_name or "name")
        if name.is_absolute() or ".." in name.parts or not name.parts:
            raise UserError(f"run_name is {self.run_name!r}, which is no folder within run_dir. Put paths in run_dir.")
        if "://" in (self.run_dir or ""):
            raise UserError(f"run_dir is {self.run_dir!r}, but checkpoints need atomic renames. {REMOTE_ADVICE}")

    @property
    def folder(self) -> Path | None:
        if self.run_name is None and self.run_dir is None:
            return None
        return Path(os.path.expanduser(self.run_dir or _DEFAULT_RUN_DIR), self.run_name or "")

    def check_folder(self) -> None:
        """Creates nothing, so that a run that fails at once leaves no empty folder."""
        if self.folder is None:
            return
        try:
            nearest = next(path for path in (self.folder, *self.folder.parents) if path.exists())
        except OSError as error:
            raise self._unwritable(str(error.strerror)) from error
        if not nearest.is_dir():
            raise self._unwritable(f"{str(nearest)!r} is a file")
        if not os.access(nearest, os.W_OK):
            raise self._unwritable(f"{str(nearest)!r} is read-only")

    def make_folder(self) -> None:
        try:
            if self.folder is not None:
                self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._unwritable(str(error.strerror)) from error

    def _unwritable(self, cause: str) -> UserError:
        return UserError(f"Cannot write to the run folder {str(self.folder)!r}: {cause}. Change run_dir or run_name.")


RUN_KEYS = tuple(option.name for option in fields(RunOptions))
