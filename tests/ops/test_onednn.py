"""fp32 matmuls through oneDNN, against plain autograd in float64."""

import subprocess
import sys
from unittest import mock

import pytest
import torch

from infctx.ops import matmul, onednn
from tests.bptt.test_sweep import swept
from tests.models import plain_gradients, random_model, random_sample, relative_error, worst_error


def compare(fast, plain, inputs, dtype):
    results = []
    for function, kind in ((fast, dtype), (plain, torch.float64)):
        leaves = [tensor.to(kind, copy=True).requires_grad_() for tensor in inputs]
        output = function(*leaves)
        weights = torch.randn(output.shape[::-1], generator=torch.Generator().manual_seed(1)).to(kind)
        results.append([output, *torch.autograd.grad(output, leaves, weights.permute(*range(output.dim())[::-1]))])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= 1e-6 * max(1, expected.norm())


@pytest.fixture
def preferred(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("This torch has no oneDNN")
    monkeypatch.setattr(onednn, "prefers_onednn", lambda: True)


@pytest.mark.parametrize(("inputs", "outputs"), [(7, 33), (512, 600), (600, 1), (1, 5)])
def test_matmuls(preferred, inputs, outputs):
    x, weight = torch.randn(130, 2, inputs).transpose(0, 1), torch.randn(outputs, inputs)
    assert "OneDnn" in matmul.linear(x, weight.clone().requires_grad_()).grad_fn.name()
    compare(matmul.linear, lambda x, weight: x @ weight.T, [x, weight], torch.float32)
    compare(lambda x: matmul.linear(x, weight), lambda x: x @ weight.double().T, [x], torch.float32)


@pytest.mark.parametrize("arch", ["v5.2", "v7"])
def test_a_model_on_every_fast_path(preferred, arch):
    model, samples = random_model(arch), [random_sample(700), random_sample(90)]
    gradients, loss = swept(model, samples, ctx_len=300)
    model.double().wkv_backend = "reference"
    expected, expected_loss = plain_gradients(model, samples)
    assert worst_error(gradients, expected) < 1e-4
    assert relative_error(torch.tensor(loss), torch.tensor(expected_loss)) < 1e-6


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_matmuls_of_many_shapes_do_not_fill_the_memory(preferred):
    script = """
import torch
from infctx.ops import host_memory, matmul, onednn
onednn.prefers_onednn, weight = lambda: True, torch.randn(128, 128)
for rows in range(900, 256, -1):
    matmul.linear(torch.randn(rows, 128), weight)
    print(host_memory.peak_memory(weight.device))
"""
    peaks = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.split()
    assert int(peaks[-1]) - int(peaks[100]) < 20e6


@pytest.mark.parametrize(
    "broken", [{"side_effect": AttributeError}, {"side_effect": RuntimeError}, {"return_value": torch.ones(2, 2)}]
)
def test_a_torch_that_changed_its_private_operator_gets_plain_matmuls(monkeypatch, broken):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("This torch has no oneDNN")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(onednn, "prefers_onednn", onednn.prefers_onednn.__wrapped__)
    x, weight = torch.randn(256, 4), torch.randn(3, 4)
    with mock.patch.object(onednn.Path, "open", mock.mock_open(read_data="AuthenticAMD")):
        assert onednn.suits(x, weight)
        monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", mock.Mock(**broken))
        assert not onednn.suits(x, weight)
        assert torch.equal(matmul.linear(x, weight), x @ weight.T)
