"""Build a model from weights on one device, in any precision, without a second copy in memory."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from infctx.errors import UserError
from infctx.model.adapters import set_initial_state
from infctx.model.building import empty_model, fill
from infctx.model.matrices import matrices
from infctx.model.rwkv import RWKV
from infctx.ops.devices import DTYPES, is_out_of_memory
from infctx.ops.host_memory import free_memory, trim_heap
from infctx.ops.threads import stop_spinning
from infctx.weights.lazy import Weights
from infctx.weights.write import rounded

log = logging.getLogger(__name__)


def load_at(
    precision: str | torch.dtype,
    weights: Weights,
    device: torch.device,
    state: dict[str, Tensor] | None = None,
    as_exported: bool = False,
    **settings: str | float,
) -> tuple[RWKV, torch.dtype | None]:
    """Return the model, and the autocast dtype to run it with. Tensors are converted one at a time as they are read.

    A name such as "bf16" means mixed precision, in which only the matrices are 16-bit. They are rounded to the nearest
    value, as in training, or with `as_exported` stochastically. A dtype applies to every parameter, without autocast.
    The `settings` are passed to `RWKV`.
    """
    dtype = DTYPES[precision] if isinstance(precision, str) else precision
    autocast = dtype if isinstance(precision, str) and dtype.itemsize == 2 else None
    model = empty_model(weights, torch.float32 if autocast else dtype, **settings).eval()
    if autocast:
        for matrix in matrices(model).values():
            matrix.data = matrix.data.to(autocast)
        if (stored := weights.stored["emb.weight"].dtype).itemsize == 2:
            model.emb.to(stored)
    size = sum(parameter.nbytes for parameter in model.parameters())
    # Warn first: a process that the system kills for lack of memory cannot report why.
    if device.type == "cpu" and (free := free_memory()) is not None and size > free:
        log.warning(
            f"The weights need {size / 1e9:.1f} GB of memory and {free / 1e9:.1f} GB are free, so the system may kill "
            f"this process. {_remedy(precision, device)}"
        )
    with explaining_lack_of_memory(f"The weights ({size / 1e9:.1f} GB) do not fit", precision, device):
        for name, unit in model.units():
            if as_exported and autocast:
                empty = unit.state_dict(prefix=f"{name}.")
                fill(unit, {key: rounded(weights[key], empty[key].dtype) for key in empty}, name, device)
            else:
                fill(unit, weights, name, device)
            trim_heap()  # Merging LoRA leaves freed temporaries between the weights.
        if state:
            set_initial_state(model, state)
    if device.type == "cpu":
        stop_spinning()
    return model, autocast


def explaining_lack_of_memory(
    problem: str, precision: str | torch.dtype, device: torch.device
) -> AbstractContextManager[None]:
    return out_of_memory_as(f"{problem} in the free memory of {device}. {_remedy(precision, device)}")


@contextmanager
def out_of_memory_as(message: str) -> Iterator[None]:
    """Turn a failed allocation into a UserError."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(message) from error


def _remedy(precision: str | torch.dtype, device: torch.device) -> str:
    if isinstance(precision, str) and DTYPES[precision].itemsize > 2:
        return "Try --precision bf16."
    if isinstance(precision, torch.dtype) and precision.itemsize > 2:
        return "Try dtype=torch.bfloat16."
    return "Close other programs, or use a smaller model." if device.type == "cpu" else "Try --device cpu."
