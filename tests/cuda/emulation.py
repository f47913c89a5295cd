"""The CUDA kernels, built by the C++ compiler against the host shim, behind the real Python wrapper."""

import contextlib
import ctypes
import functools
import shutil
import struct
import tempfile
import types
from pathlib import Path
from unittest import mock

import torch

from infctx.ops import abi, backends, cuda_library
from infctx.ops.build import Recipe, find_compiler, load_library

HERE = Path(__file__).parent
FLAGS = ("-std=c++17", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-I.", *cuda_library.SIZE_FLAGS)


def compiler():
    return find_compiler("CXX", ("g++",))


def copy_sources(folder, replace=None):
    """The kernels and the shim side by side. `replace` is (file, old, new), for planting a fault."""
    shutil.copytree(Path(cuda_library.__file__).parent / "csrc", folder, dirs_exist_ok=True)
    for name in ("host_shim.h", "replay.cpp"):
        shutil.copy(HERE / name, folder)
    (folder / "library.cpp").write_text('#include "cuda/wkv.cu"\n')
    if replace:
        name, old, new = replace
        text = (folder / name).read_text()
        assert old in text
        (folder / name).write_text(text.replace(old, new, 1))
    return folder


@functools.cache
def library(replace):
    with tempfile.TemporaryDirectory() as folder:
        sources = copy_sources(Path(folder), replace)
        recipe = Recipe("wkv_emulated", compiler(), sources, ("library.cpp",), (*FLAGS, "-O2", "-fPIC"))
        return abi.declare_cuda_functions(load_library(recipe))


def forget_choices():
    for function in (backends.choose_backend, backends._obstacle, backends._warn_once):
        function.cache_clear()


@contextlib.contextmanager
def emulated_gpu(spans=None, replace=None, trial=False):
    """Makes the CPU pass for an H100. Only torch's own questions to the driver are answered here.

    `spans` overrides how a sequence is cut. Without `trial`, the first-use comparison is skipped: it is slow here.
    """
    card = types.SimpleNamespace(major=9, minor=0, multi_processor_count=132)
    with contextlib.ExitStack() as stack:

        def patch(owner, name, value):
            stack.enter_context(mock.patch.object(owner, name, value))

        patch(cuda_library, "serves", lambda device: True)
        patch(cuda_library, "_card", lambda device: card)
        patch(cuda_library, "_build", lambda architecture: library(replace))
        stream = types.SimpleNamespace(device_index=3, cuda_stream=0x1234)
        cuda = types.SimpleNamespace(device=contextlib.nullcontext, current_stream=lambda device: stream)
        patch(cuda_library, "torch", types.SimpleNamespace(cuda=cuda, version=torch.version))
        if spans:
            patch(cuda_library, "span_count", lambda *_: spans)
        if not trial:
            patch(backends, "_disagreement", lambda *_: None)
        forget_choices()
        stack.callback(forget_choices)
        yield library(replace)


@contextlib.contextmanager
def shim_setting(name, value):
    variable = ctypes.c_int.in_dll(library(None), name)
    before, variable.value = variable.value, value
    try:
        yield
    finally:
        variable.value = before


@contextlib.contextmanager
def nan_filled_memory():
    """What a kernel fails to write, or reads before it is written, then shows."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


@contextlib.contextmanager
def recorded_calls():
    """Collects each call into the emulated library, with its arrays, in the form that replay.cpp reads."""
    records, sizes, address_of = [], {}, abi._address

    def address(tensor):
        if (start := address_of(tensor)) is not None:
            sizes[start] = tensor.numel() * tensor.element_size()
        return start

    def recording(function, backward):
        def call(reference):
            raw = bytes(reference._obj)
            words = enumerate(struct.unpack(f"{len(raw) // 8}q", raw))
            arrays = [
                struct.pack("2q", 8 * index, sizes[word]) + ctypes.string_at(word, sizes[word])
                for index, word in words
                if word in sizes
            ]
            records.append(struct.pack("2q", backward, len(arrays)) + raw + b"".join(arrays))
            return function(reference)

        return call

    emulated = library(None)
    with (
        mock.patch.object(abi, "_address", address),
        mock.patch.object(emulated, "wkv_forward", recording(emulated.wkv_forward, False)),
        mock.patch.object(emulated, "wkv_backward", recording(emulated.wkv_backward, True)),
    ):
        yield records
