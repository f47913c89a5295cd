"""The states at the segment boundaries of one chain, kept in host memory for the way back."""

import torch
from torch import Tensor

from infctx.model.state import State, map_state, state_tensors


class BoundaryStack:
    """Holds up to `capacity` states, none with more lanes than the first.

    They are copied into one block. Left where the model put them, the small tensors would pin the memory of the
    activations around them, and the process would grow by megabytes for each segment.
    """

    def __init__(self, capacity: int, pin_memory: bool = True) -> None:
        self._capacity, self._pin_memory = capacity, pin_memory
        self._block: Tensor | None = None
        self._states: list[State] = []

    def push(self, state: State) -> None:
        tensors = list(state_tensors(state))
        sizes = [tensor.numel() for tensor in tensors]
        # Pinned, so that the copies need not wait for the GPU. Its own stream orders them before the reads.
        pinned = self._pin_memory and tensors[0].is_cuda
        if self._block is None:
            self._block = torch.empty(self._capacity, sum(sizes), dtype=tensors[0].dtype, pin_memory=pinned)
        places = iter(self._block[len(self._states), : sum(sizes)].split(sizes))
        self._states.append(map_state(lambda tensor: next(places).view(tensor.shape).copy_(tensor, pinned), state))

    def pop(self) -> State:
        return self._states.pop()
