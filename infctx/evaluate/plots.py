"""The results as figures."""

import math
import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from infctx.console import counted
from infctx.evaluate.passages import Window
from infctx.evaluate.passkey import PasskeyCell
from infctx.evaluate.positions import PositionBin
from infctx.evaluate.tables import THIN
from infctx.figures import new_figure

_MOST_TICKS = 12
_TITLE_WIDTH = 60  # matplotlib's own wrapping would read a file name with two $ as a formula.


def position_figure(bins: Sequence[PositionBin], title: str, window: Window | None = None) -> Figure:
    """The lower panel shows where the short documents have ended, and the curve is about other text."""
    figure, (losses, documents) = new_figure(nrows=2, sharex=True, height_ratios=[4, 1], figsize=(8, 5.5))
    centres = np.sqrt([one.first * (one.last + 1.0) for one in bins])
    means, thin = np.array([one.loss for one in bins]), np.array([one.is_thin for one in bins])
    errors = np.array([math.nan if one.standard_error is None else 2 * one.standard_error for one in bins])
    losses.plot(centres, means, ":", color="0.6")
    losses.errorbar(centres, means, errors, fmt="none", ecolor="C0", alpha=0.6, capsize=3)
    if not thin.all():
        losses.plot(centres, np.where(thin, math.nan, means), "o-", color="C0", label="mean, with 2 standard errors")
    if thin.any():
        losses.plot(centres[thin], means[thin], "o", color="0.45", markerfacecolor="white", label=THIN)
    if window and window.size < bins[-1].last:
        losses.axvline(window.size, color="C1", linestyle="--", label=f"window of {counted(window.size, 'token')}")
    losses.set_ylabel("loss per token")
    losses.set_title(textwrap.fill(title, _TITLE_WIDTH))
    losses.ticklabel_format(axis="y", useOffset=False)
    losses.legend()

    widths = [one.last + 1 - one.first for one in bins]
    counts = [one.documents for one in bins]
    documents.bar([one.first for one in bins], counts, widths, align="edge", color="0.75", edgecolor="white")
    documents.set(xscale="log", xlabel="position: tokens before it in its document", ylabel="documents")
    documents.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    powers = range(bins[0].first.bit_length() - 1, bins[-1].first.bit_length() + 1)
    ticks = [2**power for power in powers[:: math.ceil(len(powers) / _MOST_TICKS)]]
    documents.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    documents.xaxis.set_minor_locator(NullLocator())
    return figure


def passkey_figure(cells: Sequence[PasskeyCell], title: str) -> Figure:
    lengths, depths = sorted({cell.length for cell in cells}), sorted({cell.depth for cell in cells})
    figure, axes = new_figure(figsize=(max(7, 2.5 + 0.75 * len(lengths)), max(4, 1.5 + 0.35 * len(depths))))
    shares = np.zeros((len(depths), len(lengths)))
    for cell in cells:
        row, column = depths.index(cell.depth), lengths.index(cell.length)
        shares[row, column] = share = 100 * cell.found / cell.trials
        color = "white" if share < 50 else "black"
        axes.text(column, row, f"{cell.found}/{cell.trials}", ha="center", va="center", color=color)
    image = axes.imshow(shares, cmap="viridis", vmin=0, vmax=100, aspect="auto")
    figure.colorbar(image, label="% of keys found")
    axes.grid(False)
    axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
    axes.set_yticks(range(len(depths)), [f"{depth}%" for depth in depths])
    axes.set(xlabel="tokens in the prompt", ylabel="depth of the key (0% is furthest away)")
    axes.set_title(textwrap.fill(title, _TITLE_WIDTH))
    return figure
