"""The cost model counts what it should, and a GPU step stays within its budget of bytes and launches."""

from dataclasses import replace

import pytest
import torch

from benchmarks import cost_model, host_time
from benchmarks.cost_model import BANDWIDTH, MATMUL_FLOPS, SHAPES, Meter, Shape, price


def test_operators_are_priced_by_their_bytes_or_their_arithmetic():
    x, weight = torch.empty(8192, 4096, dtype=torch.bfloat16, device="meta"), torch.empty(4096, 4096, device="meta")
    with Meter() as meter:
        x.T.T @ weight.bfloat16()
    assert (meter.launches, meter.elementwise.total()) == (2, 6 * 4096**2)
    assert meter.seconds["elementwise"] == pytest.approx(6 * 4096**2 / BANDWIDTH)
    assert meter.seconds["matmul"] == pytest.approx(2 * 8192 * 4096**2 / MATMUL_FLOPS)


def test_our_kernels_count_all_their_arrays():
    """Worked out by hand for 16-bit tensors: the widest has four times the channels, and the loss reads thrice."""
    moved = price(Shape("toy", 2, 128, 1, 64, False, vocabulary=512)).elementwise_bytes
    assert (moved["SquaredRelu, forward"], moved["SquaredRelu, backward"]) == (4 * 2 * 2, 4 * 3 * 2)
    assert moved["GatedHeadNorm, forward"] == pytest.approx(4 * 2 + 2 * 4 / 64)
    partial_sums = 2 * 4 / 8  # Two parameters, in tiles of eight rows.
    assert moved["GatedHeadNorm, backward"] == pytest.approx(7 * 2 + 2 * 4 / 64 + partial_sums)
    assert moved["SoftmaxLoss, forward"] == pytest.approx((4 * 2 * 512 + 20) / (2 * 128))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "most_bytes", "most_launches", "least_rate"),
    [(SHAPES[1], 450, 140, 33e3), (SHAPES[2], 260, 110, 50e3), (SHAPES[3], 350, 140, 11e3)],
    ids=["1.5B, 1 row", "1.5B, 8 rows", "7.2B"],
)
def test_the_budget(shape, most_bytes, most_launches, least_rate):
    found = price(shape)
    assert found.elementwise_bytes.total() <= most_bytes
    assert found.launches_per_layer <= most_launches
    assert found.tokens_per_second >= least_rate


@pytest.mark.slow
def test_the_script(monkeypatch, capsys):
    monkeypatch.setattr(cost_model, "SHAPES", [replace(SHAPES[2], layers=2)])
    rates = []
    for options in (["--details"], ["--wkv-backend=cuda_recurrent"], ["--unfused"]):
        cost_model.main(options)
        (row,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("| 1.5B"))
        rates.append(float(row.split(" | ")[5].removesuffix("k")))
    assert rates[0] > rates[1] > rates[2]


def test_the_host_benchmark_runs_the_gpu_path(monkeypatch):
    launches = []
    monkeypatch.setattr(host_time, "LAYERS", 2)
    monkeypatch.setattr(host_time._NoDriver, "launch", lambda _, name, *rest: launches.append(name))
    host_time.seconds_per_layer(grad_cp=True, repeats=1)
    assert launches.count("wkv7_chunked_forward") == 3
