"""Stores a chain's boundary states for the backward pass, in host memory or, beyond a budget, on disk."""

import logging
import math
import tempfile
from functools import cache
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from infctx.errors import UserError
from infctx.files import cache_directory
from infctx.model.state import State, map_state, state_tensors

log = logging.getLogger(__name__)


class StateStack:
    """Holds up to `capacity` states, none with more batch rows than the first. All are pushed before any is popped.

    The last ones, as many as `budget` bytes hold, are copied into one block. No tensor is kept for each state, not even
    a view: its small allocation would pin the memory of the activations around it, and the process would grow with
    each segment.
    """

    def __init__(self, capacity: int, pin_memory: bool = True, budget: float = math.inf) -> None:
        self._capacity, self._pin_memory, self._budget = capacity, pin_memory, budget
        self._block: Tensor | None = None
        self._file: IO[bytes] | None = None
        self._layouts: list[State] = []
        """Each state's shapes, on the meta device. Those with the same batch size share one."""

    def push(self, state: State) -> None:
        tensors = list(state_tensors(state))
        sizes = [tensor.numel() for tensor in tensors]
        # Pinned, so that the copies need not wait for the GPU. Its own stream orders them before the reads.
        pinned = self._pin_memory and tensors[0].is_cuda
        if self._block is None:
            rows = int(min(self._capacity, self._budget / (sum(sizes) * tensors[0].element_size())))
            self._block = torch.empty(rows, sum(sizes), dtype=tensors[0].dtype, pin_memory=pinned)
        if (row := self._next_row()) is None:
            self._write(torch.cat([tensor.flatten() for tensor in tensors]).cpu())
        else:
            for place, tensor in zip(row[: sum(sizes)].split(sizes), tensors, strict=True):
                place.view(tensor.shape).copy_(tensor, pinned)
        if self._layouts and len(self._layouts[-1][0].wkv) == len(state[0].wkv):
            self._layouts.append(self._layouts[-1])
        else:
            self._layouts.append(map_state(lambda tensor: tensor.to("meta"), state))

    def pop(self) -> State:
        layout = self._layouts.pop()
        sizes = [tensor.numel() for tensor in state_tensors(layout)]
        row = self._next_row()
        flat = self._read(sum(sizes), layout[0].wkv.dtype) if row is None else row[: sum(sizes)]
        parts = iter(flat.split(sizes))
        return map_state(lambda tensor: next(parts).view(tensor.shape), layout)

    def _next_row(self) -> Tensor | None:
        """Return the row of the block for the next state, or None if that state belongs in the file."""
        assert self._block is not None
        row = len(self._layouts) - (self._capacity - len(self._block))
        return self._block[row] if row >= 0 else None

    def _read(self, size: int, dtype: torch.dtype) -> Tensor:
        assert self._file is not None
        flat = torch.empty(size, dtype=dtype)
        start = self._file.seek(-flat.nbytes, 2)
        self._file.readinto(flat.numpy().data)  # type: ignore[attr-defined]
        self._file.truncate(start)
        if not self._layouts:
            self._file.close()
        return flat

    def _write(self, flat: Tensor) -> None:
        """Append to an unnamed file, which a kill cannot leave behind. It is not in /tmp, which may be in memory."""
        try:
            if self._file is None:
                cache_directory().mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=cache_directory())  # noqa: SIM115
                _announce_spill(cache_directory())
            self._file.write(flat.numpy().data)
            self._file.flush()
        except OSError as error:
            raise UserError(
                f"A sample's {self._capacity:,} boundary states need {self._capacity * flat.nbytes / 1e9:.3g} GB, and "
                f"those past model.boundary_memory_gb cannot be written to {cache_directory()}: {error.strerror}. "
                "Raise that key or model.ctx_len, or set INFCTX_CACHE_DIR to a directory with room."
            ) from error


@cache
def _announce_spill(directory: Path) -> None:
    log.warning(f"A sample's boundary states exceed model.boundary_memory_gb, so the rest go to a file in {directory}.")
