"""The checkpoints that one `ModelCheckpoint` entry keeps: their names, their ranking and which of them must go."""

import itertools
import math
import os
from collections.abc import Container, Mapping
from pathlib import Path
from typing import NotRequired, TypedDict

from torch import Tensor

from infctx.training.checkpoint.settings import SaveSettings

LAST_NAME = "last.ckpt"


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
    """Only rank 0 keeps the ranking. Loggers that upload checkpoints read this as they would a `ModelCheckpoint`."""

    def __init__(self, settings: SaveSettings) -> None:
        self.settings = settings
        self.dirpath: Path | None = None
        if settings.dirpath:
            self.place(str(settings.dirpath).removeprefix("file://"))
        self.monitor, self.save_top_k = settings.monitor, settings.save_top_k
        self.mode = "max" if settings.keeps_latest else settings.mode
        self.save_last = bool(settings.save_last)
        self.kept: dict[str, float] = {}
        """Each checkpoint's score, by file name."""
        self.current_score: float | None = None
        self.ranked_step = 0
        self.awaits_validation = False

    def place(self, directory: str | Path) -> None:
        self.dirpath = Path(os.path.realpath(os.path.expanduser(directory)))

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
    def is_full(self) -> bool:
        return 0 < self.save_top_k <= len(self.kept)

    @property
    def surplus(self) -> list[str]:
        return self.ranking[self.save_top_k :] if self.save_top_k > 0 else []

    def admit(self, score: float, metrics: Mapping[str, Tensor], taken: Container[Path]) -> Path | None:
        """Rank a new checkpoint. Return where it goes, or None if it is not among the best."""
        self.current_score = self.kept[""] = score
        surplus = self.surplus
        del self.kept[""]
        if self.save_top_k == 0 or "" in surplus:
            return None
        for version in itertools.count():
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
        if state.get("save_top_k", -1) < 0:  # They may have been saved for good: a lower limit spares the older ones.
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


def restore_rankings(all_series: list[Series], states: list[SeriesState]) -> None:
    """Give each series the state that was saved under its settings or, if its interval has changed, the one left."""
    unmatched, states = [], list(states)
    for series in all_series:
        if state := next((state for state in states if state["key"] == series.settings.stock.state_key), None):
            series.restore(state)
            states.remove(state)
        else:
            unmatched.append(series)
    for state in states:
        takers = [series for series in unmatched if series.ranks_like(state)]
        if len(takers) == 1 and sum(map(takers[0].ranks_like, states)) == 1:
            takers[0].restore(state)
