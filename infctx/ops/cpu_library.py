"""How the C++ kernels are built for this CPU."""

import ctypes
import functools
from pathlib import Path

import torch

from infctx.ops.abi import CHECKPOINT_INTERVAL
from infctx.ops.build import BuildError, Recipe, find_compiler, load_library

# By PyTorch's name for the CPU. Any other gets the compiler's baseline: SSE2 on x86-64, NEON on 64-bit ARM.
_TARGET_FLAGS = {"AVX512": ("-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma"), "AVX2": ("-mavx2", "-mfma")}
_FLAGS = ("-std=c++17", "-O2", "-fPIC", "-ffp-contract=fast", f"-DCHECKPOINT_INTERVAL={CHECKPOINT_INTERVAL}")


def recipe(capability: str, *, openmp: bool) -> Recipe:
    threading = "-fopenmp" if openmp else "-pthread"
    return Recipe(
        name="wkv_cpu",
        compiler=find_compiler("CXX", ("c++", "g++", "clang++")),
        folder=Path(__file__).parent / "csrc",
        sources=("cpu/wkv.cpp",),
        compile_flags=(*_FLAGS, *_TARGET_FLAGS.get(capability, ()), threading),
        link_flags=(threading,),
    )


def load() -> ctypes.CDLL:
    """Raises BuildError. The build is tried once per process."""
    outcome = _build_once()
    if isinstance(outcome, str):
        raise BuildError(outcome)
    return outcome


@functools.cache
def _build_once() -> ctypes.CDLL | str:
    """The library, or the reason why there is none."""
    capability = torch.backends.cpu.get_cpu_capability()
    # Without OpenMP (Apple's Clang has none) the kernels start threads of their own.
    for openmp in (True, False):
        try:
            return load_library(recipe(capability, openmp=openmp))
        except BuildError as error:
            reason = str(error)
    return reason
