"""From what the user calls a run to its log files."""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from infctx.config.top_level import RunOptions
from infctx.errors import UserError, did_you_mean
from infctx.plot.logs import CSV_FILE, EVENT_FILE_PREFIX, is_log
from infctx.plot.settings import checkpoint_folder
from infctx.plot.stretch import Stretch
from infctx.plot.wandb_file import WANDB_FOLDER, WANDB_SUFFIX

log = logging.getLogger(__name__)

_DEPTH = 5
_WANDB_LINK = "latest-run"
LOG_FOLDERS = ("lightning_logs", WANDB_FOLDER)


def find_stretches(run: str) -> list[Stretch]:
    """The logs that hold training steps, oldest first. `run` is a path, or else a run_name."""
    places = [Path(os.path.expanduser(run))]
    with suppress(UserError):
        places.append(RunOptions(run_name=run).folder or places[0])
    existing = [Path(os.path.abspath(place)) for place in places if run and os.path.exists(place)]
    if not existing:
        names = [os.path.relpath(entry, place.parent) for place in places for entry in _subfolders(place.parent)]
        suggestion = did_you_mean(places[0].name, names) or " Name a run's folder, its run_name or a metrics.csv."
        raise UserError(f"There is no run at {' or '.join(repr(str(place)) for place in places)}.{suggestion}")
    stretches = next(filter(None, map(_stretches_at, existing)), [])
    trained, faults = _trained(stretches)
    if faults and not trained:
        raise faults[0]
    _pass_over(faults)
    if trained:
        return sorted(trained, key=lambda stretch: stretch.order)
    if stretches:
        raise UserError(f"The logs of {run!r} hold no training step yet. Try again once `fit` has logged one.")
    raise UserError(
        f"{run!r} has no {CSV_FILE}, TensorBoard log or wandb log. Name the folder that `fit` printed after `Logs:`, "
        f"or the one that holds {WANDB_FOLDER}/. A run with trainer.logger false leaves none."
    )


def with_earlier(chosen: list[Stretch]) -> list[Stretch]:
    """These, and the logs beside them that they might continue."""
    earlier: dict[Stretch, None] = {}
    for stretch in (stretch for stretch in chosen if stretch.is_resumed):
        folders = [stretch.home] if stretch.home == stretch.file.parent else _subfolders(stretch.home)
        for other in (Stretch(file) for folder in folders for file in _files_in(folder)):
            if other.home == stretch.home and other.order < stretch.order and other not in chosen:
                earlier.setdefault(other)
    trained, faults = _trained(earlier)
    _pass_over(faults)
    return [*chosen, *trained]


def _trained(stretches: Iterable[Stretch]) -> tuple[list[Stretch], list[UserError]]:
    """Those that hold training steps, and what is wrong with those that cannot be read."""
    trained, faults = [], []
    for stretch in stretches:
        try:
            trained += [stretch] * stretch.has_trained
        except UserError as fault:
            faults.append(fault)
    return trained, faults


def _pass_over(faults: list[UserError]) -> None:
    for fault in faults:
        log.warning(f"A log is left out. {fault}")


def _stretches_at(path: Path) -> list[Stretch]:
    if path.suffix == ".ckpt" or _holds_only_checkpoints(path):
        folder = checkpoint_folder(path)
        nearby = list(map(Stretch, _files_below(folder.parent, _DEPTH)))
        saved_there = [stretch for stretch in nearby if stretch.settings.saves_in(folder)]
        return saved_there or (nearby if folder.name == "checkpoints" else [])  # The run folder may have been renamed.
    if os.path.isdir(path):
        path = path.resolve() if path.name == _WANDB_LINK else path
        return list(map(Stretch, _files_below(path, _DEPTH)))
    if is_log(path):
        return [Stretch(path)]
    raise UserError(f"{str(path)!r} is no log. Name a run's folder, its run_name or a {CSV_FILE}.")


def _holds_only_checkpoints(folder: Path) -> bool:
    return any(name.endswith(".ckpt") for name in _names_in(folder)) and not _files_below(folder, _DEPTH)


def _files_below(folder: Path, depth: int) -> list[Path]:
    """A folder with logs of its own is one run, whatever other runs lie deeper in it."""
    if files := _files_in(folder):
        return files
    subfolders = _subfolders(folder) if depth else []
    for wanted in ([subfolder for subfolder in subfolders if subfolder.name in LOG_FOLDERS], subfolders):
        if files := [file for subfolder in wanted for file in _files_below(subfolder, depth - 1)]:
            break
    return files


def _files_in(folder: Path) -> list[Path]:
    names = _names_in(folder)
    if CSV_FILE in names:
        return [folder / CSV_FILE]
    return [folder / name for name in names if name.startswith(EVENT_FILE_PREFIX) or name.endswith(WANDB_SUFFIX)]


def _subfolders(folder: Path) -> list[Path]:
    names = (name for name in _names_in(folder) if not name.startswith(".") and name != _WANDB_LINK)
    return [folder / name for name in names if os.path.isdir(folder / name)]


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []
