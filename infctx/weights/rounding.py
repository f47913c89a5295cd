"""Round weights to 16 bits without losing a fine-tune.

A short run moves most weights by less than half a bf16 step, so rounding to the nearest value would put them back where
they began. Stochastic rounding picks one of the two neighbors with probabilities that keep the mean.
"""

import zlib

import torch
from torch import Tensor

_ENTRIES_AT_ONCE = 1 << 18


def rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a contiguous copy in `dtype`. Values that it can hold stay as they are, and equal inputs round alike."""
    tensor = tensor.detach()
    result = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
    if dtype.itemsize > 2 or tensor.dtype == dtype:
        return result
    parts = zip(tensor.reshape(-1).split(_ENTRIES_AT_ONCE), result.view(-1).split(_ENTRIES_AT_ONCE), strict=True)
    for part, nearest in parts:
        exact = part.float().contiguous()
        error = exact - nearest
        if not error.any():
            continue
        # The bits of a float count its steps away from zero.
        other = (nearest.view(torch.int16) + (exact.abs() - nearest.abs()).sign().to(torch.int16)).view(dtype)
        chance = error / (other.float() - nearest)
        # Seeded by the values: with a fixed seed, the same weights would lose their updates in every export.
        draws = torch.rand(len(exact), generator=torch.Generator().manual_seed(zlib.crc32(exact.numpy().data)))
        nearest.copy_(other.where(draws < chance, nearest))
    return result
