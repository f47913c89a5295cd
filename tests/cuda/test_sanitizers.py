"""Races and stray accesses in the CUDA source, which may well give the right numbers on a CPU and not on a GPU."""

import shutil

import pytest
import torch

from infctx.ops.cuda import compiler, launch
from tests.cuda.emulation import assert_barrier_is_needed, barriers, emulated_gpu, recorded_calls, replay
from tests.ops.cases import GENERATIONS, make_case

pytestmark = pytest.mark.slow

BARRIERS = barriers("cuda/sweep.h", "cuda/key_gradients.h", "cuda/sum_shares.cu")


@pytest.fixture(scope="module")
def calls():
    """Forward and backward of each generation: three spans of which one has two chunks, a ragged end, and no spans."""
    with recorded_calls() as records:
        for generation in GENERATIONS:
            with emulated_gpu(spans=3):
                make_case(
                    generation, (1, 53, 1, 37 if generation == "v4" else 64), trained_state=generation != "v4"
                ).run("cuda")
            with emulated_gpu():
                make_case(generation, (2, 3, 2, 64), torch.bfloat16, reset_rate=0).run("cuda_recurrent")
    return records


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_the_kernels_run_clean(calls, tmp_path, sanitizer):
    status, output = replay(calls, tmp_path, sanitizer)
    assert status == 0, output
    assert f"{len(calls)} calls" in output


@pytest.mark.parametrize("barrier", BARRIERS, ids=str)
def test_each_barrier_is_missed_when_it_is_gone(calls, tmp_path, barrier):
    assert_barrier_is_needed(calls, tmp_path, barrier)


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (("cuda/chunk.h", "t < chunk.count ? source", "t <= chunk.count ? source"), "heap-buffer-overflow"),
        (("cuda/sum_shares.cu", "float sums[kThreads]", "float sums[kThreads - 1]"), "out of bounds"),
        (
            ("cuda/sum_shares.cu", "    block_barrier();", "    if (thread_index()) block_barrier();"),
            "the same barrier",
        ),
    ],
    ids=["global overrun", "shared overrun", "divergent barrier"],
)
def test_a_planted_fault_is_reported(calls, tmp_path, fault, report):
    program = next(call.program for call in reversed(calls) if fault[0] in call.program.files())
    status, output = replay([call for call in calls if call.program == program], tmp_path, "address,undefined", fault)
    assert status != 0
    assert report in output


ROTATION = """#include "cuda/portable.h"
struct Rotation { float* out; double scale; };
KERNEL(1024) rotate(const Rotation p) {
    float* shared = static_cast<float*>(dynamic_shared());
    shared[thread_index()] = thread_index() * p.scale;
    warp_barrier();
    p.out[thread_index()] = shared[thread_index() ^ LANES];
}
"""


def test_the_shim_knows_warp_barriers_and_the_end_of_dynamic_shared_memory(tmp_path, monkeypatch):
    """The recurrent kernels have neither."""
    monkeypatch.setattr(compiler, "SOURCES", shutil.copytree(compiler.SOURCES, tmp_path / "csrc"))
    (compiler.SOURCES / "rotation.cu").write_text(ROTATION)

    def record(lanes, threads):
        program, out = launch.Program("rotation.cu", (("LANES", lanes),)), torch.zeros(threads)
        with emulated_gpu(), recorded_calls() as calls:
            launch.run(program, "rotate", 1, threads, (out, 0.5), shared_bytes=4 * threads)
        return calls, out

    assert torch.equal(record(1, 1024)[1], (torch.arange(1024) ^ 1) / 2)
    within_a_warp, between_warps, beyond_the_end = (record(*case)[0] for case in ((1, 64), (32, 64), (32, 32)))
    assert replay(within_a_warp, tmp_path, "thread")[0] == 0
    assert_barrier_is_needed(within_a_warp, tmp_path, *barriers("rotation.cu"))
    assert "data race" in replay(between_warps, tmp_path, "thread")[1]
    assert "heap-buffer-overflow" in replay(beyond_the_end, tmp_path, "address,undefined")[1]
