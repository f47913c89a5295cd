"""Runs any CUDA program on the CPU through the host shim, behind the real Python wrappers."""

import contextlib
import ctypes
import functools
import math
import mmap
import re
import struct
import subprocess
from typing import NamedTuple
from unittest import mock

import torch

from infctx.ops import selfcheck
from infctx.ops.backends import forget_choices
from infctx.ops.cuda import compiler, launch, wkv_recurrent
from tests.cuda import host_build
from tests.cuda.reports import compile_report  # noqa: F401

# The most shared memory that a block may opt in to, in KB. Any other card has 99.
SHARED_KB = {(7, 0): 96, (7, 5): 64, (8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227}


class Kernel(ctypes.Structure):
    _fields_ = (("run", ctypes.c_void_p), ("most_threads", ctypes.c_int), ("fields", ctypes.c_char * 256))


@functools.cache
def scheduler():
    """It keeps the GIL, since it can run only one grid at a time."""
    library = ctypes.PyDLL(str(host_build.scheduler()), ctypes.RTLD_GLOBAL)
    library.shim_launch.argtypes = (ctypes.POINTER(Kernel), *[ctypes.c_int64] * 3, ctypes.c_char_p)
    return library


@functools.cache
def emulated_kernel(program, name, fault=None):
    scheduler()
    return Kernel.in_dll(ctypes.CDLL(str(host_build.emulated(program, fault))), f"kernel_{name}")


class _Module(NamedTuple):
    """Stands for `driver.Module`."""

    program: launch.Program
    fault: tuple | None
    capability: tuple

    def launch(self, name, blocks, threads, shared_bytes, packed, stream):
        assert shared_bytes <= 1024 * SHARED_KB.get(self.capability, 99), f"{name} asks for too much shared memory"
        kernel = emulated_kernel(self.program, name, self.fault)
        assert len(packed) == 8 * len(kernel.fields), f"{name} takes {len(kernel.fields)} arguments"
        if status := scheduler().shim_launch(kernel, blocks, threads, shared_bytes, packed):
            raise RuntimeError(f"CUDA error {status} in {name}")


def _kinds(arguments):
    return "".join("P" if x is None or torch.is_tensor(x) else "d" if isinstance(x, float) else "q" for x in arguments)


@contextlib.contextmanager
def emulated_gpu(spans=None, replace=None, trial=False, capability=(9, 0), multiprocessors=132):
    """Makes the CPU pass for a card, by default an H100.

    `spans` overrides how the recurrent kernels cut a sequence. `replace` plants a fault: (file under csrc, old text,
    new text). Without `trial`, the self-check is skipped: it is slow here.
    """
    real_run = launch.run

    def run(program, name, blocks, threads, arguments, **options):
        """A card would take an int for a double, say, without a word."""
        fields = emulated_kernel(program, name, replace).fields.decode()
        assert _kinds(arguments) == fields, f"{name} takes {fields}, and got {_kinds(arguments)}"
        real_run(program, name, blocks, threads, arguments, **options)

    with contextlib.ExitStack() as stack:

        def patch(owner, name, value):
            stack.enter_context(mock.patch.object(owner, name, value))

        patch(launch, "serves", lambda device: True)
        patch(launch, "card", lambda device: launch.Card("Emulated GPU", capability, multiprocessors))
        patch(launch, "load", lambda program, device: _Module(program, replace, capability))
        patch(launch, "_stream", lambda device: 0)
        if real_run is _RUN:  # Or a test has put its own there, or this block lies within another.
            patch(launch, "run", run)
        if spans:
            patch(wkv_recurrent, "span_count", lambda *_: spans)
        if not trial:
            patch(selfcheck, "_fault", lambda *_: None)
        forget_choices()
        stack.callback(forget_choices)
        yield


_RUN = launch.run


@contextlib.contextmanager
def shim_setting(name, value):
    """Sets one of the variables at the top of scheduler.cpp."""
    variable = ctypes.c_int.in_dll(scheduler(), name)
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


def _untouched(like, shape, dtype=None):
    """Memory that Linux reserves only where it is touched."""
    dtype, no_reserve = dtype or like.dtype, 0x4000
    count = shape if isinstance(shape, int) else math.prod(shape)
    memory = mmap.mmap(-1, max(1, count) * dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    return torch.frombuffer(memory, dtype=dtype)[:count].view(shape)


def at_the_end(x, rows=2**24):
    """A batch of `rows` whose last is `x`, for a test of offsets beyond 32 bits."""
    whole = _untouched(x, (rows, *x.shape[1:]))
    whole[-1:] = x
    return whole


@contextlib.contextmanager
def last_block_only():
    """For such a batch: only each grid's last block runs, and `new_empty` takes no memory until it is written."""
    with mock.patch.object(torch.Tensor, "new_empty", _untouched), shim_setting("shim_last_block_only", 1):
        yield


class Call(NamedTuple):
    program: launch.Program
    kernel: str
    record: bytes
    """The launch and its arrays, as replay.cpp reads them."""


@contextlib.contextmanager
def recorded_calls():
    """Collects a `Call` for each launch on an emulated GPU."""
    calls, pending, pack, run_grid = [], [], launch._pack, _Module.launch

    def packing(kernel, arguments):
        pending[:] = arguments
        return pack(kernel, arguments)

    def recording(module, name, blocks, threads, shared_bytes, packed, stream):
        arrays = _arrays(pending)
        sizes = struct.pack("5q", blocks, threads, shared_bytes, len(pending), len(arrays))
        calls.append(Call(module.program, name, sizes + packed + b"".join(arrays)))
        run_grid(module, name, blocks, threads, shared_bytes, packed, stream)

    with mock.patch.object(launch, "_pack", packing), mock.patch.object(_Module, "launch", recording):
        yield calls


def _arrays(arguments):
    """Each stretch of memory that the tensors cover, and the fields that point into it. Overlapping ones share one."""
    stretches = []
    tensors = [(x.data_ptr(), field, x) for field, x in enumerate(arguments) if torch.is_tensor(x) and x.numel()]
    for start, field, x in sorted(tensors):
        end = start + x.itemsize * (1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)))
        if not stretches or start >= stretches[-1]["end"]:
            stretches.append({"start": start - start % 16, "end": end, "places": []})  # As aligned as it was.
        last = stretches[-1]
        last["end"] = max(last["end"], end)
        last["places"].append(struct.pack("2q", field, start - last["start"]))
    return [
        struct.pack("q", end - start)
        + ctypes.string_at(start, end - start)
        + struct.pack("q", len(places))
        + b"".join(places)
        for start, end, places in map(dict.values, stretches)
    ]


def replay(calls, folder, sanitizer, fault=None, without=None):
    """Runs the calls again under "thread" or "address,undefined". Returns the exit status and the output.

    `fault` is as `replace` above. `without` is one of `barriers()` to leave out, which needs no new build.
    """
    with (folder / "calls").open("w+b") as file:
        for call in calls:
            library = host_build.emulated(call.program, fault, sanitizer)
            file.write(struct.pack("1024s128s", bytes(library), f"kernel_{call.kernel}".encode()) + call.record)
        file.seek(0)
        options = {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}
        command = [host_build.replayer(sanitizer), *map(str, without or ())]
        result = subprocess.run(command, stdin=file, capture_output=True, env=options, timeout=600)
    return result.returncode, (result.stdout + result.stderr).decode()


def barriers(*patterns):
    """The (file, line) of each block or warp barrier in the files under csrc that match, such as "fused/*"."""
    return [
        (path.relative_to(compiler.SOURCES).as_posix(), number)
        for pattern in patterns
        for path in sorted(compiler.SOURCES.glob(pattern))
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if re.search(r"\b(block|warp)_barrier\(\);", line)
    ]


def assert_barrier_is_needed(calls, folder, barrier):
    """ThreadSanitizer finds a race without it, which shows that it would find a barrier that was never written."""
    status, output = replay(
        [call for call in calls if barrier[0] in call.program.files()], folder, "thread", None, barrier
    )
    assert status != 0
    assert "ThreadSanitizer: data race" in output, output
