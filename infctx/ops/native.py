"""The native WKV kernels as PyTorch operators, with gradients. The caller has checked shapes and dtypes.

One pair of operators serves both generations: WKV6 passes `u`, and WKV7 passes `a` and `b`.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from infctx.ops import abi, cpu_library


def wkv6(
    r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, state: Tensor, resets: Tensor | None
) -> tuple[Tensor, Tensor]:
    return _run((r, k, v, w, u, None, None, state), resets)


def wkv7(
    r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor, resets: Tensor | None
) -> tuple[Tensor, Tensor]:
    return _run((r, k, v, w, None, a, b, state), resets)


def _run(inputs: tuple[Tensor | None, ...], resets: Tensor | None) -> tuple[Tensor, Tensor]:
    record = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    # Generation goes round the dispatcher, which costs more than one token's arithmetic.
    plain = not torch.compiler.is_compiling() and all(x is None or type(x) in (Tensor, Parameter) for x in inputs)
    run: Callable[..., tuple[Tensor, ...]] = _forward if plain and not record else forward
    y, final_state, _, _ = run(*inputs, resets, record)
    return y, final_state


def _forward(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor | None,
    a: Tensor | None,
    b: Tensor | None,
    state: Tensor,
    resets: Tensor | None,
    record: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, the final state, and the checkpoints and feedback for backward, which are empty unless `record`."""
    y, final_state, checkpoints, feedback = results = _empty_results(r, a, state, record)
    inputs = _dense((r, k, v, w, u, a, b, state), state.dtype)
    abi.call(cpu_library.load(), "wkv_forward", inputs, (), resets, results)
    return y.to(r.dtype), final_state, checkpoints, feedback


forward = torch.library.custom_op("infctx::wkv_forward", _forward, mutates_args=(), device_types="cpu")


@torch.library.custom_op("infctx::wkv_backward", mutates_args=(), device_types="cpu")
def backward(
    inputs: list[Tensor | None],
    resets: Tensor | None,
    d_y: Tensor,
    d_final_state: Tensor,
    checkpoints: Tensor,
    feedback: Tensor,
) -> list[Tensor]:
    """The gradient of each input that is not None, in the state's dtype."""
    gradients = _empty_gradients(inputs, checkpoints)
    results = _dense((d_y, d_final_state, checkpoints, feedback), checkpoints.dtype)
    dense_inputs = _dense(inputs, checkpoints.dtype)
    abi.call(cpu_library.load(), "wkv_backward", dense_inputs, gradients, resets, results)
    return [gradient for gradient in gradients if gradient is not None]


def _dense(tensors: Iterable[Tensor | None], dtype: torch.dtype) -> list[Tensor | None]:
    return [x if x is None else (x if x.dtype == dtype else x.to(dtype)).contiguous() for x in tensors]


def _empty_results(r: Tensor, a: Tensor | None, state: Tensor, record: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    batch, length, heads, head_size = r.shape
    chunks = (length + abi.CHECKPOINT_INTERVAL - 1) // abi.CHECKPOINT_INTERVAL
    checkpoints = state.new_empty((batch, chunks, heads, head_size, head_size) if record else (0,))
    feedback = state.new_empty(r.shape if record and a is not None else (0,))
    return state.new_empty(r.shape), state.new_empty(state.shape), checkpoints, feedback


def _empty_gradients(inputs: list[Tensor | None], checkpoints: Tensor) -> list[Tensor | None]:
    return [None if x is None else checkpoints.new_empty(x.shape) for x in inputs]


@forward.register_fake
def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    r, *_, a, _, state, _, record = arguments
    y, *others = _empty_results(r, a, state, record)
    return y.to(r.dtype), *others


@backward.register_fake
def _fake_backward(inputs: list[Tensor | None], *others: Any) -> list[Tensor]:
    *_, checkpoints, _ = others
    return [gradient for gradient in _empty_gradients(inputs, checkpoints) if gradient is not None]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, _, checkpoints, feedback = output
    ctx.save_for_backward(*inputs[:-1], checkpoints, feedback)
    ctx.mark_non_differentiable(checkpoints, feedback)
    ctx.set_materialize_grads(False)  # Or autograd would fill zeros the size of the checkpoints.


def _differentiate(ctx: Any, d_y: Tensor | None, d_final_state: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    *inputs, resets, checkpoints, feedback = ctx.saved_tensors
    d_y = torch.zeros_like(inputs[0]) if d_y is None else d_y
    d_final_state = torch.zeros_like(inputs[-1]) if d_final_state is None else d_final_state
    gradients = iter(backward(inputs, resets, d_y, d_final_state, checkpoints, feedback))
    return *(None if x is None else next(gradients) for x in inputs), None, None


forward.register_autograd(_differentiate, setup_context=_save_for_backward)
