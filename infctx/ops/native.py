"""The C++ WKV kernels for the CPU, as PyTorch operators. The caller has checked shapes and dtypes.

One pair of operators serves every generation: WKV4 passes no `r`, WKV6 passes `u`, and WKV7 passes `a` and `b`.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from infctx.ops import cpu_library
from infctx.ops.wkv_base import Spans, WkvInputs

_OK, _OUT_OF_MEMORY = 0, 2
_ELEMENTS = (torch.float32, torch.float64, torch.bfloat16)
_NUMBERS = ("version", "batch", "length", "heads", "head_size", "element", "constant_decay", "threads")
_ARRAYS = ("resets", "y", "final_state", "checkpoints", "feedback")


class _Tensors(ctypes.Structure):
    """Mirrors the struct of tensors in csrc/wkv.h."""

    _fields_ = tuple((name, ctypes.c_void_p) for name in ("r", "k", "v", "w", "u", "a", "b", "state", "reset_state"))


class _Call(ctypes.Structure):
    """Mirrors the struct of arguments in csrc/wkv.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in _NUMBERS),
        ("inputs", _Tensors),
        ("gradients", _Tensors),
        *((name, ctypes.c_void_p) for name in _ARRAYS),
    )


def wkv(x: WkvInputs) -> tuple[Tensor, Tensor]:
    record = x.needs_gradient
    # Generation bypasses the dispatcher, which costs more than one token's arithmetic.
    plain = not torch.compiler.is_compiling() and all(t is None or type(t) in (Tensor, Parameter) for t in x)
    run: Callable[..., tuple[Tensor, ...]] = _forward if plain and not record else forward
    y, final_state, _, _ = run(x.r, x.k, x.v, x.w, x.u, x.a, x.b, x.state, x.reset_state, x.resets, record)
    return y, final_state


def summarize(x: WkvInputs) -> Spans:
    offsets = _carry(x, torch.zeros_like(x.state), x.v)
    if x.a is None:
        return Spans(offsets)
    return Spans(offsets, _carry(x._replace(reset_state=None), torch.diag_embed(torch.ones_like(x.state[..., 0]))))


def summarize_backward(x: WkvInputs, d_y: Tensor, transitions: Tensor | None) -> Spans:
    return Spans(_carry(x, torch.zeros_like(x.state), d_y=d_y))


def _carry(x: WkvInputs, first: Tensor, v: Tensor | None = None, d_y: Tensor | None = None) -> Tensor:
    """Carry the matrices `first` through the tokens as one span, backward if there is `d_y`, without any output."""
    inputs = (x.r, x.k, v, x.w, x.u, x.a, x.b, first, x.reset_state)
    dtypes, last = _kernel_dtypes(inputs), first.new_empty(first.shape)
    _call_library("wkv_carry", list(map(_dense, inputs, dtypes)), (), x.resets, (_dense(d_y, dtypes[0]), last))
    return last.unsqueeze(1)


def _forward(
    r: Tensor | None,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor | None,
    a: Tensor | None,
    b: Tensor | None,
    state: Tensor,
    reset_state: Tensor | None,
    resets: Tensor | None,
    record: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the output, the final state and, if `record`, the checkpoints and feedback that backward needs."""
    inputs = (r, k, v, w, u, a, b, state, reset_state)
    dtypes = _kernel_dtypes(inputs)
    y, *others = results = _empty_results(k, a, state, dtypes[0], record)
    _call_library("wkv_forward", list(map(_dense, inputs, dtypes)), (), resets, results)
    return y.to(v.dtype if r is None else r.dtype), *others  # type: ignore[return-value]


forward = torch.library.custom_op("infctx::wkv_forward", _forward, mutates_args=())


@torch.library.custom_op("infctx::wkv_backward", mutates_args=())
def backward(
    inputs: list[Tensor | None],
    resets: Tensor | None,
    d_y: Tensor,
    d_final_state: Tensor,
    checkpoints: Tensor,
    feedback: Tensor,
) -> list[Tensor]:
    """Return the gradient of each input that is not None, in the dtype that the kernel reads it in."""
    dtypes = _kernel_dtypes(inputs)
    gradients = _empty_gradients(inputs, dtypes)
    results = (_dense(d_y, dtypes[0]), _dense(d_final_state, dtypes[-1]), checkpoints, feedback)
    _call_library("wkv_backward", list(map(_dense, inputs, dtypes)), gradients, resets, results)
    return [gradient for gradient in gradients if gradient is not None]


def _call_library(
    function: str,
    inputs: Sequence[Tensor | None],
    gradients: Sequence[Tensor | None],
    resets: Tensor | None,
    results: Sequence[Tensor | None],
) -> None:
    """Run a function of csrc/wkv.h.

    `inputs` and `gradients` are in the order of `_Tensors`, and `results` runs from `y` to `feedback`.
    All must be contiguous.
    """
    r, k, _, w, u, *_ = inputs
    assert k is not None
    assert w is not None
    resets = None if resets is None else resets.contiguous()
    arguments = _Call(
        4 if r is None else 7 if u is None else 6,
        *(*k.shape, 1)[:4],
        _ELEMENTS.index(k.dtype),
        w.ndim <= 2,
        torch.get_num_threads(),
        _Tensors(*map(_address, inputs)),
        _Tensors(*map(_address, gradients)),
        _address(resets),
        *map(_address, results),
    )
    status = getattr(cpu_library.load(), function)(ctypes.byref(arguments))
    if status == _OUT_OF_MEMORY:
        raise MemoryError(f"{function} ran out of memory on sequences of {list(k.shape)}")
    if status != _OK:
        raise RuntimeError(f"{function} refused its arguments (status {status})")


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None or tensor.numel() == 0 else tensor.data_ptr()


def _kernel_dtypes(inputs: Sequence[Any]) -> tuple[torch.dtype, ...]:
    """Return the dtype that the kernel reads each input in. Only sequences stay in bf16, and only if all are."""
    r, k, v, _, _, a, b, state, _ = inputs
    is_bf16 = all(x is None or x.dtype == torch.bfloat16 for x in (r, k, v, a, b))
    element = torch.bfloat16 if is_bf16 else state.dtype
    return element, element, element, state.dtype, state.dtype, element, element, state.dtype, state.dtype


def _dense(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if tensor is None:
        return None
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()


def _empty_results(
    k: Tensor, a: Tensor | None, state: Tensor, element: torch.dtype, record: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    interval = cpu_library.CHECKPOINT_INTERVAL
    chunks = (k.shape[1] + interval - 1) // interval
    checkpoints = state.new_empty((state.shape[0], chunks, *state.shape[1:]) if record else (0,))
    feedback = state.new_empty(k.shape if record and a is not None else (0,))
    return k.new_empty(k.shape, dtype=element), state.new_empty(state.shape), checkpoints, feedback


def _empty_gradients(inputs: list[Tensor | None], dtypes: Sequence[torch.dtype]) -> list[Tensor | None]:
    return [None if x is None else x.new_empty(x.shape, dtype=dtype) for x, dtype in zip(inputs, dtypes, strict=True)]


@forward.register_fake
def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    r, k, v, _, _, a, _, state, _, _, record = arguments
    return _empty_results(k, a, state, v.dtype if r is None else r.dtype, record)


@backward.register_fake
def _fake_backward(inputs: list[Tensor | None], *_: Any) -> list[Tensor]:
    gradients = _empty_gradients(inputs, _kernel_dtypes(inputs))
    return [gradient for gradient in gradients if gradient is not None]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, _ = inputs
    _, _, checkpoints, feedback = output
    ctx.save_for_backward(*tensors, checkpoints, feedback)
    ctx.mark_non_differentiable(checkpoints, feedback)
    ctx.set_materialize_grads(False)  # Otherwise autograd would allocate zeros as large as the checkpoints.


def _differentiate(ctx: Any, d_y: Tensor | None, d_final_state: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    *inputs, resets, checkpoints, feedback = ctx.saved_tensors
    d_y = torch.zeros_like(inputs[1]) if d_y is None else d_y
    d_final_state = torch.zeros_like(inputs[-2]) if d_final_state is None else d_final_state
    gradients = iter(backward(inputs, resets, d_y, d_final_state, checkpoints, feedback))
    return *(None if x is None else next(gradients) for x in inputs), None, None


forward.register_autograd(_differentiate, setup_context=_save_for_backward)
