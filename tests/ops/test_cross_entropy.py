import pytest
import torch
import torch.nn.functional as F

from infctx.ops.backends import Request, choose_backend
from infctx.ops.cross_entropy import head_cross_entropy
from infctx.ops.fused.formulas import SoftmaxLoss
from tests.models import relative_error


def inputs(rows=23, dtype=torch.float64):
    torch.manual_seed(0)
    hidden = torch.randn(rows, 8, dtype=dtype, requires_grad=True)
    weight = torch.randn(37, 8, dtype=dtype, requires_grad=True)
    return hidden, weight, torch.randint(37, (rows,)), torch.rand(rows, dtype=dtype) * (torch.arange(rows) % 5 > 0)


@pytest.mark.parametrize("chunk_rows", [1, 5, None])
@pytest.mark.parametrize("threshold", [0.0, 4.0])
@pytest.mark.parametrize("backend", ["torch", "cpp"])
def test_matches_full_logits_with_an_explicit_penalty(chunk_rows, threshold, backend):
    hidden, weight, targets, token_weights = inputs()
    logits = hidden @ weight.T
    losses = F.cross_entropy(logits, targets, reduction="none")
    chosen = token_weights * (losses > threshold)
    penalty = 0.3 / 2 * logits.max(dim=1).values ** 2
    expected = torch.autograd.grad(7 * (chosen * (losses + penalty)).sum(), (hidden, weight))

    backend = choose_backend(Request("wkv4", hidden.device, 1, torch.float64, backend, (SoftmaxLoss(37),)))
    result = head_cross_entropy(hidden, weight, targets, token_weights, threshold, 0.3, chunk_rows, backend)
    assert relative_error(result.loss, (chosen * losses).sum()) < 1e-13
    assert relative_error(result.token_losses, losses) < 1e-13
    assert result.selected == chosen.count_nonzero() < 23
    for actual, wanted in zip(torch.autograd.grad(7 * result.loss, (hidden, weight)), expected, strict=True):
        assert relative_error(actual, wanted) < 1e-13


@pytest.mark.parametrize("is_separate", [False, True])
@pytest.mark.parametrize("backend", ["torch", "cpp"])
def test_a_negative_weight_does_not_reverse_the_penalty(is_separate, backend):
    hidden, weight, targets, token_weights = inputs()
    signed, l2wrap_weights = token_weights - 0.5, token_weights if is_separate else None
    logits = hidden @ weight.T
    losses = F.cross_entropy(logits, targets, reduction="none")
    penalty = (token_weights if is_separate else signed.abs()) * 0.3 / 2 * logits.max(dim=1).values ** 2
    expected = torch.autograd.grad(((signed * losses + penalty) * (losses > 4)).sum(), (hidden, weight))

    backend = choose_backend(Request("wkv4", hidden.device, 1, torch.float64, backend, (SoftmaxLoss(37),)))
    result = head_cross_entropy(hidden, weight, targets, signed, 4.0, 0.3, 5, backend, l2wrap_weights)
    for actual, wanted in zip(torch.autograd.grad(result.loss, (hidden, weight)), expected, strict=True):
        assert relative_error(actual, wanted) < 1e-13


def test_no_rows_still_give_the_head_a_gradient():
    hidden, weight, targets, token_weights = inputs(rows=0)
    result = head_cross_entropy(hidden, weight, targets, token_weights)
    result.loss.backward()
    assert result.loss == 0
    assert torch.equal(weight.grad, torch.zeros_like(weight))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
def test_autocast_keeps_fp32_gradients(dtype, tolerance):
    hidden, weight, targets, token_weights = inputs(dtype=torch.float32)
    expected = torch.autograd.grad(head_cross_entropy(hidden, weight, targets, token_weights).loss, weight)[0]
    with torch.autocast("cpu", dtype):
        result = head_cross_entropy(hidden, weight, targets, token_weights, chunk_rows=4)
    result.loss.backward()
    assert result.loss.dtype == weight.grad.dtype == torch.float32
    assert 1e-5 < relative_error(weight.grad, expected) < tolerance


@pytest.mark.parametrize(("rows", "chunk_rows"), [(9, 4), (1, None)])
def test_padded_rows_of_logits_give_the_same_result(rows, chunk_rows):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(count, 8).bfloat16().double().requires_grad_() for count in (rows, 2048))
    targets = torch.tensor([2047, *range(rows - 1)])
    losses = F.cross_entropy((hidden @ weight.T), targets, reduction="none")
    expected = torch.autograd.grad(losses.sum(), (hidden, weight))

    backend = choose_backend(Request("wkv4", hidden.device, 1, torch.bfloat16, "cpp", (SoftmaxLoss(2048),)))
    hidden, weight = (x.detach().float().requires_grad_() for x in (hidden, weight))
    assert backend.logits(hidden.detach().bfloat16(), weight.detach().bfloat16()).stride(0) > 2048
    with torch.autocast("cpu", torch.bfloat16):
        result = head_cross_entropy(hidden, weight, targets, torch.ones(rows), 0, 0, chunk_rows, backend)
    assert relative_error(result.token_losses, losses) < 2e-2
    for actual, wanted in zip(torch.autograd.grad(result.loss, (hidden, weight)), expected, strict=True):
        assert relative_error(actual, wanted) < 2e-2


def test_the_full_logits_never_exist():
    hidden, weight = torch.randn(512, 4, requires_grad=True), torch.randn(1000, 4, requires_grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        head_cross_entropy(hidden, weight, torch.randint(1000, (512,)), torch.ones(512), chunk_rows=32).loss.backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 32 * 1000 * 4
