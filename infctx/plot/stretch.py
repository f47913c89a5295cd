"""One log file: the stretch of a run from one start of `fit` to its end."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from infctx.plot.logs import KILOTOKENS_SINCE_START, LOSS, TOKENS, Curves, read_curves
from infctx.plot.settings import Settings, read_settings
from infctx.plot.wandb_file import WANDB_SUFFIX

_FLOAT32_ERROR = 5e-7  # Lightning logs even counts as float32.


@dataclass(frozen=True)
class Stretch:
    file: Path

    @cached_property
    def curves(self) -> Curves:
        return read_curves(self.file)

    @cached_property
    def settings(self) -> Settings:
        return read_settings(self.file)

    @property
    def version(self) -> int | None:
        match = re.fullmatch(r"version_(\d+)", self.file.parent.name)
        return int(match[1]) if match else None

    @property
    def wandb_id(self) -> str | None:
        return self.file.stem.removeprefix("run-") if self.file.suffix == WANDB_SUFFIX else None

    @property
    def home(self) -> Path:
        """The folder where the other starts of the same command leave their logs."""
        return self.file.parent.parent if self._has_own_folder else self.file.parent

    @property
    def name(self) -> str:
        return self.file.parent.name if self._has_own_folder else self.file.name

    @property
    def order(self) -> tuple[Path, int, str, str]:
        """The names of event files and of wandb's folders begin with their time."""
        return self.home, self.version or 0, self.name.removeprefix("offline-"), self.file.name

    @property
    def _has_own_folder(self) -> bool:
        return self.version is not None or self.file.parent.name.endswith(f"-{self.wandb_id}")

    @property
    def has_trained(self) -> bool:
        """`validate` leaves a log too, as does a run that fails at once."""
        return len(self.curves[LOSS]) > 0

    @property
    def first_step(self) -> int:
        return int(self.curves[LOSS].steps[0])

    @property
    def last_step(self) -> int:
        return int(self.curves[LOSS].steps[-1])

    @property
    def log_interval(self) -> int:
        steps = self.curves[LOSS].steps[:2]
        return self.settings.log_interval or (int(steps[1] - steps[0]) if len(steps) > 1 else 1)

    @property
    def inherited_tokens(self) -> tuple[float, float]:
        """Bounds on the tokens that had been trained on before this start; NaN if the log does not say."""
        of_run, own = (self.curves[name].at(self.first_step) for name in (TOKENS, KILOTOKENS_SINCE_START))
        return tuple(of_run - 1000 * own + np.array([-1, 1]) * (0.5 + _FLOAT32_ERROR * of_run))

    @property
    def is_resumed(self) -> bool:
        return self.first_step > self.log_interval or self.inherited_tokens[0] > 0
