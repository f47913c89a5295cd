"""`torch.compile` for the blocks: once for all lengths, with the WKV kernels left as they are."""

import logging
import os

import torch

from infctx.model.rwkv import RWKV

log = logging.getLogger(__name__)

# With and without gradients, resets and a first value, and for axes of length 1, which torch treats apart.
_VARIANTS = 64


def wants_compiling(option: bool | None) -> bool:
    return os.environ.get("RWKV_TORCH_COMPILE", "0").lower() in ("1", "true") if option is None else option


def compile_blocks(model: RWKV) -> None:
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, _VARIANTS)
    config.optimize_ddp = False  # It splits graphs to overlap a reduction that only a step's last pass has.
    # Or a first length that happens to equal the width would be taken for it.
    torch.fx.experimental._config.use_duck_shape = False
    for block in model.blocks:
        # torch's own random numbers, so that both computations of a segment draw the same dropout.
        block.compile(dynamic=True, options={"fallback_random": True})
