"""Cache weight casts and accumulate gradients in place, during the passes of one optimizer step.

Within `one_step`, a matrix is cast to the compute dtype once, and a backward pass adds to `.grad` itself instead of
handing autograd a tensor to add. Autograd still visits the parameter, so DDP reduces the sum as usual. Sharded
strategies manage their own weights and gradients, and do not use this. A gradient with a hook is left to autograd.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

# By id(parameter). Not thread-local, since autograd runs a GPU's backward pass on a thread of its own.
_accumulating: set[int] = set()
_copies: dict[int, Tensor | None] = {}
_is_paused = False


@contextmanager
def one_step(parameters: Iterable[Tensor], keeps_copies: bool) -> Iterator[None]:
    """Mark one optimizer step. `keeps_copies` caches the 16-bit casts, at 2 bytes a weight and for the same result."""
    held = list(parameters)  # An id is unique only while its tensor lives.
    _accumulating.update(id(parameter) for parameter in held if parameter.requires_grad and not _has_hooks(parameter))
    _copies.update(dict.fromkeys(map(id, held)) if keeps_copies else {})
    try:
        yield
    finally:
        for parameter in held:
            _accumulating.discard(id(parameter))
            _copies.pop(id(parameter), None)


def _has_hooks(parameter: Tensor) -> bool:
    # torch has no public way to ask.
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


@contextmanager
def paused(pauses: bool = True) -> Iterator[None]:
    """Leave all gradients to autograd, as callbacks within a step expect. `paused(False)` undoes that."""
    global _is_paused
    before, _is_paused = _is_paused, pauses
    try:
        yield
    finally:
        _is_paused = before


def accumulates(weight: Tensor) -> bool:
    """Tell whether this pass may add to the weight's `.grad` itself."""
    return id(weight) in _accumulating and not _is_paused


def gradient_so_far(weight: Tensor) -> Tensor | None:
    """Return the `.grad` to add to, or None if this pass must hand its gradient to autograd."""
    return weight.grad if accumulates(weight) else None


def keeps_copy(weight: Tensor) -> bool:
    return id(weight) in _copies


def rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the weight cast to `dtype`, outside the autograd graph."""
    copy = _copies.get(id(weight))
    if copy is None or copy.dtype != dtype:
        copy = weight.detach().to(dtype)
        if id(weight) in _copies:
            _copies[id(weight)] = copy
    return copy


def add_gradients(parameters: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Accumulate in one launch the gradients that may be added in place, and return the rest for autograd."""
    left, sums, terms = list(gradients), [], []
    for index, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
        if gradient is not None and (so_far := gradient_so_far(parameter)) is not None:
            sums.append(so_far)
            terms.append(gradient)
            left[index] = None
    if sums:
        torch._foreach_add_(sums, terms)
    return left
