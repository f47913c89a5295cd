"""Estimate the peak memory of a run on each device, before the model is loaded."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from infctx.config.model import ModelOptions
from infctx.model.adapters import AdaptedLinear, add_adapter
from infctx.model.matrices import matrices
from infctx.model.rwkv import RWKV
from infctx.ops.cross_entropy import rows_per_chunk
from infctx.ops.host_memory import free_memory, resident_memory
from infctx.training.distributed.deepspeed_config import bucket_bytes, sums_in_fp32
from infctx.training.optimizer import make_optimizer
from infctx.training.run import RunSetup

_CUDA_OVERHEAD = 1e9
"""The context, and the workspaces of cuBLAS and NCCL."""
_QUANTIZED_BYTES = {"int8": 1.0, "nf4": 0.5625}
_SPARE_BLOCKS = 1.0
"""The backward pass's temporaries, in blocks' worth of activations."""
_UNREUSED_BLOCKS = 2
"""With grad_cp on a CPU, the heap grows by about this much more than is held at any time. Fitted to measured peaks."""
_ALLOCATOR_GAPS = 1.05
_MAX_FRACTION_WITH_COPIES = 0.85
"""Weight copies only add speed, so they are kept only if the run then fits in this fraction of the free memory."""
_PROBE_WIDTH = 128
_PROBE_LENGTH = 64


@dataclass(frozen=True)
class MemoryEstimate:
    """The bytes that a run needs, by what they are for."""

    device: dict[str, float]
    host: dict[str, float]
    """The host memory for each GPU. On a CPU, everything counts under `device`."""
    checkpoint_weights: float
    checkpoint_optimizer: float
    keeps_weight_copies: bool
    """Whether there is room to cast each matrix to 16 bits once a step, and not in every pass."""

    @property
    def total(self) -> float:
        return sum(self.device.values())


def estimate_memory(run: RunSetup) -> MemoryEstimate:
    """Estimate while the model is still empty. If no rows are loaded, every segment is taken to be full."""
    hardware, tuning, model, options = run.hardware, run.start.tuning, run.start.model, run.config.model
    dtype, on_cpu, is_zero = hardware.compute_dtype, hardware.device.type == "cpu", hardware.strategy.zero_stage > 0
    autocasts = dtype.itemsize == 2 and not is_zero
    costs = _measure_costs(model, options, hardware.device, dtype, autocasts)
    fp32_bytes = max(4, dtype.itemsize)
    tokens, boundaries = _largest_segment(run)

    device, host = _model_states(run, costs.optimizer)
    average_bytes = 0
    if average := run.average:
        average_bytes = fp32_bytes * tuning.trainable
        (host if average.is_on_host else device)["averaged weights"] = average_bytes
    layers = model.spec.n_layer - model.first_trained_layer()
    held = min(1 + _UNREUSED_BLOCKS * on_cpu, layers) if options.grad_cp else layers
    activations = tokens * costs.activations * (_SPARE_BLOCKS + held)
    activations += options.grad_cp * layers * tokens * model.spec.n_embd * fp32_bytes
    copies = 0
    if hardware.may_keep_weight_copies:
        held_in_16_bits = run.start.frozen_dtypes(dtype)
        copies = sum(2 * matrix.numel() for name, matrix in matrices(model).items() if name not in held_in_16_bits)
    head, is_fused = model.head.weight, bool(model.backend_on(hardware.device, dtype).fused)
    logit_bytes = dtype.itemsize + (0 if is_fused or dtype.itemsize == fp32_bytes else fp32_bytes)
    logits = min(tokens, rows_per_chunk(len(head), on_cpu, dtype)) * len(head) * logit_bytes
    # Each segment's gradient of the head is made beside the sum so far. On a CPU, so is each chunk's, in both dtypes.
    gradient_bytes = fp32_bytes + (2 + fp32_bytes) * (on_cpu and dtype.itemsize == 2)
    logits += head.numel() * gradient_bytes * (head.requires_grad or model.emb.weight.requires_grad)
    device["activations"] = activations + logits
    state = (
        fp32_bytes * model.spec.n_layer * (model.spec.dim_att * max(2, model.spec.head_size) + 2 * model.spec.n_embd)
    )
    host["boundary states"] = min(boundaries * state, options.boundary_bytes(on_cpu))

    device = {part: size * _ALLOCATOR_GAPS for part, size in device.items()}
    # Read last, since the probe has made torch load what a step needs.
    device["program"] = resident_memory() if on_cpu else _CUDA_OVERHEAD
    if on_cpu:
        device, host = {part: device.get(part, 0) + host.get(part, 0) for part in device | host}, {}
    keeps_copies = False
    if copies:
        room = _MAX_FRACTION_WITH_COPIES * (free_on(hardware.device, len(hardware.local_devices)) or 0)
        # Without grad_cp, the backward pass would keep them anyway. The head's is there at the peak in any case.
        keeps_copies = not options.grad_cp or sum(device.values()) + copies <= room
        device["16-bit weights"] = copies if keeps_copies else min(copies, 2 * head.numel())
    if on_cpu:
        # The model's file is mapped into memory while it is copied.
        loading = device["weights"] + device["program"] + run.start.stored_bytes
        device["the model's file"] = max(0, loading - sum(device.values()))
    saved = sum(map(np.prod, tuning.shapes.values()))
    weights = fp32_bytes * saved + (dtype.itemsize * saved if is_zero else 0)
    return MemoryEstimate(
        device, host, float(weights), costs.optimizer * tuning.trainable + average_bytes, keeps_copies
    )


def free_on(device: torch.device, devices_on_host: int) -> float | None:
    """Return the memory that one device's estimate may use, or None if that cannot be read."""
    if device.type == "cuda":
        # The estimate includes the CUDA context, which this query has just created.
        return torch.cuda.mem_get_info(device)[0] + _CUDA_OVERHEAD / 2
    return None if (free := free_memory()) is None else (free + resident_memory()) / devices_on_host


def _largest_segment(run: RunSetup) -> tuple[int, int]:
    """Return the largest segment's tokens and the number of boundary states, in a step with the longest rows."""
    options, rows = run.config.model, -(-run.batch.samples_per_step // run.hardware.topology.data_size)
    batch_rows = min(run.batch.microbatch_size, rows)
    if (train := run.train_split) is None:
        whole = 0 if options.bptt_learning else run.longest_row or 0
        return batch_rows * max(options.ctx_len, whole), 0
    longest = np.sort(train.lengths)[-rows:] - 1
    width = options.ctx_len if options.bptt_learning else max(options.ctx_len, int(longest[-1]))
    if run.data_options.packing_enable:  # Each document of a pack may take a batch row.
        batch_rows = run.batch.microbatch_size
    boundaries = 0 if options.bptt_truncated_learning else batch_rows * ((int(longest[-1]) - 1) // width)
    return min(batch_rows * width, int(longest.sum())), boundaries


def _model_states(run: RunSetup, optimizer_bytes: float) -> tuple[dict[str, float], dict[str, float]]:
    """Return the bytes of the weights, the gradients and the optimizer's state: on the device, and on the host."""
    hardware, model, trained = run.hardware, run.start.model, run.start.tuning.trainable
    strategy, ranks = hardware.strategy, hardware.topology.world_size
    compute_bytes, fp32_bytes = hardware.compute_dtype.itemsize, max(4, hardware.compute_dtype.itemsize)
    frozen = sum(parameter.numel() for parameter in model.parameters()) - trained
    largest = max(sum(parameter.numel() for parameter in unit.parameters()) for _, unit in model.units())
    quantized = _quantized_bytes(model)
    if not strategy.zero_stage:
        in_16_bits = sum(model.get_parameter(name).numel() for name in run.start.frozen_dtypes(hardware.compute_dtype))
        parts: dict[str, float] = {
            "weights": fp32_bytes * (trained + frozen - in_16_bits) + 2 * in_16_bits,
            "gradients": fp32_bytes * trained,
        }
        parts["optimizer"] = optimizer_bytes * trained
        if strategy.is_sharded:
            parts = {part: size / ranks for part, size in parts.items()} | {"gathered layers": 3 * fp32_bytes * largest}
        elif ranks > 1:
            parts["gradients"] *= 2
        return parts | {"weights": parts["weights"] + quantized}, {}

    zero = strategy.deepspeed_config["zero_optimization"]
    sum_size = 4 if sums_in_fp32(strategy.deepspeed_config) else compute_bytes
    weights = compute_bytes * (trained + frozen) / (ranks if strategy.zero_stage == 3 else 1)
    offloads_weights = strategy.zero_stage == 3 and (zero.get("offload_param") or {}).get("device") == "cpu"
    device = {"weights": quantized + weights * (not offloads_weights), "gradients": sum_size * trained / ranks}
    host = {"weights": weights * offloads_weights}
    if strategy.zero_stage == 1:
        device["gradients"] = (sum_size + compute_bytes * (compute_bytes != sum_size)) * trained
    if strategy.zero_stage == 3:
        device["gathered layers"] = 3 * compute_bytes * largest
    sizes = [parameter.numel() for parameter in model.parameters() if parameter.requires_grad]
    device["buckets"] = bucket_bytes(strategy.deepspeed_config, sizes, compute_bytes, hardware.device.type == "cpu")
    (host if strategy.offloads_optimizer else device)["optimizer"] = (
        (optimizer_bytes + 4 + 4 * strategy.offloads_optimizer) * trained / ranks
    )
    if strategy.offloads_optimizer and strategy.zero_stage == 3:
        device["gradients"] = 0
    return device, host


def _quantized_bytes(model: RWKV) -> float:
    layers = [layer for layer in model.modules() if isinstance(layer, AdaptedLinear)]
    return sum(_QUANTIZED_BYTES.get(str(layer.quantization), 0) * torch.Size(layer.shape).numel() for layer in layers)


class UnitCosts(NamedTuple):
    """What a block keeps for its backward pass, and an optimizer for its next step."""

    activations: float
    """Bytes for each token in one block."""
    optimizer: float
    """Bytes for each trained parameter."""


def _measure_costs(
    model: RWKV, options: ModelOptions, device: torch.device, dtype: torch.dtype, autocasts: bool
) -> UnitCosts:
    """Measure on a narrow copy of `model`, which may be empty. `dtype` is that of the matmuls."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        copy = _narrow_copy(model, options).to(device, torch.float32 if autocasts else dtype)
        with torch.autocast(device.type, dtype, enabled=autocasts):
            # The difference leaves out what does not grow with the tokens.
            growth = _kept_by_last_block(copy, 2 * _PROBE_LENGTH) - _kept_by_last_block(copy, _PROBE_LENGTH)
        per_token = growth / _PROBE_LENGTH * model.spec.n_embd / copy.spec.n_embd
        return UnitCosts(per_token, _optimizer_bytes(copy.to(torch.promote_types(dtype, torch.float32)), options))


def _narrow_copy(model: RWKV, options: ModelOptions) -> RWKV:
    """Return two narrow blocks like the model's last, since the first differs in RWKV-7."""
    spec = model.spec
    width = spec.head_size * max(1, min(spec.dim_att, _PROBE_WIDTH) // spec.head_size)

    def scaled(size: int) -> int:
        return max(1, round(size * width / spec.dim_att))

    ranks = {name: scaled(rank) for name, rank in ({"v": 1} | dict(spec.ranks)).items()}
    dim_ffn = -(-scaled(spec.dim_ffn) // 8) * 8  # A width that the fused kernels take.
    narrow = replace(spec, n_embd=scaled(spec.n_embd), dim_att=width, dim_ffn=dim_ffn, ranks=ranks)
    copy = RWKV(replace(narrow, n_layer=2, vocab_size=8), wkv_backend=model.wkv_backend, dropout=options.dropout)
    copy.fused_kernels, copy.excluded_kernels = model.fused_kernels, model.excluded_kernels
    for name, layer in model.blocks[-1].named_modules():
        if isinstance(layer, AdaptedLinear) and layer.method:
            add_adapter(
                copy, f"blocks.1.{name}", replace(layer.method, rank=scaled(layer.method.rank)), options.lora_dropout
            )
    trained = {name for name, parameter in model.blocks[-1].named_parameters() if parameter.requires_grad}
    for name, parameter in copy.blocks[-1].named_parameters():
        parameter.requires_grad_(name in trained)
    for tensor in copy.state_dict().values():
        tensor.fill_(0.01)
    return copy


def _kept_by_last_block(model: RWKV, length: int) -> int:
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    hooks = [
        model.blocks[-1].register_forward_pre_hook(lambda *_: kept.clear()),
        model.blocks[-1].register_forward_hook(lambda *_: totals.append(dict(kept))),
    ]
    totals: list[dict[int, Tensor]] = []
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model.features(torch.zeros(1, length, dtype=torch.int64, device=model.emb.weight.device))
    for hook in hooks:
        hook.remove()
    return sum(tensor.untyped_storage().nbytes() for tensor in totals[0].values())


def _optimizer_bytes(model: RWKV, options: ModelOptions) -> float:
    parameters = list(model.requires_grad_().parameters())
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer = make_optimizer(model, False, options)
    optimizer.step()
    state = [value for entry in optimizer.state.values() for value in entry.values() if isinstance(value, Tensor)]
    return sum(tensor.nbytes for tensor in state) / sum(parameter.numel() for parameter in parameters)
