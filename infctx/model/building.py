"""Build a model from weights: first on the meta device, then part by part, so that a sharded run never holds it all."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from infctx.errors import UserError
from infctx.model.adapters import QuantizedLinear
from infctx.model.rwkv import RWKV
from infctx.model.spec import read_spec

# Linear layers, the low-rank projections of RWKV-6 and 7, such as time_decay_w1 and g2, and MiSS.
_MATRIX_NAME = re.compile(r".*(\.weight|\.miss_block|[._][wavg][12])")


def empty_model(weights: Mapping[str, Tensor], dtype: torch.dtype = torch.float32, **settings: Any) -> RWKV:
    """Build an `RWKV` with these `settings` on the meta device, and check the names and shapes of `weights`."""
    with torch.device("meta"):
        model = RWKV(read_spec(weights), **settings).to(dtype)
    expected = model.state_dict()
    for keys, fault in (
        (weights.keys() - expected.keys(), "have no place in"),
        (expected.keys() - weights.keys(), "are missing for"),
    ):
        if keys:
            listed = ", ".join(sorted(keys)[:4]) + (f" and {len(keys) - 4} more" if len(keys) > 4 else "")
            raise UserError(f"These tensors {fault} an RWKV-{model.spec.arch[1:]} model: {listed}.")
    for key, empty in expected.items():
        _check(key, weights[key], empty)
    return model


def fill(
    module: nn.Module, weights: Mapping[str, Tensor], prefix: str = "", device: torch.device | str = "cpu"
) -> None:
    """Materialize a model, or its submodule named `prefix`, with copies of `weights` in its own dtypes."""
    copies = {
        key: weights[f"{prefix}.{key}" if prefix else key]
        .detach()
        .reshape(empty.shape)
        .to(device, empty.dtype, copy=True, memory_format=torch.contiguous_format)
        for key, empty in module.state_dict().items()
    }
    module.load_state_dict(copies, assign=True)
    fill_quantized(module, weights, prefix, device)


def fill_quantized(module: nn.Module, weights: Mapping[str, Tensor], prefix: str, device: torch.device | str) -> None:
    """Quantize and load the matrices of the quantized layers, which are not in the state dict."""
    for name, layer in module.named_modules(prefix=prefix):
        if isinstance(layer, QuantizedLinear):
            layer.load_matrix(weights[f"{name}.weight"].detach().to(device))


def _check(key: str, tensor: Tensor, empty: Tensor) -> None:
    # Converters drop or add axes of length 1, which changes nothing.
    if [size for size in tensor.shape if size != 1] != [size for size in empty.shape if size != 1]:
        raise UserError(
            f"The tensor {key!r} has the shape {tuple(tensor.shape)}, but the others imply {tuple(empty.shape)}."
        )
    if not tensor.is_floating_point():
        raise UserError(f"The tensor {key!r} holds {tensor.dtype} values. Use the model before it was quantized.")
    # The extremes show a NaN or an infinity without a copy of the tensor.
    extremes = (tensor if tensor.element_size() > 1 else tensor.float()).detach().aminmax()
    if not torch.stack(extremes).to(empty.dtype).isfinite().all():
        raise UserError(f"The tensor {key!r} holds NaN or infinite values. The run that made it had diverged.")


def matrices(model: RWKV) -> dict[str, nn.Parameter]:
    """Return the matrices by name. A 16-bit matmul gives the same result whether they are held in fp32 or in 16 bits.

    The embedding is not one of them, and neither are per-head tables such as RWKV-5's decay.
    """
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if _MATRIX_NAME.fullmatch(name) and parameter.dim() > 1 and parameter is not model.emb.weight
    }
