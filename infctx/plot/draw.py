"""Draw the plot: five panels, with a color for each run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator

from infctx.figures import new_figure
from infctx.plot.logs import GRADIENT_NORM, KILOTOKENS_PER_SECOND, LEARNING_RATE, LOSS, TOKENS, VALIDATION_LOSS, Curve
from infctx.plot.runs import LoggedRun

_POINTS = 1200  # More than a panel has pixels.
_MARKED_POINTS = 40
_WINDOWS_PER_RUN = 30
_MIN_WINDOW = 5
_LOGARITHMIC_FROM_RATIO = 50
_LINE_STYLES = ("-", "--", "-.")
_LABEL_LENGTH = 60
_RESUMED: dict[str, Any] = {"linestyle": ":", "linewidth": 1}
_NOT_FINITE: dict[str, Any] = {"linestyle": "", "marker": "x", "markersize": 6}


@dataclass(frozen=True)
class Panel:
    metric: str
    title: str
    average: Callable[[np.ndarray], Any] | None = None
    starts_at_zero: bool = False
    factor: float = 1


# Norm and speed are smoothed by the median, so that one spike does not lift a whole window.
PANELS = (
    Panel(LOSS, "Training loss", np.mean),
    Panel(VALIDATION_LOSS, "Validation loss"),
    Panel(LEARNING_RATE, "Learning rate", starts_at_zero=True),
    Panel(GRADIENT_NORM, "Gradient norm, before clipping", np.median),
    Panel(KILOTOKENS_PER_SECOND, "Tokens per second", np.median, starts_at_zero=True, factor=1000),
)


@dataclass(frozen=True)
class View:
    by_tokens: bool = False
    window: int | None = None
    """How many steps are averaged. None picks a fraction of each run."""
    from_step: int = 0


def draw(runs: Sequence[LoggedRun], labels: Sequence[str], view: View) -> Figure:
    columns = max(1, min(6, 130 // (8 + max(len(_shortened(label)) for label in labels))))
    figure, grid = new_figure(nrows=2, ncols=3, sharex=True, figsize=(13, 7.5 + 0.22 * len(runs) / columns))
    grid[0, 1].remove()
    grid[0, 0].set_subplotspec(grid[0, 0].get_gridspec()[0, :2])
    styles: list[dict[str, Any]] = [
        {"color": f"C{index % 10}", "linestyle": _LINE_STYLES[index // 10 % len(_LINE_STYLES)]}
        for index in range(len(runs))
    ]
    for panel, axes in zip(PANELS, figure.axes, strict=True):
        shown = [_draw_run(axes, panel, run, view, style) for run, style in zip(runs, styles, strict=True)]
        _scale_values(axes, panel, np.concatenate(shown))
        axes.set_title(panel.title, loc="left", fontsize=11)
        axes.set_xlabel("Tokens" if view.by_tokens else "Step")
        axes.tick_params(labelbottom=True)
    _scale_positions(figure.axes[0])

    keys = [Line2D([], [], label=_shortened(label), **style) for label, style in zip(labels, styles, strict=True)]
    drawn = {line.get_gid() for axes in figure.axes for line in axes.lines}
    for name, style in (("resumed", _RESUMED), ("NaN or infinite", _NOT_FINITE)):
        if name in drawn:
            keys.append(Line2D([], [], label=name, color="0.3", **style))
    figure.legend(handles=keys, loc="outside upper left", ncols=columns, frameon=False)
    return figure


def _draw_run(axes: Axes, panel: Panel, run: LoggedRun, view: View, style: dict[str, Any]) -> np.ndarray:
    """Draw one run in one panel, and return the values that the axis has to show."""

    def positions(steps: np.ndarray) -> np.ndarray:
        tokens = run.curves[TOKENS]
        if not view.by_tokens:
            return steps
        if run.logs[0].is_resumed:
            return np.interp(steps, tokens.steps, tokens.values)
        return np.interp(steps, np.r_[0, tokens.steps], np.r_[0, tokens.values])

    curve = run.curves[panel.metric]
    curve = Curve(curve.steps, curve.values * panel.factor)[curve.steps >= view.from_step]
    finite, nonfinite = curve[np.isfinite(curve.values)], curve.steps[~np.isfinite(curve.values)]
    raw, window = thinned(finite), _window(run, view)
    if panel.average and window > 1 and len(finite) > 2:
        axes.plot(positions(raw.steps), raw.values, color=style["color"], alpha=0.22, linewidth=0.8)
        smooth = smoothed(finite, window, panel.average)
        axes.plot(positions(smooth.steps), smooth.values, zorder=3, **style)
    else:
        marker = "o" if len(raw) <= _MARKED_POINTS else ""
        axes.plot(positions(raw.steps), raw.values, marker=marker, markersize=3.5, **style)
    if len(nonfinite):
        # Draw at most one cross for each pixel.
        nonfinite = nonfinite[np.unique(nonfinite * _POINTS // (curve.steps[-1] + 1), return_index=True)[1]]
        along_top = {"transform": axes.get_xaxis_transform(), "color": style["color"], "gid": "NaN or infinite"}
        axes.plot(positions(nonfinite), np.full(len(nonfinite), 0.98), **along_top, **_NOT_FINITE)
    for log in run.logs[1:]:
        if log.first_step > view.from_step:
            place = positions(np.array([log.first_step - 1]))[0]
            axes.axvline(place, color=style["color"], gid="resumed", **_RESUMED)
    return raw.values


def _window(run: LoggedRun, view: View) -> int:
    """Return how many logged values to average."""
    if view.window is None:
        shown = int((run.curves[LOSS].steps >= view.from_step).sum())
        return max(shown // _WINDOWS_PER_RUN, min(_MIN_WINDOW, shown // _MIN_WINDOW)) | 1
    return max(1, view.window // run.logs[-1].interval)


def thinned(curve: Curve) -> Curve:
    """Downsample a curve to its ends and the lowest and highest point of each bucket, so that no spike is lost."""
    if len(curve) <= 2 * _POINTS:
        return curve
    edges = np.linspace(0, len(curve), _POINTS + 1).astype(int)
    parts = zip(edges, np.split(curve.values, edges[1:-1]), strict=False)
    extremes = [start + index for start, values in parts for index in (values.argmin(), values.argmax())]
    return curve[np.unique([0, *extremes, len(curve) - 1])]


def smoothed(curve: Curve, window: int, average: Callable[[np.ndarray], Any]) -> Curve:
    """Return a centered moving average. Its window widens gradually, since a run's first steps change fastest."""
    centers = np.unique(np.linspace(0, len(curve) - 1, _POINTS).round().astype(int))
    window = max(window, len(curve) // _POINTS + 1)  # Every step counts in some point.
    before, after = np.minimum(window // 2, centers), np.minimum((window - 1) // 2, centers)
    values = [
        average(curve.values[start:end]) for start, end in zip(centers - before, centers + after + 1, strict=True)
    ]
    return Curve(curve.steps[centers], np.array(values))


def _scale_values(axes: Axes, panel: Panel, values: np.ndarray) -> None:
    positive = values[values > 0]
    if not len(values):
        axes.text(0.5, 0.5, "no values", transform=axes.transAxes, ha="center", va="center", color="0.5")
        axes.set_yticks([])
    elif panel.starts_at_zero:
        axes.set_ylim(0, 1.08 * values.max() or 1)
        axes.yaxis.set_major_formatter(lambda value, _: _plain(value))
    elif len(positive) == len(values) and positive.max() > _LOGARITHMIC_FROM_RATIO * positive.min():
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(lambda value, _: _plain(value))
        axes.yaxis.set_minor_formatter(LogFormatter(labelOnlyBase=True))
    else:
        axes.ticklabel_format(axis="y", useOffset=False)


def _scale_positions(axes: Axes) -> None:
    """Set the limits and ticks of the x axis, which all panels share."""
    start, end = axes.get_xlim()
    if end - start < 2:
        axes.set_xlim(round((start + end) / 2) - 1, round((start + end) / 2) + 1)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
    millions = EngFormatter(sep="")
    is_short = end < 100_000 or end - start < end / 100
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:,.0f}" if is_short else millions(x).replace("G", "B"))


def _plain(value: float) -> str:
    """Format a number as 6e-4, 0.5 or 12,000."""
    if value == 0 or 0.01 <= abs(value) < 1e7:
        return f"{value:,.7g}"
    mantissa, exponent = f"{value:.2e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def _shortened(label: str) -> str:
    half = _LABEL_LENGTH // 2
    return label if len(label) <= _LABEL_LENGTH else f"{label[: half - 1]}…{label[-half:]}"
