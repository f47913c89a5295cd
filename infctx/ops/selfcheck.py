"""Before a kernel is used on a GPU, it must agree there with the PyTorch form, in every value and gradient."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from infctx.errors import UserError, first_line
from infctx.native_build import BuildError
from infctx.ops import chunked
from infctx.ops.comparison import OPERATORS, Difference, make_trial, worst_difference
from infctx.ops.fused import trial
from infctx.ops.fused.kernel import Kernel

# Both have a ragged end. The first is long enough to be cut into spans, and has a reset; the second is and has not.
_LONG, _SHORT = 403, 37

Wkv = Callable[..., tuple[Tensor, Tensor]]


def wkv_fault(
    function: Wkv,
    operator: str,
    device: torch.device,
    head_size: int,
    dtype: torch.dtype,
    trained_state: bool,
    tolerances: Mapping[torch.dtype, float],
) -> str | None:
    """How an implementation of `operator` fails the self-check, or None if it passes."""

    def difference(generation: str, length: int) -> Difference:
        shape = (2, length, 2, max(head_size, 8))
        case = make_trial(generation, shape, dtype, reset_rate=0, device=device, trained_state=trained_state)
        # Slow decays and a single reset, or a fault in passing the state on would have faded before it is seen.
        resets = torch.zeros(2, length, dtype=torch.bool, device=device)
        resets[1, length // 2] = True
        slow = case.inputs | {"w": case.inputs["w"] / 2 - 5}
        case = replace(case, inputs=slow, resets=resets if length == _LONG or trained_state else None)
        actual, expected = case.results(function), case.results(getattr(chunked, operator))
        if length == _SHORT:  # Without gradients, a kernel writes no records.
            with torch.no_grad():
                values = function(**case.inputs, resets=case.resets)
            for name, value in zip(("y", "final_state"), values, strict=True):
                actual[f"{name} without gradients"], expected[f"{name} without gradients"] = value, expected[name]
        worst = worst_difference(actual, expected, dict(tolerances))
        return worst._replace(name=f"gradient of {worst.name}") if worst.name in case.inputs else worst

    generations = [generation for generation, its_operator in OPERATORS.items() if its_operator == operator]
    checks = [partial(difference, generation, length) for generation in generations for length in (_LONG, _SHORT)]
    return next(filter(None, (_fault(check, device) for check in checks)), None)


def fused_fault(kernel: Kernel, device: torch.device) -> str | None:
    """How a fused kernel fails the self-check, or None if it passes."""
    return _fault(lambda: fused_difference(kernel, device), device)


def fused_difference(kernel: Kernel, device: torch.device, **sizes: int) -> Difference:
    """The result that is furthest from float64 for its tolerance. The `sizes` are those of `run_trial`."""
    actual, expected = trial.run_trial(kernel, device, **sizes)

    def difference(name: str) -> Difference:
        relative = (actual[name] - expected[name]).norm() / expected[name].norm().clamp_min(1e-30)
        return Difference(name, relative.nan_to_num(torch.inf, torch.inf).item(), trial.TOLERANCES[actual[name].dtype])

    return max(map(difference, expected), key=lambda found: found.error / found.tolerance)


def _fault(check: Callable[[], Difference], device: torch.device) -> str | None:
    """Runs the check whatever mode the caller is in."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        try:
            worst = check()
        except BuildError as error:
            return str(error)
        except torch.OutOfMemoryError:  # Not the kernel's fault, and a slower one would need more.
            raise
        except Exception as failure:  # A launch, a driver or Triton's compiler can fail in any way.
            _require_working(device)
            return f"its self-check failed ({type(failure).__name__}: {first_line(failure)})"
    if worst.error > worst.tolerance:
        return f"in the self-check its {worst.name} differed from the PyTorch form's by {worst.error:.1e}"
    return None


def _require_working(device: torch.device) -> None:
    """A kernel's illegal access ruins the process's CUDA context, and then no fallback can run either."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        raise UserError(
            f"A kernel's self-check has left the GPU unusable in this process ({first_line(error)}).\n"
            "Set the environment variable RWKV_NO_CUDA=1 to run without infctx's CUDA kernels, and please report this."
        ) from error
