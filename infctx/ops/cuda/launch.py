"""Launch CUDA kernels. Always call it as `launch.run(...)`, so that tests and the cost model can replace it.

A kernel is `KERNEL(threads) name(const SomeStruct arguments)`. The struct's fields are pointers, int64_t and double.
"""

import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from infctx.errors import first_line
from infctx.native_build import BuildError, load_target, once
from infctx.ops.cuda import compiler, driver
from infctx.ops.cuda.compiler import Program
from infctx.ops.wkv_base import WkvInputs

Argument = Tensor | int | float | None

ELEMENTS = {torch.float32: "float", torch.bfloat16: "BFloat16", torch.float16: "Float16"}
"""The type in csrc/cuda/elements.h for each dtype."""

_ALIGNMENT = 16
_MAX_BLOCKS = 2**31 - 1

outside_compiled_graphs = torch._disable_dynamo
"""Decorates a wrapper that torch.compile may meet: it cannot trace a launch. This is `torch.compiler.disable`, but
without the seconds that importing the compiler would add to every command."""


class Work(NamedTuple):
    """What the cost model needs to know of a launch, beyond reading or writing each tensor argument once."""

    extra_bytes: int = 0
    """Bytes that are read or written more than once, less those that are not touched."""
    matrix_instructions: int = 0
    """The number of warp-level mma.m16n8k16 instructions in the whole launch."""


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int


def serves(device: torch.device) -> bool:
    return device.type == "cuda"


def card(device: torch.device) -> Card:
    return _card(_ordinal(device))


def load(program: Program, device: torch.device) -> driver.Module:
    """Compile the program and load it onto the GPU, once in a process. Raises BuildError."""
    return _load(program, _ordinal(device))


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the tensor as a kernel reads it: in `dtype`, contiguous and aligned."""
    tensor = (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()
    # A view into a flat buffer, such as a sharded parameter, can start anywhere, and a GPU loads 16 bytes at once.
    has_address = type(tensor) in (Tensor, Parameter)
    start = tensor.data_ptr() if has_address else tensor.storage_offset() * dtype.itemsize
    return tensor.clone() if start % _ALIGNMENT else tensor


def dense_inputs(inputs: WkvInputs, element: torch.dtype) -> WkvInputs:
    """Return WKV's inputs as a kernel reads them: the sequences in `element`, and the decay and the states in fp32."""
    dtypes = dict.fromkeys("rkvab", element) | {"resets": torch.bool}
    return WkvInputs._make(
        None if x is None else dense(x, dtypes.get(name, torch.float32)) for name, x in inputs._asdict().items()
    )


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def run(
    program: Program,
    kernel: str,
    blocks: int,
    threads: int,
    arguments: Sequence[Argument],
    *,
    shared_bytes: int = 0,
    work: Work = Work(),  # noqa: B008
) -> None:
    """Queue the kernel on the current stream of its tensors' device. `arguments` are its struct's fields, in order."""
    if not 0 <= blocks <= _MAX_BLOCKS:
        raise ValueError(f"{kernel} cannot run in {blocks:,} blocks: a grid holds up to {_MAX_BLOCKS:,}")
    device, packed = _pack(kernel, arguments)
    if blocks:
        load(program, device).launch(kernel, blocks, threads, shared_bytes, packed, _stream(device))


def _pack(kernel: str, arguments: Sequence[Argument]) -> tuple[torch.device, bytes]:
    """Pack the arguments into a struct. This is most of a launch's host time, so the cheap checks come first."""
    first, ordinal, words = None, 0, []
    for argument in arguments:
        if argument is None:
            words.append(0)
        elif isinstance(argument, int):
            words.append(argument)
        elif isinstance(argument, float):
            words += struct.unpack("q", struct.pack("d", argument))
        else:
            if first is None:
                first, ordinal = argument, argument.get_device()
            elif argument.get_device() != ordinal:
                raise ValueError(f"{kernel} got tensors on both {first.device} and {argument.device}")
            words.append(argument.data_ptr())
    device = None if first is None else first.device
    if device is None or not serves(device):
        raise ValueError(f"{kernel} needs tensors on a GPU, not on {device}")
    return device, struct.pack(f"{len(words)}q", *words)


def _stream(device: torch.device) -> int:
    # Triton and torch.compile use this private call too: the public one builds a Stream object each time.
    return torch._C._cuda_getCurrentRawStream(_ordinal(device))


def _ordinal(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


@functools.cache
def _card(ordinal: int) -> Card:
    properties = torch.cuda.get_device_properties(ordinal)
    return Card(properties.name, (properties.major, properties.minor), properties.multi_processor_count)


@once
def _load(program: Program, ordinal: int) -> driver.Module:
    if torch.version.hip:
        raise BuildError("it is for NVIDIA cards")
    target = compiler.target(program, compiler.architecture_for(_card(ordinal).capability))
    image = load_target(target, Path.read_bytes)
    try:
        return driver.Module(image, ordinal)
    except RuntimeError as error:  # The bindings raise it too, where there is no driver.
        raise BuildError(f"{target.name} could not be loaded ({first_line(error)})") from error
