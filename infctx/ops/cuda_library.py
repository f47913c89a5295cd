"""How the CUDA kernels are built for the card that is present, and how a call is spread over it."""

import contextlib
import ctypes
import functools
import math
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from infctx.ops import abi
from infctx.ops.build import BuildError, Recipe, find_compiler, load_library, once

CHECKPOINT_INTERVAL = 16
HEAD_SIZE = 64
SEQUENCE_DTYPES = (torch.bfloat16, torch.float16)
"""What the kernels read as it is, besides the state's own dtype."""

SIZE_FLAGS = (f"-DCHECKPOINT_INTERVAL={CHECKPOINT_INTERVAL}", f"-DHEAD_SIZE={HEAD_SIZE}")

# docs/kernels.md gives the reasoning behind these three.
_BLOCKS_PER_MULTIPROCESSOR = 4
_FEWEST_SPANS = 6
_FEWEST_CHUNKS_PER_SPAN = 4


def recipe(architecture: str, *extra_flags: str) -> Recipe:
    """`architecture` is such as sm_90. There is no fast math: a decay's error would add up over the sample."""
    return Recipe(
        name=f"wkv_{architecture}",
        compiler=_nvcc(),
        folder=Path(__file__).parent / "csrc",
        sources=("cuda/wkv.cu",),
        compile_flags=("-std=c++17", "-O3", f"-arch={architecture}", "-Xcompiler=-fPIC", *SIZE_FLAGS, *extra_flags),
        link_flags=(f"-arch={architecture}",),
    )


def known_architectures() -> list[str]:
    """Those that this nvcc builds for. Raises BuildError."""
    command = [*_nvcc(), "--list-gpu-code"]
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True
        ).stdout.split()
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"{' '.join(command)} failed") from error


def serves(device: torch.device) -> bool:
    return device.type == "cuda"


def load(device: torch.device) -> ctypes.CDLL:
    """Raises BuildError. The build is tried once per process and kind of card."""
    if torch.version.hip:
        raise BuildError("it is for NVIDIA cards")
    card = _card(device)
    return _build(f"sm_{card.major}{card.minor}")


@contextlib.contextmanager
def launch(k: Tensor) -> Iterator[abi.Launch]:
    spans = span_count(k.shape, _card(k.device).multi_processor_count)
    with torch.cuda.device(k.device):
        stream = torch.cuda.current_stream(k.device)
        yield abi.Launch(load(k.device), spans, stream.device_index, stream.cuda_stream)


def span_count(shape: tuple[int, ...], multiprocessors: int) -> int:
    """Into how many spans to cut each sequence, so that a few heads still fill the card."""
    batch, length, heads, *_ = shape
    to_fill = _BLOCKS_PER_MULTIPROCESSOR * multiprocessors // (batch * heads)
    spans = min(to_fill, math.ceil(length / CHECKPOINT_INTERVAL) // _FEWEST_CHUNKS_PER_SPAN)
    return spans if spans >= _FEWEST_SPANS else 1


def _nvcc() -> tuple[str, ...]:
    homes = filter(None, (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")))
    return find_compiler("CUDACXX", (*(f"{home}/bin/nvcc" for home in homes), "nvcc", "/usr/local/cuda/bin/nvcc"))


@functools.cache
def _card(device: torch.device) -> "torch._C._CudaDeviceProperties":
    return torch.cuda.get_device_properties(device)


@once
def _build(architecture: str) -> ctypes.CDLL:
    return abi.declare_cuda_functions(load_library(recipe(architecture)))
