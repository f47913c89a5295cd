"""Inputs for the WKV operators, and the comparison of one backend with the reference."""

from dataclasses import replace
from functools import partial

import torch
import xxhash

from infctx.ops.selfcheck import WkvCase, make_wkv_case
from infctx.ops.wkv import wkv4, wkv6, wkv7

GENERATIONS = ["v4", "v5", "v6", "v7"]
MATRIX_GENERATIONS = ["v5", "v6", "v7"]  # those that take a reset_state
FAST_BACKENDS = ["cpp", "torch"]
TOLERANCES = {torch.float32: 5e-6, torch.float64: 1e-13}
_references = {}


class Case(WkvCase):
    @property
    def operator(self):
        return wkv7 if "a" in self.inputs else wkv6 if "r" in self.inputs else wkv4

    def with_inputs(self, **inputs):
        return replace(self, inputs=self.inputs | inputs)

    def with_resets(self, *positions):
        resets = torch.zeros(self.d_y.shape[:2], dtype=torch.bool)
        resets[:, list(positions)] = True
        return replace(self, resets=resets)

    def run(self, backend, operator=None):
        def by_name(x):
            return (operator or self.operator)(
                **{name: getattr(x, name) for name in (*self.inputs, "resets")}, backend=backend
            )

        compute = partial(self.results, by_name)
        if backend != "reference" or operator:
            return compute()
        # The reference goes token by token, so every backend is compared with one run of it.
        content = xxhash.xxh3_128()
        for name, tensor in {**self.inputs, **vars(self)}.items():
            if isinstance(tensor, torch.Tensor):
                content.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
                content.update(tensor.detach().double().cpu().numpy().tobytes())
        if (key := content.digest()) not in _references:
            _references[key] = compute()
        return {name: tensor.clone() for name, tensor in _references[key].items()}


def make_case(generation, shape=(2, 71, 2, 16), dtype=torch.float32, reset_rate=0.05, seed=0, *, trained_state=False):
    return Case(**vars(make_wkv_case(generation, shape, dtype, reset_rate, seed, trained_state=trained_state)))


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
