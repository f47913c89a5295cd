"""Build and load the C++ kernels for this CPU."""

import ctypes
from pathlib import Path

import torch

from infctx.native_build import BuildError, Recipe, find_compiler, load_library, once

CHECKPOINT_INTERVAL = 64

# Keyed by torch's CPU capability. Any other gets the compiler's baseline: SSE2 on x86-64, NEON on 64-bit ARM.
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
        directory=Path(__file__).parent / "csrc",
        sources=("cpu/wkv.cpp", "cpu/fused.cpp"),
        compile_flags=(*_FLAGS, *_TARGET_FLAGS.get(capability, ()), threading),
        link_flags=(threading,),
    )


@once
def load() -> ctypes.CDLL:
    """Return the library, which is built on first use. Raises BuildError."""
    capability = torch.backends.cpu.get_cpu_capability()
    try:
        return load_library(recipe(capability, openmp=True))
    except BuildError:  # Without OpenMP (Apple's Clang has none) the kernels start threads of their own.
        return load_library(recipe(capability, openmp=False))
