"""The plot that these notebooks share."""

import matplotlib.pyplot as plt
from datasets import load_from_disk


def plot_lengths(data_path: str) -> None:
    """How long the training samples are, and how much of each is trained."""
    masks = list(load_from_disk(data_path)["train"]["attention_mask"])
    plt.figure(figsize=(6, 2.5))
    plt.hist([[len(mask) for mask in masks], [sum(mask[1:]) for mask in masks]], label=["all tokens", "trained tokens"])
    plt.xlabel("tokens in a sample")
    plt.ylabel("samples")
    plt.legend()
    plt.show()
