"""What all measurements have in common: the model's setup, the form of a result, and the layout of tables."""

import logging
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypedDict

from infctx.config.load import Config
from infctx.config.model import ModelOptions
from infctx.config.trainer import read_precision
from infctx.data.formats.types import Json
from infctx.evaluate.options import require_positive
from infctx.evaluate.scorer import Scorer, Workers
from infctx.ops.devices import choose_device, usable_precision
from infctx.tokenizer import Tokenizer
from infctx.weights.load import ModelFiles
from infctx.weights.metadata import ModelMetadata, tokenizer_for

log = logging.getLogger(__name__)


class Hardware(TypedDict, total=False):
    """The arguments that all measurements share. `api.evaluate` describes them, and `Setup` has their defaults."""

    device: str
    devices: int
    precision: str | int | None
    ctx_len: int
    microbatch_size: int | None


class Setup:
    """The model under evaluation and how it runs. The weights are loaded last, after everything else is checked."""

    def __init__(
        self,
        model: str | Path | ModelFiles,
        config: Config,
        device: str = "auto",
        devices: int = 1,
        precision: str | int | None = None,
        ctx_len: int = 1024,
        microbatch_size: int | None = None,
    ) -> None:
        require_positive(ctx_len=ctx_len, microbatch_size=microbatch_size)
        self.files = files = _with_configured_files(ModelFiles.of(model), config.model)
        self.device = choose_device(device)
        # A config that has only data keys says nothing about the precision.
        if not precision and any(name.startswith(("model.", "trainer.")) for name in config.stated):
            precision = config.trainer.precision
        self.metadata = ModelMetadata.read(files.spec().vocab_size, files.state, files.adapter, files.path)
        self.precision = usable_precision(read_precision(precision) if precision else None, self.device)
        self.workers = None if devices == 1 else Workers(files, self.precision, self.device, devices)
        self._data, self._sizes = config.data, (ctx_len, microbatch_size or (1 if self.device.type == "cpu" else 8))

    def settings(self, **others: object) -> dict[str, object]:
        """Return the `settings` of a result."""
        files = {"adapter": self.files.adapter, "state": self.files.state}
        return {**files, "device": str(self.device), "precision": self.precision, **others}

    def load_tokenizer(self, name: str | None) -> Tokenizer:
        """Load the named tokenizer, else the config's, else the model's own."""
        name, settings = name or self._data.tokenizer, self._data.autoTokenizer
        return tokenizer_for(
            self.metadata, None if name == "binidx" else name, {"auto_tokenizer": settings} if settings else None
        )

    def load_scorer(self, task: str, total: int | None = None) -> Scorer:
        """Announce the task with its number of tokens, and load the weights."""
        where = f"{self.workers.ranks} x {self.device.type}" if self.workers else self.device
        amount = "" if total is None else f": {total:,} tokens to read"
        log.info(f"{task}{amount}, on {where} at precision {self.precision}.")
        model, autocast = self.files.load_frozen(self.precision, self.device)
        return Scorer(model, *self._sizes, autocast, self.workers)


def _with_configured_files(files: ModelFiles, options: ModelOptions) -> ModelFiles:
    """Add the config's adapter and state if the model is its `load_model`. A checkpoint of the run holds its own."""
    if options.quantization:
        log.warning(
            f"model.quantization is not applied: {str(files.path)!r} is measured as it is, so `infctx validate` "
            "gives a slightly different loss."
        )
    if Path(str(options.load_model)).expanduser().resolve() != Path(files.path).expanduser().resolve():
        return files
    for name in ("adapter", "state"):
        if (path := getattr(options, f"load_{name}")) and not getattr(files, name):
            log.info(f"Applying the config's model.load_{name}, {path!r}.")
            files = replace(files, **{name: path})
    return files


@dataclass(frozen=True)
class Score:
    task: str
    metric: str
    """For a task of the harness, its name there, followed by that of the task's filter if it has one."""
    value: float
    standard_error: float | None = None
    rows: int | None = None
    num_fewshot: int | None = None


@dataclass(frozen=True, kw_only=True)
class Result(ABC):
    """`evaluate --json` prints the settings and the fields, apart from the row scores."""

    tokenizer: str | None = None
    settings: Mapping[str, object] = field(default_factory=dict, repr=False, compare=False)
    """How it was measured: the adapter, state, device and precision, and the choice of data."""
    row_scores: list[dict[str, Json]] = field(default_factory=list, repr=False)
    """docs/evaluating.md lists the keys. The loss and the tasks have them only on request."""

    @abstractmethod
    def table(self) -> str:
        """Return what the command prints."""

    @abstractmethod
    def main_scores(self) -> list[Score]:
        """Return the figures by which models are compared."""


def scores_of(task: str, values: Mapping[str, float | None]) -> list[Score]:
    return [Score(task, metric, value) for metric, value in values.items() if value is not None]


def score_text(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.4e}" if abs(value) >= 1e9 else f"{value:,.4f}"


def perplexity_of(loss: float) -> float | None:
    """Return e to the power of the loss, or None if that is too large for a float."""
    return math.exp(loss) if loss < math.log(sys.float_info.max) else None


def perplexity_text(perplexity: float | None) -> str:
    return "too large to show" if perplexity is None else f"{perplexity:,.2f}"


def aligned(rows: list[list[str]], left: int = 0) -> str:
    """Lay out a table whose first `left` columns are flush left, and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'<' if index < left else '>'}{width}" for index, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)
