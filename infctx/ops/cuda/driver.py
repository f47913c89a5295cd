"""Load compiled kernels onto a GPU and launch them, through NVIDIA's bindings to the driver."""

import ctypes
import functools
from dataclasses import dataclass
from types import ModuleType

_VERSION_WITH_PARAMETER_INFO = 12040  # The driver of CUDA 12.4.


class DriverError(RuntimeError):
    """The driver refused a call. The text says which and why, in one line."""


@dataclass
class _Kernel:
    function: object
    argument_bytes: int | None
    shared_bytes: int = 0
    """The most dynamic shared memory that it has been allowed so far."""


class Module:
    """A compiled program on one card.

    It lives in the card's primary context, which is torch's too. A thread has no context until torch has used the card
    from it, and may have another card's. So each call makes this one current, and then restores the previous one.
    """

    def __init__(self, image: bytes, ordinal: int) -> None:
        """`image` is a cubin, or PTX that ends in a zero byte."""
        self._context = _primary_context(ordinal)
        self._kernels: dict[str, _Kernel] = {}
        _call("cuCtxPushCurrent", self._context)
        try:
            (self._module,) = _call("cuModuleLoadData", image)
        finally:
            _call("cuCtxPopCurrent")

    def launch(self, name: str, blocks: int, threads: int, shared_bytes: int, packed: bytes, stream: int) -> None:
        """Queue the kernel. `packed` is its one argument, which the driver copies before it returns."""
        _call("cuCtxPushCurrent", self._context)
        try:
            kernel = self._kernels.get(name) or self._kernels.setdefault(name, self._find(name))
            if kernel.argument_bytes not in (len(packed), None):
                raise ValueError(f"{name} takes {kernel.argument_bytes} bytes of arguments, and got {len(packed)}")
            if shared_bytes > kernel.shared_bytes:  # Beyond 48 KB, with the static part, a kernel has to ask.
                limit = _bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                _call("cuFuncSetAttribute", kernel.function, limit, shared_bytes)
                kernel.shared_bytes = shared_bytes
            pointer = ctypes.c_char_p(packed)
            parameters = ctypes.addressof(pointer)
            _call("cuLaunchKernel", kernel.function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, parameters, 0)
        except DriverError as error:
            shape = f"{blocks} blocks of {threads} threads, {shared_bytes} bytes of dynamic shared memory"
            raise DriverError(f"{error}, at the launch of {name} ({shape})") from None
        finally:
            _bindings().cuCtxPopCurrent()  # Unchecked: after a fault on the card, its error would hide the first.

    def _find(self, name: str) -> _Kernel:
        (function,) = _call("cuModuleGetFunction", self._module, name.encode())
        has_info = _version() >= _VERSION_WITH_PARAMETER_INFO
        return _Kernel(function, _call("cuFuncGetParamInfo", function, 0)[1] if has_info else None)


def _version() -> int:
    """Return the newest CUDA version that the driver supports, such as 13000 for 13.0."""
    return _call("cuDriverGetVersion")[0]


@functools.cache
def _primary_context(ordinal: int) -> int:
    _call("cuInit", 0)
    (device,) = _call("cuDeviceGet", ordinal)
    return _call("cuDevicePrimaryCtxRetain", device)[0]


def _call(name: str, *arguments: object) -> list[int]:
    """Call the driver, raise on an error status, and return the other results. Handles among them convert to int."""
    status, *results = getattr(_bindings(), name)(*arguments)
    if status:
        text = _bindings().cuGetErrorString(status)[1] or b"unknown to the driver"
        raise DriverError(f"CUDA error {int(status)} in {name}: {text.decode()}")
    return results


@functools.cache
def _bindings() -> ModuleType:
    from cuda.bindings import driver

    return driver
