"""Every backend against the reference, and the contract that they share."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from infctx.ops import chunked
from tests.ops.cases import (
    FAST_BACKENDS,
    GENERATIONS,
    TOLERANCES,
    assert_close,
    assert_identical,
    assert_matches_reference,
    make_case,
)

pytestmark = [pytest.mark.parametrize("backend", FAST_BACKENDS), pytest.mark.parametrize("generation", GENERATIONS)]
both_precisions = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def tokens(inputs, span):
    return {name: x[:, span] if x.ndim > 2 and name != "state" else x for name, x in inputs.items()}


@both_precisions
@pytest.mark.parametrize("head_size", [8, 13, 16, 24, 32, 48, 64, 96, 127, 128])
def test_head_sizes(generation, backend, dtype, head_size):
    assert_matches_reference(make_case(generation, (1, 67, 2, head_size), dtype), backend)


@pytest.mark.parametrize("length", [1, 2, 15, 16, 17, 63, 64, 65, 128, 129])
def test_lengths_without_resets(generation, backend, length):
    assert_matches_reference(make_case(generation, (2, length, 3, 8), reset_rate=0), backend)


@pytest.mark.parametrize("positions", [(), (0,), (70,), (15, 16, 17), (63,), (64,), (33, 64, 65), range(71)], ids=str)
def test_resets_at_the_edges(generation, backend, positions):
    assert_matches_reference(make_case(generation, dtype=torch.float64).with_resets(*positions), backend)


@settings(derandomize=True, database=None, deadline=None, max_examples=12)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 140), st.integers(1, 3), st.integers(2, 40)),
    reset_rate=st.sampled_from([0, 0.02, 0.5]),
    seed=st.integers(0, 2**16),
)
def test_any_shape(generation, backend, shape, reset_rate, seed):
    assert_matches_reference(make_case(generation, shape, torch.float64, reset_rate, seed), backend)


@both_precisions
def test_repeated_token(generation, backend, dtype):
    case = make_case(generation, (1, 150, 2, 16), dtype, reset_rate=0)
    first = tokens(case.inputs, slice(1))
    case = case.with_inputs(**{name: x.expand_as(case.inputs[name]) for name, x in first.items()})
    assert_matches_reference(case, backend)


@both_precisions
@pytest.mark.parametrize(
    "logits", [(-30,), (30,), (100,), (-100, 100, 0), (-30, -6, 0, 3, 30), (-1e30, 1e30, 1)], ids=str
)
def test_extreme_decays(generation, backend, dtype, logits):
    case = make_case(generation, dtype=dtype)
    choice = torch.randint(len(logits), case.inputs["w"].shape, generator=torch.Generator().manual_seed(0))
    case = case.with_inputs(w=torch.tensor(logits, dtype=dtype)[choice])
    actual, expected = case.run(backend), case.run("reference")
    if generation == "v7" and min(logits) >= 30:
        # The slope of a saturated sigmoid is lost to rounding in the reference itself.
        expected.pop("w")
        assert actual["w"].abs().max() < 1e-10
    assert_close(actual, expected)


def test_slow_decay_does_not_drift(generation, backend):
    case = make_case(generation, (1, 1500, 1, 8), reset_rate=0)
    assert_matches_reference(case.with_inputs(w=torch.full_like(case.inputs["w"], -8.0)), backend)


def test_split_equals_whole(generation, backend, monkeypatch):
    case = make_case(generation, dtype=torch.float64)

    def in_pieces(resets, backend, state, **inputs):
        outputs = []
        for span in (slice(0, 1), slice(1, 38), slice(38, None)):
            y, state = case.operator(**tokens(inputs, span), state=state, resets=resets[:, span], backend=backend)
            outputs.append(y)
        return torch.cat(outputs, dim=1), state

    whole = case.run(backend)
    monkeypatch.setattr(chunked, "_CPU_BLOCK_ELEMENTS", 1)
    assert_close(case.run(backend, in_pieces), whole)


def test_nothing_crosses_a_reset(generation, backend):
    case = make_case(generation).with_resets(37)
    case.d_y[:, :37] = 0
    results = case.run(backend)
    for name, gradient in tokens({name: results[name] for name in case.inputs}, slice(37)).items():
        assert gradient.ndim <= 2 or not gradient.any(), name

    case.inputs["state"].mul_(1e6)
    case.inputs["v"][:, :37] *= 1e6
    changed = case.run(backend)
    assert torch.equal(changed["y"][:, 37:], results["y"][:, 37:])
    assert torch.equal(changed["final_state"], results["final_state"])


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_changes_no_arithmetic(generation, backend, low):
    case = make_case(generation)
    case = replace(
        case.with_inputs(**{name: case.inputs[name].to(low) for name in "rvw" if name in case.inputs}),
        d_y=case.d_y.to(low),
    )
    with torch.autocast("cpu", dtype=low):
        actual = case.run(backend)
    assert (actual["y"].dtype, actual["final_state"].dtype) == (low, torch.float32)
    for name, expected in case.run("reference").items():
        assert_close(actual, {name: expected}, tolerance=torch.finfo(low).eps / 2 if expected.dtype == low else None)


def test_strided_inputs_are_read_and_left_unchanged(generation, backend):
    def strided(x):
        return x.mT.contiguous().mT if x.ndim > 1 else x.repeat_interleave(2)[::2]

    case = make_case(generation)
    other = case.with_inputs(**{name: strided(x) for name, x in case.inputs.items()})
    other = replace(
        other, resets=strided(case.resets), d_y=strided(case.d_y), d_final_state=strided(case.d_final_state)
    )
    assert_close(other.run(backend), case.run(backend))
    assert_identical(other.inputs, make_case(generation).inputs)
    assert_identical(case.inputs, other.inputs)


@pytest.mark.parametrize("output", [0, 1], ids=["y", "final_state"])
def test_loss_on_one_output_with_one_trainable_input(generation, backend, output):
    case = make_case(generation, reset_rate=0)
    state = case.inputs["state"].requires_grad_()
    actual, expected = (
        {"state": torch.autograd.grad(case.operator(**case.inputs, backend=name)[output].sum(), state)[0]}
        for name in (backend, "reference")
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(generation, backend, mode):
    expected = make_case(generation).run(backend)
    with mode():
        case = make_case(generation)
        y, final_state = case.operator(**case.inputs, resets=case.resets, backend=backend)
    assert_identical(expected, {"y": y, "final_state": final_state})


def test_under_checkpointing(generation, backend):
    case = make_case(generation)
    actual = case.run(backend, lambda **inputs: checkpoint(case.operator, **inputs, use_reentrant=False))
    assert_identical(actual, case.run(backend))
