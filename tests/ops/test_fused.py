"""The fast paths around WKV, each against plain autograd in float64."""

import math
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from infctx.ops import cpu_library, gating, products
from infctx.ops.activation import squared_relu
from infctx.ops.build import load_library
from infctx.ops.shift import blend_with_previous
from infctx.ops.softmax import scaled_softmax_
from tests.models import plain_gradients, random_model, random_sample, relative_error, worst_error
from tests.training.test_sweep import swept

DTYPES = {torch.float32: 1e-6, torch.float64: 1e-14}


def compare(fast, plain, inputs, dtype):
    results = []
    for function, kind in ((fast, dtype), (plain, torch.float64)):
        leaves = [tensor.to(kind, copy=True).requires_grad_() for tensor in inputs]
        output = function(*leaves)
        weights = torch.randn(output.shape[::-1], generator=torch.Generator().manual_seed(1)).to(kind)
        results.append([output, *torch.autograd.grad(output, leaves, weights.permute(*range(output.dim())[::-1]))])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= DTYPES[dtype] * max(1, expected.norm())


@given(
    st.integers(1, 3),
    st.integers(1, 140),
    st.integers(1, 40),
    st.integers(1, 6),
    st.sampled_from([None, 0.1, 1]),
    st.sampled_from(list(DTYPES)),
)
@settings(derandomize=True, deadline=None, max_examples=40)
def test_blends(batch, length, width, count, reset_share, dtype):
    torch.manual_seed(0)
    resets = None if reset_share is None else torch.rand(batch, length) < reset_share

    def token_by_token(x, last, mixes):
        blends = []
        for t in range(length):
            previous = last if resets is None else last * ~resets[:, t, None]
            blends.append(x[:, t] * (1 - mixes) + previous * mixes)
            last = x[:, t]
        return torch.stack(blends, dim=2)

    def fused(x, last, mixes):
        blends = blend_with_previous(x, last, resets, mixes.split(1), "cpp")
        assert "Native" in blends[0].grad_fn.name()
        return torch.stack(blends)

    inputs = (
        torch.randn(length, batch, width).transpose(0, 1),
        torch.randn(batch, width),
        torch.rand(count, 1, width),
    )
    compare(fused, token_by_token, inputs, dtype)


def test_a_state_of_another_batch_is_refused():
    with pytest.raises(ValueError, match="do not fit"):
        blend_with_previous(torch.ones(2, 3, 4), torch.ones(1, 4), None, [torch.ones(1, 1, 4)], "cpp")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (129, 257)])
def test_squared_relu(shape, dtype):
    compare(lambda x: squared_relu(x, "cpp"), lambda x: x.clamp_min(0) ** 2, [torch.randn(shape).T], dtype)
    assert squared_relu(torch.full((3,), torch.nan, dtype=dtype), "cpp").isnan().all()


@pytest.fixture
def onednn(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("This torch has no oneDNN")
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)


@pytest.mark.parametrize(("inputs", "outputs"), [(7, 33), (512, 600), (600, 1), (1, 5)])
def test_products(onednn, inputs, outputs):
    x, weight = torch.randn(130, 2, inputs).transpose(0, 1), torch.randn(outputs, inputs)
    assert "OneDnn" in products.linear(x, weight.clone().requires_grad_()).grad_fn.name()
    compare(products.linear, lambda x, weight: x @ weight.T, [x, weight], torch.float32)
    compare(lambda x: products.linear(x, weight), lambda x: x @ weight.double().T, [x], torch.float32)


@pytest.mark.parametrize("arch", ["v5.2", "v7"])
def test_a_model_on_every_fast_path(onednn, arch):
    model, samples = random_model(arch), [random_sample(700), random_sample(90)]
    gradients, loss = swept(model, samples, ctx_len=300)
    model.double().wkv_backend = "reference"
    expected, expected_loss = plain_gradients(model, samples)
    assert worst_error(gradients, expected) < 1e-4
    assert relative_error(torch.tensor(loss), torch.tensor(expected_loss)) < 1e-6


def each_head(x, size):
    return x.unflatten(-1, (-1, size))


def grouped(y, weight, bias, size):
    return F.group_norm(y.flatten(0, 1), y.shape[-1] // size, weight, bias, 64e-5).view(y.shape)


def plain_erase_keys(size, k, logit, a0, k_k, k_a):
    rate, key = torch.sigmoid(logit + a0), each_head(k * k_k, size)
    unit = (key / key.norm(dim=-1, keepdim=True).clamp_min(1e-12)).flatten(-2)
    return torch.stack([k * (1 + (rate - 1) * k_a), -unit, unit * rate])


def plain_bonus_norm(size, y, gate, r, k, v, weight, bias, r_k):
    share = each_head(r * k * r_k, size).sum(dim=-1).repeat_interleave(size, dim=-1)
    return (grouped(y, weight, bias, size) + share * v) * gate


# The numbers of tensors and parameters, the function with (backend, heads) first, and the formula with the head size.
GATING = {
    "sigmoid_gate": (2, 0, lambda b, _, *x: gating.sigmoid_gate(*x, b), lambda _, x, g: x / (1 + torch.exp(-g))),
    "silu_gated_norm": (
        2,
        2,
        lambda b, heads, y, gate, *p: gating.silu_gated_norm(y, *p, heads, gate, b),
        lambda size, y, gate, *p: grouped(y, *p, size) * gate * gate.sigmoid(),
    ),
    "gated_norm_with_bonus": (
        5,
        3,
        lambda b, heads, y, gate, *x: gating.gated_norm_with_bonus(
            y, *x[3:5], heads, gate, (*x[:3], x[5].view(heads)), b
        ),
        plain_bonus_norm,
    ),
    "erase_keys": (2, 3, lambda b, heads, *x: torch.stack(gating.erase_keys(*x, heads, b)), plain_erase_keys),
    "sigmoid_blend": (
        3,
        1,
        lambda b, _, *x: gating.sigmoid_blend(*x, b),
        lambda _, start, end, logit, bias: start.lerp(end, (logit + bias).sigmoid()),
    ),
    "varying_blends": (
        4,
        2,
        lambda b, _, x, towards, *rest: torch.stack(gating.varying_blends(x, towards, rest[2:], rest[:2], b)),
        lambda _, x, towards, *rest: torch.stack([x + towards * (rest[i] + rest[i + 2]) for i in (0, 1)]),
    ),
}


@pytest.mark.parametrize("name", GATING)
@given(st.integers(1, 2), st.integers(1, 100), st.integers(1, 3), st.integers(8, 70), st.sampled_from(list(DTYPES)))
@settings(derandomize=True, deadline=None, max_examples=12)
def test_gating(name, batch, length, count, size, dtype):
    tensors, parameters, function, formula = GATING[name]
    torch.manual_seed(0)
    inputs = [torch.randn(length, batch, count * size).transpose(0, 1) for _ in range(tensors)]
    inputs += [torch.randn(count * size) for _ in range(parameters)]
    for backend in ("cpp", "torch"):
        with mock.patch.object(gating, "_call", wraps=gating._call) as native:
            compare(partial(function, backend, (count, size)), partial(formula, size), inputs, dtype)
        assert native.call_count == 2 * (backend == "cpp")


@pytest.mark.parametrize("name", GATING)
@pytest.mark.parametrize("value", [0, 200, -200, torch.nan])
def test_gating_at_the_extremes(name, value):
    tensors, parameters, function, formula = GATING[name]
    torch.manual_seed(0)
    for spoiled in range(tensors):
        inputs = [*torch.randn(tensors, 1, 2, 20), *torch.randn(parameters, 20)]
        inputs[spoiled][0, 1] = value
        if math.isnan(value):
            assert function("cpp", (2, 10), *inputs).isnan().equal(formula(10, *inputs).isnan())
        elif value == 0 or spoiled > 0:  # A constant 200 under a norm only measures the rounding of its mean.
            compare(partial(function, "cpp", (2, 10)), partial(formula, 10), inputs, torch.float64)


@pytest.mark.parametrize("name", GATING)
@pytest.mark.parametrize("value", [torch.inf, -torch.inf])
def test_gating_hides_no_infinity(name, value):
    tensors, parameters, function, formula = GATING[name]
    torch.manual_seed(0)
    for spoiled in range(tensors):
        inputs = [*torch.randn(tensors, 1, 2, 20), *torch.randn(parameters, 20)]
        inputs[spoiled][0, 1, 13] = value
        assert function("cpp", (2, 10), *inputs).isfinite().equal(formula(10, *inputs).isfinite())


@pytest.mark.parametrize("name", GATING)
def test_one_bf16_tensor_sends_gating_to_the_plain_form(name):
    tensors, parameters, function, _ = GATING[name]
    for narrow in range(tensors + parameters):
        inputs = [*torch.randn(tensors, 1, 2, 20), *torch.randn(parameters, 20)]
        inputs[narrow] = inputs[narrow].bfloat16()
        assert function("cpp", (2, 10), *inputs).equal(function("torch", (2, 10), *inputs))


@pytest.mark.parametrize("name", GATING)
def test_thread_count_changes_no_bit_of_gating(name, monkeypatch):
    tensors, parameters, function, _ = GATING[name]
    inputs = [x.requires_grad_() for x in (*torch.randn(tensors, 3, 333, 39), *torch.randn(parameters, 39))]
    results = []
    for threads in (1, 5):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        output = function("cpp", (3, 13), *inputs)
        results.append([output, *torch.autograd.grad(output, inputs, output)])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(("capability", "openmp"), [("AVX2", True), ("DEFAULT", False)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_builds_with_narrower_vectors(capability, openmp, dtype, monkeypatch):
    if capability == "AVX2" and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this CPU has no AVX2")
    library = load_library(cpu_library.recipe(capability, openmp=openmp))
    monkeypatch.setattr(cpu_library, "load", lambda: library)
    for size in (3, 8, 21):
        for name in GATING:
            test_gating.hypothesis.inner_test(name, 2, 35, 2, size, dtype)
        test_blends.hypothesis.inner_test(2, 70, size, 2, 0.1, dtype)
        test_softmax.hypothesis.inner_test(3, 15 * size + 1, 30, dtype)
    test_squared_relu((129, 257), dtype)


@given(st.integers(1, 5), st.integers(1, 1500), st.sampled_from([0.1, 30]), st.sampled_from(list(DTYPES)))
@settings(derandomize=True, deadline=None, max_examples=40)
def test_softmax(rows, width, spread, dtype):
    torch.manual_seed(0)
    logits, scales = (spread * torch.randn(rows, width, dtype=dtype)).round(decimals=1), torch.rand(rows, 1).to(dtype)
    summary = scaled_softmax_(result := logits.clone(), scales, "cpp")
    assert summary.largest_at.flatten().equal(logits.argmax(dim=1))
    assert relative_error(result, logits.double().softmax(dim=1) * scales) < DTYPES[dtype]
    assert relative_error(summary.largest + summary.total.log(), logits.double().logsumexp(1, True)) < DTYPES[dtype]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("position", [0, 300, 600])
def test_softmax_keeps_a_bad_logit_visible(bad, position):
    logits = torch.randn(2, 601)
    logits[1, position] = bad
    summary = scaled_softmax_(logits, torch.ones(2, 1), "cpp")
    assert summary.total.isnan().flatten().tolist() == [False, True]
    assert 0 <= summary.largest_at[1] < 601


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_products_of_many_shapes_do_not_fill_the_memory(onednn):
    script = """
import torch
from infctx.ops import host_memory, products
products.prefers_onednn, weight = lambda: True, torch.randn(128, 128)
for rows in range(900, 256, -1):
    products.linear(torch.randn(rows, 128), weight)
    print(host_memory.peak_memory(weight.device))
"""
    peaks = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.split()
    assert int(peaks[-1]) - int(peaks[100]) < 20e6
