"""The chunked WKV7 kernels, emulated, against the float64 reference."""

import contextlib
import ctypes
import functools
import math
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

import infctx
from infctx.model import layers
from infctx.ops import reference
from infctx.ops.cuda import launch, wkv7_chunked
from infctx.ops.wkv_base import WkvInputs
from tests.cuda import host_build
from tests.cuda.emulation import at_the_end, emulated_gpu, last_block_only, nan_filled_memory, shim_setting
from tests.ops.cases import assert_identical, make_case

TOLERANCE = 3e-5
SEQUENCES = "rwkvab"


def case_of(batch, length, heads, reset_rate=0.05, seed=0, trained=False):
    return make_case("v7", (batch, length, heads, 64), torch.bfloat16, reset_rate, seed, trained_state=trained)


@contextlib.contextmanager
def card(spans=1, **options):
    cut = mock.patch.object(wkv7_chunked, "span_count", return_value=spans)
    with emulated_gpu(**options), nan_filled_memory(), cut:
        yield


def run(case, spans=1, **options):
    with card(spans, **options):
        return case.results(wkv7_chunked.wkv)


def exact_results(case):
    inputs = {name: x.double() for name, x in case.inputs.items()}
    widened = replace(case, inputs=inputs, d_y=case.d_y.double(), d_final_state=case.d_final_state.double())
    return widened.results(reference.wkv)


def errors(actual, exact):
    """Returns relative L2 errors, less the final rounding of a bf16 result, which would hide every other error."""
    found = {}
    for name, wanted in exact.items():
        assert actual[name].shape == wanted.shape, name
        assert actual[name].dtype == (torch.bfloat16 if name in set("yrkvab") else torch.float32), name
        value = actual[name].double()
        half_step = 2 ** (value.abs().log2().floor() - 8) if actual[name].dtype == torch.bfloat16 else 0
        error = ((value - wanted).abs() - half_step).clamp(min=0).norm()
        found[name] = 0.0 if error == 0 else (error / wanted.norm()).item()
    return found


def assert_agree(actual, exact, tolerance=TOLERANCE):
    assert not {name: error for name, error in errors(actual, exact).items() if not error <= tolerance}


def assert_right(case, spans=1, tolerance=TOLERANCE):
    assert_agree(run(case, spans), exact_results(case), tolerance)


def slowly_decaying(case):
    """With this, the first tokens and the initial state still matter several spans later."""
    return case.with_inputs(w=case.inputs["w"] / 3 - 6)


def repeating(case, names):
    return case.with_inputs(**{name: case.inputs[name][:, :1].expand_as(case.inputs[name]) for name in names})


@pytest.mark.parametrize("trained", [False, True], ids=["zero", "reset_state"])
@pytest.mark.parametrize("spans", [1, 3])
def test_values_and_gradients(spans, trained):
    assert_right(case_of(2, 71, 2, 0.03, trained=trained), spans)


@pytest.mark.parametrize(("length", "spans"), [(150, 1), (150, 2), (150, 5), (128, 4), (129, 4)])
def test_the_state_and_its_gradient_cross_spans(length, spans):
    assert_right(slowly_decaying(case_of(1, length, 1, reset_rate=0)), spans)


@pytest.mark.parametrize("length", [1, 2, 15, 16, 17, 31, 32, 33, 48])
def test_ragged_lengths(length):
    assert_right(case_of(2, length, 1, reset_rate=0))


@pytest.mark.parametrize("trained", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["zero", "reset_state"])
@pytest.mark.parametrize("positions", [(), (0,), (70,), (15, 16, 17), (31,), (32,), (7, 8, 63, 64), range(71)], ids=str)
def test_resets_at_the_edges_of_chunks_and_spans(positions, trained):
    assert_right(slowly_decaying(case_of(1, 71, 1, trained=trained)).with_resets(*positions), spans=3)


def test_without_resets_the_reset_state_gets_a_gradient_of_zero():
    assert_right(case_of(1, 20, 1, reset_rate=0, trained=True))


@pytest.mark.slow
@settings(derandomize=True, database=None, deadline=None, max_examples=20)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 140), st.integers(1, 3)),
    spans=st.integers(1, 6),
    reset_rate=st.sampled_from([0, 0.01, 0.3]),
    seed=st.integers(0, 2**16),
    trained=st.booleans(),
)
def test_any_shape(shape, spans, reset_rate, seed, trained):
    case = case_of(*shape, reset_rate, seed, trained)
    assert_right(slowly_decaying(case) if seed % 2 else case, spans)


@pytest.mark.parametrize("spans", [1, 3])
def test_one_key_repeated_under_slow_decay(spans):
    """A series for the inverse would diverge here."""
    assert_right(repeating(slowly_decaying(case_of(1, 192, 1, reset_rate=0)), "kab"), spans)


def test_one_token_repeated_under_slow_decay():
    """The state grows while the terms of S a cancel. That magnifies the operands' rounding in the gradient of b."""
    case = repeating(slowly_decaying(case_of(1, 192, 1, reset_rate=0)), "rkvab")
    actual, exact = run(case), exact_results(case)
    terms = exact["final_state"][0, 0] * case.inputs["a"][0, 0, 0]
    cancellation = terms.norm() / terms.sum(-1).norm()
    assert_agree(actual, {"b": exact.pop("b")}, tolerance=2**-18 * cancellation)
    assert_agree(actual, exact)


@pytest.mark.parametrize("logits", [(-30,), (12,), (-100, 100, 0), (-30, -6, 0, 3, 30), (-1e30, 1e30, 1)], ids=str)
def test_extreme_decays(logits):
    case = case_of(1, 40, 1, reset_rate=0)
    choice = torch.randint(len(logits), case.inputs["w"].shape, generator=torch.Generator().manual_seed(0))
    assert_right(case.with_inputs(w=torch.tensor(logits, dtype=torch.float32)[choice]), spans=2)


@pytest.mark.parametrize("name", SEQUENCES)
def test_a_nan_is_not_swallowed(name):
    case = case_of(1, 5, 1, reset_rate=0)
    case.inputs[name][0, 2, 0, 9] = torch.nan
    assert run(case)["y"][0, 2].isnan().any()


def test_nothing_crosses_a_reset():
    case = case_of(1, 71, 1).with_resets(37)
    case.d_y[:, :37] = 0
    results = run(case, spans=3)
    assert not any(x.any() for x in (results["state"], *(results[name][:, :37] for name in SEQUENCES)))

    case.inputs["state"].mul_(1e6)
    case.inputs["v"][:, :37] *= 1e6
    changed = run(case, spans=3)
    assert torch.equal(changed["final_state"], results["final_state"])
    assert all(torch.equal(changed[name][:, 37:], results[name][:, 37:]) for name in "y" + SEQUENCES)


@pytest.mark.parametrize(("cuts", "exactly"), [((16, 48), True), ((1, 38), False)], ids=["between chunks", "anywhere"])
def test_split_equals_whole(cuts, exactly):
    case = slowly_decaying(case_of(1, 71, 1)).with_resets(20)

    def in_pieces(x):
        outputs, state = [], x.state
        all_cut = {name: getattr(x, name).tensor_split(cuts, dim=1) for name in ("resets", *SEQUENCES)}
        for index in range(len(cuts) + 1):
            y, state = wkv7_chunked.wkv(WkvInputs(state=state, **{name: cut[index] for name, cut in all_cut.items()}))
            outputs.append(y)
        return torch.cat(outputs, dim=1), state

    with card():
        split = case.results(in_pieces)
    assert_agree(split, exact_results(case))
    if exactly:
        assert_identical(split, run(case))


def test_the_order_of_blocks_and_threads_changes_no_bit():
    case = case_of(2, 40, 2, trained=True)
    with shim_setting("shim_reversed", 1):
        backwards = run(case, spans=2)
    assert_identical(run(case, spans=2), backwards)


def test_strided_inputs_are_read_and_left_unchanged():
    case = case_of(2, 19, 1, reset_rate=0.2, trained=True)

    def strided(x):
        return torch.stack([x, x], dim=-1)[..., 1]

    inputs = {name: strided(x) for name, x in case.inputs.items()}
    other = type(case)(inputs, *map(strided, (case.resets, case.d_y, case.d_final_state)))
    assert_identical(run(other), run(case))
    assert_identical(case.inputs, case_of(2, 19, 1, reset_rate=0.2, trained=True).inputs)


def test_a_decay_in_16_bits():
    case = case_of(1, 19, 1)
    w = case.inputs["w"].bfloat16()
    expected = run(case.with_inputs(w=w.float()))
    assert_identical(run(case.with_inputs(w=w)), expected | {"w": expected["w"].bfloat16()})


@pytest.mark.parametrize("spans", [1, 2])
@pytest.mark.parametrize("used", [0, 1], ids=["y", "final_state"])
def test_a_loss_on_one_output(used, spans):
    case = case_of(1, 40, 1, reset_rate=0)
    (case.d_y, case.d_final_state)[1 - used].zero_()
    expected, state = run(case, spans), case.inputs["state"].requires_grad_()
    with card(spans):
        output = wkv7_chunked.wkv(WkvInputs(**case.inputs, resets=None))[used]
        output.backward((case.d_y, case.d_final_state)[used])
    assert torch.equal(state.grad, expected["state"])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_nothing_is_recorded(mode):
    case = case_of(1, 40, 1)
    expected = run(case, spans=2)
    case.inputs["r"].requires_grad_()
    with card(spans=2), mode(), mock.patch.object(launch, "run", wraps=launch.run) as launches:
        y, final_state = wkv7_chunked.wkv(WkvInputs(**case.inputs, resets=case.resets))
    assert_identical(expected, {"y": y, "final_state": final_state})
    assert launches.call_args.args[4][-1] is None


@pytest.mark.slow
def test_under_torch_compile():
    case = case_of(1, 20, 1)
    compiled = torch.compile(lambda x: wkv7_chunked.wkv(x._replace(r=x.r + 0)), backend="eager", dynamic=True)
    with card():
        assert_identical(case.results(compiled), case.results(wkv7_chunked.wkv))


@pytest.mark.skipif(sys.platform != "linux", reason="needs memory that is only reserved when it is touched")
def test_offsets_beyond_32_bits():
    """The last of 2^22 rows, in arrays of over 2^33 elements of which nothing else is touched."""
    case, last_row = case_of(1, 35, 1).with_resets(21), functools.partial(at_the_end, rows=2**22)
    inputs = {name: last_row(x).requires_grad_() for name, x in case.inputs.items()}
    with emulated_gpu(), last_block_only():
        outputs = wkv7_chunked.wkv(WkvInputs(**inputs, resets=last_row(case.resets)))
        gradients = torch.autograd.grad(outputs, [*inputs.values()], [*map(last_row, (case.d_y, case.d_final_state))])
    actual = dict(zip([*inputs, "y", "final_state"], (*gradients, *outputs), strict=True))
    assert_agree({name: x.detach()[-1:] for name, x in actual.items()}, exact_results(case))


def test_each_launch_declares_its_matrix_instructions():
    counted, declared = {}, {}
    with card(spans=2):
        emulated_run = launch.run
        run(case_of(1, 1, 1))  # loads the library
        library = ctypes.CDLL(str(host_build.emulated(*wkv7_chunked.programs())))
        counter = ctypes.c_int64.in_dll(library, "shim_matrix_instructions")

        def counting(program, kernel, *arguments, work, **options):
            counter.value = 0
            emulated_run(program, kernel, *arguments, work=work, **options)
            counted[kernel], declared[kernel] = counter.value, work.matrix_instructions

        with mock.patch.object(launch, "run", counting):
            case_of(1, 37, 2).results(wkv7_chunked.wkv)
    assert len(counted) == 5
    assert declared == counted


def traffic(shape, gradients=True):
    """Each launch's bytes per token and channel, traced on fake tensors as the cost model does."""
    launches = []

    def note(program, kernel, blocks, threads, arguments, *, work, shared_bytes=0):
        moved = work.extra_bytes + sum(x.numel() * x.itemsize for x in arguments if torch.is_tensor(x))
        launches.append(moved / math.prod(shape))

    with emulated_gpu(), mock.patch.object(launch, "run", note), FakeTensorMode(), torch.set_grad_enabled(gradients):
        inputs = {
            name: torch.empty(shape, dtype=torch.float32 if name == "w" else torch.bfloat16) for name in SEQUENCES
        }
        state = torch.empty(shape[0], shape[2], 64, 64, requires_grad=True)
        y, _ = wkv7_chunked.wkv(WkvInputs(**inputs, state=state))
        if gradients:
            y.backward(torch.empty_like(y))
    return launches


def test_bytes_and_launches():
    assert traffic((8, 2048, 32, 64), gradients=False) == [16.25]
    assert traffic((8, 2048, 32, 64)) == [24.25, 44.125]
    assert len(traffic((1, 2048, 32, 64))) == 6


@pytest.mark.parametrize(
    ("shape", "spans"),
    [((1, 4096, 32, 64), 8), ((1, 2048, 12, 64), 22), ((4, 4096, 32, 64), 1), ((1, 100, 32, 64), 1)],
)
def test_few_heads_are_cut_into_spans(shape, spans):
    assert wkv7_chunked.span_count(shape, multiprocessors=132) == spans


def test_it_fits_the_cards_with_the_least_shared_memory():
    case = case_of(1, 3, 1)
    assert_agree(run(case, capability=(8, 6)), exact_results(case))


def trained_cases(path, text):
    """The inputs of each layer's WKV in a real model, and the gradient that the loss sends to its output."""
    cases = []

    def capture(x, backend):
        y, final_state = reference.wkv(x)
        inputs = {name: getattr(x, name).detach().bfloat16() for name in "rkvab"}
        case = case_of(*x.r.shape[:3], reset_rate=0).with_inputs(**inputs, w=x.w.detach(), state=x.state.detach())
        case.d_final_state.zero_()
        y.register_hook(lambda d_y: cases.append(replace(case, d_y=d_y.bfloat16())))
        return y, final_state

    tokens = torch.tensor([list(text)])
    with mock.patch.object(layers, "run_wkv", capture):
        logits, _ = infctx.load_model(path).requires_grad_()(tokens[:, :-1], None)
        torch.nn.functional.cross_entropy(logits[0], tokens[0, 1:]).backward()
    return cases


@pytest.mark.slow
def test_the_inputs_of_a_trained_model(assets):
    text = (assets / "data" / "tinyshakespeare.txt").read_bytes()[:120] + b"a" * 60
    cases = trained_cases(assets / "models" / "v7.pth", text)
    assert len(cases) == 12
    for layer, case in enumerate(cases):
        assert_right(case, spans=1 + layer % 3)
