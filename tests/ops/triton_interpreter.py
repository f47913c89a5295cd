"""What fla's kernels need in order to run on a CPU, under Triton's interpreter."""

import contextlib
import os
import sys
from unittest import mock

import numpy as np


class LoopIndex(int):
    """Compiled, a loop's index is a tensor, and fla widens it. Interpreted, it is a Python integer."""

    def to(self, _dtype):
        return self


def _kernel_range(*bounds):
    return map(LoopIndex, range(*bounds))


@contextlib.contextmanager
def interpreted_fla():
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.dict(os.environ, TRITON_INTERPRET="1"))
        import fla.ops.rwkv6
        import fla.ops.rwkv7  # noqa: F401
        import triton.language as tl
        from triton.runtime.autotuner import Autotuner
        from triton.runtime.interpreter import InterpretedFunction

        assert isinstance(tl.cdiv, InterpretedFunction), "Triton was imported too early: set TRITON_INTERPRET=1"

        def patch(owner, name, value):
            patches.enter_context(mock.patch.object(owner, name, value, create=True))

        for name, module in list(sys.modules.items()):
            if name.startswith("fla.ops.") and hasattr(module, "tl"):
                patch(module, "range", _kernel_range)
                # The interpreter replaces tl.gather during each launch, long after fla has taken the original.
                patch(module, "gather", lambda *args, **kwargs: tl.gather(*args, **kwargs))
        # Choosing between configurations would time them on a GPU.
        patch(Autotuner, "_bench", lambda *args, **kwargs: [0.0])
        patch(Autotuner, "check_disk_cache", lambda self, key, configs, choose: choose())
        yield


@contextlib.contextmanager
def tf32_products():
    """Cuts the operands of each matrix product to 10 bits of mantissa, as Triton does by default on NVIDIA cards."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    exact_dot = InterpreterBuilder.create_dot

    def truncated(x):
        return TensorHandle((x.data.view(np.int32) & np.int32(-1 << 13)).view(np.float32), x.dtype)

    def dot(self, a, b, accumulator, precision, *rest):
        if precision.name == "TF32":
            a, b = truncated(a), truncated(b)
        return exact_dot(self, a, b, accumulator, precision, *rest)

    with mock.patch.object(InterpreterBuilder, "create_dot", dot):
        yield
