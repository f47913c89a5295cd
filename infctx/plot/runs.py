"""Find the logs of the runs that the user names, group them by run id, and describe the result."""

import logging
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np

from infctx.config.run import RunOptions
from infctx.errors import UserError, did_you_mean
from infctx.plot.logs import CSV_FILE, EVENT_FILE_PREFIX, GRADIENT_NORM, LOSS, METRICS, VALIDATION_LOSS, Curve, Log

log = logging.getLogger(__name__)

_SEARCH_DEPTH = 5
_LOG_DIRECTORY = "lightning_logs"
_WANDB_SUFFIX = ".wandb"
_RECENT_STEPS = 20


@dataclass(frozen=True)
class LoggedRun:
    """The logs of one run, oldest first."""

    logs: tuple[Log, ...]
    abandoned: tuple[Log, ...] = ()
    """Logs with the same id that the run gave up by going back to an earlier checkpoint."""

    @cached_property
    def curves(self) -> dict[str, Curve]:
        """The joined curves. Each log replaces the steps that earlier ones logged after its checkpoint."""
        return {name: self._joined(name) for name in METRICS}

    def _joined(self, name: str) -> Curve:
        parts: list[Curve] = []
        end = math.inf
        for one in reversed(self.logs):
            curve = one.curves[name]
            parts.insert(0, curve[curve.steps < end])
            end = min(end, one.first_step, *curve.steps[:1])
        return Curve(np.concatenate([part.steps for part in parts]), np.concatenate([part.values for part in parts]))


def find_runs(names: Sequence[str], join: bool = False) -> list[LoggedRun]:
    """Return the runs at these paths or run_names, each with its history. `join` makes one run of all their logs."""
    groups = [_find_logs(name) for name in names]
    named = [one for group in groups for one in group]
    if join:
        return [LoggedRun(tuple(_by_start(named).values()))]
    history = {start for one in named for start in one.record.starts[:-1]}
    parents = sorted({one.directory.parent for one in named if len(one.record.starts) > 1})
    nearby = [Log(path) for parent in parents for path in _search(parent, depth=1)]
    earlier = [one for one in nearby if one.start in history and one not in named]
    known = _by_start(named + _with_training_steps(earlier))

    ends: list[Log] = []
    for group in groups:
        last = [one for one in _by_start(group).values() if one.start not in history]
        newest = {one.record.id: one for one in sorted(last, key=lambda one: one.start)}
        ends += [one for one in last if one in newest.values()]
    shown = _by_start(ends)
    abandoned = [one for start, one in known.items() if start not in history and start not in shown]
    return [
        LoggedRun(
            (*(known[start] for start in end.record.starts[:-1] if start in known), end),
            tuple(one for one in abandoned if one.record.id == end.record.id),
        )
        for end in shown.values()
    ]


def _by_start(logs: Sequence[Log]) -> dict[str, Log]:
    """Keep one log for each call of `fit`. Where it had several loggers, prefer the CSV file."""
    unique: dict[str, Log] = {}
    for one in logs:
        if one.start not in unique or (one.is_csv and not unique[one.start].is_csv):
            unique[one.start] = one
    return unique


def _find_logs(name: str) -> list[Log]:
    """Return the logs with training steps at a path, or else in the directory of that run_name."""
    places = [Path(os.path.expanduser(name))]
    with suppress(UserError):
        places.append(RunOptions(run_name=name).directory or places[0])
    existing = [Path(os.path.abspath(place)) for place in places if name and os.path.exists(place)]
    if not existing:
        known = [entry.name for place in places for entry in _entries(place.parent) if os.path.isdir(entry)]
        suggestion = did_you_mean(places[0].name, known) or " Name a run's directory, its run_name or a metrics.csv."
        raise UserError(f"There is no run at {' or '.join(repr(str(place)) for place in places)}.{suggestion}")
    paths = next(filter(None, map(_paths_at, existing)), [])
    logs = [Log(path) for path in paths if path.suffix != _WANDB_SUFFIX]
    if len(logs) < len(paths):
        advice = f"{name!r} has runs with only wandb logs. View them at https://wandb.ai; `wandb sync` uploads them."
        if not logs:
            raise UserError(advice)
        log.warning(advice)
    if not logs:
        raise UserError(
            f"{name!r} has no {CSV_FILE} or TensorBoard log. Name the directory that `fit` printed after `Logs:`. "
            "A run with trainer.logger false writes no logs."
        )
    if trained := _with_training_steps(logs, is_required=True):
        return trained
    raise UserError(f"The logs of {name!r} hold no training step yet. Try again once `fit` has logged one.")


def _with_training_steps(logs: Sequence[Log], is_required: bool = False) -> list[Log]:
    """Drop logs without steps, as `validate` leaves. An unreadable one is a warning, unless no required log is left."""
    trained, errors = [], []
    for one in logs:
        try:
            if len(one.curves[LOSS]):
                trained.append(one)
        except UserError as error:
            errors.append(error)
    if errors and is_required and not trained:
        raise errors[0]
    for reason in errors:
        log.warning(f"A log is left out. {reason}")
    return trained


def _paths_at(path: Path) -> list[Path]:
    if path.suffix == ".ckpt":
        return _paths_of_checkpoints(path.parent)
    if path.is_dir():
        has_checkpoints = any(entry.suffix == ".ckpt" for entry in _entries(path))
        return _search(path) or (_paths_of_checkpoints(path) if has_checkpoints else [])
    if path.suffix.lower() in (".csv", _WANDB_SUFFIX) or path.name.startswith(EVENT_FILE_PREFIX):
        return [path]
    raise UserError(f"{str(path)!r} is not a log. Name a run's directory, its run_name or a {CSV_FILE}.")


def _paths_of_checkpoints(directory: Path) -> list[Path]:
    """Return the nearby logs of the runs that saved checkpoints in this directory."""
    if directory.name.startswith("set-aside-"):
        directory = directory.parent
    nearby, real = _search(directory.parent), os.path.realpath(directory)
    own = [path for path in nearby if Log(path).record.checkpoint_dir == real]
    return own or (nearby if directory.name == "checkpoints" else [])  # The run directory may have been renamed.


def _search(directory: Path, depth: int = _SEARCH_DEPTH) -> list[Path]:
    """Return the logs in or below a directory. The search does not go below one that has logs of its own."""
    entries = _entries(directory)
    if directory / CSV_FILE in entries:
        return [directory / CSV_FILE]
    if any(entry.name.startswith(EVENT_FILE_PREFIX) for entry in entries):
        return [directory]
    below = [entry for entry in entries if depth and os.path.isdir(entry)]
    if directory / _LOG_DIRECTORY in below and (own := _search(directory / _LOG_DIRECTORY, depth - 1)):
        return own
    wandb_files = [entry for entry in entries if entry.suffix == _WANDB_SUFFIX]
    return wandb_files + [path for entry in below for path in _search(entry, depth - 1)]


def _entries(directory: Path) -> list[Path]:
    """List a directory without its hidden entries, with version_2 before version_10."""
    try:
        names = [name for name in os.listdir(directory) if not name.startswith(".")]
    except OSError:
        return []
    names.sort(key=lambda name: re.sub(r"\d+$", lambda number: number[0].zfill(20), name))
    return [directory / name for name in names]


def names_of(runs: Sequence[LoggedRun]) -> list[str]:
    """Name each run by the shortest end of its path that tells the runs apart."""
    logs = [run.logs[-1] for run in runs]
    homes = [Path(re.sub(r"[/\\]version_\d+$", "", str(one.directory))) for one in logs]
    parts = [[part for part in home.parts if part != _LOG_DIRECTORY] for home in homes]
    endings = [one.name if one.is_copy or homes.count(home) > 1 else "" for one, home in zip(logs, homes, strict=True)]
    for depth in range(1, max(map(len, parts)) + 1):
        names = [Path(*own[-depth:], ending).as_posix() for own, ending in zip(parts, endings, strict=True)]
        if len(set(names)) == len(names):
            return names
    return [str(one.path) for one in logs]


def describe(run: LoggedRun, name: str) -> list[str]:
    """Return a few lines on the run's steps and losses, and on which logs were joined."""
    loss, validation, norm = (run.curves[metric] for metric in (LOSS, VALIDATION_LOSS, GRADIENT_NORM))
    first, last = loss.steps[[0, -1]]
    facts = [f"step {last:,}" if first == last else f"steps {first:,} to {last:,}"]
    recent = loss.values[-min(_RECENT_STEPS, 1 + len(loss) // 10) :]
    if len(recent := recent[np.isfinite(recent)]):
        when = f"over the last {len(recent)} logged steps" if len(recent) > 1 else "at the end"
        facts.append(f"loss {recent.mean():.4g} {when}")
    if len(validation := validation[np.isfinite(validation.values)]):
        best = validation.values.argmin()
        facts.append(f"best validation loss {validation.values[best]:.4f} after step {validation.steps[best]:,}")
    lines = [f"{name}: {', '.join(facts)}."]
    for before, after in pairwise(run.logs):
        line = f"  {after.name} continues {before.name} from step {after.first_step:,}"
        if before.last_step >= after.first_step:
            line += f", in place of its steps up to {before.last_step:,}"
        elif before.last_step + after.interval < after.first_step:
            line += f". The log before it ends at step {before.last_step:,}"
        lines.append(f"{line}.")
    for one in run.abandoned:
        lines.append(f"  {one.name} is left out: the run went back to an earlier checkpoint. Name it to plot it too.")
    if run.logs[0].is_resumed:
        lines.append("  It was resumed, but no earlier log has its run id. To join logs anyway, pass --join.")
    nonfinite = np.union1d(*(curve.steps[~np.isfinite(curve.values)] for curve in (loss, norm)))
    if len(nonfinite):
        count, step = len(nonfinite), nonfinite[0]
        lines.append(f"  {count:,} step(s) had a NaN or infinite loss or gradient, first step {step:,}.")
    return lines
