"""The WKV recurrences, token by token in float64: the definition that every other backend is tested against."""

from collections.abc import Callable

import torch
from torch import Tensor

from infctx.ops.wkv_base import EMPTY_LOG_WEIGHT, wkv4_log_decay, wkv6_log_decay, wkv7_log_decay


def wkv4(k: Tensor, v: Tensor, w: Tensor, u: Tensor, state: Tensor, resets: Tensor | None) -> tuple[Tensor, Tensor]:
    log_decay, bonus = wkv4_log_decay(w.double()), u.double()
    mean, log_weight = state.double().unbind(1)
    outputs = []
    for t, (k_t, v_t) in enumerate(zip(k.double().unbind(1), v.double().unbind(1), strict=True)):
        if resets is not None:
            mean = mean.masked_fill(resets[:, t, None], 0.0)
            log_weight = log_weight.masked_fill(resets[:, t, None], EMPTY_LOG_WEIGHT)
        outputs.append(_weighted_mean(mean, log_weight, v_t, bonus + k_t))
        mean = _weighted_mean(mean, log_weight + log_decay, v_t, k_t)
        log_weight = torch.logaddexp(log_weight + log_decay, k_t)
    return torch.stack(outputs, dim=1).to(v.dtype), torch.stack([mean, log_weight], dim=1).to(state.dtype)


def _weighted_mean(first: Tensor, first_log_weight: Tensor, second: Tensor, second_log_weight: Tensor) -> Tensor:
    lead = first_log_weight - second_log_weight
    return first * torch.sigmoid(lead) + second * torch.sigmoid(-lead)


def wkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    state: Tensor,
    resets: Tensor | None,
    reset_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    decay = wkv6_log_decay(w.double()).exp().expand(r.shape)
    bonus = u.double()[:, None, :]
    current, reset = state.double(), _resetter(resets, reset_state, r)
    outputs = []
    for t, (r_t, k_t, v_t, decay_t) in enumerate(zip(*map(_columns, (r, k, v, decay)), strict=True)):
        current = reset(current, t)
        written = v_t @ k_t.mT
        outputs.append((current + written * bonus) @ r_t)
        current = current * decay_t.mT + written
    return torch.stack(outputs, dim=1).squeeze(-1).to(r.dtype), current.to(state.dtype)


def wkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor,
    resets: Tensor | None,
    reset_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    decay = wkv7_log_decay(w.double()).exp()
    current, reset = state.double(), _resetter(resets, reset_state, r)
    outputs = []
    for t, (r_t, k_t, v_t, a_t, b_t, decay_t) in enumerate(zip(*map(_columns, (r, k, v, a, b, decay)), strict=True)):
        current = reset(current, t)
        current = current * decay_t.mT + (current @ a_t) @ b_t.mT + v_t @ k_t.mT
        outputs.append(current @ r_t)
    return torch.stack(outputs, dim=1).squeeze(-1).to(r.dtype), current.to(state.dtype)


def _columns(sequence: Tensor) -> tuple[Tensor, ...]:
    """Split [B, T, H, N] into T column vectors of [B, H, N, 1]."""
    return sequence.double().unsqueeze(-1).unbind(1)


def _resetter(resets: Tensor | None, reset_state: Tensor | None, r: Tensor) -> Callable[[Tensor, int], Tensor]:
    """Return a function that resets a state before token t, in the rows that ask for it."""
    if resets is None and reset_state is None:
        return lambda state, _: state
    where = r.new_zeros(r.shape[:2], dtype=torch.bool) if resets is None else resets
    fresh = 0.0 if reset_state is None else reset_state.double()
    return lambda state, t: torch.where(where[:, t, None, None, None], fresh, state)
