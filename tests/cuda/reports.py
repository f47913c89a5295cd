"""What the real compilers make of a program. Nothing here needs a GPU."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from infctx.native_build import Target, cache_target
from infctx.ops.cuda import compiler

ARCHITECTURES = ("sm_75", "sm_80", "sm_90", "sm_120")


class Usage(NamedTuple):
    registers: int
    spill_bytes: int
    local_bytes: int
    shared_bytes: int
    """Static only."""


class Report(NamedTuple):
    kernels: dict[str, Usage]
    cubin: bytes
    log: str


def compile_report(program, architecture, tool="nvrtc"):
    """`architecture` is such as "sm_90", and `tool` may be "nvcc". It skips the test if that tool is missing."""
    version, translate = {"nvrtc": _nvrtc, "nvcc": _nvcc}[tool](architecture)

    def make(work, _):
        cubin, log = translate(program, work)
        assert cubin, log
        (work / "report").write_bytes(log.encode() + b"\0" + cubin)
        return work / "report"

    inputs = (version, compiler._OPTIONS, program.flags(), program.files())
    target = Target(f"report_{Path(program.source).stem}_{architecture}", inputs, ".bin", make)
    log, _, cubin = cache_target(target).read_bytes().partition(b"\0")
    parts = re.split(r"Compiling entry function '(\w+)'", log.decode())[1:]
    assert parts, log
    return Report(dict(zip(parts[::2], map(_usage, parts[1::2]), strict=True)), cubin, log.decode())


def assert_compiles_cleanly(program, architecture, tool="nvrtc"):
    """With no warning, no spill and no local memory."""
    report = compile_report(program, architecture, tool)
    assert "warning" not in report.log, report.log
    assert not {name: usage for name, usage in report.kernels.items() if usage.spill_bytes or usage.local_bytes}
    return report


def _usage(text):
    numbers = (
        re.search(rf"(\d+) {what}", text)[1] for what in ("registers", "bytes spill stores", "bytes stack frame")
    )
    return Usage(*map(int, numbers), sum(map(int, re.findall(r"(\d+) bytes smem", text))))


def needs_nvrtc():
    """Skips the test on a Mac. On Linux the development requirements bring NVRTC, so its lack is a failure."""
    if sys.platform != "linux":
        pytest.importorskip("cuda.bindings")


def _nvrtc(architecture):
    needs_nvrtc()
    if int(architecture.removeprefix("sm_")) not in compiler.known_architectures():
        pytest.skip(f"this NVRTC does not know {architecture}")
    return compiler.version(), lambda program, _: compiler.translate(program, architecture, "--ptxas-options=-v")


def _nvcc(architecture):
    if not (nvcc := shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")):
        pytest.skip("nvcc is not installed")
    if architecture not in subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split():
        pytest.skip(f"this nvcc does not know {architecture}")

    def translate(program, work):
        options = ["-std=c++17", "--expt-relaxed-constexpr", "-cubin", f"-arch={architecture}", "-Xptxas=-v", "-I."]
        command = [nvcc, *options, *program.flags(), "-x", "cu", program.source, "-o", work / "cubin"]
        result = subprocess.run(command, cwd=compiler.SOURCES, capture_output=True, text=True)
        return b"" if result.returncode else (work / "cubin").read_bytes(), result.stdout + result.stderr

    return subprocess.check_output([nvcc, "--version"], text=True), translate
