"""Within one step, a weight is cast once and its gradient is added up in place. Neither may change the result."""

import contextlib
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from infctx.model.adapters import add_adapter, add_initial_state, block_linears
from infctx.model.lora import Lora
from infctx.model.spec import ARCHITECTURES
from infctx.ops import matmul, native
from infctx.ops.step_weights import one_step
from tests.bptt.test_sweep import swept
from tests.models import plain_gradients, random_model, random_sample, relative_error, worst_error
from tests.widening import widening_matmuls

SAMPLES = [random_sample(50), random_sample(9), random_sample(30, masked=20)]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op.overloadpacket.__name__, args))
        return op(*args, **kwargs or {})


def in_bf16(model, keeps_copies):
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False), one_step(model.parameters(), keeps_copies):
        return swept(model, SAMPLES, lanes=2)[0]


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("grad_cp", [False, True])
def test_the_gradient_is_exact(arch, grad_cp):
    model = random_model(arch).double()
    model.grad_cp = grad_cp
    with one_step(model.parameters(), keeps_copies=True):
        gradients, _ = swept(model, SAMPLES, lanes=2)
    model.wkv_backend = "reference"
    assert worst_error(gradients, plain_gradients(model, SAMPLES)[0]) < 1e-10


@pytest.mark.parametrize("arch", ["v4", "v6", "v7"])
def test_each_matrix_is_cast_once_a_step_and_the_copies_change_no_bit(arch):
    model = random_model(arch)
    model.grad_cp = True
    names = {parameter.data_ptr(): name for name, parameter in model.named_parameters()}
    for _ in range(2):  # The second step must not see the first one's copies.
        with Recorder() as recorder:
            gradients = in_bf16(model, keeps_copies=True)
        casts = Counter(names.get(args[0].data_ptr()) for name, args in recorder.calls if name == "_to_copy")
        assert {"head.weight", "blocks.0.att.key.weight"} < casts.keys()
        assert {count for name, count in casts.items() if name} == {1}
        assert worst_error(gradients, in_bf16(model, keeps_copies=False)) == 0
        for name, parameter in model.named_parameters():
            parameter.data -= gradients[name]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("widens", [False, True])
def test_gradients_add_up_in_fp32_and_where_torch_can_without_any_rounding(transposed, widens):
    torch.manual_seed(0)
    weight, (xs, ds) = torch.randn(8, 8, requires_grad=True), torch.randn(2, 300, 1, 5, 8).bfloat16()
    multiply = matmul.linear if transposed else matmul.matmul
    with widening_matmuls() if widens else contextlib.nullcontext(), one_step([weight], keeps_copies=True):
        assert matmul.can_accumulate_in_fp32(weight.device, torch.bfloat16) == widens
        for x, d in zip(xs, ds, strict=True):
            with torch.autocast("cpu", torch.bfloat16):
                y = multiply(x, weight)
            y.backward(d)
    expected = xs.flatten(0, -2).double().T @ ds.flatten(0, -2).double()
    assert relative_error(weight.grad, expected.T if transposed else expected) < (1e-6 if widens else 2**-8)


def test_a_whole_model_with_widening_matmuls():
    model = random_model("v7")
    rounded = in_bf16(model, keeps_copies=True)
    with widening_matmuls(), Recorder() as recorder:
        assert 0 < worst_error(in_bf16(model, keeps_copies=True), rounded) < 2**-7
    assert not [args for name, args in recorder.calls if name == "add_" and args[0].shape in ((16, 16), (64, 16))]


def test_gradient_checkpointing_skips_a_blocks_last_matmul():
    def matmuls(grad_cp):
        model.grad_cp = grad_cp
        with Recorder() as recorder, one_step(model.parameters(), keeps_copies=True):
            model(torch.ones(1, 3, dtype=torch.int64))[0].sum().backward()
        model.zero_grad()
        return sum(name == "mm" for name, _ in recorder.calls)

    model = random_model("v7")
    assert matmuls(True) - matmuls(False) == 11  # Of the first block's twelve.


def test_lora_casts_its_input_once():
    model = random_model("v7").requires_grad_(False)
    for name, _ in list(block_linears(model)):
        add_adapter(model, name, Lora(4, 8.0))
    with torch.autocast("cpu", torch.bfloat16), Recorder() as recorder:
        model.blocks[0].att.key(torch.ones(1, 3, 16))
    assert sum(name == "_to_copy" and args[0].dim() == 3 for name, args in recorder.calls) == 1


@pytest.mark.parametrize("arch", ["v5.2", "v7"])
def test_state_tuning_is_one_wkv_call_for_each_layer(arch, monkeypatch):
    model, calls = random_model(arch), []
    add_initial_state(model)
    wkv = native.wkv
    monkeypatch.setattr(native, "wkv", lambda x: calls.append(x.operator) or wkv(x))
    model(torch.ones(2, 30, dtype=torch.int64), None, torch.arange(60).view(2, 30) % 7 == 0)
    assert len(calls) == len(model.blocks)
