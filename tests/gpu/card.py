"""Where these tests run: on the first GPU or, with INFCTX_TEST_GPU=emulated, at toy sizes on the emulated one."""

import contextlib
import os
from unittest import mock

import pytest
import torch

from infctx.model.rwkv import RWKV
from infctx.model.spec import new_spec
from infctx.ops import devices

EMULATED = os.environ.get("INFCTX_TEST_GPU") == "emulated"
DEVICE = torch.device("cpu" if EMULATED else "cuda:0")
CARDS = 2 if EMULATED else torch.cuda.device_count()
HAS_BF16 = EMULATED or not CARDS or torch.cuda.get_device_capability(DEVICE) >= (8, 0)
DEFAULT_DTYPE = torch.bfloat16 if HAS_BF16 else torch.float16
DTYPES = [torch.bfloat16, torch.float16, torch.float32] if HAS_BF16 else [torch.float16, torch.float32]


def sized(real, toy):
    return toy if EMULATED else real


# The widths at which kernels are tested alone, and in a model. Each width has kernels of its own to compile.
WIDE_MODEL, NARROW_MODEL = sized(2048, 128), sized(256, 128)


def empty_model(arch, width=WIDE_MODEL):
    with torch.device("meta"):
        return RWKV(new_spec(arch, 2, width, 256 if width == NARROW_MODEL else 65536))


def cases(combinations, *rehearsed):
    """Test parameters. The `rehearsed` ones are also in `make test-full`, which runs them on the emulated GPU."""
    return [
        pytest.param(*case, marks=[pytest.mark.slow] if case in rehearsed else [], id="-".join(map(_name, case)))
        for case in combinations
    ]


def _name(value):
    return str(value).removeprefix("torch.")


@contextlib.contextmanager
def on_the_card(self_checks=False):
    """A real card always runs the self-checks. The emulated one is slow at them, and does so only if asked."""
    if not EMULATED:
        yield
        return
    from tests.cuda.emulation import emulated_gpu

    with (
        emulated_gpu(trial=self_checks, multiprocessors=8),
        mock.patch.object(devices, "cpu_has_bf16", return_value=True),
    ):
        yield


@contextlib.contextmanager
def on_a_side_stream():
    """The default stream is kept busy, so that a kernel that is launched there by mistake comes too late."""
    if EMULATED:
        yield
        return
    torch.cuda.synchronize(DEVICE)
    torch.cuda._sleep(10**8)  # In clock cycles.
    with torch.cuda.stream(torch.cuda.Stream(DEVICE)):
        yield
    torch.cuda.synchronize(DEVICE)


@contextlib.contextmanager
def never_waiting():
    """Makes torch raise wherever it would wait for the card. The emulated one has no queue to wait for."""
    if EMULATED:
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
