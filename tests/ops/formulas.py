"""Every fused formula at any size, and the checks that its CPU and CUDA kernels share."""

import torch

from infctx.ops.fused.formulas import (
    AddBias,
    GatedHeadNorm,
    KeysAndGates,
    Kind,
    LossRows,
    NormAndShift,
    SigmoidGate,
    SoftmaxLoss,
    SquaredRelu,
    VaryingMixes,
)
from infctx.ops.selfcheck import fused_difference

CPU = torch.device("cpu")
# From the width and the head size.
FORMULAS = {
    "shift-v7": lambda width, _: NormAndShift(width, 6),
    "shift-v6": lambda width, _: NormAndShift(width, 1, gives_difference=True),
    "shift-v4": lambda width, _: NormAndShift(width, 3, weighs_own_token=True),
    "keys-first": lambda *sizes: KeysAndGates(*sizes, mixes_value=False),
    "keys": lambda *sizes: KeysAndGates(*sizes, mixes_value=True),
    "norm": lambda *sizes: GatedHeadNorm(*sizes, "none"),
    "norm-silu": lambda *sizes: GatedHeadNorm(*sizes, "silu"),
    "norm-bonus": lambda *sizes: GatedHeadNorm(*sizes, "bonus"),
    "mixes": lambda width, _: VaryingMixes(width, 5),
    "gate": lambda width, _: SigmoidGate(width),
    "bias": lambda width, _: AddBias(width),
    "relu": lambda width, _: SquaredRelu(width),
    "loss": lambda width, _: SoftmaxLoss(width),
}
DIFFERENTIABLE = [name for name in FORMULAS if name != "loss"]


def assert_matches_float64(kernel, device=CPU, **sizes):
    name, error, tolerance = fused_difference(kernel, device, **sizes)
    assert error <= tolerance, f"the {name} of {kernel.formula} is off by {error:.1e}"


def arguments(kernel, samples=1, length=2):
    """Its inputs and parameters."""
    width, signature, generator = kernel.formula.width, kernel.signature, torch.Generator().manual_seed(0)
    shapes = [(samples, width) if kind is Kind.STATE else (samples, length, width) for kind in signature.inputs]
    inputs = [
        torch.randn(shape, generator=generator).to(t) for shape, t in zip(shapes, kernel.input_dtypes, strict=True)
    ]
    return inputs, list(torch.randn(signature.parameters, width, generator=generator).to(kernel.sum_dtype))


def results(function, inputs, parameters, resets=None):
    """The outputs, then the gradients of their sum."""
    inputs, parameters = ([x.detach().requires_grad_() for x in part] for part in (inputs, parameters))
    outputs = function(inputs, parameters, resets)
    return [*outputs, *torch.autograd.grad(sum(y.double().sum() for y in outputs), [*inputs, *parameters])]


def assert_hides_no_bad_value(kernel):
    """An overflow must reach the loss or the gradient, where the run notices it."""
    for value in (torch.nan, torch.inf, -torch.inf):
        for spoiled in range(len(kernel.signature.inputs)):
            inputs, parameters = arguments(kernel)
            inputs[spoiled].view(-1)[13] = value
            actual, expected = (run(inputs, parameters, None) for run in (kernel, kernel.formula.unfused))
            for found, wanted in zip(actual, expected, strict=True):
                assert found.isfinite().equal(wanted.isfinite()), (spoiled, value)


def losses_and_gradient(run, logits, targets, l2wrap=0.0):
    wide = torch.promote_types(logits.dtype, torch.float32)
    rows = LossRows(targets, torch.ones(len(logits), dtype=wide), torch.empty(len(logits), dtype=wide), 0.0, l2wrap)
    run(gradient := logits.clone(), rows, True)
    return rows.losses, gradient


def assert_the_loss_handles_odd_rows(kernel):
    """Equal largest logits, huge ones, a NaN or an infinity at either end, and a target beyond the vocabulary."""
    width = kernel.formula.width
    logits = torch.randn(9, width, generator=torch.Generator().manual_seed(0)).to(kernel.dtype)
    logits[0, [width - 1, 20, 9, 11]], logits[1], logits[2] = 8, -3000, 1000 * logits[2]
    logits[4, 0], logits[5, -1], logits[6, 0], logits[7, -1] = torch.nan, torch.nan, torch.inf, torch.inf
    targets = torch.tensor([0, 1, 2, width - 1, 4, 5, 6, 7, width])
    losses, gradient = losses_and_gradient(kernel.softmax_loss_, logits, targets, l2wrap=0.1)
    assert losses.isnan().tolist() == [False] * 4 + [True] * 5

    exact = logits[:4].double().requires_grad_()
    expected = torch.nn.functional.cross_entropy(exact, targets[:4], reduction="none")
    (expected + 0.05 * exact.max(dim=1).values ** 2).sum().backward()
    assert torch.allclose(losses[:4].double(), expected, rtol=1e-6)
    assert torch.allclose(gradient[:4].double(), exact.grad, rtol=2**-8, atol=1e-7)
