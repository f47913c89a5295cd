"""What only a GPU would reveal, as far as a CPU can show it."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from infctx.bptt.objective import Objective
from infctx.bptt.score import total_loss
from infctx.bptt.state_stack import StateStack
from infctx.bptt.sweep import Sweep
from infctx.model.adapters import add_initial_state
from infctx.model.spec import ARCHITECTURES
from infctx.model.state import LayerState
from infctx.ops import chunked, reference
from infctx.ops.cuda import launch
from infctx.ops.step_weights import one_step
from tests.bptt.test_sweep import plan_for
from tests.cuda.emulation import emulated_gpu
from tests.models import random_model, random_sample, relative_error
from tests.ops.cases import make_case


class OneDevicePerOperation(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        devices = {x.device.type for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.dim()}
        assert len(devices) <= 1, f"{function} mixes {devices}"
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("backend", ["cuda", "torch"])
@pytest.mark.parametrize(
    ("arch", "tunes_state"), [*((arch, False) for arch in ARCHITECTURES), ("v6", True), ("v7", True)]
)
def test_a_step_stays_on_its_device_and_never_waits_for_it(monkeypatch, arch, tunes_state, backend):
    """The meta device has no values, so reading one, as a synchronisation does, raises."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    monkeypatch.setattr(launch, "run", lambda *_, **__: None)
    # The one copy to the host, which the next test covers.
    monkeypatch.setattr(StateStack, "push", lambda self, state: self._layouts.append(state))
    monkeypatch.setattr(StateStack, "pop", lambda self: self._layouts.pop())
    model = random_model(arch, n_embd=64, head_size=64).to("meta")
    model.wkv_backend = backend
    if tunes_state:
        add_initial_state(model)
    segments = plan_for([random_sample(20, masked=9), random_sample(11), random_sample(3)], 2, ctx_len=8).segments
    with emulated_gpu(), OneDevicePerOperation(), one_step(model.parameters(), keeps_copies=True):
        sums = (*Sweep(model, Objective(loss_threshold=1.0)).train(segments, 0.1), *total_loss(Sweep(model), segments))
    assert all(tensor.is_meta for tensor in (*sums, *(parameter.grad for parameter in model.parameters())))


def test_a_gpus_boundary_states_go_to_one_pinned_block_without_waiting():
    non_blocking = []

    class OnGpu(torch.Tensor):
        is_cuda = True

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is torch.Tensor.copy_:
                non_blocking.append(args[2])
            return super().__torch_function__(function, types, args, kwargs)

    values = torch.randn(2, 3, 2, 3)
    stack, empty = StateStack(2), torch.empty
    with mock.patch.object(torch, "empty", side_effect=lambda *size, pin_memory, **rest: empty(*size, **rest)) as made:
        for state in values.clone():
            stack.push((LayerState(*state.as_subclass(OnGpu)),))
    assert [call.kwargs["pin_memory"] for call in made.call_args_list] == [True]
    assert non_blocking == [True] * 6
    assert torch.equal(torch.stack([torch.stack(stack.pop()[0]) for _ in values]), values.flip(0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_autocast_narrows_the_sequences_but_not_the_decay_or_the_state(monkeypatch, arch, dtype):
    model, operator = random_model(arch), mock.Mock(wraps=reference.wkv)
    model.wkv_backend, name = "reference", model.blocks[0].att.OPERATOR
    monkeypatch.setattr(reference, "wkv", operator)
    with torch.autocast("cpu", dtype):
        model(torch.randint(50, (1, 5)))
    arguments = operator.call_args.args[0]._asdict()
    dtypes = {key: x.dtype for key, x in arguments.items() if x is not None}
    wide = ("w", "u", "state", "r") if (name, dtype) == ("wkv6", torch.float16) else ("w", "u", "state")
    assert dtypes == {key: torch.float32 if key in wide else dtype for key in dtypes}


@pytest.mark.parametrize("arch", ["v5.2", "v6"])
def test_a_state_beyond_the_range_of_fp16(arch):
    model, tokens = random_model(arch), torch.randint(50, (1, 5))
    state = tuple(layer._replace(wkv=1e6 * layer.wkv) for layer in model(tokens)[1])
    with torch.autocast("cpu", torch.float16):
        logits, _ = model(tokens, state)
    assert relative_error(logits, model(tokens, state)[0]) < 0.02


def test_the_pytorch_form_turns_tf32_off_on_a_gpu_and_back_on(monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    seen, full_precision, block = [], chunked._full_precision, chunked._wkv7_block
    monkeypatch.setattr(chunked, "_full_precision", lambda _: full_precision(torch.device("cuda")))
    monkeypatch.setattr(
        chunked, "_wkv7_block", lambda *x: seen.append(torch.backends.cuda.matmul.fp32_precision) or block(*x)
    )
    torch.set_float32_matmul_precision("high")
    try:
        make_case("v7", (1, 5, 1, 8)).run("torch")
        assert (seen, torch.get_float32_matmul_precision()) == (["ieee"] * 2, "high")
    finally:
        torch.set_float32_matmul_precision("highest")
