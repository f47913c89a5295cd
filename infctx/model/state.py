"""The recurrent state that a model carries from one call to the next."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor


class LayerState(NamedTuple):
    att_shift: Tensor
    """[B, n_embd]: the time mix's last input."""
    wkv: Tensor
    """[B, heads, value, key], or [B, 2, dim_att] in RWKV-4."""
    ffn_shift: Tensor
    """[B, n_embd]: the channel mix's last input."""


State = tuple[LayerState, ...]


def map_state(function: Callable[[Tensor], Tensor], state: State) -> State:
    return tuple(LayerState(*map(function, layer)) for layer in state)


def state_tensors(state: State) -> Iterator[Tensor]:
    for layer in state:
        yield from layer
