"""The WKV recurrences, token by token in float64: the definition that every other backend is tested against."""

import torch
from torch import Tensor

from infctx.ops.decay import wkv6_log_decay, wkv7_log_decay


def wkv6(
    r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, state: Tensor, resets: Tensor | None
) -> tuple[Tensor, Tensor]:
    decay = wkv6_log_decay(w.double()).exp().expand(r.shape)
    bonus = u.double()[:, None, :]
    current = state.double()
    outputs = []
    for t, (r_t, k_t, v_t, decay_t) in enumerate(zip(*map(_columns, (r, k, v, decay)), strict=True)):
        current = _reset(current, resets, t)
        written = v_t @ k_t.mT
        outputs.append((current + written * bonus) @ r_t)
        current = current * decay_t.mT + written
    return torch.stack(outputs, dim=1).squeeze(-1).to(r.dtype), current.to(state.dtype)


def wkv7(
    r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor, resets: Tensor | None
) -> tuple[Tensor, Tensor]:
    decay = wkv7_log_decay(w.double()).exp()
    current = state.double()
    outputs = []
    for t, (r_t, k_t, v_t, a_t, b_t, decay_t) in enumerate(zip(*map(_columns, (r, k, v, a, b, decay)), strict=True)):
        current = _reset(current, resets, t)
        current = current * decay_t.mT + (current @ a_t) @ b_t.mT + v_t @ k_t.mT
        outputs.append(current @ r_t)
    return torch.stack(outputs, dim=1).squeeze(-1).to(r.dtype), current.to(state.dtype)


def _columns(sequence: Tensor) -> tuple[Tensor, ...]:
    """[B, T, H, N] as T column vectors of [B, H, N, 1]."""
    return sequence.double().unsqueeze(-1).unbind(1)


def _reset(state: Tensor, resets: Tensor | None, t: int) -> Tensor:
    return state if resets is None else state.masked_fill(resets[:, t, None, None, None], 0.0)
