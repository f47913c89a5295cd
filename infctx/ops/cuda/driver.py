"""Loads compiled kernels onto a card and launches them, through NVIDIA's bindings to the driver."""

import ctypes

from infctx.ops.build import BuildError


class Module:
    """A compiled program on one card."""

    def __init__(self, image: bytes, ordinal: int) -> None:
        from cuda.bindings import driver

        self._driver = driver
        try:
            self._call("cuInit", 0)
            self._context = self._call("cuDevicePrimaryCtxRetain", self._call("cuDeviceGet", ordinal))
            self._call("cuCtxPushCurrent", self._context)
            try:
                self._module = self._call("cuModuleLoadData", image)
            finally:
                self._call("cuCtxPopCurrent")
        except RuntimeError as error:
            raise BuildError(str(error)) from error

    def launch(self, kernel: str, blocks: int, threads: int, shared_bytes: int, packed: bytes, stream: int) -> None:
        self._call("cuCtxPushCurrent", self._context)
        try:
            function = self._call("cuModuleGetFunction", self._module, kernel.encode())
            pointer = ctypes.c_char_p(packed)
            address = ctypes.addressof(pointer)
            self._call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, address, 0)
        finally:
            self._call("cuCtxPopCurrent")

    def _call(self, name: str, *arguments: object) -> object:
        status, *results = getattr(self._driver, name)(*arguments)
        if status:
            raise RuntimeError(f"CUDA error {int(status)} in {name}: {status.name}")
        return results[0] if results else None
