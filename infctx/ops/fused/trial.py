"""Runs a fused kernel on made-up inputs, beside its PyTorch form in float64."""

import torch
from torch import Tensor

from infctx.ops.fused.formula import Kind, Tensors
from infctx.ops.fused.kernel import Kernel
from infctx.ops.fused.loss import LossRows, SoftmaxLoss

TOLERANCES = {torch.float64: 1e-13, torch.float32: 1e-5, torch.float16: 2**-11, torch.bfloat16: 2**-8}
"""Relative L2 errors, by the dtype of a result. In 16 bits that is the worst case of rounding once."""

Results = dict[str, Tensor]


def run_trial(
    kernel: Kernel, device: torch.device, samples: int = 2, length: int = 19, seed: int = 0
) -> tuple[Results, Results]:
    """Every output and gradient by name: the kernel's, and the exact ones. Draws no global random number."""
    generator, signature = torch.Generator(device).manual_seed(seed), kernel.signature

    def normal(dtype: torch.dtype, kind: Kind | None = Kind.NARROW) -> Tensor:
        rows = () if kind is None else (samples,) if kind is Kind.STATE else (samples, length)
        return torch.randn(*rows, kernel.formula.width, generator=generator, device=device).to(dtype)

    if isinstance(kernel.formula, SoftmaxLoss):
        return _loss_trial(kernel, kernel.formula, 3 * normal(kernel.dtype).flatten(0, 1), generator)

    inputs = list(map(normal, kernel.input_dtypes, signature.inputs))
    parameters = [normal(kernel.wide, None) for _ in range(signature.parameters)]
    d_outputs = list(map(normal, kernel.output_dtypes, signature.outputs))
    actual, expected = _formula_trial(kernel, inputs, parameters, d_outputs, None)
    if signature.shifts:  # Again with resets, and as in a first layer, where there is nothing to add.
        resets = torch.rand(samples, length, generator=generator, device=device) < 0.2
        more = _formula_trial(kernel, [inputs[0], None, inputs[2]], parameters, d_outputs, resets)
        for results, others in zip((actual, expected), more, strict=True):
            results |= {f"{name} with resets": x for name, x in others.items()}
    return actual, expected


def _formula_trial(
    kernel: Kernel, inputs: Tensors, parameters: list[Tensor], d_outputs: list[Tensor], resets: Tensor | None
) -> tuple[Results, Results]:
    def results(is_exact: bool) -> Results:
        def leaf(x: Tensor) -> Tensor:
            return x.to(torch.float64 if is_exact else x.dtype, copy=True).requires_grad_()

        own_inputs, own_parameters = [None if x is None else leaf(x) for x in inputs], list(map(leaf, parameters))
        outputs = (kernel.formula.unfused if is_exact else kernel)(own_inputs, own_parameters, resets)
        leaves = {f"gradient of input {index}": x for index, x in enumerate(own_inputs) if x is not None}
        leaves |= {f"gradient of parameter {index}": x for index, x in enumerate(own_parameters)}
        gradients = torch.autograd.grad(
            outputs, list(leaves.values()), [d.to(y.dtype) for d, y in zip(d_outputs, outputs, strict=True)]
        )
        values = {f"output {index}": y.detach() for index, y in enumerate(outputs)}
        return values | dict(zip(leaves, gradients, strict=True))

    return results(is_exact=False), results(is_exact=True)


def _loss_trial(
    kernel: Kernel, formula: SoftmaxLoss, logits: Tensor, generator: torch.Generator
) -> tuple[Results, Results]:
    count, device = len(logits), logits.device
    targets = torch.randint(formula.width, (count,), generator=generator, device=device)
    targets[::3] = logits[::3].argmax(dim=1)  # Low losses, so that the threshold divides the rows.
    weights = 1 + torch.rand(count, generator=generator, device=device)

    def results(is_exact: bool) -> Results:
        own = logits.to(torch.float64 if is_exact else logits.dtype, copy=True)
        own_weights = weights.to(torch.float64 if is_exact else kernel.wide, copy=True)
        rows = LossRows(targets, own_weights, torch.empty_like(own_weights), threshold=4.0, l2wrap=0.1)
        (formula.unfused_ if is_exact else kernel.softmax_loss_)(own, rows, True)
        return {"gradient of the logits": own, "weights": rows.weights, "losses": rows.losses}

    return results(is_exact=False), results(is_exact=True)
