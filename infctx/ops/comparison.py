"""Run an operator on made-up inputs, and compare two implementations in every value and gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

OPERATORS = {"v4": "wkv4", "v5": "wkv6", "v6": "wkv6", "v7": "wkv7"}
_SEQUENCES = ("r", "k", "v", "a", "b")


@dataclass(frozen=True)
class Trial:
    inputs: dict[str, Tensor]
    resets: Tensor | None
    d_y: Tensor
    d_final_state: Tensor

    def results(self, operator: Callable[..., tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
        """The output, the final state and the gradient of every input, by name."""
        leaves = {name: x.detach().requires_grad_() for name, x in self.inputs.items()}
        y, final_state = operator(**leaves, resets=self.resets)
        gradients = torch.autograd.grad((y, final_state), list(leaves.values()), (self.d_y, self.d_final_state))
        return {"y": y.detach(), "final_state": final_state.detach(), **dict(zip(leaves, gradients, strict=True))}


class Difference(NamedTuple):
    name: str
    error: float
    tolerance: float


def make_trial(
    generation: str,
    shape: tuple[int, int, int, int],
    dtype: torch.dtype = torch.float32,
    reset_rate: float = 0.05,
    seed: int = 0,
    device: torch.device | str = "cpu",
    trained_state: bool = False,
) -> Trial:
    """Inputs of `shape` [B, T, H, N] for a key of OPERATORS. As in a model, only the sequences may have 16 bits.

    `trained_state` adds the input `reset_state`, which RWKV-4 does not take, and changes none of the others.
    """
    if trained_state and generation == "v4":
        raise ValueError("WKV4 takes no reset_state")
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.promote_types(dtype, torch.float32), device=device)

    batch, length, heads, head_size = shape
    if generation == "v4":
        channels = heads * head_size
        inputs = {"k": 2 * normal(batch, length, channels), "v": normal(batch, length, channels)}
        inputs |= {"w": 2 * normal(channels) - 2, "u": normal(channels), "state": normal(batch, 2, channels)}
    else:
        inputs = {name: normal(*shape) for name in "rkv"}
        if generation == "v7":
            # As in the model: remove a share of what the state holds along one unit key.
            key = F.normalize(normal(*shape), dim=-1)
            inputs |= {"w": 3 * normal(*shape), "a": -key, "b": key * normal(*shape).sigmoid()}
        else:
            w = normal(heads, head_size) if generation == "v5" else normal(*shape)
            inputs |= {"w": 2 * w - 2, "u": normal(heads, head_size)}
        inputs["state"] = normal(batch, heads, head_size, head_size)
    resets = torch.rand(batch, length, generator=generator, device=device) < reset_rate if reset_rate else None
    inputs = {name: x.to(dtype) if name in _SEQUENCES else x for name, x in inputs.items()}
    d_y, d_final_state = normal(*inputs["v"].shape).to(dtype), normal(*inputs["state"].shape)
    if trained_state:
        inputs["reset_state"] = normal(heads, head_size, head_size)
    return Trial(inputs, resets, d_y, d_final_state)


def worst_difference(
    actual: dict[str, Tensor], expected: dict[str, Tensor], tolerances: dict[torch.dtype, float]
) -> Difference:
    """The tensor whose relative L2 error is largest against the tolerance for its dtype. A NaN counts as infinite."""

    def difference(name: str) -> Difference:
        wanted = expected[name].float()
        relative = (actual[name].float() - wanted).norm() / wanted.norm().clamp_min(1e-30)
        return Difference(name, relative.nan_to_num(torch.inf, torch.inf).item(), tolerances[expected[name].dtype])

    return max(map(difference, expected), key=lambda found: found.error / found.tolerance)
