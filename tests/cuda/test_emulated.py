"""The CUDA source, run on the CPU through the real wrapper, against the float64 reference."""

import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from infctx.model.spec import ARCHITECTURES
from infctx.ops.cuda import wkv_recurrent
from infctx.ops.wkv_base import WkvInputs
from tests.bptt.test_sweep import swept
from tests.cuda.emulation import (
    at_the_end,
    emulated_gpu,
    last_block_only,
    nan_filled_memory,
    recorded_calls,
    shim_setting,
)
from tests.models import plain_gradients, random_model, random_sample, worst_error
from tests.ops.cases import GENERATIONS, assert_close, assert_identical, assert_matches_reference, make_case
from tests.project import quick_only
from tests.training.test_fit import plain_update

every_generation = pytest.mark.parametrize("generation", GENERATIONS)
SHAPE = (2, 71, 2, 64)


@every_generation
@pytest.mark.parametrize("spans", [1, 2, 5])
def test_values_and_gradients(generation, spans):
    with emulated_gpu(spans), nan_filled_memory():
        assert_matches_reference(make_case(generation, SHAPE, reset_rate=0.02), "cuda")


@every_generation
@pytest.mark.parametrize("positions", [(), (0,), (15, 16, 17), (32,), (49,), range(50)], ids=str)
def test_resets_at_the_edges_of_chunks_and_spans(generation, positions):
    with emulated_gpu(spans=2):
        assert_matches_reference(make_case(generation, (1, 50, 1, 64)).with_resets(*positions), "cuda")


@pytest.mark.parametrize("generation", GENERATIONS[1:])
@pytest.mark.parametrize(("spans", "positions"), [(1, (0, 20, 21)), (3, (15, 16, 49)), (4, (33,)), (2, ())], ids=str)
def test_resets_to_a_trained_state(generation, spans, positions):
    case = make_case(generation, (2, 50, 2, 64), trained_state=True).with_resets(*positions)
    case.resets[1] = case.resets[1].roll(3)
    # Slow decays, or the state would have faded before it crosses into the next span.
    case = case.with_inputs(w=case.inputs["w"] / 2 - 5)
    with emulated_gpu(spans), nan_filled_memory():
        assert_matches_reference(case, "cuda")


@every_generation
@settings(derandomize=True, database=None, deadline=None, max_examples=8)
@given(batch=st.integers(1, 2), length=st.integers(1, 70), heads=st.integers(1, 3), spans=st.integers(1, 6))
def test_any_shape(generation, batch, length, heads, spans):
    shape = (batch, length, heads, 37 if generation == "v4" else 64)
    with emulated_gpu(spans), nan_filled_memory():
        assert_matches_reference(make_case(generation, shape, reset_rate=0.02 * (length % 2)), "cuda")


@every_generation
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sequences_in_16_bits_are_rounded_once(generation, dtype):
    case = make_case(generation, (1, 40, 2, 64), dtype)
    with emulated_gpu(spans=2), torch.autocast("cpu", dtype), recorded_calls() as calls:
        actual = case.run("cuda_recurrent")
    assert {call.program for call in calls} <= set(wkv_recurrent.programs(case.operator.__name__, dtype))
    for name, expected in case.run("reference").items():
        # Both round nearly the same number, so only a few entries may fall to different sides.
        assert_close(actual, {name: expected}, torch.finfo(dtype).eps / 10 if expected.dtype == dtype else None)


@every_generation
def test_mixed_dtypes_and_unaligned_views(generation):
    def unaligned(x):
        return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)

    case = make_case(generation, (1, 20, 1, 64))
    case = case.with_inputs(k=case.inputs["k"].half())
    with emulated_gpu():
        expected = case.run("cuda")
        assert_identical(
            case.with_inputs(**{name: unaligned(x) for name, x in case.inputs.items()}).run("cuda"), expected
        )
    assert_close(expected, {name: x for name, x in case.run("reference").items() if name != "k"})


@every_generation
@pytest.mark.parametrize("logits", [(-30,), (100,), (-100, 100, 0), (-30, -6, 0, 3, 30)], ids=str)
def test_extreme_decays(generation, logits):
    case = make_case(generation, (1, 50, 1, 64))
    choice = torch.randint(len(logits), case.inputs["w"].shape, generator=torch.Generator().manual_seed(0))
    case = case.with_inputs(w=torch.tensor(logits, dtype=torch.float32)[choice])
    with emulated_gpu(spans=2):
        actual, expected = case.run("cuda"), case.run("reference")
    if generation == "v7" and logits == (100,):
        assert not expected.pop("w").any()  # The reference rounds a saturated sigmoid's slope away.
        assert actual["w"].abs().max() < 1e-10
    assert_close(actual, expected)


@every_generation
def test_slow_decay_does_not_drift(generation):
    case = make_case(generation, (1, 1500, 1, 64), reset_rate=0)
    with emulated_gpu():
        assert_matches_reference(case.with_inputs(w=torch.full_like(case.inputs["w"], -8.0)), "cuda")


@every_generation
def test_repeated_token(generation):
    case = make_case(generation, (1, 150, 1, 64), reset_rate=0)
    repeated = {name: x[:, :1].expand_as(x) for name, x in case.inputs.items() if x.shape == case.d_y.shape}
    with emulated_gpu(spans=4):
        assert_matches_reference(case.with_inputs(**repeated), "cuda")


@every_generation
def test_the_order_of_blocks_and_threads_changes_no_bit(generation):
    case = make_case(generation, (2, 40, 2, 64), trained_state=generation != "v4")
    with emulated_gpu(spans=3):
        expected = case.run("cuda")
        with shim_setting("shim_reversed", 1):
            assert_identical(case.run("cuda"), expected)


@every_generation
def test_without_gradients(generation):
    case = make_case(generation, (1, 40, 1, 64))
    with emulated_gpu(spans=2):
        expected = case.run("cuda")
        with torch.inference_mode():
            y, final_state = case.operator(**case.inputs, resets=case.resets, backend="cuda")
    assert_identical(expected, {"y": y, "final_state": final_state})


def test_under_torch_compile():
    case = make_case("v7", (1, 20, 1, 64))
    compiled = torch.compile(lambda x: wkv_recurrent.wkv(x._replace(r=x.r + 0)), backend="eager", dynamic=True)
    with emulated_gpu():
        assert_identical(case.results(compiled), case.results(wkv_recurrent.wkv))


@pytest.mark.skipif(sys.platform != "linux", reason="needs memory that is only reserved when it is touched")
def test_offsets_beyond_32_bits():
    """The last of 2^24 samples, in arrays of 2^34 elements of which nothing else is touched."""
    case = make_case("v7", (1, 16, 1, 64)).with_resets(5)
    expected, resets = case.run("reference"), at_the_end(case.resets)
    inputs = {name: at_the_end(x).requires_grad_() for name, x in case.inputs.items()}
    with emulated_gpu(), last_block_only():
        outputs = wkv_recurrent.wkv(WkvInputs(**inputs, resets=resets))
        gradients = torch.autograd.grad(outputs, [*inputs.values()], [*map(at_the_end, (case.d_y, case.d_final_state))])
    actual = dict(zip([*inputs, "y", "final_state"], (*gradients, *outputs), strict=True))
    assert_close({name: x.detach()[-1:] for name, x in actual.items()}, expected)


@pytest.mark.parametrize(("generation", "launches"), [("v4", 8), ("v5", 9), ("v7", 7)])
def test_every_launch_is_checked(generation, launches):
    case = replace(make_case(generation, (1, 17, 1, 64)), resets=None)
    with emulated_gpu(spans=2):
        for earlier in range(launches):
            with shim_setting("shim_launches_left", earlier), pytest.raises(RuntimeError, match="CUDA error 719"):
                case.run("cuda")
        with shim_setting("shim_launches_left", launches):
            case.run("cuda")


@pytest.mark.parametrize(
    ("shape", "spans"),
    [((1, 4096, 32, 64), 16), ((1, 2048, 12, 64), 32), ((8, 4096, 64, 64), 1), ((1, 100, 32, 64), 1)],
)
def test_few_heads_are_cut_into_spans(shape, spans):
    assert wkv_recurrent.span_count(shape, multiprocessors=132) == spans


@pytest.mark.parametrize("arch", quick_only(ARCHITECTURES, "v4", "v6", "v7"))
def test_segmented_equals_unsegmented(arch):
    samples = [random_sample(80), random_sample(9), random_sample(40, masked=20)]
    model, exact = (random_model(arch, n_embd=64, head_size=64) for _ in range(2))
    model.wkv_backend, model.grad_cp, exact.wkv_backend = "cuda", True, "reference"
    with emulated_gpu(spans=2):
        gradients, loss = swept(model, samples, lanes=2, ctx_len=33)
    expected, expected_loss = plain_gradients(exact.double(), samples)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert worst_error(gradients, expected) < 1e-4


@pytest.mark.parametrize(
    ("arch", "precision", "tolerance"), [("v7", "32", 1e-4), ("v4", "32", 1e-4), ("v6", "bf16", 0.2)]
)
@pytest.mark.slow
def test_a_whole_fit_step(project, capsys, monkeypatch, arch, precision, tolerance):
    monkeypatch.setattr("infctx.ops.devices.cpu_has_bf16", lambda: True)
    project.use_model(arch, n_embd=64, head_size=64)
    with emulated_gpu(trial=True):
        project.fit("--model.lr_init=1e6", "--trainer.limit_val_batches=0", f"--trainer.precision={precision}")
    assert "WKV backend cuda" in capsys.readouterr().out
    assert worst_error(project.update(), plain_update(project, [project.train], [1e6])) < tolerance
