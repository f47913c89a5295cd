"""Estimate the peak memory of a run on each device, before the model is loaded."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from infctx.config.model import ModelOptions
from infctx.model.adapters import AdaptedLinear, add_adapter
from infctx.model.building import matrices
from infctx.model.rwkv import RWKV
from infctx.ops.cross_entropy import rows_per_chunk
from infctx.ops.host_memory import free_memory, resident_memory, room_within_limits
from infctx.training.distributed.deepspeed_config import bucket_bytes, sums_in_fp32
from infctx.training.optimizer import Muon, make_optimizer, muon_fraction
from infctx.training.run import RunSetup
from infctx.training.workload import Sizes, Workload

_CUDA_OVERHEAD = 1e9
"""The context, and the workspaces of cuBLAS and NCCL. Their code is taken to need as much on the host."""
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
# Upper bounds on the bytes of a parameter, of a token's channel in a layer, and of a logit.
_MAX_PARAMETER_BYTES, _MAX_CHANNEL_BYTES, _MAX_LOGIT_BYTES = 32, 400, 8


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

    @property
    def held(self) -> float:
        """The tensors that stay on the device between passes."""
        return self.total - sum(self.device.get(part, 0) for part in ("activations", "program", "the model's file"))


class MemoryEstimator:
    """Measures a run's unit costs once, while the model is still empty, and then estimates any sizes quickly."""

    def __init__(self, workload: Workload, room: float) -> None:
        """`room` is the memory that each device may use."""
        run = workload.run
        hardware, tuning, model = run.hardware, run.start.tuning, run.start.model
        self._workload, self._run, self._room, self._on_cpu = workload, run, room, hardware.device.type == "cpu"
        dtype, device = hardware.compute_dtype, hardware.device
        if hardware.planned_memory:  # The CPU's kernels keep much the same tensors, but have no fp16.
            dtype, device = torch.bfloat16 if dtype.itemsize == 2 else dtype, torch.device("cpu")
        self._token_bytes, optimizer_bytes = _measure_costs(model, run.config.model, device, dtype, hardware.autocasts)
        self._is_fused, self._fp32_bytes = bool(model.backend_on(device, dtype).fused), max(4, dtype.itemsize)
        if run.start.optimizer_class is Muon:  # The narrow copy has almost no embedding or head, which AdamW trains.
            optimizer_bytes = self._fp32_bytes * (2 - muon_fraction(model))  # Muon keeps one moment, and AdamW two.
        self._layers = model.spec.n_layer - model.first_trained_layer()
        self._device, self._host = _model_states(run, optimizer_bytes)
        average_bytes = self._copies = 0
        if average := run.average:
            average_bytes = self._fp32_bytes * tuning.trainable
            (self._host if average.is_on_host else self._device)["averaged weights"] = average_bytes
        if hardware.may_keep_weight_copies:
            in_16_bits = run.start.frozen_dtypes(hardware.compute_dtype)
            self._copies = sum(2 * matrix.numel() for name, matrix in matrices(model).items() if name not in in_16_bits)
        saved_bytes = self._fp32_bytes + dtype.itemsize * (hardware.strategy.zero_stage > 0)
        self._checkpoint_weights = saved_bytes * sum(map(math.prod, tuning.shapes.values()))
        self._checkpoint_optimizer = optimizer_bytes * tuning.trainable + average_bytes
        self._program = resident_memory()  # Read last, since the probe has made torch load what a step needs.

    def estimate(self, sizes: Sizes) -> MemoryEstimate:
        run, on_cpu, spec = self._run, self._on_cpu, self._run.spec
        state = self._fp32_bytes * spec.n_layer * (spec.dim_att * max(2, spec.head_size) + 2 * spec.n_embd)
        boundaries = min(self._workload.boundary_states(sizes) * state, run.config.model.boundary_bytes(on_cpu))
        host = self._host | {"boundary states": boundaries, "program": self._program}
        device = self._device | {"activations": self._activations(sizes)}
        device = {part: size * _ALLOCATOR_GAPS for part, size in device.items()}
        if on_cpu:
            device, host = {part: device.get(part, 0) + host.get(part, 0) for part in device | host}, {}
        else:
            device["program"] = _CUDA_OVERHEAD
            host["program"] += _CUDA_OVERHEAD
        keeps_copies = False
        if copies := self._copies:
            # Without grad_cp, the backward pass would keep them anyway. The head's is there at the peak in any case.
            keeps_copies = not sizes.grad_cp or sum(device.values()) + copies <= _MAX_FRACTION_WITH_COPIES * self._room
            device["16-bit weights"] = copies if keeps_copies else min(copies, 2 * spec.vocab_size * spec.n_embd)
        if on_cpu:
            # The model's file is mapped into memory while it is copied.
            loading = device["weights"] + device["program"] + run.start.stored_bytes
            device["the model's file"] = max(0, loading - sum(device.values()))
        return MemoryEstimate(device, host, self._checkpoint_weights, self._checkpoint_optimizer, keeps_copies)

    def _activations(self, sizes: Sizes) -> float:
        model, dtype, fp32_bytes = self._run.start.model, self._run.hardware.compute_dtype, self._fp32_bytes
        rows, width = self._workload.fullest_segment(sizes)
        tokens, layers, on_cpu = rows * width, self._layers, self._on_cpu
        held = min(1 + _UNREUSED_BLOCKS * on_cpu, layers) if sizes.grad_cp else layers
        blocks = tokens * self._token_bytes * (_SPARE_BLOCKS + held)
        blocks += sizes.grad_cp * layers * tokens * model.spec.n_embd * fp32_bytes
        if (sharers := self._workload.sharers) > 1:  # Each layer keeps every rank's summary, of two WKV states.
            blocks += held * rows * sharers * 2 * fp32_bytes * model.spec.dim_att * max(2, model.spec.head_size)
        head = model.head.weight
        logit_bytes = dtype.itemsize + (0 if self._is_fused or dtype.itemsize == fp32_bytes else fp32_bytes)
        logits = min(tokens, rows_per_chunk(len(head), on_cpu, dtype)) * len(head) * logit_bytes
        # A segment's gradient of the head is made beside the sum so far. On a CPU, so is each chunk's, in both dtypes.
        gradient_bytes = fp32_bytes + (2 + fp32_bytes) * (on_cpu and dtype.itemsize == 2)
        return blocks + logits + head.numel() * gradient_bytes * (head.requires_grad or model.emb.weight.requires_grad)


def upper_bound(workload: Workload, sizes: Sizes) -> float:
    """Return a figure above the estimate. It needs no measuring, and so saves that time in a run with ample room."""
    run, spec, tokens = workload.run, workload.run.spec, math.prod(workload.fullest_segment(sizes))
    per_token = spec.n_embd * (spec.n_layer + 1) * _MAX_CHANNEL_BYTES + spec.vocab_size * _MAX_LOGIT_BYTES
    program = resident_memory() if run.hardware.device.type == "cpu" else _CUDA_OVERHEAD
    return program + (run.start.tuning.trainable + run.start.tuning.frozen) * _MAX_PARAMETER_BYTES + tokens * per_token


def free_on(device: torch.device, devices_on_host: int) -> float:
    """Return the memory that one device's estimate may use. Where that cannot be read, it is infinite."""
    if device.type == "cuda":
        # The estimate includes the CUDA context, which this query has just created.
        return torch.cuda.mem_get_info(device)[0] + _CUDA_OVERHEAD / 2
    free, own = free_memory(), resident_memory()
    return min(math.inf if free is None else (free + own) / devices_on_host, room_within_limits() + own)


def _model_states(run: RunSetup, optimizer_bytes: float) -> tuple[dict[str, float], dict[str, float]]:
    """Return the bytes of the weights, the gradients and the optimizer's state: on the device, and on the host."""
    hardware, model, trained = run.hardware, run.start.model, run.start.tuning.trainable
    strategy, ranks = hardware.strategy, hardware.topology.world_size
    compute_bytes, fp32_bytes = hardware.compute_dtype.itemsize, max(4, hardware.compute_dtype.itemsize)
    frozen = sum(parameter.numel() for parameter in model.parameters()) - trained
    largest = max(sum(parameter.numel() for parameter in unit.parameters()) for _, unit in model.units())
    layers = (layer for layer in model.modules() if isinstance(layer, AdaptedLinear))
    quantized = sum(_QUANTIZED_BYTES.get(str(layer.quantization), 0) * math.prod(layer.shape) for layer in layers)
    if not strategy.zero_stage:
        in_16_bits = sum(model.get_parameter(name).numel() for name in run.start.frozen_dtypes(hardware.compute_dtype))
        weights: float = fp32_bytes * (trained + frozen - in_16_bits) + 2 * in_16_bits
        parts = {"weights": weights, "gradients": fp32_bytes * trained, "optimizer": optimizer_bytes * trained}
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
    place = host if strategy.offloads_optimizer else device
    place["optimizer"] = (optimizer_bytes + 4 + 4 * strategy.offloads_optimizer) * trained / ranks
    if strategy.offloads_optimizer and strategy.zero_stage == 3:
        device["gradients"] = 0
    return device, host


def _measure_costs(
    model: RWKV, options: ModelOptions, device: torch.device, dtype: torch.dtype, autocasts: bool
) -> tuple[float, float]:
    """Return the bytes that a block keeps for each token, and the optimizer for each value, from a narrow copy."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        copy = _narrow_copy(model, options).to(device, torch.float32 if autocasts else dtype)
        with torch.autocast(device.type, dtype, enabled=autocasts):
            # The difference leaves out what does not grow with the tokens.
            growth = _kept_by_last_block(copy, 2 * _PROBE_LENGTH) - _kept_by_last_block(copy, _PROBE_LENGTH)
        per_token = growth / _PROBE_LENGTH * model.spec.n_embd / copy.spec.n_embd
        parameters = list(copy.to(torch.promote_types(dtype, torch.float32)).requires_grad_().parameters())
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        optimizer = make_optimizer(copy, False, options)
        optimizer.step()
    state = [value for entry in optimizer.state.values() for value in entry.values() if isinstance(value, Tensor)]
    return per_token, sum(tensor.nbytes for tensor in state) / sum(parameter.numel() for parameter in parameters)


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
            method = replace(layer.method, rank=scaled(layer.method.rank))
            add_adapter(copy, f"blocks.1.{name}", method, options.lora_dropout)
    trained = {name for name, parameter in model.blocks[-1].named_parameters() if parameter.requires_grad}
    for name, parameter in copy.blocks[-1].named_parameters():
        parameter.requires_grad_(name in trained)
    for tensor in copy.state_dict().values():
        tensor.fill_(0.01)
    return copy


def _kept_by_last_block(model: RWKV, length: int) -> int:
    kept: dict[int, torch.UntypedStorage] = {}

    def keep(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    sizes: list[int] = []
    with (
        model.blocks[-1].register_forward_pre_hook(lambda *_: kept.clear()),
        model.blocks[-1].register_forward_hook(lambda *_: sizes.extend(one.nbytes() for one in kept.values())),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
    ):
        model.features(torch.zeros(1, length, dtype=torch.int64, device=model.emb.weight.device))
    return sum(sizes)
