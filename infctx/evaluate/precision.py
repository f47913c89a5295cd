"""Loading a model to compute as `infctx validate` does at the same precision."""

import logging

import torch
from torch import Tensor, nn

from infctx.errors import UserError
from infctx.model.adapters import set_initial_state
from infctx.model.building import empty_model, fill
from infctx.model.rwkv import RWKV
from infctx.ops.host_memory import reuse_memory
from infctx.ops.matmul import cpu_has_bf16
from infctx.weights.stored import Weights

log = logging.getLogger(__name__)

DTYPES = {"bf16": torch.bfloat16, "16": torch.float16, "32": torch.float32, "64": torch.float64}


def usable_precision(wanted: str | None, device: torch.device) -> str:
    """A key of DTYPES. Left to choose, it takes bf16 only on a GPU, where memory is short."""
    if not torch.amp.is_autocast_available(device.type):
        raise UserError(f"A model cannot run on the device {str(device)!r}. Use 'cpu' or 'auto'.")
    if device.type == "cpu":
        usable = {"bf16": cpu_has_bf16(), "16": False}
    elif device.type == "cuda":
        usable = {"bf16": torch.cuda.is_bf16_supported(including_emulation=False)}
    else:
        usable = {"64": device.type != "mps"}
    precision = wanted or ("bf16" if device.type == "cuda" else "32")
    if usable.get(precision, True):
        return precision
    log.warning(f"This {'CPU' if device.type == 'cpu' else 'GPU'} is not made for precision {precision}: using fp32.")
    return "32"


def load_at(
    precision: str, weights: Weights, device: torch.device, state: dict[str, Tensor] | None = None
) -> tuple[RWKV, torch.dtype | None]:
    """The model, and the dtype to run it under autocast with. No wider copy is made on the way."""
    dtype = DTYPES[precision]
    autocast = dtype if dtype.itemsize == 2 else None
    model = empty_model(weights, torch.float32 if autocast else dtype)
    if autocast:  # It would round these matrices for every product anyway.
        for module in model.modules():
            if isinstance(module, nn.Linear):
                module.to(autocast)
    try:
        fill(model, weights, device=device)
    except torch.OutOfMemoryError as error:
        remedy = "--device cpu" if autocast else "--precision bf16 or --device cpu"
        raise UserError(f"The weights do not fit in the free memory of {device}. Try {remedy}.") from error
    if state:
        set_initial_state(model, state)
    if device.type == "cpu":
        reuse_memory()
    return model.requires_grad_(False).eval(), autocast
