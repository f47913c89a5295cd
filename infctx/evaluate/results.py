"""What the results of all measurements have in common, and the layout of their tables."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from infctx.data.formats.types import Json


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
