"""Check every kernel against float64, for kernels.py."""

import contextlib
import itertools
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.kernel_setup import Benchmark, Rows, Shape, name_of, segments_of, table, without_fallback
from infctx.bptt.sweep import Sweep
from infctx.ops import chunked, reference, selfcheck
from infctx.ops.backends import WKV_KERNELS
from infctx.ops.fused.formulas import Formula
from infctx.ops.selfcheck import OPERATORS, Difference, make_wkv_case, run_fused_case, worst_difference

TOLERANCES = WKV_KERNELS["cuda_recurrent"].tolerances


class Checks(Benchmark):
    def run(self) -> None:
        header = ["RWKV", "B, T, H, N", "dtype", *self.wkvs]
        table("WKV: largest error in any value or gradient", header, self.errors())
        title = f"WKV at {str(self.sizes.full)[1:-1]}, twice for the same bits (on a GPU, on a side stream)"
        table(title, ["RWKV", *self.ours], self.full_size_errors())
        header = ["Formula", *map(name_of, self.dtypes)]
        table("Fused kernels: largest error, twice for the same bits", header, self.fused_errors())
        title = "The default kernels, and in fp32 the gradient of three segments against one"
        table(title, ["RWKV", name_of(self.dtype), "Error"], self.defaults())

    def judged(self, worst: Difference) -> str:
        self.failures += not worst.error <= worst.tolerance
        return f"{worst.error:.1e}" if worst.error <= worst.tolerance else f"{worst.error:.1e} FAILED ({worst.name})"

    def errors(self) -> Rows:
        for generation, shape, dtype in itertools.product(OPERATORS, self.sizes.checked, self.dtypes):
            cells = [self.wkv_cell(self.error, name, generation, dtype, shape) for name in self.wkvs]
            yield [generation[1:], str(shape)[1:-1], name_of(dtype), *cells]

    def error(self, name: str, generation: str, dtype: torch.dtype, shape: Shape) -> str:
        kernel, has_resets = WKV_KERNELS[name], shape[1] > 100
        trains_state = has_resets and generation != "v4"
        trial = make_wkv_case(
            generation, shape, dtype, 0.01 * has_resets, device=self.device, trained_state=trains_state
        )
        actual, expected = trial.results(kernel.implementation.wkv), trial.results(reference.wkv)
        return self.judged(worst_difference(actual, expected, kernel.tolerances or TOLERANCES))

    def full_size_errors(self) -> Rows:
        for generation in OPERATORS:
            measure = partial(self.wkv_cell, self.full_size_error)
            yield [generation[1:], *(measure(name, generation, self.dtype, self.sizes.full) for name in self.ours)]

    def full_size_error(self, name: str, generation: str, dtype: torch.dtype, shape: Shape) -> str:
        """Against the PyTorch form, since the reference would keep every token's state."""
        with self.side_stream():
            trial = make_wkv_case(generation, shape, dtype, reset_rate=0, device=self.device)
            actual = repeatable(f"{name} on {generation}", lambda: trial.results(WKV_KERNELS[name].implementation.wkv))
            return self.judged(worst_difference(actual, trial.results(chunked.wkv), TOLERANCES))

    def side_stream(self) -> contextlib.AbstractContextManager[object]:
        """A launch on the wrong stream shows only away from the default one."""
        on_cuda = self.device.type == "cuda"
        return torch.cuda.stream(torch.cuda.Stream(self.device)) if on_cuda else contextlib.nullcontext()

    def fused_errors(self) -> Rows:
        for formula in self.formulas():
            yield [str(formula), *(self.cell(self.fused_error, formula, dtype) for dtype in self.dtypes)]

    def fused_error(self, formula: Formula, dtype: torch.dtype) -> str:
        kernel, length = self.fused_kernel(formula, dtype), self.sizes.fused[1] // 2 + 3
        with self.side_stream():
            repeatable(str(formula), lambda: run_fused_case(kernel, self.device, length=length)[0])
            return self.judged(selfcheck.fused_difference(kernel, self.device, length=length))

    def defaults(self) -> Rows:
        for arch in self.sizes.archs:
            yield [arch[1:], self.cell(self.default_choice, arch), self.cell(self.segment_error, arch)]

    def default_choice(self, arch: str) -> str:
        return str(without_fallback(self.empty_model(arch).backend_on(self.device, self.dtype)))

    def segment_error(self, arch: str) -> str:
        model, gradients = self.model(arch, (2, 128, 256)), []
        tokens, model.grad_cp = torch.randint(256, (1, 61)), True
        for width in (20, 60):
            Sweep(model).train(segments_of(tokens, width), 1.0)
            gradients.append({name: parameter.grad for name, parameter in model.named_parameters()})
            model.zero_grad()
        return self.judged(worst_difference(*gradients, TOLERANCES))


def repeatable(name: str, results: Callable[[], dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    first, second = results(), results()
    if not all(torch.equal(first[key], second[key]) for key in first):
        raise RuntimeError(f"two runs of {name} gave different results")
    return first
