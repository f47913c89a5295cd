"""The results of one or more models, side by side in a table and in one plot. Only plotting imports matplotlib."""

import logging
import math
import textwrap
from collections.abc import Mapping
from dataclasses import astuple
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from infctx.console import counted, showing_logs
from infctx.errors import UserError
from infctx.evaluate.loss import THIN, LossResult
from infctx.evaluate.measurement import Result, Score, aligned, score_text
from infctx.evaluate.passkey import PasskeyResult
from infctx.evaluate.rows import SPLIT_NAMES

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

_MARKERS = "osD^vP"
_PANELS_PER_ROW = 3
_MOST_TICKS = 12
_TITLE_WIDTH = 60  # matplotlib's own wrapping would read a file name with two $ as a formula.


def compare(results: Mapping[str, Result], plot: str | Path | None = None) -> str:
    """Return a table of several models' results of one kind, given by name. With `plot`, also draw them in one file."""
    if not isinstance(results, Mapping) or len(set(map(type, results.values()))) != 1:
        raise UserError("Pass results of one kind by name, as in {'base': result, 'tuned': other_result}.")
    losses = [result for result in results.values() if isinstance(result, LossResult)]
    with showing_logs():
        if len({result.tokenizer for result in losses}) > 1:
            log.warning("The models have different tokenizers, so only their bits per byte can be compared.")
        elif len({result.tokens for result in losses}) > 1:
            log.warning(
                "The models were scored on different tokens, so their losses cannot be compared. "
                "To read the data in one template for all, add -c CONFIG."
            )
        if plot:
            save_plot(results, plot)
    rows = [
        [" ".join(key).strip(), *(score_text(scores[name].value) if name in scores else "" for name in results)]
        for key, scores in _side_by_side(results).items()
    ]
    return aligned([["", *results], *rows], left=1)


def save_plot(results: Mapping[str, Result], path: str | Path) -> None:
    from infctx.figures import save_figure

    log.info(f"Wrote {save_figure(comparison_figure(results), path)}.")


def comparison_figure(results: Mapping[str, Result]) -> "Figure":
    if losses := {name: result for name, result in results.items() if isinstance(result, LossResult)}:
        return _position_curves(losses)
    if passkeys := {name: result for name, result in results.items() if isinstance(result, PasskeyResult)}:
        return _recall_curves(passkeys) if len(passkeys) > 1 else _heat_map(*passkeys.popitem())
    return _bars(results)


def _side_by_side(results: Mapping[str, Result]) -> dict[tuple[str, str], dict[str, Score]]:
    """Return the scores by task and metric, and then by model."""
    scores: dict[tuple[str, str], dict[str, Score]] = {}
    for name, result in results.items():
        for score in result.main_scores():
            scores.setdefault((score.task, score.metric), {})[name] = score
    return scores


def _position_curves(results: Mapping[str, LossResult]) -> "Figure":
    """Plot the loss by position, and below it the number of documents that reach each position."""
    from infctx.figures import new_figure

    figure, (axes, below) = new_figure(nrows=2, sharex=True, height_ratios=[4, 1], figsize=(8, 5.5))
    legend = {}
    for index, (name, result) in enumerate(results.items()):
        first, last, _, documents, loss, error, thin = np.array([*map(astuple, result.by_position)], float).T
        centers, style = np.sqrt(first * (last + 1)), {"color": f"C{index}", "marker": _MARKERS[index % len(_MARKERS)]}
        axes.errorbar(centers, loss, 2 * error, linestyle=":", markerfacecolor="white", capsize=3, **style)
        (legend[name],) = axes.plot(centers, np.where(thin, math.nan, loss), zorder=3, **style)
        below.bar(first, documents, last + 1 - first, align="edge", color=f"C{index}", alpha=0.3, edgecolor="white")
    bins = sorted((one for result in results.values() for one in result.by_position), key=lambda one: one.last)
    if result.window and result.window < bins[-1].last:
        legend[f"window of {counted(result.window, 'token')}"] = axes.axvline(result.window, color="0.4", ls="--")
    data = Path(result.data).absolute().name if result.data else SPLIT_NAMES[result.split]
    title = textwrap.fill(f"Loss by position on {data}, with 2 standard errors", _TITLE_WIDTH)
    axes.set(ylabel="loss per token", title=f"{title}\nHollow: {THIN}" if any(one.thin for one in bins) else title)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.legend(legend.values(), legend.keys())

    below.set(ylabel="documents", xlabel="position: tokens before it in its document")
    below.locator_params(axis="y", nbins=3, integer=True)
    powers = range(bins[0].first.bit_length() - 1, bins[-1].first.bit_length() + 1)
    _set_log_ticks(below, [2**power for power in powers[:: math.ceil(len(powers) / _MOST_TICKS)]])
    return figure


def _heat_map(name: str, result: PasskeyResult) -> "Figure":
    from infctx.figures import new_figure

    lengths, depths = list(result.by_length()), sorted({cell.depth for cell in result.cells})
    figure, axes = new_figure(figsize=(max(7, 2.5 + 0.75 * len(lengths)), max(4, 1.5 + 0.35 * len(depths))))
    percent = np.zeros((len(depths), len(lengths)))
    for cell in result.cells:
        row, column = depths.index(cell.depth), lengths.index(cell.length)
        percent[row, column] = 100 * cell.found / cell.trials
        color = "white" if percent[row, column] < 50 else "black"
        axes.text(column, row, f"{cell.found}/{cell.trials}", ha="center", va="center", color=color)
    figure.colorbar(axes.imshow(percent, cmap="viridis", vmin=0, vmax=100, aspect="auto"), label="% of keys found")
    axes.grid(False)
    axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
    axes.set_yticks(range(len(depths)), [f"{depth}%" for depth in depths])
    axes.set(xlabel="tokens in the prompt", ylabel="depth of the key (0% is furthest away)")
    axes.set_title(textwrap.fill(f"Passkey test: {Path(name).name}", _TITLE_WIDTH))
    return figure


def _recall_curves(results: Mapping[str, PasskeyResult]) -> "Figure":
    from infctx.figures import new_figure

    figure, axes = new_figure()
    recalls = [result.recall() for result in results.values()]
    # Hollow markers of several shapes stay visible where the curves coincide.
    for recall, marker in zip(recalls, cycle(_MARKERS)):
        axes.plot(list(recall), [100 * share for share in recall.values()], marker=marker, fillstyle="none", ms=9)
    axes.set(xlabel="tokens in the prompt", ylabel="% of keys found", ylim=(-4, 104), title="Passkey test")
    _set_log_ticks(axes, sorted({length for recall in recalls for length in recall}))
    axes.legend(axes.lines, list(results))
    return figure


def _set_log_ticks(axes: "Axes", ticks: list[int]) -> None:
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.minorticks_off()


def _bars(results: Mapping[str, Result]) -> "Figure":
    """Draw a panel for each metric, since their scales differ, with a group of bars for each task."""
    from infctx.figures import new_figure

    scores = _side_by_side(results)
    if not (tasks := {metric: [task for task, own in scores if own == metric] for _, metric in scores}):
        raise UserError("The tasks have no numeric metric to plot. Remove --plot.")
    across, down = min(len(tasks), _PANELS_PER_ROW), math.ceil(len(tasks) / _PANELS_PER_ROW)
    height = 0.9 + max(map(len, tasks.values())) * (0.15 + 0.25 * len(results))
    size, thickness = (max(7, 4.5 * across), 1 + down * height), 0.8 / len(results)
    figure, panels = new_figure(nrows=down, ncols=across, squeeze=False, figsize=size)
    legend = {}
    for axes, (metric, names) in zip(panels.flat, tasks.items(), strict=False):
        for index, model in enumerate(results):
            own = [scores[task, metric].get(model, Score(task, metric, math.nan)) for task in names]
            places = np.arange(len(names)) - 0.4 + (index + 0.5) * thickness
            values, errors = [score.value for score in own], [2 * (score.standard_error or 0) for score in own]
            legend[model] = bars = axes.barh(places, values, thickness, xerr=errors, color=f"C{index}")
            axes.bar_label(bars, fmt="%.4g", padding=3, fontsize="small")
        axes.set_yticks(range(len(names)), names)
        axes.set_title(textwrap.fill(f"{int(metric):,} tokens" if metric.isdecimal() else metric, _TITLE_WIDTH))
        axes.margins(x=0.25)
        if all(score.value >= 0 for task in names for score in scores[task, metric].values()):
            axes.set_xlim(left=0)
        axes.grid(False, axis="y")
        axes.invert_yaxis()
    for axes in panels.flat[len(tasks) :]:
        axes.remove()
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=across)
    has_errors = any(score.standard_error for row in scores.values() for score in row.values())
    figure.suptitle("Scores, with 2 standard errors" if has_errors else "Scores")
    return figure
