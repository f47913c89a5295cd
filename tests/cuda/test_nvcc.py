"""The real compiler, with the real recipe. Nothing here needs a GPU."""

import contextlib
import subprocess
from unittest import mock

import pytest
import torch

from infctx.ops import abi, cuda_library, native
from infctx.ops.build import BuildError, load_library
from tests.ops.cases import make_case

pytestmark = pytest.mark.slow


def build(architecture):
    try:
        recipe = cuda_library.recipe(
            architecture, "-Xptxas=-warn-spills,-warn-lmem-usage,-Werror", "-Werror=all-warnings"
        )
    except BuildError as error:
        pytest.skip(f"nvcc is missing: {error}")
    if architecture not in subprocess.check_output([*recipe.compiler, "--list-gpu-code"], text=True).split():
        pytest.skip(f"this nvcc is too old for {architecture}")
    return abi.declare_cuda_functions(load_library(recipe))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_120"])
def test_it_builds_without_spills(architecture):
    assert build(architecture).wkv_cuda_error(1000) == b"no error"


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a driver")
def test_the_lack_of_a_driver_is_an_error_in_words():
    launch = contextlib.nullcontext(abi.Launch(build("sm_90"), parts=1))
    with (
        mock.patch.object(cuda_library, "launch", return_value=launch),
        pytest.raises(RuntimeError, match=r"CUDA error.*(driver|device)"),
    ):
        native.Kernels("cuda").wkv7(**make_case("v7", (1, 3, 1, 64)).inputs, resets=None)
