"""Choosing a backend, falling back, and refusing bad input."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from infctx.errors import UserError
from infctx.ops import cpu_library
from infctx.ops.backends import Request, choose_backend, forget_choices
from tests.ops.cases import GENERATIONS, assert_matches_reference, make_case

CPU = torch.device("cpu")


def chosen(requested, operator, device):
    return choose_backend(Request(operator, device, 64, wkv=requested)).wkv.name


@pytest.fixture
def _fresh_process(monkeypatch, tmp_path):
    def forget():
        forget_choices()
        cpu_library.load.cache_clear()

    monkeypatch.setenv("INFCTX_CACHE_DIR", str(tmp_path))
    forget()
    yield
    forget()


def test_auto_is_cpp_on_a_cpu_and_torch_on_devices_without_kernels():
    assert chosen("auto", "wkv7", CPU) == "cpp"
    assert chosen("auto", "wkv7", torch.device("mps")) == "torch"
    with pytest.raises(UserError, match="CPU only"):
        chosen("cpp", "wkv7", torch.device("mps"))


def test_unknown_name_gets_the_nearest():
    with pytest.raises(UserError, match=r"'troch'\. Did you mean 'torch'"):
        chosen("troch", "wkv6", CPU)


@pytest.mark.usefixtures("_fresh_process")
def test_no_compiler_falls_back_with_one_line(monkeypatch, tmp_path, caplog):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    for generation, head_size in zip(GENERATIONS, (8, 8, 16, 8), strict=True):
        assert_matches_reference(make_case(generation, (1, 5, 1, head_size)), "auto")
    (line,) = "\n".join(caplog.messages).splitlines()
    assert "no compiler was found" in line
    with pytest.raises(UserError, match="no compiler was found"):
        chosen("cpp", "wkv7", CPU)


@pytest.mark.usefixtures("_fresh_process")
def test_failed_build_names_its_log(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "c++ --no-such-flag")
    assert chosen("auto", "wkv7", CPU) == "torch"
    (line,) = "\n".join(caplog.messages).splitlines()
    assert "--no-such-flag" in Path(re.search(r"see (.*\.log)", line)[1]).read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("_fresh_process")
def test_compiler_without_openmp_still_builds(monkeypatch, tmp_path, caplog):
    compiler = tmp_path / "compiler"
    compiler.write_text('#!/bin/sh\ncase "$*" in *-fopenmp*) exit 1;; esac\nexec c++ "$@" -O0\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    assert_matches_reference(make_case("v7"), "cpp")
    assert not caplog.messages


def test_importing_builds_nothing(tmp_path):
    environment = os.environ | {"INFCTX_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", "import infctx.ops.wkv"], env=environment, check=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("generation", GENERATIONS)
def test_torch_backend_reads_no_value_on_the_host(generation):
    # A fake tensor has no values, so any synchronisation would raise.
    with torch._subclasses.FakeTensorMode():
        case = make_case(generation, (1, 20, 1, 8))
        assert case.run("torch")["y"].shape == case.d_y.shape


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("r", lambda x: x[0]),
        ("r", lambda x: x[:, :0]),
        ("r", torch.Tensor.long),
        ("k", lambda x: x[:, 1:]),
        ("v", torch.Tensor.double),
        ("v", lambda x: x.to("meta")),
        ("w", lambda x: x[0]),
        ("u", lambda x: x[:1]),
        ("state", lambda x: x[:1]),
        ("state", torch.Tensor.bfloat16),
        ("resets", torch.Tensor.long),
        ("resets", lambda x: x[:, 1:]),
    ],
)
def test_bad_input_is_refused_by_name(name, spoil):
    case = make_case("v6")
    inputs = case.inputs | {"resets": case.resets}
    with pytest.raises(ValueError, match=f"^{name} must be"):
        case.operator(**inputs | {name: spoil(inputs[name])})
