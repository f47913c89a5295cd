"""The trial pass: does a segment of a given shape fit on this device?

It runs before the model is loaded, on a stand-in whose layers share one set of zeros, beside a block of memory as large
as the weights, gradients and optimizer state will be. So it works under every strategy, needs no other rank, and
touches nothing that training uses.
"""

import copy
import gc
from functools import cache

import numpy as np
import torch
from torch import Tensor

from infctx.bptt.examples import make_example
from infctx.bptt.plan import lay_out
from infctx.bptt.sweep import Sweep
from infctx.model.matrices import matrices
from infctx.model.quantized import QuantizedLinear
from infctx.model.rwkv import RWKV
from infctx.ops.devices import is_out_of_memory
from infctx.ops.host_memory import trim_heap
from infctx.training.hardware import Hardware


def passes_trial(model: RWKV, hardware: Hardware, shape: tuple[int, int], grad_cp: bool, held_bytes: float) -> bool:
    """Run a forward and a backward pass like those of the empty `model`, with `held_bytes` taken by other things."""
    try:
        _run(model, hardware, shape, grad_cp, held_bytes)
        fits = True
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        fits = False
    release_memory(hardware.device)
    return fits


def release_memory(device: torch.device) -> None:
    """Give back what a failed or finished pass has held, and leave its peak out of the GPU's statistics."""
    gc.collect()
    trim_heap()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def _run(model: RWKV, hardware: Hardware, shape: tuple[int, int], grad_cp: bool, held_bytes: float) -> None:
    stand_in, (rows, width) = _stand_in(model, hardware), shape
    stand_in.grad_cp = grad_cp
    own = {tensor.data_ptr(): tensor.nbytes for tensor in (*stand_in.parameters(), *stand_in.buffers())}
    ballast = torch.empty(max(0, int(held_bytes) - sum(own.values())), dtype=torch.uint8, device=hardware.device)
    example = make_example(np.zeros(width + 1, np.int64), np.ones(width + 1, bool))
    assert example is not None
    with torch.autocast(hardware.device.type, hardware.compute_dtype, enabled=hardware.autocasts):
        Sweep(stand_in, dropout_seed=0).train(lay_out([example] * rows, width, rows), 1.0)
    del ballast


def _stand_in(model: RWKV, hardware: Hardware) -> RWKV:
    stand_in, narrow = copy.deepcopy(model), hardware.compute_dtype
    wide, matrix_names = torch.float32 if hardware.autocasts else narrow, matrices(model).keys()

    @cache
    def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=hardware.device)

    shapes = {name: tensor.shape for name, tensor in stand_in.state_dict().items()}
    tensors = {name: zeros(shape, narrow if name in matrix_names else wide) for name, shape in shapes.items()}
    stand_in.load_state_dict(tensors, assign=True)
    for layer in stand_in.modules():
        if isinstance(layer, QuantizedLinear):
            layer.load_matrix(zeros(tuple(layer.shape), narrow))
    for parameter in stand_in.parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(_drop_gradient)
    return stand_in


def _drop_gradient(parameter: Tensor) -> None:
    parameter.grad = None
