"""The process groups of the ranks that share samples."""

import torch.distributed as dist
from lightning.pytorch.strategies import Strategy

from infctx.bptt.plan import Topology
from infctx.model.sequence_parallel import SequenceGroup
from infctx.training.lightning_compat import timeout_of


class SequenceGroups:
    """Connects the groups of each size when a step first needs them, which is the same step on every rank."""

    def __init__(self) -> None:
        self._by_size: dict[int, SequenceGroup | None] = {1: None}

    def of(self, topology: Topology, strategy: Strategy) -> SequenceGroup | None:
        if (size := topology.sequence_size) not in self._by_size:
            own, _ = dist.new_subgroups(size, timeout=timeout_of(strategy))
            self._by_size[size] = SequenceGroup(topology.sequence_rank, size, own)
        return self._by_size[size]
