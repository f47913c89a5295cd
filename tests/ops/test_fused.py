"""The fused kernels on a CPU, each against autograd in float64."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from infctx.model.spec import ARCHITECTURES
from infctx.native_build import load_library
from infctx.ops import cpu_library
from infctx.ops.backends import Backend
from infctx.ops.fused.formulas import NormAndShift, SoftmaxLoss
from infctx.ops.fused.kernels import CPU_DTYPES, CpuKernel
from tests.bptt.test_sweep import swept
from tests.models import plain_gradients, random_model, random_sample, relative_error, worst_error
from tests.ops.formulas import (
    DIFFERENTIABLE,
    FORMULAS,
    arguments,
    assert_hides_no_bad_value,
    assert_matches_float64,
    assert_the_loss_handles_odd_rows,
    results,
)


def kernel_of(name, dtype=torch.float32, heads=2, size=10):
    return CpuKernel(FORMULAS[name](heads * size, size), dtype)


@pytest.mark.parametrize("name", FORMULAS)
@given(st.integers(1, 3), st.integers(1, 140), st.integers(1, 3), st.integers(8, 70), st.sampled_from(CPU_DTYPES))
@settings(derandomize=True, deadline=None, max_examples=12)
def test_any_shape(name, samples, length, heads, size, dtype):
    assert_matches_float64(kernel_of(name, dtype, heads, size), samples=samples, length=length)


@pytest.mark.parametrize("weighs_own_token", [False, True])
def test_the_shift_token_by_token(weighs_own_token):
    kernel = CpuKernel(NormAndShift(12, 2, weighs_own_token), torch.float64)
    resets = torch.rand(3, 130, generator=torch.Generator().manual_seed(0)) < 0.1
    resets[0, [0, 63, 64, 129]] = True

    def token_by_token(inputs, parameters, resets):
        (x, delta, last), (weight, bias, *mixes), mixed = inputs, parameters, []
        shares = 1 - torch.stack(mixes) if weighs_own_token else torch.stack(mixes)
        for t in range(x.shape[1]):
            previous, last = last * ~resets[:, t, None], F.layer_norm(x[:, t] + delta[:, t], (12,), weight, bias)
            mixed.append(last * (1 - shares[:, None]) + previous * shares[:, None])
        return x + delta, last, *torch.stack(mixed, dim=2)

    actual, expected = (results(run, *arguments(kernel, 3, 130), resets) for run in (kernel, token_by_token))
    assert max(map(relative_error, actual, expected)) < 1e-13


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize("value", [0, 200, -200])
def test_a_token_of_zeros_or_of_saturated_gates(name, value):
    kernel = kernel_of(name, torch.float64)
    # A constant 200 under a norm would only measure the rounding of its mean.
    for spoiled in range(value != 0 and name.startswith("norm"), len(kernel.signature.inputs)):
        inputs, parameters = arguments(kernel)
        inputs[spoiled].view(-1, 20)[-1] = value
        for actual, expected in zip(
            *(results(run, inputs, parameters) for run in (kernel, kernel.formula.unfused)), strict=True
        ):
            assert (actual - expected).norm() <= 1e-13 * max(1, expected.norm())


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_no_nan_or_infinity_is_hidden(name, dtype):
    assert_hides_no_bad_value(kernel_of(name, dtype))


@pytest.mark.parametrize("dtype", CPU_DTYPES, ids=str)
def test_the_loss_of_odd_rows(dtype):
    assert_the_loss_handles_odd_rows(CpuKernel(SoftmaxLoss(601), dtype))


def test_the_loss_over_a_large_vocabulary():
    assert_matches_float64(CpuKernel(SoftmaxLoss(65536), torch.float32), samples=1, length=3)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_strided_inputs_16_bit_parameters_and_the_thread_count_change_no_bit(name, monkeypatch):
    kernel = kernel_of(name, torch.bfloat16, 3, 13)
    inputs, parameters = arguments(kernel, 3, 333)
    parameters = [parameter.bfloat16() for parameter in parameters]
    expected = results(kernel, inputs, [parameter.float() for parameter in parameters])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    actual = results(kernel, [x.mT.contiguous().mT for x in inputs], parameters)
    assert all(found.equal(wanted.to(found.dtype)) for found, wanted in zip(actual, expected, strict=True))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_one_gradient_alone(name):
    kernel = kernel_of(name)
    inputs, parameters = arguments(kernel, 2, 70)
    leaves = [*inputs, *parameters]
    for leaf, expected in zip(leaves, results(kernel, inputs, parameters)[-len(leaves) :], strict=True):
        leaf.requires_grad_()
        total = sum(y.sum() for y in kernel(inputs, parameters, None))
        assert relative_error(torch.autograd.grad(total, leaf)[0], expected) < 1e-6
        leaf.requires_grad_(False)


@pytest.mark.parametrize("spoiled", range(5))
def test_a_tensor_of_another_size_is_refused(spoiled):
    kernel = CpuKernel(NormAndShift(4, 1), torch.float32)
    inputs, parameters = arguments(kernel, 2, 3)
    tensors = [*inputs, parameters[0], torch.zeros(2, 3, dtype=torch.bool)]
    tensors[spoiled] = tensors[spoiled][:1]
    with pytest.raises(ValueError, match="do not fit"):
        kernel(tensors[:3], [tensors[3]] * 3, tensors[4])


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "openmp"), [("AVX2", True), ("DEFAULT", False)])
def test_the_builds_with_narrower_vectors(capability, openmp, monkeypatch):
    if capability == "AVX2" and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this CPU has no AVX2")
    library = load_library(cpu_library.recipe(capability, openmp=openmp))
    monkeypatch.setattr(cpu_library, "load", lambda: library)
    for dtype in CPU_DTYPES:
        for name in FORMULAS:
            for size in (3, 8, 21):
                assert_matches_float64(kernel_of(name, dtype, 3, size), length=70)
        assert_the_loss_handles_odd_rows(CpuKernel(SoftmaxLoss(601), dtype))


def overall_error(actual, expected):
    return relative_error(*(torch.cat([part[name].flatten() for name in expected]) for part in (actual, expected)))


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_model_in_bf16_is_fused_throughout_and_as_exact_as_without(arch):
    model, samples = random_model(arch, n_embd=32), [random_sample(150), random_sample(40)]
    with torch.autocast("cpu", torch.bfloat16):
        with mock.patch.object(Backend, "_kernel", autospec=True, side_effect=Backend._kernel) as asked:
            fused, _ = swept(model, samples, ctx_len=70)
        model.fused_kernels = False
        unfused, _ = swept(model, samples, ctx_len=70)
    assert {call.args[1] for call in asked.call_args_list} == set(model.formulas)
    assert all(Backend._kernel(*call.args) for call in asked.call_args_list)
    model.double().wkv_backend = "reference"
    expected, _ = plain_gradients(model, samples)
    assert worst_error(fused, unfused) > 0
    assert overall_error(fused, expected) < min(0.1, 1.5 * overall_error(unfused, expected))
