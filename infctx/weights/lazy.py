"""Tensors that stay in their files, perhaps in pieces, until they or a part of them are read."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LazyTensor:
    """A tensor stored as pieces which, flattened and joined, give its entries and perhaps some padding."""

    shape: Sequence[int]
    pieces: Sequence[Tensor]

    @staticmethod
    def of(tensor: "Tensor | LazyTensor") -> "LazyTensor":
        return LazyTensor(tensor.shape, [tensor]) if isinstance(tensor, Tensor) else tensor

    @property
    def dtype(self) -> torch.dtype:
        return self.pieces[0].dtype

    def cut(self, start: int, shape: Sequence[int]) -> "LazyTensor":
        """Return the tensor of this shape that begins at the flat index `start`."""
        pieces, missing = [], math.prod(shape)
        for piece in self.pieces:
            if start < piece.numel() and missing > 0:
                pieces.append(piece.reshape(-1)[start : start + missing])
                missing -= len(pieces[-1])
            start = max(0, start - piece.numel())
        if missing:
            raise ValueError(f"{missing:,} entries of a tensor of the shape {tuple(shape)} are missing")
        return LazyTensor(shape, pieces or [self.pieces[0].new_empty(0)])

    def read(self) -> Tensor:
        """Materialize the tensor. The result may be a view of the file."""
        pieces = self.cut(0, self.shape).pieces
        return (pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))).view(tuple(self.shape))

    def map(self, function: Callable[[Tensor], Tensor], dtype: torch.dtype) -> "LazyTensor":
        """Return `function` of this tensor, which is computed in `dtype` each time that it is read."""
        return _Mapped(self.shape, self.pieces, self, function, dtype)


@dataclass(frozen=True)
class _Mapped(LazyTensor):
    source: LazyTensor
    function: Callable[[Tensor], Tensor]
    result_dtype: torch.dtype

    @property
    def dtype(self) -> torch.dtype:
        return self.result_dtype

    def cut(self, start: int, shape: Sequence[int]) -> LazyTensor:
        return LazyTensor.of(self.function(self.source.read().to(self.dtype))).cut(start, shape)


Tensors = Mapping[str, Tensor | LazyTensor]


class Weights(Mapping[str, Tensor]):
    """A model's tensors by name. Each is materialized when it is looked up."""

    def __init__(self, tensors: Tensors) -> None:
        self.stored = {name: LazyTensor.of(tensor) for name, tensor in tensors.items()}

    def __getitem__(self, name: str) -> Tensor:
        return self.stored[name].read()

    def __or__(self, other: "Weights") -> "Weights":
        return Weights(self.stored | other.stored)

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)
