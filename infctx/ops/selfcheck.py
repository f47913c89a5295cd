"""The self-check: before a kernel is used on a GPU, its outputs and gradients must match the PyTorch form's there.

The tests and the benchmarks use the same random inputs and comparisons.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from infctx.errors import UserError, first_line
from infctx.native_build import BuildError
from infctx.ops import chunked
from infctx.ops.fused.formulas import Kind, LossRows, SoftmaxLoss, Tensors
from infctx.ops.fused.kernels import Kernel
from infctx.ops.wkv_base import WkvInputs

OPERATORS = {"v4": "wkv4", "v5": "wkv6", "v6": "wkv6", "v7": "wkv7"}
FUSED_TOLERANCES = {torch.float64: 1e-13, torch.float32: 1e-5, torch.float16: 2**-11, torch.bfloat16: 2**-8}
"""Relative L2 errors, by the dtype of a result. In 16 bits that is the worst case of rounding once."""

_SEQUENCES = ("r", "k", "v", "a", "b")
# Neither length is a multiple of a chunk. Only the first is long enough to be cut into spans, and has a reset.
_LONG, _SHORT = 403, 37

Wkv = Callable[[WkvInputs], tuple[Tensor, Tensor]]
Results = dict[str, Tensor]


class Difference(NamedTuple):
    """The relative L2 error of one result. A NaN counts as an infinite error."""

    name: str
    error: float
    tolerance: float


def wkv_fault(
    function: Wkv,
    operator: str,
    device: torch.device,
    head_size: int,
    dtype: torch.dtype,
    trained_state: bool,
    tolerances: Mapping[torch.dtype, float],
) -> str | None:
    """Return how an implementation of `operator` fails the self-check, or None if it passes."""

    def difference(generation: str, length: int) -> Difference:
        shape = (2, length, 2, max(head_size, 8))
        case = make_wkv_case(generation, shape, dtype, reset_rate=0, device=device, trained_state=trained_state)
        # Use slow decays and a single reset, so that an error in carrying the state does not fade away.
        resets = torch.zeros(2, length, dtype=torch.bool, device=device)
        resets[1, length // 2] = True
        slow = case.inputs | {"w": case.inputs["w"] / 2 - 5}
        case = replace(case, inputs=slow, resets=resets if length == _LONG or trained_state else None)
        actual, expected = case.results(function), case.results(chunked.wkv)
        if length == _SHORT:  # Without gradients a kernel saves no states, which is another code path.
            with torch.no_grad():
                values = function(WkvInputs(**case.inputs, resets=case.resets))
            for name, value in zip(("y", "final_state"), values, strict=True):
                actual[f"{name} without gradients"], expected[f"{name} without gradients"] = value, expected[name]
        worst = worst_difference(actual, expected, tolerances)
        return worst._replace(name=f"gradient of {worst.name}") if worst.name in case.inputs else worst

    generations = [generation for generation, its_operator in OPERATORS.items() if its_operator == operator]
    checks = [partial(difference, generation, length) for generation in generations for length in (_LONG, _SHORT)]
    return next(filter(None, (_fault(check, device) for check in checks)), None)


def fused_fault(kernel: Kernel, device: torch.device) -> str | None:
    """Return how a fused kernel fails the self-check, or None if it passes."""
    return _fault(lambda: fused_difference(kernel, device), device)


def fused_difference(kernel: Kernel, device: torch.device, **sizes: int) -> Difference:
    """Compare a fused kernel with float64, and return its worst result. `sizes` go to `run_fused_case`."""
    actual, expected = run_fused_case(kernel, device, **sizes)
    return _worst(
        [_difference(name, actual[name], expected[name], FUSED_TOLERANCES[actual[name].dtype]) for name in expected]
    )


def _fault(check: Callable[[], Difference], device: torch.device) -> str | None:
    """Run a check with gradients on and autocast off, and return how it failed, or None."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        try:
            worst = check()
        except BuildError as error:
            return str(error)
        except torch.OutOfMemoryError:  # The kernel is not to blame, and a fallback would need more memory.
            raise
        except Exception as failure:  # A launch, a driver or Triton's compiler can fail in any way.
            _require_working(device)
            return f"its self-check failed ({type(failure).__name__}: {first_line(failure)})"
    if worst.error > worst.tolerance:
        return f"in the self-check its {worst.name} differed from the PyTorch form's by {worst.error:.1e}"
    return None


def _require_working(device: torch.device) -> None:
    """Raise if the CUDA context is broken, as after an illegal memory access. No fallback can run then."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        raise UserError(
            f"A kernel's self-check has left the GPU unusable in this process ({first_line(error)}).\n"
            "Set the environment variable RWKV_NO_CUDA=1 to run without infctx's CUDA kernels, and please report this."
        ) from error


@dataclass(frozen=True)
class WkvCase:
    """Inputs for a WKV operator, and gradients for its two outputs."""

    inputs: dict[str, Tensor]
    resets: Tensor | None
    d_y: Tensor
    d_final_state: Tensor

    def results(self, operator: Wkv) -> Results:
        """Return the output, the final state and the gradient of every input, by name."""
        leaves = {name: x.detach().requires_grad_() for name, x in self.inputs.items()}
        y, final_state = operator(WkvInputs(**leaves, resets=self.resets))
        gradients = torch.autograd.grad((y, final_state), list(leaves.values()), (self.d_y, self.d_final_state))
        return {"y": y.detach(), "final_state": final_state.detach(), **dict(zip(leaves, gradients, strict=True))}


def make_wkv_case(
    generation: str,
    shape: tuple[int, int, int, int],
    dtype: torch.dtype = torch.float32,
    reset_rate: float = 0.05,
    seed: int = 0,
    device: torch.device | str = "cpu",
    trained_state: bool = False,
) -> WkvCase:
    """Make random inputs of `shape` [B, T, H, N] for a key of OPERATORS. Only the sequences take a 16-bit `dtype`.

    `trained_state` adds the input `reset_state`, which RWKV-4 does not take, and changes none of the others.
    """
    if trained_state and generation == "v4":
        raise ValueError("WKV4 takes no reset_state")
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.promote_types(dtype, torch.float32), device=device)

    batch, length, heads, head_size = shape
    if generation == "v4":
        channels = heads * head_size
        inputs = {"k": 2 * normal(batch, length, channels), "v": normal(batch, length, channels)}
        inputs |= {"w": 2 * normal(channels) - 2, "u": normal(channels), "state": normal(batch, 2, channels)}
    else:
        inputs = {name: normal(*shape) for name in "rkv"}
        if generation == "v7":
            # As in the model: remove a fraction of what the state holds along one unit key.
            key = F.normalize(normal(*shape), dim=-1)
            inputs |= {"w": 3 * normal(*shape), "a": -key, "b": key * normal(*shape).sigmoid()}
        else:
            w = normal(heads, head_size) if generation == "v5" else normal(*shape)
            inputs |= {"w": 2 * w - 2, "u": normal(heads, head_size)}
        inputs["state"] = normal(batch, heads, head_size, head_size)
    resets = torch.rand(batch, length, generator=generator, device=device) < reset_rate if reset_rate else None
    inputs = {name: x.to(dtype) if name in _SEQUENCES else x for name, x in inputs.items()}
    d_y, d_final_state = normal(*inputs["v"].shape).to(dtype), normal(*inputs["state"].shape)
    if trained_state:
        inputs["reset_state"] = normal(heads, head_size, head_size)
    return WkvCase(inputs, resets, d_y, d_final_state)


def worst_difference(actual: Results, expected: Results, tolerances: Mapping[torch.dtype, float]) -> Difference:
    """Return the result whose error is largest relative to the tolerance for its dtype."""
    return _worst(
        [_difference(name, actual[name].float(), x.float(), tolerances[x.dtype]) for name, x in expected.items()]
    )


def _difference(name: str, actual: Tensor, expected: Tensor, tolerance: float) -> Difference:
    relative = (actual - expected).norm() / expected.norm().clamp_min(1e-30)
    return Difference(name, relative.nan_to_num(torch.inf, torch.inf).item(), tolerance)


def _worst(differences: list[Difference]) -> Difference:
    return max(differences, key=lambda found: found.error / found.tolerance)


def run_fused_case(
    kernel: Kernel, device: torch.device, samples: int = 2, length: int = 19, seed: int = 0
) -> tuple[Results, Results]:
    """Return every output and gradient on random inputs: the kernel's, and the PyTorch form's in float64."""
    generator, signature = torch.Generator(device).manual_seed(seed), kernel.signature

    def normal(dtype: torch.dtype, kind: Kind | None = Kind.COMPUTE) -> Tensor:
        rows = () if kind is None else (samples,) if kind is Kind.STATE else (samples, length)
        return torch.randn(*rows, kernel.formula.width, generator=generator, device=device).to(dtype)

    if isinstance(kernel.formula, SoftmaxLoss):
        return _run_loss(kernel, kernel.formula, 3 * normal(kernel.dtype).flatten(0, 1), generator)

    inputs = list(map(normal, kernel.input_dtypes, signature.inputs))
    parameters = [normal(kernel.sum_dtype, None) for _ in range(signature.parameters)]
    d_outputs = list(map(normal, kernel.output_dtypes, signature.outputs))
    actual, expected = _run_formula(kernel, inputs, parameters, d_outputs, None)
    if signature.shifts:  # Run again with resets, and without a residual to add, as in the first layer.
        resets = torch.rand(samples, length, generator=generator, device=device) < 0.2
        more = _run_formula(kernel, [inputs[0], None, inputs[2]], parameters, d_outputs, resets)
        for results, others in zip((actual, expected), more, strict=True):
            results |= {f"{name} with resets": x for name, x in others.items()}
    return actual, expected


def _run_formula(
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


def _run_loss(
    kernel: Kernel, formula: SoftmaxLoss, logits: Tensor, generator: torch.Generator
) -> tuple[Results, Results]:
    count, device = len(logits), logits.device
    targets = torch.randint(formula.width, (count,), generator=generator, device=device)
    targets[::3] = logits[::3].argmax(dim=1)  # Put some losses below the threshold.
    weights = 1 + torch.rand(count, generator=generator, device=device)

    def results(is_exact: bool) -> Results:
        own = logits.to(torch.float64 if is_exact else logits.dtype, copy=True)
        own_weights = weights.to(torch.float64 if is_exact else kernel.sum_dtype, copy=True)
        losses, l2wrap_weights = torch.empty_like(own_weights), own_weights.flip(0)
        rows = LossRows(targets, own_weights, losses, threshold=4.0, l2wrap=0.1, l2wrap_weights=l2wrap_weights)
        (formula.unfused_ if is_exact else kernel.softmax_loss_)(own, rows, True)
        return {"gradient of the logits": own, "weights": rows.weights, "losses": rows.losses}

    return results(is_exact=False), results(is_exact=True)
