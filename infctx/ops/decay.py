"""The logarithm of each generation's decay, from its logit `w`."""

import math

import torch
from torch import Tensor

# exp(-exp(7)) and its slope are zero even in float64, so this cap changes no value. It keeps 0 * inf out of backward.
_SATURATED_LOGIT = 7.0
_WKV4_SATURATED_LOGIT = 30.0  # Higher, because there a large key can make up for a strong decay.

EMPTY_LOG_WEIGHT = -1e30
"""WKV4's log-weight before any token. It is finite, so that gradients stay free of NaN."""


def wkv4_log_decay(w: Tensor) -> Tensor:
    return -torch.exp(w.clamp(max=_WKV4_SATURATED_LOGIT))


def wkv6_log_decay(w: Tensor) -> Tensor:
    return -torch.exp(w.clamp(max=_SATURATED_LOGIT))


def wkv7_log_decay(w: Tensor) -> Tensor:
    return -math.exp(-0.5) * torch.sigmoid(w)
