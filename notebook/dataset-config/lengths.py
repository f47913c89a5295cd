"""The plot that these notebooks share."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import MaxNLocator

from infctx.api import PreparedData

BINS = 50


def plot_lengths(data: PreparedData) -> None:
    """Plot how long the training samples are, and how much of each is trained."""
    masks = [sample.mask for sample in data.train]
    counts = {"All tokens": [len(mask) for mask in masks], "Trained tokens": [mask[1:].sum() for mask in masks]}
    longest = max(counts["All tokens"])
    width = longest // BINS + 1  # A whole number of tokens, so that every bin holds as many lengths.
    edges = np.arange(0, longest + width + 1, width) - 0.5
    _, panels = plt.subplots(1, 2, figsize=(8, 2.5), sharex=True, sharey=True, layout="constrained")
    for panel, (label, values), color in zip(panels, counts.items(), ("tab:gray", "tab:green"), strict=True):
        panel.hist(values, edges, color=color, edgecolor="white", linewidth=0.5)
        panel.set_xlabel(f"{label} in a sample")
        panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        panel.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    panels[0].set_ylabel("Samples")
    plt.show()
