"""The fused kernels' CUDA source: run on the CPU against float64, under the sanitizers, and through the compilers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from infctx.model.rwkv import RWKV
from infctx.model.spec import new_spec
from infctx.ops import selfcheck
from infctx.ops.fused.formulas import NormAndShift, SoftmaxLoss
from infctx.ops.fused.kernels import CudaKernel
from tests.cuda.emulation import (
    assert_barrier_is_needed,
    barriers,
    emulated_gpu,
    nan_filled_memory,
    recorded_calls,
    replay,
    shim_setting,
)
from tests.cuda.reports import ARCHITECTURES, assert_compiles_cleanly
from tests.ops.formulas import (
    CPU,
    FORMULAS,
    assert_hides_no_bad_value,
    assert_matches_float64,
    assert_the_loss_handles_odd_rows,
)

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _on_a_gpu():
    with emulated_gpu(), nan_filled_memory():
        yield


def kernel_of(name, dtype=torch.bfloat16, heads=3, size=64, multiprocessors=132):
    return CudaKernel(FORMULAS[name](heads * size, size), dtype, multiprocessors)


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=slow), pytest.param(torch.float32, marks=slow)], ids=str
)
def test_values_and_gradients(name, dtype):
    kernel = kernel_of(name, dtype)
    assert_matches_float64(kernel)
    if name != "loss":
        assert_hides_no_bad_value(kernel)


@pytest.mark.parametrize("name", FORMULAS)
@given(samples=st.integers(1, 3), length=st.integers(1, 40), heads=st.integers(1, 4))
@settings(derandomize=True, database=None, deadline=None, max_examples=5)
def test_any_shape(name, samples, length, heads):
    assert_matches_float64(kernel_of(name, heads=heads), samples=samples, length=length)


@slow
@pytest.mark.parametrize("name", FORMULAS)
def test_several_blocks_across_and_tall_tiles_in_either_order(name):
    kernel = kernel_of(name, heads=9, multiprocessors=1)
    assert_matches_float64(kernel, length=71)
    expected, _ = selfcheck.run_fused_case(kernel, CPU, length=71)
    with shim_setting("shim_reversed", 1):
        actual, _ = selfcheck.run_fused_case(kernel, CPU, length=71)
    assert all(actual[key].equal(expected[key]) for key in expected)


@slow
@pytest.mark.parametrize("size", [8, 128])
def test_other_head_sizes(size):
    assert_matches_float64(kernel_of("keys", heads=5, size=size))


def wide_shift():
    """7.2B's, which keeps some of its sums in shared memory and some in registers."""
    kernel = CudaKernel(NormAndShift(4096, 6), torch.bfloat16, 132)
    assert 0 < dict(kernel.program.defines)["SHARED_SUMS"] < kernel.signature.parameters
    return kernel


def test_a_row_too_wide_for_the_registers():
    assert_matches_float64(wide_shift(), length=9)


@pytest.mark.parametrize("vocabulary", [601, 4096 + 1000])
def test_the_loss_over_rows_longer_than_a_block(vocabulary):
    kernel = CudaKernel(SoftmaxLoss(vocabulary), torch.bfloat16, 132)
    assert_matches_float64(kernel, length=3)
    assert_the_loss_handles_odd_rows(kernel)


@pytest.fixture
def calls():
    """Each formula with idle threads in its last warp, the rows over several warps, and a ragged last tile."""
    names = ("shift-v6", "keys", "norm-silu", "mixes", "gate", "bias", "relu")
    kernels = [*(kernel_of(name, heads=5) for name in names), CudaKernel(SoftmaxLoss(4104), torch.bfloat16, 132)]
    with recorded_calls() as calls:
        for kernel in kernels:
            selfcheck.run_fused_case(kernel, CPU, length=9 if kernel.signature.parameters else 1)
        selfcheck.run_fused_case(wide_shift(), CPU, samples=1, length=2)
    return calls


@slow
@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_they_run_clean_under_the_sanitizers(calls, tmp_path, sanitizer):
    status, output = replay(calls, tmp_path, sanitizer)
    assert status == 0, output
    assert f"{len(calls)} calls" in output


@slow
@pytest.mark.parametrize("barrier", barriers("cuda/fused.cu"), ids=str)
def test_each_barrier_is_missed_when_it_is_gone(calls, tmp_path, barrier):
    assert_barrier_is_needed(calls, tmp_path, barrier)


def programs_of(dtype, *models):
    with torch.device("meta"):
        formulas = [formula for arch, width in models for formula in RWKV(new_spec(arch, 2, width, 65536)).formulas]
    return dict.fromkeys(CudaKernel(formula, dtype, 132).program for formula in formulas)


@slow
@pytest.mark.parametrize(
    ("architecture", "tool", "models"),
    [
        ("sm_75", "nvrtc", [("v7", 2048)]),
        ("sm_80", "nvcc", [("v7", 2560)]),
        ("sm_90", "nvrtc", [("v7", 4096), ("v6", 4096)]),
        ("sm_120", "nvrtc", [("v7", 2048), ("v4", 5120)]),
    ],
    ids=ARCHITECTURES,
)
def test_they_compile_without_spills(architecture, tool, models):
    """Some of the published sizes for each architecture."""
    for program in programs_of(torch.float16 if architecture == "sm_75" else torch.bfloat16, *models):
        assert_compiles_cleanly(program, architecture, tool)
