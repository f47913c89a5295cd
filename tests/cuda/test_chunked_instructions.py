"""Which lane holds what in the emulated tensor core. A mistake that the kernels shared would show in no other test.

The layouts are the hardware's, as CUTLASS's traits for sm_75 and sm_80 give them: a lane's number and then a value's
number are split into digits of these sizes, lowest first, and each digit has a stride in the matrix.
"""

from pathlib import Path

import torch

from infctx.ops.cuda import launch
from tests.cuda.emulation import emulated_gpu

PROBE = launch.Program(str(Path(__file__).with_name("chunked_probe.cu")))


def places(sizes, strides):
    """Returns [lane, value]: the index of each element in the flat matrix."""
    indices = torch.arange(256).as_strided(sizes[::-1], strides[::-1])
    return indices.reshape(-1, 32).T.contiguous()


def test_mma():
    generator = torch.Generator().manual_seed(0)
    # In these layouts the row of the result, or for the right operand its column, varies fastest.
    left, right, sums = (
        torch.randint(-99, 99, shape, generator=generator).float() for shape in ((16, 16), (16, 8), (8, 16))
    )
    sum_places = places((4, 8, 2, 2), (32, 1, 16, 8))
    registers = (
        left.flatten()[places((4, 8, 2, 2, 2), (32, 1, 16, 8, 128))].bfloat16(),
        right.flatten()[places((4, 8, 2, 2), (16, 1, 8, 64))].bfloat16(),
        sums.flatten()[sum_places],
    )
    with emulated_gpu():
        launch.run(PROBE, "probe_mma", 1, 32, registers)
    assert torch.equal(registers[2], (sums + right.T @ left).flatten()[sum_places])


def test_ldmatrix_and_movmatrix():
    rows = torch.arange(256, dtype=torch.int16).view(32, 8)
    loaded, loaded_transposed, moved = (torch.zeros_like(rows) for _ in range(3))
    with emulated_gpu():
        launch.run(PROBE, "probe_moves", 1, 32, (rows, loaded, loaded_transposed, moved))
    assert torch.equal(loaded.long(), places((32, 2, 4), (2, 1, 64)))
    assert torch.equal(loaded_transposed.long(), places((4, 8, 2, 4), (16, 1, 8, 64)))
    assert torch.equal(moved, loaded_transposed)
