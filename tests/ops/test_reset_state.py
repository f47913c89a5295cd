"""Resets to a trained state: the fast backends against the reference."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from infctx.ops import chunked
from tests.ops.cases import FAST_BACKENDS, MATRIX_GENERATIONS, assert_close, assert_matches_reference, make_case

pytestmark = [
    pytest.mark.parametrize("backend", FAST_BACKENDS),
    pytest.mark.parametrize("generation", MATRIX_GENERATIONS),
]


def trained_case(generation, shape=(2, 71, 2, 8), dtype=torch.float32, reset_rate=0.05, seed=0):
    return make_case(generation, shape, dtype, reset_rate, seed, trained_state=True)


@pytest.mark.parametrize("positions", [(), (0,), (70,), (15, 16, 17), (33, 63, 64, 65), range(71)], ids=str)
def test_resets_at_the_edges(generation, backend, positions):
    assert_matches_reference(trained_case(generation, dtype=torch.float64).with_resets(*positions), backend)


@settings(derandomize=True, database=None, deadline=None, max_examples=6)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 140), st.integers(1, 3), st.integers(2, 40)),
    reset_rate=st.sampled_from([0.02, 0.5]),
    seed=st.integers(0, 2**16),
)
def test_any_shape(generation, backend, shape, reset_rate, seed):
    assert_matches_reference(trained_case(generation, shape, torch.float64, reset_rate, seed), backend)


def test_slow_decays_in_several_blocks(generation, backend, monkeypatch):
    monkeypatch.setattr(chunked, "_CPU_BLOCK_ELEMENTS", 1)
    case = trained_case(generation, (2, 71, 2, 64))
    assert_matches_reference(case.with_inputs(w=case.inputs["w"] / 2 - 5), backend)


def test_extreme_decays(generation, backend):
    case = trained_case(generation)
    choice = torch.randint(5, case.inputs["w"].shape, generator=torch.Generator().manual_seed(0))
    assert_matches_reference(case.with_inputs(w=torch.tensor([-1e30, -6, 0, 3, 1e30])[choice]), backend)


def test_without_resets_its_gradient_is_zero(generation, backend):
    case = trained_case(generation, (1, 5, 1, 8), reset_rate=0)
    assert not case.run(backend)["reset_state"].any()
    assert_matches_reference(case, backend)


def test_a_state_of_zeros_changes_no_other_result(generation, backend):
    case = trained_case(generation)
    plain = replace(case, inputs={name: x for name, x in case.inputs.items() if name != "reset_state"})
    assert_close(case.with_inputs(reset_state=torch.zeros(2, 8, 8)).run(backend), plain.run(backend))


@pytest.mark.parametrize("trained", [["reset_state"], ["reset_state", "r", "v"]], ids="+".join)
def test_in_a_frozen_model(generation, backend, trained):
    case = trained_case(generation)
    leaves = [case.inputs[name].requires_grad_() for name in trained]

    def gradients(name):
        y, _ = case.operator(**case.inputs, resets=case.resets, backend=name)
        return dict(zip(trained, torch.autograd.grad(y, leaves, case.d_y), strict=True))

    assert_close(gradients(backend), gradients("reference"))
