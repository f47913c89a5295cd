"""Choose the training rows that each entry gives a datapack, from its weight or its share of the tokens."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from infctx.data.datapack.config import MAX_WEIGHT, Entry, naming
from infctx.data.packing import SHUFFLE_SEED
from infctx.errors import UserError


def chosen_rows(entries: list[Entry], lengths: list[np.ndarray]) -> list[np.ndarray]:
    """Return the indices of the rows to take from each entry, given the token counts of its rows."""
    by_weight = {
        number: _repeated(len(rows), _weighted_count(len(rows), entry.weight))
        for number, (entry, rows) in enumerate(zip(entries, lengths, strict=True))
        if entry.share is None
    }
    tokens = [int(rows[by_weight.get(number, slice(None))].sum()) for number, rows in enumerate(lengths)]
    total = _total_tokens(entries, tokens)
    return [
        by_weight[number] if entry.share is None else _with_tokens(entry, rows, entry.share * total)
        for number, (entry, rows) in enumerate(zip(entries, lengths, strict=True))
    ]


def rough_weights(entries: list[Entry], tokens: list[int]) -> list[float]:
    """Return about how often each entry's rows are taken, given the tokens that it has."""
    total = _total_tokens(entries, [entry.weight * own for entry, own in zip(entries, tokens, strict=True)])
    return [
        entry.share * total / own if entry.share else entry.weight for entry, own in zip(entries, tokens, strict=True)
    ]


def _total_tokens(entries: list[Entry], tokens: Sequence[float]) -> float:
    """Entries with a weight fill what the shares leave. If there are none, the mix ends where one entry runs out."""
    shares = [entry.share for entry in entries if entry.share]
    if len(shares) == len(entries):
        return min(own / share for own, share in zip(tokens, shares, strict=True))
    return sum(own for entry, own in zip(entries, tokens, strict=True) if not entry.share) / (1 - sum(shares))


def _with_tokens(entry: Entry, lengths: np.ndarray, wanted: float) -> np.ndarray:
    """Take as many rows as come nearest to `wanted` tokens, and at least one."""
    own = int(lengths.sum())
    with naming(entry.label):
        if not (own and wanted):
            raise UserError(
                "dataset_share cannot be met, since all training rows of this entry, or of those that it is measured "
                "against, are held out by another entry. Remove the entry that repeats another."
            )
        if wanted > MAX_WEIGHT * own:
            raise UserError(
                f"dataset_share is {entry.share:g}, which would repeat its {own:,} tokens {wanted / own:,.0f} times. "
                "Lower it, or lower the dataset_weight of the other entries."
            )
    copies, rest = divmod(round(wanted), own)
    reached = np.concatenate([[0], np.cumsum(lengths[_sampling_order(len(lengths))])])
    return _repeated(len(lengths), max(1, copies * len(lengths) + int(np.abs(reached - rest).argmin())))


def _repeated(rows: int, count: int) -> np.ndarray:
    """Take all rows as often as they fit into `count`, and a fixed sample of them for the rest."""
    copies, extra = divmod(count, max(1, rows))
    return np.concatenate([np.tile(np.arange(rows), copies), np.sort(_sampling_order(rows)[:extra])])


def _sampling_order(rows: int) -> np.ndarray:
    return np.random.default_rng(SHUFFLE_SEED).permutation(rows)


def _weighted_count(rows: int, weight: float) -> int:
    return max(min(1, rows), math.floor(Fraction(str(weight)) * rows + Fraction(1, 2)))
