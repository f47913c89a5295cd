"""What fine-tuning changes in a model: LoRA pairs, quantized matrices, a trained initial state. All work in place."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from infctx.model.layers import linear, parameter
from infctx.model.rwkv import RWKV, Block
from infctx.ops import matmul
from infctx.ops.quantized import Quantization, Quantized, quantize, quantized_linear


class AdaptedLinear(nn.Module):
    """A block's linear layer whose matrix is frozen. The names of its parameters are those of the `peft` library."""

    codes: Tensor
    scales: Tensor

    def __init__(self, plain: nn.Linear, quantization: Quantization | None) -> None:
        super().__init__()
        self.shape = (plain.out_features, plain.in_features)
        self.quantization = quantization
        self.lora_scale = 0.0
        if quantization is None:
            self.weight = plain.weight

    def add_lora(self, rank: int, scale: float, dropout: float) -> None:
        self.lora_scale, self.lora_dropout = scale, nn.Dropout(dropout)
        self.lora_A, self.lora_B = linear(self.shape[1], rank), linear(rank, self.shape[0])

    def take_matrix(self, matrix: Tensor) -> None:
        """Buffers outside the state dict: no strategy shards, exchanges or saves them."""
        assert self.quantization is not None
        *_, codes, scales = quantize(matrix.reshape(self.shape), self.quantization)
        self.register_buffer("codes", codes, persistent=False)
        self.register_buffer("scales", scales, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(matmul.compute_dtype(x))  # Once, for the frozen matrix and for LoRA.
        if self.quantization is None:
            y = matmul.linear(x, self.weight)
        else:
            y = quantized_linear(x, Quantized(self.quantization, self.shape, self.codes, self.scales))
        # Scaled where it is only as wide as the rank.
        return y + self.lora_B(self.lora_A(self.lora_dropout(x)) * self.lora_scale) if self.lora_scale else y


def block_linears(model: RWKV) -> Iterator[tuple[str, nn.Linear]]:
    for name, module in model.blocks.named_modules(prefix="blocks"):
        if isinstance(module, nn.Linear):
            yield name, module


def adapt(model: RWKV, name: str, quantization: Quantization | None) -> AdaptedLinear:
    adapted = AdaptedLinear(cast(nn.Linear, model.get_submodule(name)), quantization)
    model.set_submodule(name, adapted)
    return adapted


def add_initial_state(model: RWKV) -> None:
    spec = model.spec = replace(model.spec, has_initial_state=True)
    with torch.device(model.emb.weight.device):
        for block in cast(list[Block], model.blocks):
            block.att.time_state = parameter(spec.n_head, spec.head_size, spec.head_size)


def set_initial_state(model: RWKV, tensors: dict[str, Tensor]) -> None:
    add_initial_state(model)
    model.load_state_dict(tensors, strict=False)
