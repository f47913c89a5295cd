"""The inputs of model FLOPs utilization (MFU): the matmul FLOPs per token, and a GPU's peak FLOPs per second."""

import math
from typing import NamedTuple

import torch

from infctx.model.adapters import AdaptedLinear
from infctx.model.building import matrices
from infctx.model.rwkv import RWKV

# Datasheet TFLOPS of dense 16-bit matmuls with fp32 accumulation, by the whole name that the driver reports.
# A part of a name would also match laptop chips, cut-down variants and MIG slices, whose peaks are lower.
_FP16_ONLY_TFLOPS = {
    "Tesla T4": 65.0,
    "Tesla V100-PCIE-16GB": 112.0,
    "Tesla V100-PCIE-32GB": 112.0,
    "Tesla V100-SXM2-16GB": 125.0,
    "Tesla V100-SXM2-32GB": 125.0,
}
_TFLOPS = {
    "NVIDIA A10": 125.0,
    "NVIDIA A10G": 70.0,
    "NVIDIA A40": 149.7,
    "NVIDIA A100 80GB PCIe": 312.0,
    "NVIDIA A100-PCIE-40GB": 312.0,
    "NVIDIA A100-SXM4-40GB": 312.0,
    "NVIDIA A100-SXM4-80GB": 312.0,
    "NVIDIA L4": 121.0,
    "NVIDIA L40": 181.0,
    "NVIDIA L40S": 362.0,
    "NVIDIA H100 80GB HBM3": 989.4,
    "NVIDIA H100 NVL": 835.5,
    "NVIDIA H100 PCIe": 756.5,
    "NVIDIA H200": 989.4,
    "NVIDIA H200 NVL": 835.5,
    "NVIDIA B200": 2250.0,
    "NVIDIA RTX A4000": 76.7,
    "NVIDIA RTX A5000": 111.1,
    "NVIDIA RTX A6000": 154.8,
    "NVIDIA RTX 6000 Ada Generation": 364.2,
    "NVIDIA GeForce RTX 3090": 71.0,
    "NVIDIA GeForce RTX 3090 Ti": 80.0,
    "NVIDIA GeForce RTX 4080": 97.5,
    "NVIDIA GeForce RTX 4090": 165.2,
    "NVIDIA GeForce RTX 5090": 209.5,
}


def peak_flops(card_name: str, dtype: torch.dtype) -> float | None:
    """Return the GPU's peak FLOPs per second for matmuls in `dtype`, or None if it is not known.

    There is none for fp32, whose peak depends on whether TF32 is allowed.
    """
    table = {torch.bfloat16: _TFLOPS, torch.float16: _TFLOPS | _FP16_ONLY_TFLOPS}.get(dtype, {})
    return 1e12 * table[card_name] if card_name in table else None


class TokenFlops(NamedTuple):
    """The matmul FLOPs of training on one token. Recomputation and the WKV recurrence do not count."""

    forward: int
    """The blocks' forward pass."""
    backward: int
    """The blocks' backward pass."""
    head: int
    """Both of the head's passes."""

    @classmethod
    def of(cls, model: RWKV) -> "TokenFlops":
        """Count 2 FLOPs for each matrix entry in the forward pass, the input's gradient and the matrix's gradient.

        The model may be empty, but must not have been sharded by DeepSpeed's stage 3, which hides the sizes.
        """
        sizes = {name: (matrix.numel(), matrix.requires_grad) for name, matrix in matrices(model).items()}
        for name, layer in model.named_modules():
            if isinstance(layer, AdaptedLinear) and layer.quantization:
                sizes[f"{name}.weight"] = math.prod(layer.shape), False
        head, trains_head = sizes.pop("head.weight")
        without_gradient = tuple(f"blocks.{layer}." for layer in range(model.first_trained_layer()))
        reached = (entry for name, entry in sizes.items() if not name.startswith(without_gradient))
        return cls(
            forward=2 * sum(size for size, _ in sizes.values()),
            backward=sum((4 if is_trained else 2) * size for size, is_trained in reached),
            head=(6 if trains_head else 4) * head,
        )

    def total(self, tokens: int, state_only: int, trained: int) -> int:
        """Of the `tokens` that the model reads, `state_only` get no gradient and only `trained` reach the head."""
        return tokens * self.forward + (tokens - state_only) * self.backward + trained * self.head


def flops_per_token(model: RWKV) -> int:
    """Return the FLOPs for a token that is trained on: 6 for each matrix entry, and less where matrices are frozen."""
    return sum(TokenFlops.of(model))
