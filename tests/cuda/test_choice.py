"""Which backend a GPU gets, and what is said when it is not the CUDA kernels."""

import sys
from unittest import mock

import pytest
import torch

from infctx.errors import UserError
from infctx.ops import backends, chunked, fla_kernels
from infctx.ops.backends import choose_backend
from infctx.ops.build import BuildError
from infctx.ops.cuda import launch
from tests.cuda.emulation import emulated_gpu, shim_setting
from tests.models import random_model

GPU = torch.device("cpu")  # As `emulated_gpu` has it.


@pytest.fixture(autouse=True)
def _no_fla(monkeypatch):
    monkeypatch.setitem(sys.modules, "fla.ops.rwkv6", None)
    fla_kernels._kernels.cache_clear()


def assert_falls_back(caplog, reason, operator="wkv7", head_size=64, dtype=torch.float32):
    assert choose_backend("auto", operator, GPU, head_size, dtype) == "torch"
    (message,) = caplog.messages
    assert "CUDA KERNELS ARE NOT IN USE" in message
    assert reason in message
    with pytest.raises(UserError, match=reason):
        choose_backend("cuda", operator, GPU, head_size, dtype)


def test_the_first_use_may_come_in_any_mode_and_draws_no_random_number(caplog):
    model, tokens = random_model("v4"), torch.randint(50, (1, 5))
    before = torch.get_rng_state()
    with emulated_gpu(trial=True), torch.inference_mode(), torch.autocast("cpu", torch.float16):
        model(tokens)
        assert model.backend_on(GPU, torch.float16) == "cuda"
    assert torch.equal(torch.get_rng_state(), before)
    assert not caplog.messages


def test_without_a_compiler(caplog):
    with emulated_gpu(), mock.patch.object(launch, "load", side_effect=BuildError("NVRTC could not be loaded")):
        assert_falls_back(caplog, "NVRTC could not be loaded")
    assert "pip install fla-core" in caplog.text


def test_rwkv_no_cuda(caplog, monkeypatch):
    monkeypatch.setenv("RWKV_NO_CUDA", "1")
    with emulated_gpu():
        assert_falls_back(caplog, "RWKV_NO_CUDA is set")
    monkeypatch.setenv("RWKV_NO_CUDA", "0")
    with emulated_gpu():
        assert choose_backend("auto", "wkv7", GPU, 64) == "cuda"


def test_another_head_size(caplog):
    with emulated_gpu():
        assert_falls_back(caplog, "head size of 64, and this model has 32", head_size=32)


def test_float64(caplog):
    with emulated_gpu():
        assert_falls_back(caplog, "does not take torch.float64", dtype=torch.float64)


def test_a_launch_that_fails(caplog):
    with emulated_gpu(trial=True), shim_setting("shim_launches_left", 0):
        assert_falls_back(caplog, "CUDA error 719")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (("cuda/key_gradients.h", "at, d.b[t])", "at, d.k[t])"), "gradient of b differed"),
        (("cuda/sweep.h", "? 1.0f : 0.0f", "? 0.0f : 0.0f"), "differed from the PyTorch form"),
    ],
    ids=["one gradient", "between spans"],
)
def test_a_kernel_that_computes_something_else(caplog, fault, reason):
    with emulated_gpu(replace=fault, trial=True):
        assert_falls_back(caplog, reason, dtype=torch.bfloat16)


@pytest.mark.parametrize("fault", ["a state in bf16", "nothing without resets"])
def test_the_comparison_is_strict_in_bf16_too(caplog, monkeypatch, fault):
    def wkv4(**inputs):
        y, state = chunked.wkv4(**inputs)
        return (y, state.bfloat16().float()) if "state" in fault else (y * (inputs["resets"] is not None), state)

    monkeypatch.setitem(backends.IMPLEMENTATIONS, "cuda", mock.Mock(wkv4=wkv4))
    with emulated_gpu(trial=True):
        assert_falls_back(caplog, "differed from the PyTorch form", "wkv4", dtype=torch.bfloat16)


@pytest.mark.parametrize(("factor", "chosen"), [(1.0, "fla"), (1.05, "torch")])
def test_fla_comes_next_behind_the_same_comparison(caplog, monkeypatch, factor, chosen):
    def wkv6(u, **inputs):
        return chunked.wkv6(u=factor * u, **inputs)

    monkeypatch.setattr(fla_kernels, "unavailable", lambda: None)
    monkeypatch.setitem(backends.IMPLEMENTATIONS, "fla", mock.Mock(wkv6=wkv6))
    with emulated_gpu(trial=True):
        assert choose_backend("auto", "wkv6", GPU, 32) == chosen
        with pytest.raises(UserError, match="RWKV-5 and later"):
            choose_backend("fla", "wkv4", GPU, 1)
    assert f"falls back to '{chosen}'" in caplog.text


@pytest.mark.parametrize("name", ["cuda", "fla"])
def test_a_gpu_backend_on_a_cpu(name):
    with pytest.raises(UserError, match="runs on a GPU only"):
        choose_backend(name, "wkv7", torch.device("cpu"), 64)
