"""The chunked WKV7 kernels under the sanitizers and the real compilers."""

import importlib.metadata
import re
import subprocess

import pytest

from infctx.ops.cuda import wkv7_chunked
from tests.cuda.emulation import assert_barrier_is_needed, barriers, recorded_calls, replay
from tests.cuda.reports import assert_compiles_cleanly, compile_report
from tests.cuda.test_chunked import case_of, run

pytestmark = pytest.mark.slow

ARCHITECTURES = ["sm_80", "sm_90", "sm_120"]


@pytest.fixture(scope="module")
def calls():
    """Three spans with a ragged end, then one span of two pairs of chunks. The reset state's code is a superset."""
    with recorded_calls() as records:
        run(case_of(1, 67, 1, trained=True).with_resets(5, 50), spans=3)
        run(case_of(1, 53, 1, reset_rate=0, trained=True))
    return records


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_the_kernels_run_clean(calls, tmp_path, sanitizer):
    status, output = replay(calls, tmp_path, sanitizer)
    assert status == 0, output
    assert f"{len(calls)} calls" in output


@pytest.mark.parametrize("barrier", barriers("cuda/chunked/*"), ids=str)
def test_each_barrier_is_missed_when_it_is_gone(calls, tmp_path, barrier):
    kernel = {"backward.h": "chunked_backward", "spans.h": "link"}.get(barrier[0].split("/")[-1], "")
    assert_barrier_is_needed([call for call in calls if kernel in call.kernel], tmp_path, barrier)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("tool", "with_reset_state"), [("nvrtc", False), ("nvcc", True)])
def test_it_compiles_without_spills(architecture, tool, with_reset_state):
    """The two tools share their code generator, and a build is slow, so each takes one of the programs."""
    report = assert_compiles_cleanly(*wkv7_chunked.programs(with_reset_state), architecture, tool)
    # Two blocks of any kernel but backward fit in the 100 KB of a consumer card's multiprocessor.
    assert max(usage.shared_bytes for usage in report.kernels.values()) <= 48 * 1024


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_machine_code_uses_tensor_cores(architecture, tmp_path):
    try:
        files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("nvidia-cuda-nvdisasm is not installed")
    (nvdisasm,) = (file.locate() for file in files if file.stem == "nvdisasm")
    (tmp_path / "cubin").write_bytes(compile_report(*wkv7_chunked.programs(), architecture).cubin)
    parts = re.split(r"(?m)^\.text\.(\w+):", subprocess.check_output([nvdisasm, "-c", tmp_path / "cubin"], text=True))
    code = dict(zip(parts[1::2], parts[2::2], strict=True))
    assert len(code) == 5
    for name, text in code.items():
        assert not re.search(r"\b(ATOM[GS]?|REDG?)\b", text), name
        if name != "wkv7_chunked_link":
            assert all(word in text for word in ("HMMA.16816.F32.BF16", "LDSM", "LDGSTS.E.BYPASS.128")), name
