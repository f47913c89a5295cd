"""What fine-tuning adds to a model, in place: adapters, quantized linear layers and a trainable initial state."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeVar, cast

import torch
from torch import Tensor, nn

from infctx.errors import UserError
from infctx.model.layers import parameter
from infctx.model.rwkv import RWKV, Block
from infctx.model.spec import ModelSpec
from infctx.ops import matmul
from infctx.ops.quantized import Quantization, Quantized, quantize, quantized_linear

T = TypeVar("T")

_STATE = ".att.time_state"


@dataclass(frozen=True)
class AdapterMethod(ABC):
    """A way to train a small change to a frozen matrix, such as LoRA, with its settings. It holds no tensors.

    A layer's tensors go by their names within the layer, such as "lora_A.weight". A shape is (outputs, inputs).
    To add a method, subclass this and list the subclass in `METHODS`, in `infctx/weights/adapters.py`.
    """

    NAME: ClassVar[str]
    PEFT_TYPE: ClassVar[str]
    """The `peft_type` in its adapter_config.json."""
    RANK_OPTION: ClassVar[str]
    """The key under `model:` that turns it on."""
    TENSOR_NAMES: ClassVar[tuple[str, ...]]
    """Every tensor that it may add to a layer, named as in the `peft` library."""

    rank: int

    def __str__(self) -> str:
        return f"{self.NAME} of rank {self.rank}"

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Read the settings from the keys under `model:`, or from what `options` returned."""
        return cls(options[cls.RANK_OPTION])

    def options(self) -> dict[str, object]:
        """Return the keys under `model:` that checkpoints record, and that a resumed run must repeat."""
        return {self.RANK_OPTION: self.rank}

    @classmethod
    @abstractmethod
    def from_peft_config(cls, config: Mapping[str, Any], what: str) -> Self:
        """Read an adapter_config.json. `what` names the adapter in errors. A damaged one may raise ValueError."""

    @abstractmethod
    def peft_config(self) -> dict[str, float]:
        """Return the method's own entries for an adapter_config.json."""

    @abstractmethod
    def attach(self, layer: "AdaptedLinear") -> None:
        """Add the method's parameters to the layer. Their values are loaded later."""

    @abstractmethod
    def initialize(self, shape: Sequence[int], generator: torch.Generator) -> dict[str, Tensor]:
        """Return the starting values of a layer's tensors, which must leave its output unchanged."""

    @abstractmethod
    def delta(self, layer: "AdaptedLinear", x: Tensor) -> Tensor:
        """Compute what the adapter adds to the layer's output."""

    @abstractmethod
    def shapes(self, layer: str, shape: Sequence[int], names: Collection[str]) -> dict[str, tuple[int, ...]]:
        """Return the tensors that a file must hold for this layer, for which it has `names`."""

    @abstractmethod
    def merged_weight(self, layer: str, weight: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        """Return a new matrix that computes what `weight` and the adapter compute together."""

    def relative_to(self, layer: str, weight: Tensor, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Convert a file's tensors to suit the original `weight`, if `peft` changed that before training."""
        return tensors

    def why_not_trainable(self) -> str | None:
        """Complete "The adapter ..." if this variant, read from a file, can only be merged."""
        return None

    def for_training(self) -> Self:
        """Return equivalent settings that `options` and `peft_config` describe in full."""
        return self

    @classmethod
    def split(cls, tensors: Mapping[str, T]) -> tuple[dict[str, dict[str, T]], dict[str, T]]:
        """Separate the method's own tensors, grouped by layer, from all others."""
        layers: dict[str, dict[str, T]] = {}
        others = {}
        for name, tensor in tensors.items():
            if own := next((own for own in cls.TENSOR_NAMES if name.endswith(f".{own}")), None):
                layers.setdefault(name.removesuffix(f".{own}"), {})[own] = tensor
            else:
                others[name] = tensor
        return layers, others


class AdaptedLinear(nn.Module):
    """A linear layer whose matrix is frozen, and which may have an adapter."""

    quantization: Quantization | None = None

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.shape = (plain.out_features, plain.in_features)
        self.weight = plain.weight
        self.method: AdapterMethod | None = None
        self.dropout = nn.Dropout(0.0)

    def frozen_output(self, x: Tensor) -> Tensor:
        return matmul.linear(x, self.weight)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(matmul.compute_dtype(x))  # Cast once, for both the frozen matrix and the adapter.
        y = self.frozen_output(x)
        return y if self.method is None else y + self.method.delta(self, self.dropout(x))


class QuantizedLinear(AdaptedLinear):
    """Holds its matrix in buffers outside the state dict, so that no strategy shards, exchanges or saves it."""

    quantization: Quantization
    codes: Tensor
    scales: Tensor

    def __init__(self, plain: nn.Linear, quantization: Quantization) -> None:
        super().__init__(plain)
        del self.weight
        self.quantization = quantization

    def load_matrix(self, matrix: Tensor) -> None:
        *_, codes, scales = quantize(matrix.reshape(self.shape), self.quantization)
        self.register_buffer("codes", codes, persistent=False)
        self.register_buffer("scales", scales, persistent=False)

    def frozen_output(self, x: Tensor) -> Tensor:
        return quantized_linear(x, Quantized(self.quantization, self.shape, self.codes, self.scales))


def unsupported_adapter(what: str, kind: str, config: Mapping[str, object], key: str) -> UserError:
    """Build the error for an adapter whose `key` in its adapter_config.json shows it to be of an unsupported `kind`."""
    return UserError(
        f"{what} is {kind} ({key}: {str(config[key])[:80]}), which infctx cannot merge or train. "
        "Merge it with peft's merge_and_unload(), and use the model that this gives."
    )


def block_linears(model: RWKV) -> Iterator[tuple[str, nn.Linear]]:
    """Yield the blocks' linear layers that are neither adapted nor quantized, with their names."""
    for name, module in model.blocks.named_modules(prefix="blocks"):
        if isinstance(module, nn.Linear):
            yield name, module


def add_adapter(model: RWKV, name: str, method: AdapterMethod, dropout: float = 0.0) -> None:
    """Add an adapter to the named linear layer, which may be quantized. `dropout` applies to the adapter's input."""
    layer = model.get_submodule(name)
    if not isinstance(layer, AdaptedLinear):
        layer = AdaptedLinear(cast(nn.Linear, layer))
        model.set_submodule(name, layer)
    layer.method, layer.dropout.p = method, dropout
    method.attach(layer)


def initial_adapter_weights(model: RWKV, generator: torch.Generator) -> dict[str, Tensor]:
    """Return the starting values of all the model's adapters, by their names in its state dict."""
    return {
        f"{prefix}.{name}": tensor
        for prefix, layer in model.named_modules()
        if isinstance(layer, AdaptedLinear) and layer.method
        for name, tensor in layer.method.initialize(layer.shape, generator).items()
    }


def is_state_tensor(name: str) -> bool:
    """Tell whether this entry of a state dict is a layer's trained initial state."""
    return name.endswith(_STATE)


def state_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Return the names and shapes of the tensors in a trained initial state."""
    return {f"blocks.{layer}{_STATE}": (spec.n_head, spec.head_size, spec.head_size) for layer in range(spec.n_layer)}


def add_initial_state(model: RWKV) -> None:
    """Give each layer a trainable initial state, whose values are loaded later."""
    spec = model.spec = replace(model.spec, has_initial_state=True)
    with torch.device(model.emb.weight.device):
        for block in cast(list[Block], model.blocks):
            block.att.time_state = parameter(spec.n_head, spec.head_size, spec.head_size)


def set_initial_state(model: RWKV, tensors: dict[str, Tensor]) -> None:
    """Make every sample start from this trained state."""
    add_initial_state(model)
    model.load_state_dict(tensors, strict=False)
