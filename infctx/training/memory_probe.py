"""What a block keeps for its backward pass, and an optimizer for its next step, measured on a narrow copy."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from infctx.config.model import ModelOptions
from infctx.model.adapters import AdaptedLinear, adapt
from infctx.model.rwkv import RWKV
from infctx.training.optimizer import make_optimizer

_WIDTH = 128
_LENGTH = 64


class Rates(NamedTuple):
    activations: float
    """Bytes for each token in one block."""
    optimizer: float
    """Bytes for each trained parameter."""


def measure_rates(
    model: RWKV, options: ModelOptions, device: torch.device, dtype: torch.dtype, autocasts: bool
) -> Rates:
    """`model` may be empty. Its matmuls are in `dtype`: through autocast, or because its weights are."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        copy = _narrow_copy(model, options).to(device, torch.float32 if autocasts else dtype)
        with torch.autocast(device.type, dtype, enabled=autocasts):
            # The difference leaves out what does not grow with the tokens.
            growth = _kept_by_last_block(copy, 2 * _LENGTH) - _kept_by_last_block(copy, _LENGTH)
        per_token = growth / _LENGTH * model.spec.n_embd / copy.spec.n_embd
        return Rates(per_token, _optimizer_rate(copy.to(torch.promote_types(dtype, torch.float32)), options))


def _narrow_copy(model: RWKV, options: ModelOptions) -> RWKV:
    """Two blocks like the model's last, since the first differs in RWKV-7."""
    spec = model.spec
    width = spec.head_size * max(1, min(spec.dim_att, _WIDTH) // spec.head_size)

    def scaled(size: int) -> int:
        return max(1, round(size * width / spec.dim_att))

    ranks = {name: scaled(rank) for name, rank in ({"v": 1} | dict(spec.ranks)).items()}
    dim_ffn = -(-scaled(spec.dim_ffn) // 8) * 8  # A width that the fused kernels take.
    narrow = replace(spec, n_embd=scaled(spec.n_embd), dim_att=width, dim_ffn=dim_ffn, ranks=ranks)
    copy = RWKV(replace(narrow, n_layer=2, vocab_size=8), wkv_backend=model.wkv_backend, dropout=options.dropout)
    copy.fused_kernels, copy.excluded_kernels = model.fused_kernels, model.excluded_kernels
    for name, layer in model.blocks[-1].named_modules():
        if isinstance(layer, AdaptedLinear) and layer.lora_scale:
            adapt(copy, f"blocks.1.{name}", None).add_lora(scaled(layer.lora_A.out_features), 1, options.lora_dropout)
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


def _optimizer_rate(model: RWKV, options: ModelOptions) -> float:
    parameters = list(model.requires_grad_().parameters())
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer = make_optimizer(model, False, options)
    optimizer.step()
    state = [value for entry in optimizer.state.values() for value in entry.values() if isinstance(value, Tensor)]
    return sum(tensor.nbytes for tensor in state) / sum(parameter.numel() for parameter in parameters)
