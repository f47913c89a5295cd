"""The fla backend: its handling of resets, with a stand-in for fla, and then fla's own kernels, interpreted."""

import gc
import itertools
import math
import os
import sys
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch

from infctx.ops import fla_kernels
from infctx.ops.backends import Request, choose_backend
from infctx.ops.wkv_base import WkvInputs
from tests.bptt.test_sweep import swept
from tests.cuda.emulation import emulated_gpu
from tests.models import plain_gradients, random_model, random_sample, worst_error
from tests.ops.cases import TOLERANCES, assert_close, make_case
from tests.ops.triton_interpreter import interpreted_fla, tf32_products

SERVED = ["v5", "v6", "v7"]
SHAPE = (2, 37, 2, 16)


def run_on_fla(case):
    return case.results(fla_kernels.wkv)


def assert_fla_matches_reference(case, tolerance=None):
    assert_close(run_on_fla(case), case.run("reference"), tolerance)


def mask(*lanes):
    return torch.tensor([[mark == "x" for mark in lane] for lane in lanes])


def is_mask(argument):
    return argument is not None and argument.dtype == torch.bool


class StandIn:
    """fla's interface to RWKV-6, token by token."""

    def __init__(self):
        self.bounds_seen = []

    def __call__(self, r, k, v, w, u, initial_state, cu_seqlens=None, **_):
        self.bounds_seen.append(cu_seqlens)
        bounds = range(0, r.shape[:2].numel() + 1, r.shape[1]) if cu_seqlens is None else cu_seqlens.tolist()
        r, k, v, w = (x.flatten(0, 1).unsqueeze(-1) for x in (r, k, v, w))
        outputs, final_states = [], []
        for state, (start, stop) in zip(initial_state, itertools.pairwise(bounds), strict=True):
            for t in range(start, stop):
                written = k[t] @ v[t].mT
                outputs.append((state + u[..., None] * written).mT @ r[t])
                state = state * w[t].exp() + written
            final_states.append(state)
        return torch.stack(outputs), torch.stack(final_states)


@pytest.fixture
def stand_in(monkeypatch):
    kernel = StandIn()
    monkeypatch.setattr(fla_kernels, "_kernels", lambda: {"wkv6": kernel, "wkv7": kernel})
    return kernel


@pytest.mark.parametrize(
    ("lanes", "bounds"),
    [
        (["....", "...."], None),
        (["x...", "...."], None),
        (["x", "."], None),
        (["..x.", "...."], [0, 2, 4, 8]),
        (["...x", "x...", ".xx."], [0, 3, 4, 8, 9, 10, 12]),
        (["xxx"], [0, 1, 2, 3]),
    ],
)
@pytest.mark.parametrize("trained_state", [False, True])
def test_batch_rows_are_cut_at_resets_and_keep_their_own_states(stand_in, lanes, bounds, trained_state):
    case = make_case("v6", (len(lanes), len(lanes[0]), 2, 4), trained_state=trained_state)
    case = replace(case, resets=mask(*lanes))
    assert_fla_matches_reference(case)
    (seen,) = stand_in.bounds_seen
    assert (None if seen is None else seen.tolist()) == bounds
    assert torch.equal(case.resets, mask(*lanes))


def test_a_trained_state_without_resets_gets_a_gradient_of_zero(stand_in):
    assert_fla_matches_reference(make_case("v6", (2, 3, 1, 4), reset_rate=0, trained_state=True))


@pytest.mark.parametrize(("resets", "copies"), [(None, 0), (mask("x.."), 1), (mask(".x."), 1)])
def test_resets_reach_the_host_once(stand_in, resets, copies):
    case = replace(make_case("v6", (1, 3, 1, 4)), resets=resets)
    with mock.patch.object(fla_kernels, "_find_cuts", wraps=fla_kernels._find_cuts) as find_cuts:
        run_on_fla(case)
        run_on_fla(case)
    assert find_cuts.call_count == copies
    assert stand_in.bounds_seen[0] is stand_in.bounds_seen[1]


def test_resets_that_were_changed_in_place_are_read_again(stand_in):
    case = make_case("v6", (1, 5, 1, 4)).with_resets(1)
    run_on_fla(case)
    case.resets[0, 3] = True
    assert_fla_matches_reference(case)


def test_inference_mode_leaves_nothing_that_training_cannot_use(stand_in):
    case = make_case("v6", (1, 5, 1, 4)).with_resets(2)
    with torch.inference_mode():
        for resets in (case.resets, case.resets.clone()):
            fla_kernels.wkv(WkvInputs(**case.inputs, resets=resets))
    assert_fla_matches_reference(case)


def test_cuts_go_when_their_resets_do():
    resets = mask(".x.")
    bounds = weakref.ref(fla_kernels._cached_cuts(resets).bounds)
    assert bounds() is not None
    del resets
    gc.collect()
    assert bounds() is None


def test_float64_is_refused(stand_in):
    with pytest.raises(ValueError, match="computes in float32"):
        run_on_fla(make_case("v6", (1, 3, 1, 4), torch.float64))


def test_a_missing_package_is_reported_with_its_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "fla.ops.rwkv6", None)
    fla_kernels._kernels.cache_clear()
    assert "pip install fla-core" in fla_kernels.unavailable()


def test_any_failure_to_import_is_reported_in_one_line(monkeypatch):
    monkeypatch.setattr(fla_kernels, "_kernels", mock.Mock(side_effect=RuntimeError("no\ndriver")))
    assert "RuntimeError: no driver" in fla_kernels.unavailable()


@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("INFCTX_TEST_FLA") != "1", reason="needs fla-core, Triton and INFCTX_TEST_FLA=1")
@pytest.mark.filterwarnings(
    "ignore:Triton is not supported on current platform",
    "ignore:ChunkDeltaRuleFunction does not support float32",
    # The kernels exponentiate whole tiles, and discard the half that overflows.
    "ignore:(overflow|invalid value) encountered:RuntimeWarning",
)
class TestInterpreted:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def _interpreter():
        with interpreted_fla():
            yield

    @pytest.mark.parametrize("operator", ["wkv6", "wkv7"])
    def test_auto_takes_it_after_the_real_comparison(self, operator):
        with emulated_gpu(trial=True), tf32_products():
            assert choose_backend(Request(operator, torch.device("cpu"), 16)).wkv.name == "fla"

    def test_fla_is_available(self):
        assert fla_kernels.unavailable() is None

    @pytest.mark.parametrize("generation", SERVED)
    def test_without_resets(self, generation):
        assert_fla_matches_reference(make_case(generation, SHAPE, reset_rate=0))

    @pytest.mark.parametrize("generation", SERVED)
    @pytest.mark.parametrize("trained_state", [False, True])
    def test_with_resets(self, generation, trained_state):
        resets = torch.zeros(SHAPE[:2], dtype=torch.bool)
        resets[0, [0, 16, 36]] = resets[1, [18, 19]] = True
        assert_fla_matches_reference(replace(make_case(generation, SHAPE, trained_state=trained_state), resets=resets))

    @pytest.mark.parametrize("generation", SERVED)
    def test_one_token(self, generation):
        assert_fla_matches_reference(replace(make_case(generation, (2, 1, 1, 16)), resets=mask("x", ".")))

    @pytest.mark.parametrize("generation", ["v6", "v7"])
    @pytest.mark.parametrize("head_size", [24, 64])
    def test_head_sizes(self, generation, head_size):
        assert_fla_matches_reference(make_case(generation, (1, 19, 1, head_size), reset_rate=0))

    @pytest.mark.parametrize("generation", SERVED)
    def test_strong_decays_among_weak_ones(self, generation):
        case = make_case(generation, SHAPE, reset_rate=0)
        w = case.inputs["w"].clone()
        for start, logit in enumerate([100.0, 2.5, -100.0, 6.0]):
            w.view(-1)[start::11] = logit
        case = case.with_inputs(w=w)
        actual, expected = run_on_fla(case), case.run("reference")
        d_w = {"w": expected.pop("w")}
        assert_close(actual, expected)
        try:
            assert_close(actual, d_w)
        except AssertionError:
            if generation == "v7":
                raise
            # fla takes this gradient as a difference of sums, and exp(w) then magnifies their rounding error.
            assert_close(actual, d_w, math.exp(2.5) * TOLERANCES[torch.float32])
            pytest.xfail("fla's gradient of a strong decay misses the float32 tolerance")

    def test_a_decay_of_zero_everywhere(self):
        case = make_case("v6", (1, 19, 1, 16), reset_rate=0)
        assert_fla_matches_reference(case.with_inputs(w=torch.full_like(case.inputs["w"], 100.0)))

    def test_a_repeated_token_that_erases_its_own_key(self):
        case = make_case("v7", (1, 37, 1, 16), reset_rate=0)
        a = case.inputs["a"][:, :1].expand_as(case.d_y)
        assert_fla_matches_reference(case.with_inputs(a=a, b=-0.99 * a, w=torch.full_like(a, -8.0)))

    @pytest.mark.parametrize("generation", SERVED)
    def test_mixed_dtypes_under_autocast_round_only_the_results(self, generation):
        case = make_case(generation, (1, 19, 1, 16)).with_resets(17)
        dtypes = {"r": torch.bfloat16, "k": torch.float16, "w": torch.bfloat16}
        case = case.with_inputs(**{name: case.inputs[name].to(dtype) for name, dtype in dtypes.items()})
        case = replace(case, d_y=case.d_y.bfloat16())
        with torch.autocast("cpu", torch.bfloat16):
            actual = run_on_fla(case)
        for name, wanted in case.run("reference").items():
            rounding = None if wanted.dtype == torch.float32 else torch.finfo(wanted.dtype).eps / 2
            assert_close(actual, {name: wanted}, rounding)

    @pytest.mark.parametrize("generation", SERVED)
    def test_the_error_to_expect_from_tensor_cores(self, generation):
        with tf32_products():
            assert_fla_matches_reference(make_case(generation, (1, 37, 1, 64), reset_rate=0), 5e-3)

    @pytest.mark.parametrize("arch", ["v5.0", "v5.1", "v5.2", "v6", "v7"])
    def test_segmented_equals_unsegmented(self, arch, monkeypatch):
        samples = [random_sample(46), random_sample(9), random_sample(14, masked=5)]
        model, exact_model = (random_model(arch, head_size=16) for _ in range(2))
        exact_model.wkv_backend = "reference"
        expected, expected_loss = plain_gradients(exact_model.double(), samples)

        operator = mock.Mock(wraps=fla_kernels.wkv)
        monkeypatch.setattr(fla_kernels, "wkv", operator)
        model.wkv_backend, model.grad_cp = "fla", True
        with emulated_gpu():
            gradients, loss = swept(model, samples, lanes=2, ctx_len=19)
        assert any(x[:, 1:].any() for call in operator.call_args_list for x in call.args[0] if is_mask(x))
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert worst_error(gradients, expected) < 2e-5
