"""The loss that a sweep backpropagates."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Objective:
    """Next-token cross-entropy."""

    loss_threshold: float = 0.0
    """Tokens whose loss is at most this are left out, if it is positive."""
