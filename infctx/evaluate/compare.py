"""The results of one or more models, side by side in a table and in one plot."""

import logging
import math
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import numpy as np

from infctx.errors import UserError
from infctx.evaluate.lambada import LambadaResult
from infctx.evaluate.loss import LossResult
from infctx.evaluate.passkey import PasskeyResult, share_found
from infctx.evaluate.report import THIN, TITLE_WIDTH, aligned, figure_text, mark_positions
from infctx.evaluate.tasks import TaskScore, TasksResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

Result: TypeAlias = LossResult | PasskeyResult | LambadaResult | TasksResult
Kind = TypeVar("Kind", bound=Result)
Key = TypeVar("Key")

_MARKERS = "osD^vP"
_PANELS_PER_ROW = 3


def compare(results: Mapping[str, Result], plot: str | Path | None = None) -> str:
    """Return the table, after saving the plot if it is asked for."""
    if not isinstance(results, Mapping) or len(set(map(type, results.values()))) != 1:
        raise UserError("Pass results of one kind by name, as in {'base': result, 'tuned': other_result}.")
    losses = _of_kind(results, LossResult).values()
    if len({result.tokenizer for result in losses}) > 1:
        log.warning("The models have different tokenizers, so only their bits per byte can be compared.")
    elif len({result.tokens for result in losses}) > 1:
        log.warning(
            "The models were scored on different tokens, so their losses cannot be compared. "
            "To read the data in one template for all, add -c CONFIG."
        )
    if plot:
        from infctx.figures import save_figure

        log.info(f"Wrote {save_figure(comparison_figure(results), plot)}.")
    columns = [_scores(result) for result in results.values()]
    rows = [
        [" ".join(key).strip(), *(figure_text(column[key].value if key in column else None) for column in columns)]
        for key in _distinct(key for column in columns for key in column)
    ]
    return aligned([["", *results], *rows], left=1)


def comparison_figure(results: Mapping[str, Result]) -> "Figure":
    if losses := _of_kind(results, LossResult):
        return _position_curves(losses)
    if passkeys := _of_kind(results, PasskeyResult):
        return _recall_curves(passkeys)
    return _bars({name: _scores(result) for name, result in results.items()})


def _of_kind(results: Mapping[str, Result], kind: type[Kind]) -> dict[str, Kind]:
    return {name: result for name, result in results.items() if isinstance(result, kind)}


def _distinct(items: Iterable[Key]) -> list[Key]:
    return list(dict.fromkeys(items))


def _scores(result: Result) -> dict[tuple[str, str], TaskScore]:
    """Return the main figures of a result, by task and metric."""
    if isinstance(result, TasksResult):
        return {(score.task, score.metric): score for score in result.scores}
    if isinstance(result, LossResult):
        task, values = "", {"Loss": result.loss, "Perplexity": result.perplexity, "Bits per byte": result.bits_per_byte}
    elif isinstance(result, LambadaResult):
        task, values = "LAMBADA", {"accuracy": result.accuracy, "perplexity": result.perplexity}
    else:
        task, values = "Recall at", {f"{length:,} tokens": share for length, share in _recall(result).items()}
    return {(task, name): TaskScore(task, name, value) for name, value in values.items() if value is not None}


def _recall(result: PasskeyResult) -> dict[int, float]:
    lengths = _distinct(cell.length for cell in result.cells)
    return {length: share_found([cell for cell in result.cells if cell.length == length]) for length in lengths}


def _position_curves(results: Mapping[str, LossResult]) -> "Figure":
    from infctx.figures import new_figure

    figure, axes = new_figure()
    lines = []
    for index, result in enumerate(results.values()):
        bins, style = result.by_position, {"color": f"C{index}", "marker": _MARKERS[index % len(_MARKERS)]}
        centers = np.sqrt([one.first * (one.last + 1.0) for one in bins])
        axes.plot(centers, [one.loss for one in bins], ":", markerfacecolor="white", **style)
        lines += axes.plot(centers, [math.nan if one.is_thin else one.loss for one in bins], **style)
        errors = [2 * (one.standard_error or math.nan) for one in bins]
        axes.errorbar(centers, [one.loss for one in bins], errors, fmt="none", ecolor=f"C{index}", alpha=0.5, capsize=3)
    bins = sorted((one for result in results.values() for one in result.by_position), key=lambda one: one.first)
    mark_positions(axes, bins)
    hollow = f"\nHollow: {THIN}" if any(one.is_thin for one in bins) else ""
    axes.set(ylabel="loss per token", title=f"Loss by position, with 2 standard errors{hollow}")
    axes.legend(lines, list(results))
    return figure


def _recall_curves(results: Mapping[str, PasskeyResult]) -> "Figure":
    from matplotlib.ticker import NullLocator

    from infctx.figures import new_figure

    figure, axes = new_figure()
    for index, recall in enumerate(map(_recall, results.values())):
        # Hollow markers of several shapes stay visible where the curves coincide.
        marker = _MARKERS[index % len(_MARKERS)]
        axes.plot(list(recall), [100 * share for share in recall.values()], marker=marker, fillstyle="none", ms=9)
    axes.set(
        xscale="log", xlabel="tokens in the prompt", ylabel="% of keys found", ylim=(-4, 104), title="Passkey test"
    )
    lengths = sorted({cell.length for result in results.values() for cell in result.cells})
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.legend(axes.lines, list(results))
    return figure


def _bars(columns: Mapping[str, Mapping[tuple[str, str], TaskScore]]) -> "Figure":
    """Draw a panel for each metric, since their scales differ, with a group of bars for each task."""
    from matplotlib.patches import Patch

    from infctx.figures import new_figure

    keys = _distinct(key for column in columns.values() for key in column)
    if not (metrics := _distinct(metric for _, metric in keys)):
        raise UserError("The tasks have no numeric metric to plot. Remove --plot.")
    tasks = {metric: [task for task, own in keys if own == metric] for metric in metrics}
    across = min(len(metrics), _PANELS_PER_ROW)
    down = math.ceil(len(metrics) / across)
    height = 0.9 + max(map(len, tasks.values())) * (0.15 + 0.25 * len(columns))
    size = (max(7, 4.5 * across), 1 + down * height)
    figure, panels = new_figure(nrows=down, ncols=across, squeeze=False, figsize=size)
    for axes, metric in zip(panels.flat, metrics, strict=False):
        _draw_bars(axes, metric, tasks[metric], list(columns.values()))
    for axes in panels.flat[len(metrics) :]:
        axes.remove()
    patches = [Patch(color=f"C{index}") for index in range(len(columns))]
    figure.legend(patches, list(columns), loc="outside lower center", ncols=across)
    has_errors = any(score.standard_error for column in columns.values() for score in column.values())
    figure.suptitle("Scores, with 2 standard errors" if has_errors else "Scores")
    return figure


def _draw_bars(axes: "Axes", metric: str, tasks: list[str], columns: list[Mapping[tuple[str, str], TaskScore]]) -> None:
    thickness = 0.8 / len(columns)
    for index, column in enumerate(columns):
        scores = [column.get((task, metric), TaskScore(task, metric, math.nan)) for task in tasks]
        places = np.arange(len(tasks)) - 0.4 + (index + 0.5) * thickness
        errors = [2 * (score.standard_error or 0) for score in scores]
        bars = axes.barh(places, [score.value for score in scores], thickness, xerr=errors, color=f"C{index}")
        axes.bar_label(bars, fmt="%.4g", padding=3, fontsize="small")
    axes.set_yticks(range(len(tasks)), tasks)
    axes.set_title(textwrap.fill(f"{int(metric):,} tokens" if metric.isdecimal() else metric, TITLE_WIDTH))
    axes.margins(x=0.25)
    if all(score.value >= 0 for column in columns for score in column.values() if score.metric == metric):
        axes.set_xlim(left=0)
    axes.grid(False, axis="y")
    axes.invert_yaxis()
