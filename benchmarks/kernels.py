"""Check every WKV kernel against the float64 reference, then time the kernels and whole training steps.

    python benchmarks/kernels.py                 on the first GPU; needs only torch
    python benchmarks/kernels.py --device cpu    the C++ kernels; add --toy for a run of seconds

It prints Markdown, and ends with status 1 if a check fails.
"""

import argparse
import contextlib
import itertools
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # It must run from a clone that is not installed.

from infctx.errors import UserError
from infctx.model.rwkv import RWKV, new_model
from infctx.model.spec import ARCHITECTURES, new_spec
from infctx.ops import wkv
from infctx.ops.backends import Request, choose_backend
from infctx.ops.comparison import OPERATORS, make_trial, worst_difference
from infctx.ops.cuda import launch, wkv_recurrent
from infctx.ops.wkv_kernels import WKV_KERNELS
from infctx.options.model import ModelOptions
from infctx.training.optimizer import configure_step, make_optimizer
from infctx.training.segment import Segment
from infctx.training.sweep import Sweep

Shape = tuple[int, int, int, int]


@dataclass(frozen=True)
class Sizes:
    checked: list[Shape]
    full: Shape
    timed: list[Shape]
    models: dict[str, tuple[int, int, int]]
    """Layers, width and vocabulary."""
    ctx_len: int
    repeats: int


# The first checked shape is cut into spans on a GPU and has resets; the second has neither.
CHECKED: list[Shape] = [(2, 403, 2, 64), (3, 37, 5, 64)]
MODELS = {"0.1B": (12, 768, 65536), "1.5B": (24, 2048, 65536)}
GPU = Sizes(CHECKED, (1, 4096, 32, 64), [(8, 4096, 64, 64), (1, 4096, 32, 64), (1, 4096, 12, 64)], MODELS, 4096, 5)
CPU = Sizes(CHECKED, (1, 2048, 4, 64), [(1, 2048, 4, 64)], {"tiny": (4, 256, 256)}, 2048, 9)
TOY = Sizes([(1, 37, 1, 64)], (1, 20, 2, 64), [(1, 32, 1, 64)], {"toy": (1, 64, 256)}, 16, 1)


class Benchmark:
    def __init__(self, device: torch.device, sizes: Sizes) -> None:
        self.device, self.sizes, self.failures = device, sizes, 0
        on_gpu = launch.serves(device)
        self.backends = ["cuda", "fla", "torch"] if on_gpu else ["cpp", "torch"]
        self.dtypes = [torch.bfloat16, torch.float16, torch.float32] if on_gpu else [torch.float32]
        if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
            self.dtypes.remove(torch.bfloat16)
        self.obstacles: set[str] = set()
        self.timing = False

    def run(self) -> None:
        shape = "B, T, H, N"
        table(
            "Largest relative error in any value or gradient", ["RWKV", shape, "dtype", *self.backends], self.errors()
        )
        table("Gradient of three segments against one, fp32", ["RWKV", self.backends[0]], self.segment_errors())
        title = (
            f"At {str(self.sizes.full)[1:-1]} against torch, and twice for the same bits (on a GPU, on a side stream)"
        )
        table(title, ["RWKV", self.backends[0]], self.full_size_errors())
        self.timing = True
        uncut = ["cuda without spans"] * ("cuda" in self.backends)
        title = (
            f"Forward and backward in ms, {name_of(self.dtypes[0])}"
            + " (fla as infctx calls it: in float32)" * len(uncut)
        )
        table(title, ["RWKV", shape, *self.backends, *uncut], self.kernel_times())
        title = f"RWKV-7 optimizer steps on one sample, ctx_len {self.sizes.ctx_len}, grad_cp on"
        table(title, ["Model", "Segments", *self.backends], self.step_rates())
        print(
            "",
            *sorted(self.obstacles),
            f"{self.failures} checks FAILED." if self.failures else "All checks passed.",
            sep="\n",
        )

    def cell(self, backend: str, measure: Callable[[str], str]) -> str:
        try:
            return measure(backend)
        except UserError as error:
            self.obstacles.add(str(error))
            self.failures += backend != "fla" or "trial run" in str(error)  # fla is optional, but must not be wrong.
            return "-"
        except Exception as error:  # One cell must not cost the tables after it.
            if isinstance(error, torch.OutOfMemoryError) and self.timing:
                return "out of memory"
            self.obstacles.add(f"{backend}: {type(error).__name__}: {str(error)[:300]}")
            self.failures += 1
            return "FAILED"

    def judged(self, actual: dict[str, torch.Tensor], expected: dict[str, torch.Tensor], backend: str) -> str:
        _, error, tolerance = worst_difference(
            actual, expected, WKV_KERNELS["fla" if backend == "fla" else "cuda_recurrent"].tolerances
        )
        self.failures += not error <= tolerance
        return f"{error:.1e}" if error <= tolerance else f"{error:.1e} FAILED"

    def errors(self) -> Iterator[list[str]]:
        for generation, shape, dtype in itertools.product(OPERATORS, self.sizes.checked, self.dtypes):
            cells = [self.cell(backend, partial(self.error, generation, shape, dtype)) for backend in self.backends]
            yield [generation[1:], str(shape)[1:-1], name_of(dtype), *cells]

    def error(self, generation: str, shape: Shape, dtype: torch.dtype, backend: str) -> str:
        trial = make_trial(generation, shape, dtype, reset_rate=0.01 * (shape[1] > 100), device=self.device)
        operator = getattr(wkv, OPERATORS[generation])
        actual, expected = (trial.results(partial(operator, backend=name)) for name in (backend, "reference"))
        return self.judged(actual, expected, backend)

    def full_size_errors(self) -> Iterator[list[str]]:
        for generation in OPERATORS:
            yield [generation[1:], self.cell(self.backends[0], partial(self.full_size_error, generation))]

    def full_size_error(self, generation: str, backend: str) -> str:
        """A race may show only on a full card, and a launch on the wrong stream only away from the default one."""
        on_gpu = self.device.type == "cuda"
        with torch.cuda.stream(torch.cuda.Stream(self.device)) if on_gpu else contextlib.nullcontext():
            trial = make_trial(generation, self.sizes.full, self.dtypes[0], reset_rate=0, device=self.device)
            operator = getattr(wkv, OPERATORS[generation])
            first, second, expected = (trial.results(partial(operator, backend=b)) for b in (backend, backend, "torch"))
            if not all(torch.equal(first[name], second[name]) for name in first):
                raise RuntimeError(f"two runs of RWKV-{generation[1:]} gave different results")
            return self.judged(first, expected, backend)

    def segment_errors(self) -> Iterator[list[str]]:
        for arch in ARCHITECTURES:
            yield [arch[1:], self.cell(self.backends[0], partial(self.segment_error, arch))]

    def segment_error(self, arch: str, backend: str) -> str:
        model = self.model(arch, (2, 128, 256), backend)
        tokens, gradients = torch.randint(256, (1, 61)), []
        for width in (20, 60):
            Sweep(model).train(segments_of(tokens, width), 1.0)
            gradients.append({name: parameter.grad for name, parameter in model.named_parameters()})
            model.zero_grad()
        return self.judged(*gradients, backend)

    def kernel_times(self) -> Iterator[list[str]]:
        for generation in OPERATORS:
            for shape in self.sizes.timed:
                measure = partial(self.kernel_time, generation, shape)
                cells = [self.cell(backend, measure) for backend in self.backends]
                if "cuda" in self.backends:
                    with mock.patch.object(wkv_recurrent, "span_count", return_value=1):
                        cells.append(self.cell("cuda", measure))
                yield [generation[1:], str(shape)[1:-1], *cells]

    def kernel_time(self, generation: str, shape: Shape, backend: str) -> str:
        trial = make_trial(generation, shape, self.dtypes[0], reset_rate=0, device=self.device)
        operator = partial(getattr(wkv, OPERATORS[generation]), backend=backend)
        return f"{1000 * self.seconds(lambda: trial.results(operator)):.2f}"

    def step_rates(self) -> Iterator[list[str]]:
        for name, sizes in self.sizes.models.items():
            for count in (1, 4):
                yield [name, str(count), *(self.cell(b, partial(self.step_rate, sizes, count)) for b in self.backends)]

    def step_rate(self, sizes: tuple[int, int, int], count: int, backend: str) -> str:
        dtype, length = self.dtypes[0], count * self.sizes.ctx_len
        choose_backend(Request("wkv7", self.device, 64, dtype, backend))  # Before a large model is built for nothing.
        model = self.model("v7", sizes, backend)
        optimizer = make_optimizer(model, fused=True)
        configure_step(optimizer, ModelOptions(), rate=1e-5)
        segments = segments_of(torch.randint(sizes[2], (1, length + 1)), self.sizes.ctx_len)

        def step() -> None:
            with torch.autocast(self.device.type, dtype) if dtype != torch.float32 else contextlib.nullcontext():
                Sweep(model).train(segments, 1 / length)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        if self.device.type != "cuda":
            return f"{length / self.seconds(step, 3):,.0f} tokens/s"
        torch.cuda.reset_peak_memory_stats(self.device)
        rate = length / self.seconds(step, 3)
        return f"{rate:,.0f} tokens/s, {torch.cuda.max_memory_allocated(self.device) / 1e9:.1f} GB"

    def model(self, arch: str, sizes: tuple[int, int, int], backend: str) -> RWKV:
        with self.device, torch.no_grad():
            model = new_model(new_spec(arch, *sizes))
            for parameter in model.parameters():  # Zero matrices would leave most gradients zero.
                parameter += 0.02 * torch.randn_like(parameter)
        model.wkv_backend, model.grad_cp = backend, True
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


def segments_of(tokens: torch.Tensor, width: int) -> list[Segment]:
    """One fully trained sample, whose predictions are a multiple of `width`."""
    return [
        Segment(
            tokens=tokens[:, start : start + width],
            resets=torch.zeros(1, width, dtype=torch.bool),
            positions=torch.arange(width),
            targets=tokens[0, start + 1 : start + width + 1],
            weights=torch.ones(width),
            needs_state=start > 0,
            gradient_lanes=torch.tensor([start > 0]),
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
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to see that everything runs")
    args = parser.parse_args(arguments)
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. For the C++ kernels, add --device cpu.")
    if args.device.type == "cuda":
        hardware, sizes = torch.cuda.get_device_name(args.device), GPU
    else:
        capability = torch.backends.cpu.get_cpu_capability()
        hardware, sizes = f"{platform.machine()} CPU with {capability}, {torch.get_num_threads()} threads", CPU
    print(f"## {hardware}; torch {torch.__version__}")
    torch.manual_seed(0)
    benchmark = Benchmark(args.device, TOY if args.toy else sizes)
    benchmark.run()
    return int(benchmark.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
