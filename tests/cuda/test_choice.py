"""Which kernels a GPU gets, and what is said when one of them falls back."""

import sys
from unittest import mock

import pytest
import torch

from infctx.errors import UserError
from infctx.native_build import BuildError
from infctx.ops import chunked, fla_kernels, selfcheck
from infctx.ops.backends import Request, choose_backend
from infctx.ops.cuda import launch, wkv7_chunked, wkv_recurrent
from infctx.ops.fused.formulas import GatedHeadNorm, SigmoidGate, SquaredRelu
from tests.cuda.emulation import emulated_gpu, shim_setting
from tests.models import random_model

GPU = torch.device("cpu")  # As `emulated_gpu` has it.
FORMULAS = (SquaredRelu(64), SigmoidGate(64))


@pytest.fixture(autouse=True)
def _no_fla(monkeypatch):
    monkeypatch.setitem(sys.modules, "fla.ops.rwkv6", None)
    fla_kernels._kernels.cache_clear()


def choose(wkv="auto", operator="wkv7", head_size=64, dtype=torch.float32, **others):
    return choose_backend(Request(operator, GPU, head_size, dtype, wkv, **others))


def assert_falls_back(caplog, reason, **task):
    assert choose(**task).wkv.name == "torch"
    (message,) = caplog.messages
    assert "CUDA KERNELS FOR WKV ARE NOT IN USE" in message
    assert reason in message
    with pytest.raises(UserError, match=reason):
        choose("cuda", **task)


@pytest.mark.slow
def test_the_first_use_may_come_in_any_mode_and_draws_no_random_number(caplog):
    model, tokens = random_model("v4"), torch.randint(50, (1, 5))
    before = torch.get_rng_state()
    with emulated_gpu(trial=True), torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        model(tokens)
        assert str(model.backend_on(GPU, torch.bfloat16)) == "WKV backend cuda_recurrent, all fused kernels"
    assert torch.equal(torch.get_rng_state(), before)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("capability", "task", "chosen"),
    [
        ((8, 0), {}, "cuda_chunked"),
        ((12, 0), {"trained_state": True}, "cuda_chunked"),
        ((7, 5), {}, "cuda_recurrent"),
        ((9, 0), {"dtype": torch.float16}, "cuda_recurrent"),
        ((9, 0), {"operator": "wkv6"}, "cuda_recurrent"),
        ((9, 0), {"wkv": "cuda_recurrent"}, "cuda_recurrent"),
    ],
)
def test_the_rule_goes_by_card_and_shape(caplog, capability, task, chosen):
    with emulated_gpu(capability=capability):
        backend = choose(**{"dtype": torch.bfloat16, **task})
    assert (backend.wkv.name, backend.passed_over, caplog.messages) == (chosen, {}, [])


def test_a_faulty_chunked_kernel_gives_way_to_the_recurrent_one_unless_it_is_named(caplog, monkeypatch):
    monkeypatch.setattr(wkv7_chunked, "wkv", lambda x: chunked.wkv(x._replace(k=1.01 * x.k)))
    monkeypatch.setattr(selfcheck, "_LONG", 20)
    with emulated_gpu(trial=True):
        assert choose("cuda", dtype=torch.bfloat16).wkv.name == "cuda_recurrent"
        with pytest.raises(UserError, match="differed from the PyTorch form"):
            choose("cuda_chunked", dtype=torch.bfloat16)
    assert caplog.messages[0].startswith("WKV falls back to 'cuda_recurrent'.\n  'cuda_chunked' cannot be used")


def test_without_a_compiler_the_reason_is_given_once_for_all_fused_kernels(caplog):
    with emulated_gpu(trial=True), mock.patch.object(launch, "load", side_effect=BuildError("NVRTC is missing")):
        assert_falls_back(caplog, "NVRTC is missing")
        assert "pip install fla-core" in caplog.text
        assert str(choose(formulas=FORMULAS)) == "WKV backend torch, no fused kernels"
    assert "'SquaredRelu(64)', 'SigmoidGate(64)' cannot be used: NVRTC is missing" in caplog.messages[1]


def test_rwkv_no_cuda(caplog, monkeypatch):
    monkeypatch.setenv("RWKV_NO_CUDA", "1")
    with emulated_gpu():
        assert_falls_back(caplog, "RWKV_NO_CUDA is set")
        assert not choose(formulas=FORMULAS).fused
    monkeypatch.setenv("RWKV_NO_CUDA", "0")
    with emulated_gpu():
        assert choose().wkv.name == "cuda_recurrent"


def test_another_head_size_costs_only_the_kernels_that_lack_it(caplog):
    with emulated_gpu():
        assert_falls_back(caplog, "head size of 64, and this model has 24", head_size=24)
        backend = choose(head_size=24, formulas=(*FORMULAS, GatedHeadNorm(48, 24, "silu"), SquaredRelu(20)))
    assert str(backend) == "WKV backend torch, 2 of 4 fused kernels"
    assert "it takes the head sizes 8, 16" in caplog.text
    assert "multiples of 8" in caplog.text


def test_float64(caplog):
    with emulated_gpu():
        assert_falls_back(caplog, "does not take torch.float64", dtype=torch.float64)


def test_a_launch_that_fails(caplog):
    with emulated_gpu(trial=True), shim_setting("shim_launches_left", 0):
        assert_falls_back(caplog, "CUDA error 719")


def test_a_kernel_that_ruins_the_context_stops_the_run_with_a_remedy():
    ruined = mock.patch.object(torch.Tensor, "item", side_effect=RuntimeError("an illegal memory access"))
    with emulated_gpu(trial=True), shim_setting("shim_launches_left", 0), ruined, pytest.raises(UserError) as error:
        choose()
    assert "an illegal memory access" in str(error.value)
    assert "RWKV_NO_CUDA=1" in str(error.value)


def test_a_fused_kernel_that_computes_something_else_falls_back_alone(caplog):
    fault = ("fused/gating.h", "2 * T::sqrt", "2.02f * T::sqrt")
    with emulated_gpu(replace=fault, trial=True):
        backend = choose(operator="wkv4", dtype=torch.bfloat16, formulas=FORMULAS)
        x = torch.randn(1, 3, 64, dtype=torch.bfloat16, requires_grad=True)
        backend.run(SquaredRelu(64), [x])[0].sum().backward()
    assert (backend.wkv.name, *backend.fused) == ("cuda_recurrent", SigmoidGate(64))
    assert x.grad.equal(2 * x.relu())
    (message,) = caplog.messages
    assert "'SquaredRelu(64)' cannot be used: in the self-check its gradient of input 0 differed" in message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (("cuda/key_gradients.h", "at, d.b[t])", "at, d.k[t])"), "gradient of b differed"),
        (("cuda/sweep.h", "? 1.0f : 0.0f", "? 0.0f : 0.0f"), "differed from the PyTorch form"),
    ],
    ids=["one gradient", "between spans"],
)
def test_a_wkv_kernel_that_computes_something_else(caplog, fault, reason):
    with emulated_gpu(replace=fault, trial=True, capability=(7, 5)):
        assert_falls_back(caplog, reason, dtype=torch.bfloat16)


@pytest.mark.parametrize("fault", ["a state in bf16", "nothing without resets", "nothing without gradients"])
def test_the_comparison_is_strict_in_bf16_too(caplog, monkeypatch, fault):
    def wkv4(x):
        y, state = chunked.wkv(x)
        if "state" in fault:
            return y, state.bfloat16().float()
        return y * (x.resets is not None if "resets" in fault else torch.is_grad_enabled()), state

    monkeypatch.setattr(wkv_recurrent, "wkv", wkv4)
    with emulated_gpu(trial=True):
        assert_falls_back(caplog, "differed from the PyTorch form", operator="wkv4", dtype=torch.bfloat16)


def test_state_tuning_has_its_own_self_check(caplog, monkeypatch):
    def wkv6(x):
        return chunked.wkv(x._replace(reset_state=None if x.reset_state is None else x.reset_state.mT))

    monkeypatch.setattr(wkv_recurrent, "wkv", wkv6)
    monkeypatch.setattr(selfcheck, "_LONG", 20)
    with emulated_gpu(trial=True):
        assert choose(operator="wkv6").wkv.name == "cuda_recurrent"
        assert_falls_back(caplog, "differed from the PyTorch form", operator="wkv6", trained_state=True)


@pytest.mark.parametrize(("factor", "chosen"), [(1.0, "fla"), (1.05, "torch")])
def test_fla_comes_next_behind_the_same_comparison(caplog, monkeypatch, factor, chosen):
    monkeypatch.setattr(fla_kernels, "unavailable", lambda: None)
    monkeypatch.setattr(fla_kernels, "wkv", lambda x: chunked.wkv(x._replace(u=factor * x.u)))
    with emulated_gpu(trial=True):
        assert choose(operator="wkv6", head_size=32).wkv.name == chosen
        with pytest.raises(UserError, match="RWKV-5 and later"):
            choose("fla", "wkv4", 1)
    assert "takes some minutes" in caplog.messages[0]
    assert f"falls back to '{chosen}'" in caplog.text


@pytest.mark.parametrize("name", ["cuda", "cuda_chunked", "cuda_recurrent", "fla"])
def test_a_gpu_backend_on_a_cpu(name):
    with pytest.raises(UserError, match="runs on a GPU only"):
        choose(name)
