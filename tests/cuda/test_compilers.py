"""The recurrent WKV kernels under the real compilers. Nothing here needs a GPU."""

import pytest
import torch

from infctx.ops.cuda import wkv_recurrent
from tests.cuda.reports import ARCHITECTURES, assert_compiles_cleanly

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("operator", ["wkv4", "wkv6", "wkv7"])
def test_it_builds_without_spills(operator, architecture):
    for program in wkv_recurrent.programs(operator, torch.bfloat16):
        assert_compiles_cleanly(program, architecture)
