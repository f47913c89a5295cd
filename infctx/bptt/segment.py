"""The unit of work that the layout makes and the sweep runs."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Segment:
    """One call of the model, in host memory. If it needs the state, it has no more lanes than the one before."""

    tokens: Tensor
    """[lanes, width]"""
    resets: Tensor
    """[lanes, width]: where an example starts."""
    positions: Tensor
    """[M]: the trained positions, as indices into the flattened tokens."""
    targets: Tensor
    """[M]"""
    weights: Tensor
    """[M]"""
    needs_state: bool
    """Whether an example runs on from the previous segment."""
    gradient_rows: Tensor
    """[lanes]: the lanes whose gradient flows back into the previous segment."""

    @classmethod
    def dummy(cls) -> "Segment":
        """One token and nothing to learn, for a rank that must take part in a pass."""
        token, nothing = torch.zeros(1, 1, dtype=torch.int64), torch.zeros(0, dtype=torch.int64)
        return cls(token, token.bool(), nothing, nothing, nothing.double(), False, token[0].bool())
