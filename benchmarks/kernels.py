"""Check every kernel against float64, then time the kernels, their alternatives and whole training steps.

    python benchmarks/kernels.py                 on the first GPU; needs only torch
    python benchmarks/kernels.py --device cpu    the C++ kernels; add --toy for a run of seconds

It prints Markdown, and ends with status 1 if a check fails. --only picks parts, such as: --only steps
"""

import argparse
import contextlib
import itertools
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # It must run from a clone that is not installed.

from infctx.bptt.segment import Segment
from infctx.bptt.sweep import Sweep
from infctx.config.model import ModelOptions
from infctx.model.rwkv import RWKV, new_model
from infctx.model.spec import ARCHITECTURES, new_spec
from infctx.ops import chunked, reference, selfcheck, step_weights
from infctx.ops.backends import WKV_KERNELS, Backend, WkvTask
from infctx.ops.cuda import launch, wkv7_chunked, wkv_recurrent
from infctx.ops.fused.formulas import Formula, Kind, LossRows, SoftmaxLoss
from infctx.ops.fused.kernels import CpuKernel, CudaKernel, Kernel
from infctx.ops.selfcheck import OPERATORS, Difference, make_wkv_case, run_fused_case, worst_difference
from infctx.ops.threads import stop_spinning
from infctx.training.flops import flops_per_token, peak_flops
from infctx.training.optimizer import configure_step, make_optimizer

PARTS = ("checks", "wkv", "fused", "steps")
TOLERANCES = WKV_KERNELS["cuda_recurrent"].tolerances
UNCUT = " without spans"
BYTES_PER_PARAMETER = 16
"""An fp32 weight, its gradient and AdamW's two moments."""

Shape = tuple[int, int, int, int]
Rows = Iterator[list[str]]


class Step(NamedTuple):
    model: str
    rows: int
    tokens: int
    grad_cp: bool
    passes: int = 1
    chained: bool = False
    """Whether the passes are the segments of long samples, and not each of its own samples."""


@dataclass(frozen=True)
class Sizes:
    checked: list[Shape]
    full: Shape
    timed: list[Shape]
    fused: tuple[int, int, int, int]
    """Rows, tokens, width and vocabulary."""
    steps: list[Step]
    repeats: int
    archs: Sequence[str] = ARCHITECTURES


# Layers, width and vocabulary. All of 7.2B needs more memory than most cards have.
MODELS = {
    "toy": (1, 64, 256),
    "tiny": (4, 256, 256),
    "0.1B": (12, 768, 65536),
    "1.5B": (24, 2048, 65536),
    "7.2B": (32, 4096, 65536),
    "8 layers of 7.2B": (8, 4096, 65536),
}
GPU_STEPS = [
    Step("0.1B", 16, 512, grad_cp=True),
    Step("1.5B", 8, 2048, grad_cp=False),
    Step("1.5B", 1, 2048, grad_cp=True, passes=8),
    Step("1.5B", 1, 2048, grad_cp=True, passes=8, chained=True),
    Step("7.2B", 4, 10240, grad_cp=True),
    Step("8 layers of 7.2B", 4, 10240, grad_cp=True),
]
CPU_STEPS = [Step("tiny", 1, 2048, grad_cp=True), Step("tiny", 1, 2048, grad_cp=True, passes=4, chained=True)]
TOY_STEPS = [Step("toy", 2, 8, grad_cp=False), Step("toy", 1, 16, grad_cp=True, passes=2, chained=True)]
# The first checked shape is cut into spans on a GPU and has resets; the second has neither.
CHECKED: list[Shape] = [(2, 403, 2, 64), (3, 37, 5, 64)]
TIMED: list[Shape] = [(8, 4096, 64, 64), (8, 2048, 32, 64), (1, 2048, 32, 64), (16, 512, 12, 64)]
GPU = Sizes(CHECKED, (1, 4096, 32, 64), TIMED, (8, 2048, 2048, 65536), GPU_STEPS, 5)
CPU = Sizes(CHECKED, (1, 2048, 4, 64), [(1, 2048, 4, 64)], (1, 2048, 256, 4096), CPU_STEPS, 9)
TOY = Sizes([(1, 37, 1, 64)], (1, 20, 2, 64), [(1, 32, 1, 64)], (1, 8, 64, 256), TOY_STEPS, 1, ["v7"])


class Benchmark:
    def __init__(self, device: torch.device, sizes: Sizes) -> None:
        self.device, self.sizes, self.on_gpu = device, sizes, launch.serves(device)
        self.ours = ["cuda_chunked", "cuda_recurrent"] if self.on_gpu else ["cpp"]
        self.wkvs = [*self.ours, "fla", "torch"] if self.on_gpu else ["cpp", "torch"]
        self.dtypes = [torch.bfloat16, torch.float16, torch.float32] if self.on_gpu else [torch.float32, torch.bfloat16]
        if self.on_gpu and launch.card(device).capability < (8, 0):
            self.dtypes.remove(torch.bfloat16)
        self.dtype = self.dtypes[0]
        """Of all that is timed."""
        self.notes: set[str] = set()
        self.failures, self.timing = 0, False

    def run(self, parts: Sequence[str]) -> None:
        shape, dtypes, dtype = "B, T, H, N", list(map(name_of, self.dtypes)), name_of(self.dtype)
        if "checks" in parts:
            table("WKV: largest error in any value or gradient", ["RWKV", shape, "dtype", *self.wkvs], self.errors())
            title = f"WKV at {str(self.sizes.full)[1:-1]}, twice for the same bits (on a GPU, on a side stream)"
            table(title, ["RWKV", *self.ours], self.full_size_errors())
            table("Fused kernels: largest error, twice for the same bits", ["Formula", *dtypes], self.fused_errors())
            title = "The default kernels, and in fp32 the gradient of three segments against one"
            table(title, ["RWKV", dtype, "Error"], self.defaults())
        self.timing = True
        if "wkv" in parts:
            columns = [*self.wkvs, *(name + UNCUT for name in self.ours if self.on_gpu)]
            title = f"WKV forward and backward in ms, {dtype}{' (fla runs in float32)' if self.on_gpu else ''}"
            table(title, ["RWKV", shape, *columns], self.wkv_times(columns))
        if "fused" in parts:
            title = "Between the matmuls: forward and backward in ms, {}, {:,} x {:,} tokens (the loss: one row)"
            table(title.format(dtype, *self.sizes.fused), ["Formula", "fused", "unfused"], self.fused_times())
        if "steps" in parts:
            variants = ["default", *(["cuda_recurrent", "no weight copies", "fla"] if self.on_gpu else [])]
            variants += ["unfused", "torch"]
            header = ["Model", "Rows x tokens", "grad_cp", "Passes", *variants]
            table(f"RWKV-7 optimizer steps, {dtype}", header, self.step_rates(variants))
        verdict = f"{self.failures} checks FAILED." if self.failures else "All checks passed."
        print("", *sorted(self.notes), verdict, sep="\n")

    def cell(self, measure: Callable[..., str], *arguments: object) -> str:
        try:
            return measure(*arguments)
        except Exception as error:  # One cell must not cost the tables after it.
            if isinstance(error, torch.OutOfMemoryError) and self.timing:
                return "out of memory"
            self.notes.add(f"{type(error).__name__}: {str(error)[:300]}")
            self.failures += 1
            return "FAILED"

    def judged(self, worst: Difference) -> str:
        self.failures += not worst.error <= worst.tolerance
        return f"{worst.error:.1e}" if worst.error <= worst.tolerance else f"{worst.error:.1e} FAILED ({worst.name})"

    def takes(self, name: str, generation: str, dtype: torch.dtype) -> bool:
        """Some kernels are optional, or serve only some models. The table of defaults shows if none is left."""
        reason = WKV_KERNELS[name].unsupported(WkvTask(OPERATORS[generation], self.device, 64, dtype))
        if reason:
            self.notes.add(f"{name} is left out where it shows '-': {reason}")
        return not reason

    def wkv_cell(
        self, measure: Callable[..., str], name: str, generation: str, dtype: torch.dtype, shape: Shape
    ) -> str:
        is_taken = self.takes(name.removesuffix(UNCUT), generation, dtype)
        return self.cell(measure, name, generation, dtype, shape) if is_taken else "-"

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

    def empty_model(self, arch: str) -> RWKV:
        with torch.device("meta"):
            return RWKV(new_spec(arch, 2, *self.sizes.fused[2:]))

    def formulas(self) -> Iterable[Formula]:
        return dict.fromkeys(formula for arch in self.sizes.archs for formula in self.empty_model(arch).formulas)

    def fused_kernel(self, formula: Formula, dtype: torch.dtype) -> Kernel:
        if self.on_gpu:
            return CudaKernel(formula, dtype, launch.card(self.device).multiprocessors)
        return CpuKernel(formula, dtype)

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

    def wkv_times(self, columns: list[str]) -> Rows:
        for generation, shape in itertools.product(OPERATORS, self.sizes.timed):
            cells = [self.wkv_cell(self.wkv_time, name, generation, self.dtype, shape) for name in columns]
            yield [generation[1:], str(shape)[1:-1], *cells]

    def wkv_time(self, name: str, generation: str, dtype: torch.dtype, shape: Shape) -> str:
        trial = make_wkv_case(generation, shape, dtype, reset_rate=0, device=self.device)
        function = WKV_KERNELS[name.removesuffix(UNCUT)].implementation.wkv
        with contextlib.ExitStack() as patches:
            for module in (wkv7_chunked, wkv_recurrent) if name.endswith(UNCUT) else ():
                patches.enter_context(mock.patch.object(module, "span_count", return_value=1))
            return f"{1000 * self.seconds(lambda: trial.results(function)):.2f}"

    def fused_times(self) -> Rows:
        for formula in self.formulas():
            yield [str(formula), *(self.cell(self.fused_time, formula, is_fused) for is_fused in (True, False))]

    def fused_time(self, formula: Formula, is_fused: bool) -> str:
        backend = Backend(self.dtype, fused={formula: self.fused_kernel(formula, self.dtype)} if is_fused else {})
        signature, (rows, tokens, *_) = formula.signature(), self.sizes.fused

        def normal(kind: Kind, *size: int) -> torch.Tensor:
            size = size or ((rows,) if kind is Kind.STATE else (rows, tokens))
            return torch.randn(*size, formula.width, dtype=kind.dtype(self.dtype), device=self.device)

        if isinstance(formula, SoftmaxLoss):
            weights = torch.ones(tokens, device=self.device)
            loss_rows = LossRows(weights.long(), weights, torch.empty_like(weights), threshold=0.0, l2wrap=1e-4)
            work = partial(backend.softmax_loss_, normal(Kind.COMPUTE, tokens), loss_rows, True)
            return f"{1000 * self.seconds(work):.2f}"
        inputs = [normal(kind).requires_grad_() for kind in signature.inputs]
        parameters = [normal(Kind.FP32, 1)[0].requires_grad_() for _ in range(signature.parameters)]
        d_outputs = list(map(normal, signature.outputs))

        def both_passes() -> None:
            torch.autograd.grad(backend.run(formula, inputs, parameters), inputs + parameters, d_outputs)

        return f"{1000 * self.seconds(both_passes):.2f}"

    def step_rates(self, variants: list[str]) -> Rows:
        for name, steps in itertools.groupby(self.sizes.steps, lambda step: step.model):
            model = self.model("v7", MODELS[name]) if self.fits(MODELS[name]) else None
            for step in steps:
                cells = [self.cell(self.step_rate, model, step, v) if model else "does not fit" for v in variants]
                passes = f"{step.passes}{', one long sample' if step.chained else ''}"
                yield [name, f"{step.rows} x {step.tokens:,}", "on" if step.grad_cp else "off", passes, *cells]
            del model

    def fits(self, sizes: tuple[int, int, int]) -> bool:
        if self.device.type != "cuda":
            return True
        with torch.device("meta"):
            needed = BYTES_PER_PARAMETER * sum(map(torch.numel, RWKV(new_spec("v7", *sizes)).parameters()))
        return needed < torch.cuda.get_device_properties(self.device).total_memory

    def step_rate(self, model: RWKV, step: Step, variant: str) -> str:
        """The work of `fit` on one device: the passes, clipping and fused AdamW. fp16's loss scaling is left out."""
        if variant in WKV_KERNELS and not self.takes(variant, "v7", self.dtype):
            return "-"
        model.wkv_backend = variant if variant in WKV_KERNELS else "auto"
        model.fused_kernels, model.grad_cp = variant != "unfused", step.grad_cp
        without_fallback(model.backend_on(self.device, self.dtype))
        optimizer = make_optimizer(model, fused=True)
        configure_step(optimizer, ModelOptions(), learning_rate=1e-5, adam_eps=1e-8)
        samples, length = (1, step.passes * step.tokens) if step.chained else (step.passes, step.tokens)
        batches = torch.randint(model.spec.vocab_size, (samples, step.rows, length + 1))
        segments = [segment for batch in batches for segment in segments_of(batch, step.tokens)]
        tokens = step.passes * step.rows * step.tokens

        def take_step() -> None:
            model.zero_grad()
            with (
                step_weights.one_step(model.parameters(), keeps_copies=variant != "no weight copies"),
                torch.autocast(self.device.type, self.dtype, enabled=self.dtype.itemsize == 2, cache_enabled=False),
            ):
                Sweep(model).train(segments, 1 / tokens)
            if not torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                raise RuntimeError(f"the gradient of {step.model} is not finite with {variant}")
            optimizer.step()

        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)
        try:
            rate = tokens / self.seconds(take_step, 3)
        finally:
            model.zero_grad()
        figures = [f"{rate:,.0f} tokens/s"]
        if self.on_gpu and (peak := peak_flops(launch.card(self.device).name, self.dtype)):
            figures.append(f"{rate * flops_per_token(model) / peak:.0%} MFU")
        else:
            figures.append(f"{rate * flops_per_token(model) / 1e12:.3g} TFLOP/s")
        if self.device.type == "cuda":
            figures.append(f"{torch.cuda.max_memory_allocated(self.device) / 1e9:.1f} GB")
        return ", ".join(figures)

    def model(self, arch: str, sizes: tuple[int, int, int]) -> RWKV:
        with self.device, torch.no_grad():
            model = new_model(new_spec(arch, *sizes))
            for parameter in model.parameters():  # Zero matrices would leave most gradients zero.
                parameter += 0.2 * sizes[1] ** -0.5 * torch.randn_like(parameter)
        return model

    def seconds(self, work: Callable[[], object], most_repeats: int = 99) -> float:
        """The median, after one run that warms up."""
        times = []
        for _ in range(1 + min(self.sizes.repeats, most_repeats)):
            start = time.perf_counter()
            work()
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])


def repeatable(name: str, results: Callable[[], dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    first, second = results(), results()
    if not all(torch.equal(first[key], second[key]) for key in first):
        raise RuntimeError(f"two runs of {name} gave different results")
    return first


def without_fallback(backend: Backend) -> Backend:
    """A figure would otherwise stand under the name of a kernel that has not run."""
    for name, reason in backend.passed_over.items():
        raise RuntimeError(f"{name} cannot be used: {reason}")
    return backend


def segments_of(tokens: torch.Tensor, width: int) -> list[Segment]:
    """One fully trained sample in each row, whose predictions are a multiple of `width`."""
    rows = len(tokens)
    return [
        Segment(
            tokens=tokens[:, start : start + width].contiguous(),
            resets=torch.zeros(rows, width, dtype=torch.bool),
            positions=torch.arange(rows * width),
            targets=tokens[:, start + 1 : start + width + 1].flatten(),
            weights=torch.ones(rows * width),
            needs_state=start > 0,
            gradient_rows=torch.full((rows,), start > 0),
        )
        for start in range(0, tokens.shape[1] - 1, width)
    ]


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def table(title: str, header: list[str], rows: Iterable[list[str]]) -> None:
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to see that everything runs")
    args = parser.parse_args(arguments)
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. For the C++ kernels, add --device cpu.")
    if args.device.type == "cuda":
        hardware, sizes = torch.cuda.get_device_name(args.device), GPU
    else:
        stop_spinning()
        capability = torch.backends.cpu.get_cpu_capability()
        hardware, sizes = f"{platform.machine()} CPU with {capability}, {torch.get_num_threads()} threads", CPU
    print(f"## {hardware}; torch {torch.__version__}")
    torch.manual_seed(0)
    benchmark = Benchmark(args.device, TOY if args.toy else sizes)
    benchmark.run(args.only)
    return int(benchmark.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
