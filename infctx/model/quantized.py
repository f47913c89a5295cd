"""Linear layers whose frozen matrix is held in 8 or 4 bits."""

from torch import Tensor, nn

from infctx.model.adapters import AdaptedLinear
from infctx.ops.quantized import Quantization, Quantized, quantize, quantized_linear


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
