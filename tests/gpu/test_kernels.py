"""Every CUDA kernel against float64, at a size that fills the card. A race may show nowhere else."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from infctx.model.adapters import add_initial_state
from infctx.model.recurrences import MatrixWkv
from infctx.model.spec import ARCHITECTURES
from infctx.ops import reference, selfcheck
from infctx.ops.backends import WKV_KERNELS, Backend
from infctx.ops.cuda import launch
from infctx.ops.fused.formulas import NormAndShift, SoftmaxLoss
from infctx.ops.fused.kernels import CudaKernel
from infctx.ops.selfcheck import OPERATORS, make_wkv_case, worst_difference
from infctx.ops.wkv_base import WkvInputs
from tests.gpu.card import DEFAULT_DTYPE, DEVICE, DTYPES, HAS_BF16, cases, empty_model, on_a_side_stream, sized

pytestmark = pytest.mark.gpu

# The kernels cut one long row into spans, and leave many short ones whole. The reference keeps every token's state.
SHAPES = {"long": sized((1, 1027, 32, 64), (1, 403, 1, 64)), "many": sized((16, 67, 36, 64), (2, 35, 2, 64))}
WKVS = [("cuda_recurrent", generation, dtype) for generation in OPERATORS for dtype in DTYPES]
if HAS_BF16:
    WKVS.append(("cuda_chunked", "v7", torch.bfloat16))


FORMULAS = list(dict.fromkeys(formula for arch in ARCHITECTURES for formula in empty_model(arch).formulas))
# 7.2B's shift keeps some of its sums in shared memory, and the rows of RWKV-4's logits are not aligned.
ODD_FORMULAS = [NormAndShift(4096, 6), SoftmaxLoss(sized(50277, 277))]


def assert_same_bits(first, second):
    for name, result in first.items():
        assert torch.equal(result, second[name]), f"{name} differs between two runs"


def check_wkv(name, case):
    kernel = WKV_KERNELS[name]
    actual = case.results(kernel.implementation.wkv)
    what, error, tolerance = worst_difference(actual, case.results(reference.wkv), kernel.tolerances)
    assert error <= tolerance, f"{what} is off by {error:.1e}"
    with on_a_side_stream():
        again = case.results(kernel.implementation.wkv)
    assert_same_bits(actual, again)


@pytest.mark.parametrize(
    ("name", "generation", "dtype", "rows"),
    cases([(*wkv, rows) for wkv in WKVS for rows in SHAPES], ("cuda_chunked", "v7", torch.bfloat16, "many")),
)
def test_wkv(name, generation, dtype, rows):
    case = make_wkv_case(generation, SHAPES[rows], dtype, reset_rate=0.02 if rows == "many" else 0, device=DEVICE)
    if rows == "long":  # Slow decays, or a fault in linking the spans would fade before it is seen.
        case = replace(case, inputs=case.inputs | {"w": case.inputs["w"] / 2 - 5})
    check_wkv(name, case)


@pytest.mark.parametrize(
    ("name", "generation", "dtype"), cases(wkv for wkv in WKVS if wkv[1] != "v4" and wkv[2] == DEFAULT_DTYPE)
)
def test_wkv_with_resets_to_a_trained_state(name, generation, dtype):
    case = make_wkv_case(generation, SHAPES["long"], dtype, reset_rate=0.01, device=DEVICE, trained_state=True)
    check_wkv(name, case)


SPLIT_WKVS = [wkv for wkv in WKVS if wkv[1] != "v4" and wkv[2] == DEFAULT_DTYPE]


@pytest.mark.parametrize(("name", "generation", "dtype"), cases(SPLIT_WKVS, *SPLIT_WKVS))
def test_the_summaries_that_ranks_exchange(name, generation, dtype):
    shape = (2, *SHAPES["long"][1:])
    case = make_wkv_case(generation, shape, dtype, reset_rate=0.01, device=DEVICE, trained_state=True)
    resets = case.resets.clone()
    resets[0] = False
    x = WkvInputs(**case.inputs | {"w": case.inputs["w"] / 2 - 5}, resets=resets)
    d_y = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE, dtype)

    def summaries(kernel):
        wkv = MatrixWkv(Backend(dtype, WKV_KERNELS[kernel]))
        summary, kept = wkv.summarize(x)
        return *summary.tensor_split([64], dim=2), wkv.own_gradient(x, x.state, kept, [d_y])

    for actual, expected in zip(summaries(name), summaries("reference"), strict=True):
        assert (actual - expected).norm() < WKV_KERNELS[name].tolerances[torch.float32] * expected.norm()


@pytest.mark.parametrize(
    ("formula", "dtype"),
    cases([*product(FORMULAS, DTYPES), *product(ODD_FORMULAS, [DEFAULT_DTYPE])], (FORMULAS[0], torch.bfloat16)),
)
def test_fused(formula, dtype):
    kernel = CudaKernel(formula, dtype, launch.card(DEVICE).multiprocessors)
    length = sized(131 if isinstance(formula, SoftmaxLoss) else 1027, 9)
    actual, expected = selfcheck.run_fused_case(kernel, DEVICE, samples=sized(4, 2), length=length)
    for name, exact in expected.items():
        error = (actual[name] - exact).norm() / exact.norm()
        assert error <= selfcheck.FUSED_TOLERANCES[actual[name].dtype], f"the {name} is off by {error:.1e}"
    with on_a_side_stream():
        again, _ = selfcheck.run_fused_case(kernel, DEVICE, samples=sized(4, 2), length=length)
    assert_same_bits(actual, again)


@pytest.mark.parametrize("self_checks", [True], ids=["checked"])
@pytest.mark.parametrize(("arch", "dtype"), cases(product(ARCHITECTURES, DTYPES)))
def test_the_default_choice_falls_back_nowhere(arch, dtype):
    model = empty_model(arch)
    backends = [model.backend_on(DEVICE, dtype)]
    if arch != "v4":
        add_initial_state(model)
        backends.append(model.backend_on(DEVICE, dtype))
    for backend in backends:
        assert backend.passed_over == {}
        assert backend.wkv.name == ("cuda_chunked" if (arch, dtype) == ("v7", torch.bfloat16) else "cuda_recurrent")
        assert tuple(backend.fused) == model.formulas
