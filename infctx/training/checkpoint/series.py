"""The settings of each `ModelCheckpoint` entry, and the names and ranking of the checkpoints that it keeps."""

import math
import os
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, fields
from datetime import timedelta
from functools import cached_property
from itertools import count, pairwise
from pathlib import Path, PurePath
from typing import Any, NotRequired, TypedDict

from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor

from infctx.config.run import REMOTE_ADVICE
from infctx.errors import UserError
from infctx.training.schedule import steps_in_fraction

LAST_NAME = "last.ckpt"
DIRPATH_KEY = "trainer.callbacks.init_args.dirpath"
_FORMAT_1_STATE_KEY = re.compile(r"ModelCheckpoint\{.*'mode': '(min|max)'")


@dataclass(frozen=True)
class SaveSettings:
    """The fields are `ModelCheckpoint`'s arguments, with its defaults."""

    dirpath: str | Path | None = None
    filename: str | None = None
    monitor: str | None = None
    mode: str = "min"
    save_top_k: int = 1
    save_last: bool | str | None = None
    save_weights_only: bool = False
    save_on_exception: bool = False
    every_n_train_steps: int | None = None
    train_time_interval: timedelta | None = None
    every_n_epochs: int | None = None
    save_on_train_epoch_end: bool | None = None
    auto_insert_metric_name: bool = True
    enable_version_counter: bool = True
    verbose: bool = False

    def __post_init__(self) -> None:
        if "://" in str(self.dirpath or "").removeprefix("file://"):
            raise UserError(f"{DIRPATH_KEY} is {self.dirpath!r}, but checkpoints need atomic renames. {REMOTE_ADVICE}")
        try:
            self.stock.format_checkpoint_name({})
        except (ValueError, KeyError, IndexError) as error:
            raise UserError(
                f"trainer.callbacks.init_args.filename is {self.filename!r}, which cannot be filled in ({error}). "
                "Write it like '{epoch}-{step:06d}-{validation/loss:.2f}'."
            ) from error

    @cached_property
    def stock(self) -> ModelCheckpoint:
        """Lightning's callback, which validates the settings and formats file names. It never runs."""
        arguments = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "dirpath"}
        return ModelCheckpoint(**arguments)

    @property
    def keeps_latest(self) -> bool:
        """Whether checkpoints are ranked by their step, whatever the mode, rather than by a metric."""
        return self.monitor in (None, "step")

    @property
    def epoch_interval(self) -> int:
        """Save every N epochs, or never if 0."""
        return self.stock.every_n_epochs or 0


@dataclass(frozen=True)
class SaveSteps:
    """The steps to save at that Lightning's `every_n_train_steps` cannot express."""

    tiers: list[tuple[int, int]]
    """Pairs of an interval and the step that it applies until. The last tier continues to the end of the run."""
    ratio: float | None

    def __post_init__(self) -> None:
        ends = [0, *(until for _, until in self.tiers)]
        if any(every < 1 for every, _ in self.tiers) or any(first >= second for first, second in pairwise(ends)):
            raise UserError(
                f"trainer.checkpoint_tiers is {[list(tier) for tier in self.tiers]}; it must be pairs of "
                "[every N steps, until this step] with rising ends, such as [[2, 10], [10, 100]]."
            )
        if self.ratio is not None and not 0 < self.ratio <= 1:
            raise UserError(f"trainer.checkpoint_ratio is {self.ratio}; it must be a fraction of the run, such as 0.1.")

    def __bool__(self) -> bool:
        return bool(self.tiers or self.ratio)

    def includes(self, step: int, total_steps: int | None) -> bool:
        if self.ratio:
            steps = self.ratio * steps_in_fraction(1, total_steps, "trainer.checkpoint_ratio")
            if steps and math.floor(round(step / steps, 9)) > math.floor(round((step - 1) / steps, 9)):
                return True
        intervals = [every for every, until in self.tiers if step <= until] or [every for every, _ in self.tiers[-1:]]
        return bool(intervals) and step % intervals[0] == 0


class SeriesState(TypedDict):
    """What a checkpoint records of a series. Names have no directory, so that a run can be moved."""

    key: str
    monitor: str | None
    mode: str
    kept: dict[str, float]
    save_top_k: NotRequired[int]
    ranked_step: NotRequired[int]
    awaits_validation: NotRequired[bool]


class Series:
    """The checkpoints that one `ModelCheckpoint` entry keeps. Only rank 0 has the ranking.

    Loggers that upload checkpoints read its attributes as they would a `ModelCheckpoint`'s.
    """

    def __init__(self, settings: SaveSettings) -> None:
        self.settings = settings
        self.dirpath = real_path(settings.dirpath) if settings.dirpath else None
        self.monitor, self.save_top_k = settings.monitor, settings.save_top_k
        self.mode = "max" if settings.keeps_latest else settings.mode
        self.save_last = bool(settings.save_last)
        self.kept: dict[str, float] = {}
        """Each checkpoint's score, by file name."""
        self.current_score: float | None = None
        self.ranked_step = 0
        self.awaits_validation = False
        self.ranks_by_validation = (self.monitor or "").startswith("validation/")

    @property
    def directory(self) -> Path:
        assert self.dirpath is not None
        return self.dirpath

    @property
    def last_path(self) -> Path:
        return self.directory / LAST_NAME

    @property
    def ranking(self) -> list[str]:
        """The names, best first. Among equals the earlier one wins."""
        sign = 1 if self.mode == "min" else -1
        return sorted(self.kept, key=lambda name: math.inf if math.isnan(self.kept[name]) else sign * self.kept[name])

    @property
    def surplus(self) -> list[str]:
        return self.ranking[self.save_top_k :] if self.save_top_k > 0 else []

    def admit(self, score: float, metrics: Mapping[str, Tensor], taken: Container[Path]) -> Path | None:
        """Rank a new checkpoint. Return where it goes, or None if it is not among the best."""
        self.current_score = self.kept[""] = score
        surplus = self.surplus
        del self.kept[""]
        if "" in surplus:
            return None
        for version in count():
            name = self.settings.stock.format_checkpoint_name(dict(metrics), ver=version or None)
            # A name with train/loss in it would make a subdirectory, where nothing looks for checkpoints.
            path = self.directory / name.replace("/", "_")
            is_free = path not in taken and not os.path.lexists(path)
            if is_free or path.name in surplus or not self.settings.enable_version_counter:
                break
        self.kept.pop(path.name, None)
        self.kept[path.name] = score
        return path

    def forget_missing(self) -> None:
        present = set(os.listdir(self.directory))
        self.kept = {name: score for name, score in self.kept.items() if name in present}

    def state(self) -> SeriesState:
        return SeriesState(
            key=self.settings.stock.state_key,
            monitor=self.monitor,
            mode=self.mode,
            kept=dict(self.kept),
            save_top_k=self.save_top_k,
            ranked_step=self.ranked_step,
            awaits_validation=self.awaits_validation,
        )

    def ranks_like(self, state: SeriesState) -> bool:
        if self.settings.keeps_latest:
            return state["monitor"] in (None, "step")
        return (state["monitor"], state["mode"]) == (self.monitor, self.mode)

    def restore(self, state: SeriesState) -> None:
        self.kept = dict(state["kept"])
        self.ranked_step, self.awaits_validation = state.get("ranked_step", 0), state.get("awaits_validation", False)
        if state.get("save_top_k", -1) < 0:  # All were kept so far, so a new limit must not delete the older ones.
            for name in self.surplus:
                del self.kept[name]

    @property
    def best_k_models(self) -> dict[str, float]:
        return {str(self.directory / name): score for name, score in self.kept.items()}

    @property
    def best_model_path(self) -> str:
        return str(self.directory / self.ranking[0]) if self.kept else ""

    @property
    def best_model_score(self) -> float | None:
        return self.kept[self.ranking[0]] if self.kept else None

    @property
    def last_model_path(self) -> str:
        return str(self.last_path) if self.save_last else ""


def real_path(directory: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(str(directory).removeprefix("file://"))))


def restore_rankings(all_series: list[Series], saved: list[SeriesState] | None, checkpoint: dict[str, Any]) -> None:
    """Restore each series from the state with its settings, or else from the only other state that ranks alike."""
    unmatched, states = [], list(saved or _rankings_of_format_1(checkpoint))
    for series in all_series:
        if state := next((state for state in states if state["key"] == series.settings.stock.state_key), None):
            series.restore(state)
            states.remove(state)
        else:
            unmatched.append(series)
    for state in states:
        candidates = [series for series in unmatched if series.ranks_like(state)]
        if len(candidates) == 1 and sum(map(candidates[0].ranks_like, states)) == 1:
            candidates[0].restore(state)


def _rankings_of_format_1(checkpoint: dict[str, Any]) -> list[SeriesState]:
    """Read the rankings that format 1 kept in the state of Lightning's `ModelCheckpoint` callbacks."""
    states = []
    for key, state in checkpoint.get("callbacks", {}).items():
        if match := _FORMAT_1_STATE_KEY.match(key):
            scores = state["best_k_models"]
            if not scores and state["best_model_path"]:  # Without a monitor, only the latest was recorded.
                scores = {state["best_model_path"]: checkpoint["global_step"]}
            kept = {PurePath(path).name: float(score) for path, score in scores.items()}
            states.append(SeriesState(key=key, monitor=state["monitor"], mode=match[1], kept=kept))
    return states
