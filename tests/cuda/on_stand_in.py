"""The real launch path, from NVRTC through NVIDIA's bindings, against stand_in_driver.cpp.

test_driver.py runs these in a process of their own, since a process can load only one libcuda. Only torch's own
answers about the cards are made up here.
"""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from infctx.native_build import BuildError, load_target
from infctx.ops import reference, selfcheck
from infctx.ops.cuda import compiler, driver, launch, wkv7_chunked, wkv_recurrent
from infctx.ops.fused.formulas import NormAndShift
from infctx.ops.fused.kernels import CudaKernel
from tests.cuda import emulation, host_build
from tests.cuda.test_chunked import assert_agree, case_of, exact_results
from tests.ops.cases import assert_close, make_case

CAPABILITIES = [(9, 0), (7, 5), (99, 0), (9, 0)]  # The driver lacks the last card.
H100, T4, FUTURE, MISSING = range(4)
SUM = wkv_recurrent._SUM

emulation.scheduler()
LIBRARY = ctypes.CDLL(
    str(
        host_build.build(
            "stand_in_driver",
            host_build.preprocess("stand_in_driver.cpp"),
            ("-O0",),
            ("-shared", "-Wl,-soname,libcuda.so.1", "-ldl"),
        )
    )
)
IMAGES = {}


def variable(name):
    return ctypes.c_int64.in_dll(LIBRARY, name)


def image_of(program, card):
    """As `launch.load` will find it. The driver learns which emulated build to run for it."""
    if (program, card) not in IMAGES:
        target = compiler.target(program, compiler.architecture_for(CAPABILITIES[card]))
        image = IMAGES[program, card] = load_target(target, Path.read_bytes)
        LIBRARY.pair_image(image, ctypes.c_size_t(len(image)), bytes(host_build.emulated(program)))
    return IMAGES[program, card]


@pytest.fixture(autouse=True)
def streams(monkeypatch):
    """torch's current stream on each card, which is the thread's own."""
    current = threading.local()

    def properties(ordinal):
        major, minor = CAPABILITIES[ordinal]
        return SimpleNamespace(name="Stand-in", major=major, minor=minor, multi_processor_count=132)

    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: H100)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda card: vars(current).get(card, 0), raising=False)
    launch._load.cache_clear()
    yield current
    assert current_context() == 0


def current_context():
    return int(driver._call("cuCtxGetCurrent")[0])


def on(card, tensor):
    answers = {"device": torch.device("cuda", card), "get_device": lambda self: card}
    return tensor.as_subclass(type("OnCard", (torch.Tensor,), answers))


def assert_sums(card, *, threads=256, kernel="sum_shares", extra=(), **options):
    image_of(SUM, card)
    shares, total = torch.arange(400.0).view(10, 40), torch.zeros(40)
    launch.run(SUM, kernel, 2, threads, (on(card, shares), on(card, total), 10, 40, *extra), **options)
    assert torch.equal(total, shares.sum(0))


@pytest.fixture
def cpu_as_h100(monkeypatch):
    load = launch.load
    monkeypatch.setattr(launch, "serves", lambda device: True)
    monkeypatch.setattr(launch, "load", lambda program, device: image_of(program, H100) and load(program, device))


@pytest.mark.parametrize("generation", ["v4", "v7"])
def test_wkv_equals_the_reference(generation, cpu_as_h100, monkeypatch):
    monkeypatch.setattr(wkv_recurrent, "span_count", lambda *_: 2)
    case = make_case(generation, (2, 40, 2, 64), trained_state=generation == "v7")
    assert_close(case.results(wkv_recurrent.wkv), case.results(reference.wkv))


def test_the_chunked_wkv7_equals_the_reference(cpu_as_h100, monkeypatch):
    monkeypatch.setattr(wkv7_chunked, "span_count", lambda *_: 2)
    case = case_of(1, 70, 1)
    assert_agree(case.results(wkv7_chunked.wkv), exact_results(case))


def test_a_fused_kernel_that_must_ask_for_its_shared_memory(cpu_as_h100):
    kernel = CudaKernel(NormAndShift(4096, 6), torch.bfloat16, 132)
    worst = selfcheck.fused_difference(kernel, torch.device("cpu"), length=2)
    assert worst.error <= worst.tolerance
    assert variable("last_shared_bytes").value == 48 * 1024  # Beside a little that is static.


@pytest.mark.parametrize("card", [H100, T4, FUTURE])
def test_each_card_gets_its_own_image_context_and_stream(card, streams):
    vars(streams).update({H100: 1001, T4: 2002, FUTURE: 3003})
    before = variable("ptx_loads").value
    assert_sums(card)
    assert (variable("last_card").value, variable("last_stream").value) == (card, 1001 * (card + 1))
    assert variable("ptx_loads").value - before == (card == FUTURE)
    vars(streams)[card] = 0
    assert_sums(card)
    assert variable("last_stream").value == 0


def test_a_thread_may_have_no_context_or_another_cards():
    def with_another_context():
        driver._call("cuCtxPushCurrent", context := driver._primary_context(H100))
        assert_sums(T4)
        assert current_context() == int(context)

    assert_sums(T4)
    for work in (lambda: assert_sums(T4), with_another_context):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(work).result()


def test_shared_memory_up_to_the_cards_limit():
    static = 1024
    for shared_bytes in (16, 48 * 1024, 16, 64 * 1024 - static):
        assert_sums(T4, shared_bytes=shared_bytes)
    with pytest.raises(RuntimeError, match=r"invalid argument, at the launch of sum_shares .* 65536 bytes"):
        assert_sums(T4, shared_bytes=64 * 1024)
    assert_sums(H100, shared_bytes=227 * 1024 - static)


@pytest.mark.parametrize("card", [H100, FUTURE])
def test_a_wrong_launch_is_refused_in_words(card, streams):
    with pytest.raises(ValueError, match="sum_shares takes 32 bytes of arguments, and got 40"):
        assert_sums(card, extra=[1])
    with pytest.raises(RuntimeError, match="named symbol not found, at the launch of nothing"):
        assert_sums(card, kernel="nothing")
    with pytest.raises(RuntimeError, match=r"CUDA error 1 in cuLaunchKernel: invalid argument.* 288 threads"):
        assert_sums(card, threads=288)
    with emulation.shim_setting("shim_launches_left", 0), pytest.raises(RuntimeError, match="719 in cuLaunchKernel"):
        assert_sums(card)
    assert_sums(card)
    vars(streams)[card] = 2002
    with pytest.raises(RuntimeError, match="invalid resource handle"):
        assert_sums(card)


@pytest.mark.parametrize("stray", [torch.zeros(1), on(T4, torch.zeros(1))], ids=["cpu", "cuda:1"])
def test_a_tensor_from_elsewhere_never_reaches_the_card(stray):
    with pytest.raises(ValueError, match=f"on both cuda:0 and {stray.device}"):
        launch.run(SUM, "sum_shares", 1, 256, (on(H100, torch.zeros(1)), stray, 1, 1))


def test_a_driver_too_old_to_tell_parameter_sizes(request):
    version = variable("driver_version")
    request.addfinalizer(lambda: setattr(version, "value", 13000))
    version.value = 12020
    assert_sums(H100)


def test_what_cannot_be_loaded_is_a_build_error_so_that_a_run_falls_back(monkeypatch):
    with pytest.raises(BuildError, match=r"sum_shares_sm_90 could not be loaded .*invalid device ordinal"):
        assert_sums(MISSING)
    image_of(SUM, H100)
    monkeypatch.setattr(compiler, "architecture_for", lambda _: "sm_90")
    with pytest.raises(BuildError, match="no kernel image is available"):
        launch.load(SUM, torch.device("cuda", T4))
