import gc
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch

from infctx.model.spec import ARCHITECTURES
from infctx.native_build import cache_target
from infctx.ops.cuda import compiler, launch, wkv7_chunked, wkv_recurrent
from infctx.ops.fused.kernels import CudaKernel
from tests.gpu.card import (
    CARDS,
    DEVICE,
    DTYPES,
    EMULATED,
    HAS_BF16,
    NARROW_MODEL,
    WIDE_MODEL,
    empty_model,
    on_the_card,
    sized,
)


@pytest.fixture(scope="session")
def compiled():
    """Fills the kernel cache on all cores. One at a time, on first use, that would take two minutes."""
    programs = [program for trained in (False, True) for program in wkv7_chunked.programs(trained) if HAS_BF16]
    for dtype in DTYPES:
        programs += [program for name in ("wkv4", "wkv6", "wkv7") for program in wkv_recurrent.programs(name, dtype)]
        for arch, width in product(ARCHITECTURES, (WIDE_MODEL, NARROW_MODEL)):
            formulas = empty_model(arch, width).formulas
            programs += [CudaKernel(formula, dtype, multiprocessors=1).program for formula in formulas]
    architecture = compiler.architecture_for((9, 0) if EMULATED else launch.card(DEVICE).capability)
    # The emulated GPU needs none of them, and takes the last one only to try this code.
    targets = [compiler.target(program, architecture) for program in dict.fromkeys(sized(programs, programs[-1:]))]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for target in targets:
            pool.submit(cache_target, target)  # A test of a program that does not compile will say so.


@pytest.fixture
def self_checks():
    """A test that parametrizes this with True gets the self-checks on the emulated GPU too."""
    return False


@pytest.fixture(autouse=True)
def _card(request, self_checks):
    if not CARDS:
        build = "" if torch.version.cuda else " (it is a CPU-only build)"
        pytest.skip(f"torch sees no GPU{build}; INFCTX_TEST_GPU=emulated runs these tests without one")
    request.getfixturevalue("compiled")
    precision = torch.get_float32_matmul_precision()
    with on_the_card(self_checks):
        yield
    torch.set_float32_matmul_precision(precision)  # `fit` turns TF32 on.
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
