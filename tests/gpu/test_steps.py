"""The passes of a step on the card: segmented, on packed rows, with the weights handled as `fit` handles them."""

import contextlib
import copy
from itertools import product

import pytest
import torch

from infctx.bptt.sweep import Sweep
from infctx.model.adapters import add_initial_state
from infctx.model.spec import ARCHITECTURES
from infctx.ops import matmul, step_weights
from tests.bptt.test_sweep import plan_for
from tests.gpu.card import (
    DEFAULT_DTYPE,
    DEVICE,
    DTYPES,
    EMULATED,
    NARROW_MODEL,
    cases,
    never_waiting,
    on_a_side_stream,
    sized,
)
from tests.models import random_model, random_sample, relative_error, take_gradients, worst_error

pytestmark = pytest.mark.gpu

WIDTH, VOCABULARY, CTX_LEN = NARROW_MODEL, 256, sized(96, 16)
SAMPLES = [random_sample(CTX_LEN * quarters // 4, masked=3, vocab_size=VOCABULARY) for quarters in (11, 3, 5)]
FP16_LOSS_SCALE = 256.0


def model_on_card(arch, tunes_state=False):
    model = random_model(arch, n_embd=WIDTH, head_size=64, vocab_size=VOCABULARY)
    if tunes_state:
        add_initial_state(model.requires_grad_(False))
        for block in model.blocks:
            torch.nn.init.normal_(block.att.time_state, std=0.2)
    model.grad_cp = True
    return model.to(DEVICE)


def gradients(model, dtype, ctx_len=CTX_LEN, keeps_copies=True, accumulates=True):
    plan, scale = plan_for(SAMPLES, lanes=2, ctx_len=ctx_len), FP16_LOSS_SCALE if dtype == torch.float16 else 1.0
    weights = step_weights.one_step(model.parameters(), keeps_copies) if accumulates else contextlib.nullcontext()
    autocast = torch.autocast(DEVICE.type, dtype, enabled=dtype.itemsize == 2, cache_enabled=False)
    with weights, autocast:
        Sweep(model).train(plan.segments, scale * plan.loss_factor)
    return {name: gradient / scale for name, gradient in take_gradients(model).items() if gradient is not None}


def whole_gradients(model, dtype, wkv_backend):
    """From one segment, by plain autograd and with no kernel of ours."""
    plain = copy.deepcopy(model).to(torch.promote_types(dtype, torch.float32))
    plain.wkv_backend, plain.grad_cp = wkv_backend, False
    return gradients(plain, dtype, ctx_len=8 * CTX_LEN, accumulates=False)


def overall_error(actual, expected):
    assert actual.keys() == expected.keys()
    return relative_error(*(torch.cat([part[name].flatten() for name in expected]) for part in (actual, expected)))


@pytest.mark.parametrize(
    ("arch", "dtype", "method"),
    cases([*product(ARCHITECTURES, DTYPES, ["full"]), *product(["v6", "v7"], [DEFAULT_DTYPE], ["state"])]),
)
def test_segments_give_the_float64_gradient_of_whole_samples(arch, dtype, method):
    model = model_on_card(arch, tunes_state=method == "state")
    actual, exact = gradients(model, dtype), whole_gradients(model, torch.float64, "reference")
    if dtype == torch.float32:
        assert worst_error(actual, exact) < 1e-4
    else:  # As close as autocast comes without our kernels.
        assert overall_error(actual, exact) < 2 * overall_error(whole_gradients(model, dtype, "torch"), exact)


@pytest.mark.parametrize("dtype", DTYPES[:-1], ids=str)
def test_a_matmul_adds_to_an_fp32_gradient_without_rounding(dtype):
    if not EMULATED:  # A CPU rounds each matmul's result before it is added.
        assert matmul.can_accumulate_in_fp32(DEVICE, dtype)
    torch.manual_seed(0)
    weight = torch.randn(WIDTH, 2 * WIDTH, device=DEVICE, requires_grad=True)
    passes = [[torch.randn(CTX_LEN, size, device=DEVICE).to(dtype) for size in weight.shape] for _ in range(3)]
    with step_weights.one_step([weight], keeps_copies=True):
        for d_y, x in passes:
            with torch.autocast(DEVICE.type, dtype):
                y = matmul.linear(x, weight)
            y.backward(d_y)
    exact = sum(d_y.double().T @ x.double() for d_y, x in passes)
    assert relative_error(weight.grad, exact) < sized(1e-5, torch.finfo(dtype).eps / 2)


@pytest.mark.parametrize(("arch", "dtype"), cases(product(["v6", "v7"], DTYPES), ("v7", torch.bfloat16)))
def test_accumulating_in_the_matmuls_gives_the_gradient_of_plain_autograd(arch, dtype):
    model = model_on_card(arch)
    actual = gradients(model, dtype)
    assert worst_error(actual, gradients(model, dtype, accumulates=False)) < max(torch.finfo(dtype).eps, 1e-5)
    with on_a_side_stream():
        without_copies = gradients(model, dtype, keeps_copies=False)
    assert all(torch.equal(actual[name], without_copies[name]) for name in actual)


@pytest.mark.parametrize(
    ("arch", "method"), cases([*product(ARCHITECTURES, ["full"]), ("v6", "state"), ("v7", "state")])
)
def test_the_passes_never_wait_for_the_card(arch, method):
    model = model_on_card(arch, tunes_state=method == "state")
    first = gradients(model, DEFAULT_DTYPE)  # This one builds the kernels and checks them.
    with never_waiting():
        second = gradients(model, DEFAULT_DTYPE)
    assert all(torch.equal(first[name], second[name]) for name in first)
