"""Between the passes of a step: keep the ranks in lockstep where the strategy needs it, and give up if told to stop."""

from collections.abc import Callable
from enum import IntEnum

import torch
import torch.distributed as dist

from infctx.bptt.sweep import Turn


class Lockstep(IntEnum):
    """The passes in which ranks exchange tensors, and which all of them must therefore run together."""

    NONE = 0
    LAST_PASS = 1
    BACKWARD_PASSES = 2
    EVERY_PASS = 3


class Abandoned(Exception):
    """This rank gives the step up. From `BACKWARD_PASSES` on, all ranks do so at the same pass."""


def pace(lockstep: Lockstep, device: torch.device, should_stop: Callable[[], bool]) -> Callable[[Turn], Turn]:
    def agree(wanted: Turn) -> Turn:
        stops = should_stop()
        is_shared = lockstep is Lockstep.EVERY_PASS or (
            lockstep is Lockstep.BACKWARD_PASSES and (stops or not wanted.state_only)
        )
        if is_shared:
            votes = torch.tensor([*wanted, stops], device=device)
            dist.all_reduce(votes, dist.ReduceOp.MAX)
            state_only, passes_left, stops = votes.tolist()
            wanted = Turn(bool(state_only) and lockstep is Lockstep.EVERY_PASS, passes_left)
        if stops:
            raise Abandoned
        return wanted

    return agree
