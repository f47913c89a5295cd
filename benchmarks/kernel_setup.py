"""The sizes, models and Markdown tables that the checks and the timings of kernels.py share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from infctx.bptt.segment import Segment
from infctx.model.rwkv import RWKV, new_model
from infctx.model.spec import ARCHITECTURES, new_spec
from infctx.ops.backends import WKV_KERNELS, Backend, WkvTask
from infctx.ops.cuda import launch
from infctx.ops.fused.formulas import Formula
from infctx.ops.fused.kernels import CpuKernel, CudaKernel, Kernel
from infctx.ops.selfcheck import OPERATORS

UNCUT = " without spans"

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
    may_run_out_of_memory = False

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
        self.failures = 0

    def cell(self, measure: Callable[..., str], *arguments: object) -> str:
        try:
            return measure(*arguments)
        except Exception as error:  # One cell must not cost the tables after it.
            if isinstance(error, torch.OutOfMemoryError) and self.may_run_out_of_memory:
                return "out of memory"
            self.notes.add(f"{type(error).__name__}: {str(error)[:300]}")
            self.failures += 1
            return "FAILED"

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

    def empty_model(self, arch: str) -> RWKV:
        with torch.device("meta"):
            return RWKV(new_spec(arch, 2, *self.sizes.fused[2:]))

    def formulas(self) -> Iterable[Formula]:
        return dict.fromkeys(formula for arch in self.sizes.archs for formula in self.empty_model(arch).formulas)

    def fused_kernel(self, formula: Formula, dtype: torch.dtype) -> Kernel:
        if self.on_gpu:
            return CudaKernel(formula, dtype, launch.card(self.device).multiprocessors)
        return CpuKernel(formula, dtype)

    def model(self, arch: str, sizes: tuple[int, int, int]) -> RWKV:
        with self.device, torch.no_grad():
            model = new_model(new_spec(arch, *sizes))
            for parameter in model.parameters():  # Zero matrices would leave most gradients zero.
                parameter += 0.2 * sizes[1] ** -0.5 * torch.randn_like(parameter)
        return model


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
