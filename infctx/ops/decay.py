"""The logarithm of each generation's decay, from its logit `w`."""

import math

import torch
from torch import Tensor

# exp(-exp(7)) and its slope are zero even in float64, so this cap changes no value. It keeps 0 * inf out of backward.
_SATURATED_LOGIT = 7.0


def wkv6_log_decay(w: Tensor) -> Tensor:
    return -torch.exp(w.clamp(max=_SATURATED_LOGIT))


def wkv7_log_decay(w: Tensor) -> Tensor:
    return -math.exp(-0.5) * torch.sigmoid(w)
