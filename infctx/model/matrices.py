"""Which of a model's parameters are matrices: those that enter nothing but matmuls."""

import re

from torch import nn

from infctx.model.rwkv import RWKV

# Linear layers, the low-rank projections of RWKV-6 and 7, such as time_decay_w1 and g2, and MiSS.
_MATRIX_NAME = re.compile(r".*(\.weight|\.miss_block|[._][wavg][12])")


def matrices(model: RWKV) -> dict[str, nn.Parameter]:
    """Return the matrices by name. A 16-bit matmul gives the same result whether they are held in fp32 or in 16 bits.

    The embedding is not one of them, and neither are per-head tables such as RWKV-5's decay.
    """
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if _MATRIX_NAME.fullmatch(name) and parameter.dim() > 1 and parameter is not model.emb.weight
    }
