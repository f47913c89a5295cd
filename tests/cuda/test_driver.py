"""The launch itself: what is refused before it, and the real path against a stand-in for the driver."""

import ctypes.util
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

from infctx.native_build import BuildError
from infctx.ops.cuda import launch, wkv_recurrent
from tests.cuda.emulation import emulated_gpu
from tests.cuda.reports import needs_nvrtc

SUM = wkv_recurrent._SUM


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is an ELF library")
def test_the_real_bindings_against_the_stand_in_driver():
    needs_nvrtc()
    tests = Path(__file__).with_name("on_stand_in.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="there is a driver")
def test_without_a_driver_or_on_an_amd_card_nothing_loads(monkeypatch, request):
    needs_nvrtc()
    request.addfinalizer(launch._load.cache_clear)
    monkeypatch.setattr(launch, "_card", lambda ordinal: launch.Card("H100", (9, 0), 132))
    with pytest.raises(BuildError, match=r"could not be loaded .*cuda"):
        launch.load(SUM, torch.device("cuda:0"))
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(BuildError, match="for NVIDIA cards"):
        launch.load(SUM, torch.device("cuda:1"))


def test_what_a_card_would_fault_on_is_refused():
    x = torch.zeros(4)
    with pytest.raises(ValueError, match="needs tensors on a GPU, not on cpu"):
        launch.run(SUM, "sum_shares", 1, 256, (x, x, 1, 4))
    with emulated_gpu():
        with pytest.raises(ValueError, match="cannot run in 2,147,483,648 blocks"):
            launch.run(SUM, "sum_shares", 2**31, 256, (x, x, 1, 4))
        with pytest.raises(AssertionError, match="takes PPqq, and got PPqd"):
            launch.run(SUM, "sum_shares", 1, 256, (x, x, 1, 4.0))


def test_arguments_are_packed_in_order():
    x = torch.zeros(4)
    with emulated_gpu():
        _, packed = launch._pack("kernel", (None, x[1:], -(2**40), True, -0.1))
    assert struct.unpack("PPqqd", packed) == (0, x.data_ptr() + 4, -(2**40), 1, -0.1)


@pytest.mark.parametrize("mode", [lambda: torch.device("cpu"), lambda: torch.device("meta"), FakeTensorMode])
def test_dense_copies_only_what_it_must(mode):
    with mode():
        x = torch.zeros(4, 8)
        for good in (x, x[1:]):
            assert launch.dense(good, torch.float32) is good
        for view, dtype in ((x.flatten()[1:], torch.float32), (x.T, torch.float32), (x, torch.bfloat16)):
            copy = launch.dense(view, dtype)
            assert (copy.is_contiguous(), copy.storage_offset(), copy.dtype) == (True, 0, dtype)
