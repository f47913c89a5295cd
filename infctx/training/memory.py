"""The peak memory of a run on each device, worked out before the model is loaded."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from infctx.model.adapters import AdaptedLinear
from infctx.model.matrices import matrices
from infctx.model.rwkv import RWKV
from infctx.ops.cross_entropy import rows_per_chunk
from infctx.ops.host_memory import free_memory, resident_memory
from infctx.training.callbacks.averaging import weight_average
from infctx.training.distributed.deepspeed_config import bucket_bytes, sums_in_fp32
from infctx.training.distributed.sharded import ShardedStrategy
from infctx.training.memory_probe import measure_rates

_CUDA_OVERHEAD = 1e9
"""The context, and the workspaces of cuBLAS and NCCL."""
_QUANTIZED_BYTES = {"int8": 1.0, "nf4": 0.5625}
_SPARE_BLOCKS = 1.0
"""The backward pass's temporaries, in blocks' worth of activations."""
_UNREUSED_BLOCKS = 2
"""With grad_cp on a CPU, the heap grows by about this much more than is held at any time. Fitted to measured peaks."""
_ALLOCATOR_GAPS = 1.05
_MOST_WITH_COPIES = 0.85
"""The fraction of the free memory that a run may plan to fill when speed is all that it gains."""


@dataclass(frozen=True)
class MemoryEstimate:
    """In bytes, by what they are for."""

    device: dict[str, float]
    host: dict[str, float]
    """For each GPU. On a CPU, all is under `device`."""
    checkpoint_weights: float
    checkpoint_optimizer: float
    keeps_weight_copies: bool
    """Whether there is room to cast each matrix to 16 bits once a step, and not in every pass."""

    @property
    def total(self) -> float:
        return sum(self.device.values())


def estimate_memory(module: Any, trainer: Any, datamodule: Any) -> MemoryEstimate:
    """`module` is an RWKVModule whose model is open and still empty.

    If `datamodule` has no rows loaded, every segment is taken to be full.
    """
    model, options, dtype = module.model, module.options, trainer.compute_dtype
    on_cpu, is_zero = trainer.strategy.root_device.type == "cpu", hasattr(trainer.strategy, "stage")
    autocasts = dtype.itemsize == 2 and not is_zero
    rates = measure_rates(model, options, trainer.strategy.root_device, dtype, autocasts)
    wide = max(4, dtype.itemsize)
    tokens, boundaries = _largest_segment(trainer, options, datamodule)

    device, host = _model_states(module, trainer, rates.optimizer)
    average_bytes = 0
    if average := weight_average(trainer):
        average_bytes = wide * module.tuning.trainable
        (host if average.is_on_host else device)["averaged weights"] = average_bytes
    layers = model.spec.n_layer - model.first_trained_layer()
    held = min(1 + _UNREUSED_BLOCKS * on_cpu, layers) if options.grad_cp else layers
    activations = tokens * rates.activations * (_SPARE_BLOCKS + held)
    activations += options.grad_cp * layers * tokens * model.spec.n_embd * wide
    copies = 0
    if autocasts and not isinstance(trainer.strategy, ShardedStrategy):
        held_in_16_bits = module.frozen_dtypes(dtype)
        copies = sum(2 * matrix.numel() for name, matrix in matrices(model).items() if name not in held_in_16_bits)
    head, is_fused = model.head.weight, bool(model.backend_on(trainer.strategy.root_device, dtype).fused)
    logit_bytes = dtype.itemsize + (0 if is_fused or dtype.itemsize == wide else wide)
    logits = min(tokens, rows_per_chunk(len(head), on_cpu, dtype)) * len(head) * logit_bytes
    # Each segment's gradient of the head is made beside the sum so far. On a CPU, so is each chunk's, in both dtypes.
    gradient_bytes = wide + (2 + wide) * (on_cpu and dtype.itemsize == 2)
    logits += head.numel() * gradient_bytes * (head.requires_grad or model.emb.weight.requires_grad)
    device["activations"] = activations + logits
    state = wide * model.spec.n_layer * (model.spec.dim_att * max(2, model.spec.head_size) + 2 * model.spec.n_embd)
    host["boundary states"] = min(boundaries * state, options.boundary_bytes(on_cpu))

    device = {part: size * _ALLOCATOR_GAPS for part, size in device.items()}
    # Read last, since the probe has made torch load what a step needs.
    device["program"] = resident_memory() if on_cpu else _CUDA_OVERHEAD
    if on_cpu:
        device, host = {part: device.get(part, 0) + host.get(part, 0) for part in device | host}, {}
    keeps_copies = False
    if copies:
        room = _MOST_WITH_COPIES * (free_on(trainer.strategy.root_device, trainer.num_devices) or 0)
        # Without grad_cp, the backward pass would keep them anyway. The head's is there at the peak in any case.
        keeps_copies = not options.grad_cp or sum(device.values()) + copies <= room
        device["16-bit weights"] = copies if keeps_copies else min(copies, 2 * head.numel())
    if on_cpu:
        # The model's file is mapped into memory while it is copied.
        loading = device["weights"] + device["program"] + module.stored_bytes
        device["the model's file"] = max(0, loading - sum(device.values()))
    saved = sum(map(np.prod, module.tuning.shapes.values()))
    weights = wide * saved + (dtype.itemsize * saved if is_zero else 0)
    return MemoryEstimate(
        device, host, float(weights), rates.optimizer * module.tuning.trainable + average_bytes, keeps_copies
    )


def free_on(device: torch.device, devices_on_host: int) -> float | None:
    """The bytes that one device's `Needs` may come to, or None if that cannot be read."""
    if device.type == "cuda":
        # The estimate includes the context that asking has made.
        return torch.cuda.mem_get_info(device)[0] + _CUDA_OVERHEAD / 2
    return None if (free := free_memory()) is None else (free + resident_memory()) / devices_on_host


def _largest_segment(trainer: Any, options: Any, datamodule: Any) -> tuple[int, int]:
    """Its tokens, and the boundary states of the longest chain, in a step that has all the longest rows."""
    rows = trainer.samples_per_step // trainer.world_size
    lanes = min(trainer.microbatch_size, rows)
    if (train := getattr(getattr(datamodule, "data", None), "train", None)) is None:
        whole = 0 if options.bptt_learning else datamodule.longest_row or 0
        return lanes * max(options.ctx_len, whole), 0
    longest = np.sort(train.lengths)[-rows:] - 1
    width = options.ctx_len if options.bptt_learning else max(options.ctx_len, int(longest[-1]))
    if datamodule.options.packing_enable:  # Each document of a pack may take a lane.
        lanes = trainer.microbatch_size
    boundaries = 0 if options.bptt_truncated_learning else lanes * ((int(longest[-1]) - 1) // width)
    return min(lanes * width, int(longest.sum())), boundaries


def _model_states(module: Any, trainer: Any, optimizer_rate: float) -> tuple[dict[str, float], dict[str, float]]:
    """The weights, the gradients and the optimizer's state: on the device, and on the host."""
    model, strategy, ranks, trained = module.model, trainer.strategy, trainer.world_size, module.tuning.trainable
    narrow, wide = trainer.compute_dtype.itemsize, max(4, trainer.compute_dtype.itemsize)
    frozen = sum(parameter.numel() for parameter in model.parameters()) - trained
    largest = max(sum(parameter.numel() for parameter in unit.parameters()) for _, unit in model.units())
    quantized = _quantized_bytes(model)
    if not hasattr(strategy, "stage"):
        in_16_bits = sum(model.get_parameter(name).numel() for name in module.frozen_dtypes(trainer.compute_dtype))
        parts = {"weights": wide * (trained + frozen - in_16_bits) + 2 * in_16_bits, "gradients": wide * trained}
        parts["optimizer"] = optimizer_rate * trained
        if isinstance(strategy, ShardedStrategy):
            parts = {part: size / ranks for part, size in parts.items()} | {"gathered layers": 3 * wide * largest}
        elif ranks > 1:
            parts["gradients"] *= 2
        return parts | {"weights": parts["weights"] + quantized}, {}

    zero = strategy.config["zero_optimization"]
    sum_size = 4 if sums_in_fp32(strategy.config) else narrow
    weights = narrow * (trained + frozen) / (ranks if strategy.stage == 3 else 1)
    offloads_weights = strategy.stage == 3 and (zero.get("offload_param") or {}).get("device") == "cpu"
    device = {"weights": quantized + weights * (not offloads_weights), "gradients": sum_size * trained / ranks}
    host = {"weights": weights * offloads_weights}
    if strategy.stage == 1:
        device["gradients"] = (sum_size + narrow * (narrow != sum_size)) * trained
    if strategy.stage == 3:
        device["gathered layers"] = 3 * narrow * largest
    sizes = [parameter.numel() for parameter in model.parameters() if parameter.requires_grad]
    device["buckets"] = bucket_bytes(strategy.config, sizes, narrow, strategy.root_device.type == "cpu")
    (host if strategy.offloads else device)["optimizer"] = (
        (optimizer_rate + 4 + 4 * strategy.offloads) * trained / ranks
    )
    if strategy.offloads and strategy.stage == 3:
        device["gradients"] = 0
    return device, host


def _quantized_bytes(model: RWKV) -> float:
    layers = [layer for layer in model.modules() if isinstance(layer, AdaptedLinear)]
    return sum(_QUANTIZED_BYTES.get(str(layer.quantization), 0) * torch.Size(layer.shape).numel() for layer in layers)
