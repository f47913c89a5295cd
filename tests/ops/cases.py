"""Inputs for the WKV operators, and the comparison of one backend with the reference."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from infctx.ops.wkv import wkv6, wkv7

GENERATIONS = ["v5", "v6", "v7"]
FAST_BACKENDS = ["cpp", "torch"]
TOLERANCES = {torch.float32: 5e-6, torch.float64: 1e-13}


@dataclass(frozen=True)
class Case:
    inputs: dict
    resets: torch.Tensor | None
    d_y: torch.Tensor
    d_final_state: torch.Tensor

    @property
    def operator(self):
        return wkv7 if "a" in self.inputs else wkv6

    def with_inputs(self, **inputs):
        return replace(self, inputs=self.inputs | inputs)

    def with_resets(self, *positions):
        resets = torch.zeros(self.d_y.shape[:2], dtype=torch.bool)
        resets[:, list(positions)] = True
        return replace(self, resets=resets)

    def run(self, backend, operator=None):
        """The output, the final state and the gradient of every input, by name."""
        leaves = {name: x.detach().requires_grad_() for name, x in self.inputs.items()}
        y, final_state = (operator or self.operator)(**leaves, resets=self.resets, backend=backend)
        gradients = torch.autograd.grad((y, final_state), list(leaves.values()), (self.d_y, self.d_final_state))
        return {"y": y.detach(), "final_state": final_state.detach(), **dict(zip(leaves, gradients, strict=True))}


def make_case(generation, shape=(2, 71, 2, 16), dtype=torch.float32, reset_rate=0.05, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def normal(*size):
        return torch.randn(size, generator=generator, dtype=dtype)

    batch, length, heads, head_size = shape
    inputs = {name: normal(*shape) for name in "rkv"}
    if generation == "v7":
        # As in the model: remove a share of what the state holds along one unit key.
        key = F.normalize(normal(*shape), dim=-1)
        inputs |= {"w": 3 * normal(*shape), "a": -key, "b": key * normal(*shape).sigmoid()}
    else:
        w = normal(heads, head_size) if generation == "v5" else normal(*shape)
        inputs |= {"w": 2 * w - 2, "u": normal(heads, head_size)}
    inputs["state"] = normal(batch, heads, head_size, head_size)
    resets = torch.rand(batch, length, generator=generator) < reset_rate if reset_rate else None
    return Case(inputs, resets, normal(*shape), normal(*inputs["state"].shape))


def assert_close(actual, expected, tolerance=None):
    """Relative L2 error, tensor by tensor. A NaN fails, and an expected zero must be exact."""
    for name, wanted in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (wanted.shape, wanted.dtype), name
        error, size = (actual[name].double() - wanted.double()).norm(), wanted.double().norm()
        assert error <= (tolerance or TOLERANCES[wanted.dtype]) * size, f"{name} is off by {error / size:.1e}"


def assert_identical(actual, expected):
    for name, wanted in expected.items():
        assert torch.equal(actual[name], wanted), name


def assert_matches_reference(case, backend):
    assert_close(case.run(backend), case.run("reference"))
