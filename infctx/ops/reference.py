"""The WKV recurrences, token by token in float64: the definition that every other backend is tested against."""

import torch
from torch import Tensor

from infctx.ops.wkv_base import EMPTY_LOG_WEIGHT, WkvInputs, log_decay


def wkv(x: WkvInputs) -> tuple[Tensor, Tensor]:
    resets = x.k.new_zeros(x.k.shape[:2], dtype=torch.bool) if x.resets is None else x.resets
    outputs, state = (_wkv4 if x.operator == "wkv4" else _matrix_wkv)(x, resets)
    return torch.stack(outputs, dim=1).to(x.output_dtype), state.to(x.state.dtype)


def _wkv4(x: WkvInputs, resets: Tensor) -> tuple[list[Tensor], Tensor]:
    keys, values, w, bonus = (tensor.double() for tensor in x.pick("kvwu"))
    decay, (mean, log_weight) = log_decay("wkv4", w), x.state.double().unbind(1)
    outputs = []
    for k, v, reset in zip(keys.unbind(1), values.unbind(1), resets[..., None].unbind(1), strict=True):
        mean, log_weight = mean.masked_fill(reset, 0.0), log_weight.masked_fill(reset, EMPTY_LOG_WEIGHT)
        outputs.append(_weighted_mean(mean, log_weight, v, bonus + k))
        mean = _weighted_mean(mean, log_weight + decay, v, k)
        log_weight = torch.logaddexp(log_weight + decay, k)
    return outputs, torch.stack([mean, log_weight], dim=1)


def _weighted_mean(first: Tensor, first_log_weight: Tensor, second: Tensor, second_log_weight: Tensor) -> Tensor:
    lead = first_log_weight - second_log_weight
    return first * torch.sigmoid(lead) + second * torch.sigmoid(-lead)


def _matrix_wkv(x: WkvInputs, resets: Tensor) -> tuple[list[Tensor], Tensor]:
    decays = log_decay(x.operator, x.w.double()).exp().expand(x.k.shape)
    sequences = (decays, *x.pick("rkv" if x.operator == "wkv6" else "rkvab"))
    columns = [sequence.double().unsqueeze(-1).unbind(1) for sequence in sequences]  # T vectors of [B, H, N, 1]
    bonus = None if x.u is None else x.u.double()[:, None, :]
    state, fresh = x.state.double(), 0.0 if x.reset_state is None else x.reset_state.double()
    outputs = []
    for t, (decay, r, k, v, *a_and_b) in enumerate(zip(*columns, strict=True)):
        if x.resets is not None or x.reset_state is not None:
            state = torch.where(resets[:, t, None, None, None], fresh, state)
        written = v @ k.mT
        if bonus is not None:  # WKV6
            y = (state + written * bonus) @ r
            state = state * decay.mT + written
        else:  # WKV7
            a, b = a_and_b
            state = state * decay.mT + (state @ a) @ b.mT + written
            y = state @ r
        outputs.append(y.squeeze(-1))
    return outputs, state
