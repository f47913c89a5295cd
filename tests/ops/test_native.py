"""What is particular to the C++ kernels."""

import platform
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from infctx.native_build import load_library
from infctx.ops import cpu_library, native
from tests.ops.cases import GENERATIONS, TOLERANCES, assert_close, assert_identical, make_case

every_generation = pytest.mark.parametrize("generation", GENERATIONS)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def operator_inputs(case):
    return [case.inputs.get(name) for name in ("r", "k", "v", "w", "u", "a", "b", "state", "reset_state")]


@every_generation
def test_thread_count_changes_no_bit(generation, set_threads):
    case = make_case(generation, (2, 100, 1, 112), trained_state=generation != "v4")
    set_threads(1)
    expected = case.run("cpp")
    for threads in (2, 3, 8):
        set_threads(threads)
        assert_identical(case.run("cpp"), expected)


def widened(case):
    return replace(case.with_inputs(**{name: x.float() for name, x in case.inputs.items()}), d_y=case.d_y.float())


def assert_bf16_is_fp32_rounded(case):
    actual, exact = case.run("cpp"), widened(case).run("cpp")
    for name, result in actual.items():
        assert result.dtype == (torch.bfloat16 if name in ("y", *"rkvab") else torch.float32), name
        torch.testing.assert_close(result, exact[name].to(result.dtype), rtol=0, atol=0, equal_nan=True, msg=name)
    return actual


@every_generation
@pytest.mark.parametrize("shape", [(2, 71, 2, 64), (1, 67, 3, 13), (1, 1, 1, 3)], ids=str)
def test_bf16_results_are_the_fp32_ones_rounded(generation, shape):
    assert_bf16_is_fp32_rounded(make_case(generation, shape, torch.bfloat16, trained_state=generation != "v4"))


@every_generation
def test_bf16_keeps_nan(generation):
    case = make_case(generation, (1, 9, 1, 8), torch.bfloat16, reset_rate=0)
    # Adding half of bf16's last place to this NaN would carry over into the sign, and leave a zero.
    case.inputs["state"].view(torch.int32).fill_(0x7FFFFFFF)
    assert assert_bf16_is_fp32_rounded(case)["y"].isnan().all()


@every_generation
def test_bf16_sequences_are_not_copied(generation):
    class NoCasts(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert function not in (torch.ops.aten._to_copy.default, torch.ops.aten.clone.default)
            return function(*args, **kwargs or {})

    case = make_case(generation, (1, 9, 1, 8), torch.bfloat16)
    with NoCasts():
        case.operator(**case.inputs, backend="cpp")


@every_generation
def test_sample_after_a_reset_equals_the_sample_alone_even_after_nan(generation):
    packed = make_case(generation).with_resets(21)
    sequences = [name for name, x in packed.inputs.items() if x.shape == packed.d_y.shape]
    alone = packed.with_inputs(**{name: packed.inputs[name][:, 21:] for name in sequences})
    expected = replace(alone, d_y=packed.d_y[:, 21:], resets=packed.resets[:, 21:]).run("cpp")
    for name in sequences:
        packed.inputs[name][:, :21] = torch.nan
    actual = packed.run("cpp")
    assert actual["y"][:, :21].isnan().all()
    assert torch.equal(actual["final_state"], expected["final_state"])
    after_reset = {name: actual[name][:, 21:] for name in ("y", *sequences)}
    # WKV4 computes in float64, and its backward pass restarts from checkpoints that were rounded to float32.
    (assert_close if generation == "v4" else assert_identical)(expected, after_reset)


@every_generation
def test_nan_decay_is_not_hidden(generation):
    case = make_case(generation)
    assert case.with_inputs(w=case.inputs["w"] * torch.nan).run("cpp")["final_state"].isnan().all()


@pytest.mark.skipif(platform.machine() not in ("x86_64", "aarch64", "arm64"), reason="no flush flag is known")
def test_denormals_are_flushed_inside_the_kernel_only(set_threads):
    set_threads(2)
    case = make_case("v6", (2, 64, 4, 64), reset_rate=0)
    denormals = torch.full((1 << 18,), 1e-40)
    case.inputs["v"].zero_()
    case.inputs["w"].fill_(-30)
    case.inputs["state"].fill_(1e-40)
    assert not case.run("cpp")["final_state"].any()
    assert (denormals * 2).view(torch.int32).all()


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "openmp"), [("AVX2", True), ("DEFAULT", False)])
def test_other_builds_give_the_same_numbers(capability, openmp, monkeypatch):
    if capability == "AVX2" and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this CPU has no AVX2")
    cases = [make_case(name, (1, 71, 1, 45), dtype) for name in GENERATIONS for dtype in TOLERANCES]
    expected = [case.run("cpp") for case in cases]
    library = load_library(cpu_library.recipe(capability, openmp=openmp))
    monkeypatch.setattr(cpu_library, "load", lambda: library)
    for case, results in zip(cases, expected, strict=True):
        assert_close(case.run("cpp"), results)
    for name in GENERATIONS:
        assert_bf16_is_fp32_rounded(make_case(name, (1, 71, 1, 45), torch.bfloat16))


@every_generation
def test_opcheck(generation):
    case = make_case(generation, (2, 35, 2, 8), trained_state=generation == "v7")
    case = case.with_inputs(k=case.inputs["k"].bfloat16())
    inputs = operator_inputs(case)
    *_, checkpoints, feedback = native.forward(*inputs, case.resets, True)
    torch.library.opcheck(native.backward, (inputs, case.resets, case.d_y, case.d_final_state, checkpoints, feedback))
    torch.library.opcheck(native.forward, (*inputs, None, False))
    for x in case.inputs.values():
        x.requires_grad_()
    torch.library.opcheck(native.forward, (*inputs, case.resets, True))


def test_nothing_is_recorded_unless_a_gradient_is_needed(monkeypatch):
    recorded = []
    monkeypatch.setattr(
        native, "_call_library", lambda *arguments: recorded.append(sum(x.numel() for x in arguments[-1][2:]))
    )
    case = make_case("v7")
    case.operator(**case.inputs, backend="cpp")
    case.inputs["r"].requires_grad_()
    with torch.no_grad():
        case.operator(**case.inputs, backend="cpp")
    assert recorded == [0, 0]


def test_backward_without_a_record_is_an_error():
    case = make_case("v7")
    case.inputs["r"].requires_grad_()
    y, *_ = native.forward(*operator_inputs(case), None, False)
    with pytest.raises(RuntimeError, match="wkv_backward refused its arguments"):
        y.sum().backward()
