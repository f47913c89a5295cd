"""The fast paths around WKV, each against plain autograd in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from infctx.ops import products
from infctx.ops.activation import squared_relu
from infctx.ops.shift import blend_with_previous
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
