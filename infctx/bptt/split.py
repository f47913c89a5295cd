"""Chooses, for each step, how many ranks share each sample."""

import heapq
import math
from collections.abc import Iterable
from typing import Literal

from infctx.config.model import ModelOptions
from infctx.errors import UserError

# Together they are on the high side, so that a step is split only where that clearly pays.
_SUMMARY_COST = 1.15
"""The factor by which the span summaries lengthen a pass."""
EXCHANGE_TOKENS = 768
"""The time of one segment's exchanges, as the tokens that a GPU computes in it. See benchmarks/sequence_parallel.py."""


def check_split(requested: int | Literal["auto"], options: ModelOptions, ranks: int) -> None:
    if requested in ("auto", 1):
        return
    if requested not in _divisors(ranks):
        raise UserError(
            f"trainer.sequence_parallel is {requested}, which does not divide the number of devices, {ranks}. "
            f"Set it to {', '.join(map(str, _divisors(ranks)))} or auto, or change trainer.devices."
        )
    if _truncates(options):
        raise UserError(
            "trainer.sequence_parallel passes the gradient across segments, which model.bptt_truncated_learning "
            "forbids. Remove one of them."
        )


def choose_split(
    requested: int | Literal["auto"], lengths: Iterable[int], options: ModelOptions, batch_rows: int, ranks: int
) -> int:
    """Return the number of ranks for each sample. `auto` takes the one with which the busiest rank ends first."""
    if requested != "auto":
        return requested
    if ranks == 1 or _truncates(options):
        return 1
    longest_first = sorted(lengths, reverse=True)

    def cost(size: int) -> float:
        loads = [0] * (ranks // size)
        for length in longest_first:  # As `shard_examples` deals them out.
            heapq.heapreplace(loads, loads[0] + length)
        if size == 1:
            return max(loads)
        tokens = max(loads) / size
        rows = min(batch_rows, math.ceil(len(longest_first) / len(loads))) or 1
        segments = math.ceil(tokens / (rows * options.segment_length)) if options.bptt_learning else 1
        return _SUMMARY_COST * tokens + EXCHANGE_TOKENS * segments

    return min(_divisors(ranks), key=cost)


def _truncates(options: ModelOptions) -> bool:
    return options.bptt_learning and options.bptt_truncated_learning


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
