"""Races and stray accesses in the CUDA source, which may well give the right numbers on a CPU and not on a GPU."""

import re
import subprocess
from pathlib import Path

import pytest
import torch

from infctx.ops import cuda_library
from tests.cuda.emulation import FLAGS, compiler, copy_sources, emulated_gpu, recorded_calls
from tests.ops.cases import GENERATIONS, make_case

pytestmark = pytest.mark.slow

SOURCES = Path(cuda_library.__file__).parent / "csrc"
# Each barrier with the line before it, which tells it from the others.
BARRIERS = [
    (f"cuda/{path.name}", context)
    for path in sorted((SOURCES / "cuda").iterdir())
    for context in re.findall(r"[^\n]*\n *block_barrier\(\);", path.read_text())
]


@pytest.fixture(scope="module")
def calls():
    """Forward and backward of each generation: three spans of which one has two chunks, a ragged end, and no spans."""
    with recorded_calls() as records:
        for generation in GENERATIONS:
            with emulated_gpu(spans=3):
                make_case(generation, (1, 53, 1, 37 if generation == "v4" else 64)).run("cuda")
            with emulated_gpu():
                make_case(generation, (2, 3, 2, 64), torch.bfloat16, reset_rate=0).run("cuda")
    return records


def replay(calls, folder, sanitizer, fault=None):
    copy_sources(folder, fault)
    flags = ["-O0", "-g1", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    subprocess.run([*compiler(), *FLAGS, *flags, "replay.cpp", "-o", "replay"], cwd=folder, check=True)
    options = {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}
    result = subprocess.run([folder / "replay"], input=b"".join(calls), capture_output=True, env=options, timeout=600)
    return result.returncode, (result.stdout + result.stderr).decode()


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_the_kernels_run_clean(calls, tmp_path, sanitizer):
    status, output = replay(calls, tmp_path, sanitizer)
    assert status == 0, output
    assert f"{4 * len(GENERATIONS)} calls" in output


@pytest.mark.parametrize(("file", "barrier"), BARRIERS, ids=[f"{file}-{i}" for i, (file, _) in enumerate(BARRIERS)])
def test_each_barrier_is_missed_when_it_is_gone(calls, tmp_path, file, barrier):
    status, output = replay(calls, tmp_path, "thread", (file, barrier, barrier.removesuffix("block_barrier();")))
    assert status != 0
    assert "ThreadSanitizer: data race" in output


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (("cuda/chunk.h", "t < chunk.count ? source", "t <= chunk.count ? source"), "heap-buffer-overflow"),
        (("cuda/wkv.cu", "float sums[kSumThreads]", "float sums[kSumThreads - 1]"), "out of bounds"),
        (("cuda/wkv.cu", "    block_barrier();", "    if (thread_index()) block_barrier();"), "the same barrier"),
    ],
    ids=["global overrun", "shared overrun", "divergent barrier"],
)
def test_a_planted_fault_is_reported(calls, tmp_path, fault, report):
    status, output = replay(calls, tmp_path, "address,undefined", fault)
    assert status != 0
    assert report in output
