"""Evaluation results as tables and plots. Only the plots import matplotlib."""

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from infctx.console import counted
from infctx.evaluate.lambada import LambadaResult
from infctx.evaluate.loss import ENOUGH_DOCUMENTS, ENOUGH_TOKENS, LossResult, PositionBin
from infctx.evaluate.options import Window
from infctx.evaluate.passkey import PasskeyCell, share_found
from infctx.evaluate.tasks import TaskScore

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

THIN = f"fewer than {ENOUGH_DOCUMENTS} documents or {ENOUGH_TOKENS} tokens"
_MOST_TICKS = 12
TITLE_WIDTH = 60  # matplotlib's own wrapping would read a file name with two $ as a formula.


def loss_table(result: LossResult) -> str:
    bits = "unknown" if result.bits_per_byte is None else f"{result.bits_per_byte:.4f}"
    text = "" if result.bytes is None else f" ({counted(result.bytes, 'byte')} of text)"
    return (
        f"Loss           {result.loss:.4f}\n"
        f"Perplexity     {_perplexity_text(result.perplexity)}\n"
        f"Bits per byte  {bits}\n"
        f"Scored         {counted(result.tokens, 'token')}{text} in {counted(result.documents, 'document')}"
    )


def position_table(bins: Sequence[PositionBin]) -> str:
    rows = [
        [
            f"{one.first:,}" if one.first == one.last else f"{one.first:,} - {one.last:,}",
            f"{one.loss:.4f}",
            "" if one.standard_error is None else f"{one.standard_error:.4f}",
            f"{one.tokens:,}",
            f"{one.documents:,}",
            "*" if one.is_thin else "",
        ]
        for one in bins
    ]
    table = aligned([["Position", "Loss", "Std. error", "Tokens", "Documents", ""], *rows])
    return f"{table}\n* Rests on {THIN}." if any(one.is_thin for one in bins) else table


def passkey_table(cells: Sequence[PasskeyCell]) -> str:
    depths, lengths = sorted({cell.depth for cell in cells}), sorted({cell.length for cell in cells})
    rows = [["Tokens", *(f"depth {depth}%" for depth in depths), "all depths", "key's probability"]]
    for length in lengths:
        own = [cell for cell in cells if cell.length == length]
        probability = sum(cell.key_probability for cell in own) / len(own)
        found = (f"{cell.found}/{cell.trials}" for cell in own)
        rows.append([f"{length:,}", *found, f"{share_found(own):.0%}", f"{probability:.3g}"])
    found_in_all, trials = sum(cell.found for cell in cells), sum(cell.trials for cell in cells)
    return f"{aligned(rows)}\nFound {found_in_all:,} of {counted(trials, 'key')}. At depth 0% a key is furthest away."


def lambada_table(result: LambadaResult) -> str:
    return (
        f"Accuracy    {result.accuracy:.2%}\n"
        f"Perplexity  {_perplexity_text(result.perplexity)}\n"
        f"Scored      the last word of {counted(result.passages, 'passage')}"
    )


def tasks_table(scores: Sequence[TaskScore]) -> str:
    rows = [
        [
            score.task,
            score.metric,
            figure_text(score.value),
            figure_text(score.standard_error),
            *("" if count is None else f"{count:,}" for count in (score.rows, score.num_fewshot)),
        ]
        for score in scores
    ]
    return aligned([["Task", "Metric", "Value", "Std. error", "Rows", "Shots"], *rows], left=2)


def figure_text(value: float | None) -> str:
    return "" if value is None else f"{value:.4e}" if abs(value) >= 1e9 else f"{value:,.4f}"


def _perplexity_text(perplexity: float | None) -> str:
    return "too large to show" if perplexity is None else f"{perplexity:,.2f}"


def aligned(rows: list[list[str]], left: int = 0) -> str:
    """Lay out a table whose first `left` columns are flush left, and the others flush right."""
    formats = [
        f"{'<' if index < left else '>'}{max(map(len, column))}" for index, column in enumerate(zip(*rows, strict=True))
    ]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)


def position_figure(bins: Sequence[PositionBin], title: str, window: Window | None = None) -> "Figure":
    """Plot the loss by position, and below it the number of documents that reach each position."""
    from matplotlib.ticker import MaxNLocator

    from infctx.figures import new_figure

    figure, (losses, documents) = new_figure(nrows=2, sharex=True, height_ratios=[4, 1], figsize=(8, 5.5))
    centers = np.sqrt([one.first * (one.last + 1.0) for one in bins])
    means, thin = np.array([one.loss for one in bins]), np.array([one.is_thin for one in bins])
    errors = np.array([math.nan if one.standard_error is None else 2 * one.standard_error for one in bins])
    losses.plot(centers, means, ":", color="0.6")
    losses.errorbar(centers, means, errors, fmt="none", ecolor="C0", alpha=0.6, capsize=3)
    if not thin.all():
        losses.plot(centers, np.where(thin, math.nan, means), "o-", color="C0", label="mean, with 2 standard errors")
    if thin.any():
        losses.plot(centers[thin], means[thin], "o", color="0.45", markerfacecolor="white", label=THIN)
    if window and window.size < bins[-1].last:
        losses.axvline(window.size, color="C1", linestyle="--", label=f"window of {counted(window.size, 'token')}")
    losses.set_ylabel("loss per token")
    losses.set_title(textwrap.fill(title, TITLE_WIDTH))
    losses.ticklabel_format(axis="y", useOffset=False)
    losses.legend()

    widths = [one.last + 1 - one.first for one in bins]
    counts = [one.documents for one in bins]
    documents.bar([one.first for one in bins], counts, widths, align="edge", color="0.75", edgecolor="white")
    documents.set_ylabel("documents")
    documents.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    mark_positions(documents, bins)
    return figure


def mark_positions(axes: "Axes", bins: Sequence[PositionBin]) -> None:
    """Make the x axis logarithmic, with ticks at the edges of the sorted bins."""
    from matplotlib.ticker import NullLocator

    axes.set(xscale="log", xlabel="position: tokens before it in its document")
    powers = range(bins[0].first.bit_length() - 1, bins[-1].first.bit_length() + 1)
    ticks = [2**power for power in powers[:: math.ceil(len(powers) / _MOST_TICKS)]]
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def passkey_figure(cells: Sequence[PasskeyCell], title: str) -> "Figure":
    """Plot the share of keys found as a heat map."""
    from infctx.figures import new_figure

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
    axes.set_title(textwrap.fill(title, TITLE_WIDTH))
    return figure
