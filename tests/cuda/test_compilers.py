"""NVRTC and its cache, and the recurrent WKV kernels under the real compilers. Nothing here needs a GPU."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from infctx.check.machine import describe_environment
from infctx.native_build import BuildError, load_target
from infctx.ops.cuda import compiler, wkv_recurrent
from infctx.ops.cuda.compiler import Program
from tests.cuda.reports import ARCHITECTURES, assert_compiles_cleanly, compile_report, needs_nvrtc

OPERATORS = ("wkv4", "wkv6", "wkv7")


# In fp16 for the card without bf16. Users get NVRTC, so nvcc sees each operator and each card only once.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("operator", "architecture", "tool"),
    [
        *((operator, architecture, "nvrtc") for operator in OPERATORS for architecture in ARCHITECTURES),
        *zip(("wkv4", "wkv6", "wkv7", "wkv7"), ARCHITECTURES, ["nvcc"] * 4, strict=True),
    ],
)
def test_the_recurrent_kernels_build_without_spills(operator, architecture, tool):
    for program in wkv_recurrent.programs(operator, torch.float16 if architecture == "sm_75" else torch.bfloat16):
        assert_compiles_cleanly(program, architecture, tool)


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A program whose headers are reached by several paths, in a directory with an awkward name."""
    needs_nvrtc()
    files = {
        "a/main.cu": '#include "near.h"\n#include "../b/far.h"\n'
        'extern "C" __global__ void answer(int* out) { *out = kFar + EXTRA; }\n',
        "a/near.h": '#pragma once\n#include "b/far.h"\n',
        "b/far.h": "#pragma once\nconstexpr int kFar = 4200;\n",
        "b/unused.h": "",
    }
    root = tmp_path / "张三's files"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, newline="\r\n")
    monkeypatch.setattr(compiler, "SOURCES", root)
    monkeypatch.setenv("INFCTX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "translate", mock.Mock(wraps=compiler.translate))
    return root


def image(extra=1, architecture="compute_80"):
    return load_target(compiler.target(Program("a/main.cu", (("EXTRA", extra),)), architecture), Path.read_bytes)


def test_only_what_decides_the_image_builds_it_again(sources, monkeypatch):
    assert b"4201" in image()
    (sources / "b/unused.h").write_text("// Changed.")
    assert b"4201" in image()
    assert compiler.translate.call_count == 1
    assert b"4202" in image(extra=2)
    (sources / "b/far.h").write_text("#pragma once\nconstexpr int kFar = 4300;")
    assert b"4301" in image()
    assert image(architecture="sm_80").startswith(b"\x7fELF")
    monkeypatch.setattr(compiler, "version", lambda: "99.0")
    image()
    assert compiler.translate.call_count == 5


def test_builds_that_race_a_damaged_image_and_an_unwritable_cache(sources, tmp_path, monkeypatch, caplog):
    with ThreadPoolExecutor(3) as pool:
        (expected,) = set(pool.map(image, [1] * 3))
    for path in (tmp_path / "cache/kernels").iterdir():
        os.truncate(path, 100)
    assert image() == expected
    monkeypatch.setenv("INFCTX_CACHE_DIR", str(sources / "b/unused.h"))  # A file in its place stops root too.
    assert image() == expected != image(extra=2)
    (message,) = caplog.messages
    assert "INFCTX_CACHE_DIR" in message


def test_a_failed_build_leaves_its_log(sources, tmp_path):
    with pytest.raises(BuildError, match="failed to build main_compute_80") as failure:
        image(extra="nonsense")
    (log,) = (tmp_path / "cache/kernels").iterdir()
    assert str(log) in str(failure.value)
    assert 'a/main.cu(3): error: identifier "nonsense" is undefined' in log.read_text()


def test_a_report_shows_local_memory(sources):
    kernel = "int own[99]; for (int i = 0; i < 99; ++i) own[i] = out[i]; __shared__ int one; one = own[*out];"
    (sources / "a/main.cu").write_text(f'extern "C" __global__ void f(int* out) {{ {kernel} atomicAdd(&one, 1); }}')
    usage = compile_report(Program("a/main.cu"), "sm_80").kernels["f"]
    assert usage.local_bytes >= 4 * 99
    assert usage.shared_bytes == 4


@pytest.mark.parametrize(
    ("capability", "architecture"),
    [
        ((7, 5), "sm_75"),
        ((8, 9), "sm_89"),
        ((10, 3), "compute_100"),
        ((12, 1), "compute_120"),
        ((14, 0), "compute_120"),
    ],
)
def test_a_card_that_the_compiler_does_not_know_gets_ptx(monkeypatch, capability, architecture):
    monkeypatch.setattr(compiler, "known_architectures", lambda: [75, 80, 86, 89, 90, 100, 101, 120])
    assert compiler.architecture_for(capability) == architecture


def test_check_names_the_compiler_and_its_target(monkeypatch):
    needs_nvrtc()
    card = SimpleNamespace(name="H100", major=9, minor=0, total_memory=80e9)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    assert describe_environment()["CUDA compiler"] == f"NVRTC {compiler.version()}, for sm_90"
    card.major = 3
    assert "no longer compiles for sm_30" in describe_environment()["CUDA compiler"]


def test_without_the_bindings(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(BuildError, match="pip install cuda-bindings"):
        compiler._nvrtc.__wrapped__()
