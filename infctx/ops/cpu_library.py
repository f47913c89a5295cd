"""How the C++ kernels are built for this CPU."""

import ctypes
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn

from infctx.ops import abi
from infctx.ops.build import BuildError, Recipe, find_compiler, load_library, once

CHECKPOINT_INTERVAL = 64
TASK_ROWS = 64
SEQUENCE_DTYPES = ()

# By PyTorch's name for the CPU. Any other gets the compiler's baseline: SSE2 on x86-64, NEON on 64-bit ARM.
_TARGET_FLAGS = {"AVX512": ("-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma"), "AVX2": ("-mavx2", "-mfma")}
_FLAGS = (
    "-std=c++17",
    "-O2",
    "-fPIC",
    "-ffp-contract=fast",
    "-fno-math-errno",
    f"-DCHECKPOINT_INTERVAL={CHECKPOINT_INTERVAL}",
)


def recipe(capability: str, *, openmp: bool) -> Recipe:
    threading = "-fopenmp" if openmp else "-pthread"
    return Recipe(
        name="wkv_cpu",
        compiler=find_compiler("CXX", ("c++", "g++", "clang++")),
        folder=Path(__file__).parent / "csrc",
        sources=("cpu/wkv.cpp", "cpu/shift.cpp", "cpu/squared_relu.cpp", "cpu/gating.cpp", "cpu/softmax.cpp"),
        compile_flags=(*_FLAGS, f"-DTASK_ROWS={TASK_ROWS}", *_TARGET_FLAGS.get(capability, ()), threading),
        link_flags=(threading,),
    )


@once
def load() -> ctypes.CDLL:
    """Raises BuildError."""
    capability = torch.backends.cpu.get_cpu_capability()
    try:
        return load_library(recipe(capability, openmp=True))
    except BuildError:  # Without OpenMP (Apple's Clang has none) the kernels start threads of their own.
        return load_library(recipe(capability, openmp=False))


def can_fuse(backend: str, *tensors: Tensor) -> bool:
    """Whether the small C++ kernels around WKV can take these. torch.compile fuses that work by itself."""
    if backend != "cpp" or torch.compiler.is_compiling() or tensors[0].dtype not in (torch.float32, torch.float64):
        return False
    return all(type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype == tensors[0].dtype for x in tensors)


def launch(k: Tensor) -> AbstractContextManager[abi.Launch]:
    return nullcontext(abi.Launch(load(), torch.get_num_threads()))
