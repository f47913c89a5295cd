"""The small parts that the generations share."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from infctx.model.spec import ModelSpec
from infctx.ops import matmul
from infctx.ops.backends import Backend
from infctx.ops.fused.formula import Kind
from infctx.ops.fused.gating import GatedHeadNorm, SquaredRelu
from infctx.ops.fused.shift import NormAndShift, layer_norm
from infctx.ops.wkv_kernels import Operator


class Context(NamedTuple):
    """What every layer of one forward pass needs besides its input."""

    resets: Tensor | None
    """[B, T]: true where a sample starts."""
    backend: Backend
    stops_at_state: bool = False
    """Whether this block's output is of no use, so that it may leave out its channel mix."""


class Residual(NamedTuple):
    """The residual stream, `x + delta`. The addition is left to the next norm, whose kernel reads both anyway."""

    x: Tensor
    """fp32 at the least."""
    delta: Tensor | None = None
    """The last mix's output, in the compute dtype."""

    def total(self) -> Tensor:
        return self.x if self.delta is None else self.x + self.delta


class LayerNorm(nn.LayerNorm):
    """A `form` of (x, weight, bias) takes the plain norm's place. It runs inside this module's call, which is where
    sharded strategies make the weights whole."""

    def forward(self, x: Tensor, form: Callable[[Tensor, Tensor, Tensor], Any] = layer_norm) -> Any:
        return form(x, self.weight, self.bias)


class Mix(nn.Module):
    """One of a block's two halves. Its parameters are empty until they are loaded or initialized."""

    LR_MULTIPLIERS: ClassVar[dict[str, float]] = {}
    """The parameters that learn faster than the rest, by name."""

    shift: NormAndShift

    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__()
        self.spec = spec
        # The initial weights are graded from the first layer to the last by these two.
        self.depth = layer / max(1, spec.n_layer - 1)
        self.shallowness = 1 - layer / spec.n_layer

    def initialize(self) -> None:
        """Give the parameters RWKV-LM's initial values."""
        raise NotImplementedError

    def shift_mixes(self) -> Sequence[Tensor]:
        """The parameters of `shift`, after the norm's."""
        raise NotImplementedError

    def norm_and_shift(self, norm: LayerNorm, residual: Residual, last: Tensor, context: Context) -> Sequence[Tensor]:
        """The residual stream added up, the next `last`, and the token-shifted inputs of this mix."""

        def form(x: Tensor, weight: Tensor, bias: Tensor) -> Sequence[Tensor]:
            parameters = (weight, bias, *self.shift_mixes())
            return context.backend.run(self.shift, (x, residual.delta, last), parameters, context.resets)

        return norm(residual.x, form)

    def channel_ramp(self, exponent: float) -> Tensor:
        """A curve over the channels from 0 to just under 1."""
        return (torch.arange(self.spec.n_embd, dtype=torch.float64) / self.spec.n_embd) ** exponent


class TimeMixBase(Mix):
    """The half that remembers."""

    OPERATOR: ClassVar[Operator]

    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__(spec, layer)
        self.receptance, self.key, self.value = (linear(spec.n_embd, spec.dim_att) for _ in range(3))
        self.output = linear(spec.dim_att, spec.n_embd)
        self.time_state = parameter(spec.n_head, spec.head_size, spec.head_size) if spec.has_initial_state else None

    def forward(
        self,
        norm: LayerNorm,
        residual: Residual,
        last: Tensor,
        state: Tensor,
        first_value: Tensor | None,
        context: Context,
    ) -> tuple[Residual, Tensor, Tensor, Tensor | None]:
        x, last, *shifted = self.norm_and_shift(norm, residual, last, context)
        y, state, first_value = self.mix(shifted, state, first_value, context)
        return Residual(x, self.output(y)), last, state, first_value

    def mix(
        self, shifted: Sequence[Tensor], state: Tensor, first_value: Tensor | None, context: Context
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The output projection's input, the final state, and layer 0's value, which only RWKV-7 uses."""
        raise NotImplementedError

    @torch.compiler.disable
    def recur(
        self, operator: Callable[..., tuple[Tensor, Tensor]], inputs: Sequence[Tensor], state: Tensor, context: Context
    ) -> tuple[Tensor, Tensor]:
        trained = {} if self.time_state is None else {"reset_state": self.time_state.to(state.dtype)}
        return operator(*inputs, state, context.resets, backend=context.backend, **trained)

    def empty_state(self, zeros: Callable[..., Tensor]) -> Tensor:
        """`zeros` makes a tensor of the given shape for each sample of the batch."""
        return zeros(self.spec.n_head, self.spec.head_size, self.spec.head_size)

    def decay_curve(self, count: int, low: float, high: float) -> Tensor:
        """Decay logits from the slowest to the fastest. Deeper layers have more slow ones."""
        return low + (high - low) * torch.linspace(0, 1, count, dtype=torch.float64) ** (0.7 + 1.3 * self.depth)

    def zigzag(self) -> Tensor:
        """0, 1, -1, 0, 1, -1, ... over the channels."""
        return (torch.arange(1, self.spec.dim_att + 1) % 3 - 1).double()


class ChannelMixBase(Mix):
    """The half that works token by token."""

    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__(spec, layer)
        self.activation = SquaredRelu(spec.dim_ffn)

    def forward(self, norm: LayerNorm, residual: Residual, last: Tensor, context: Context) -> tuple[Residual, Tensor]:
        x, last, *shifted = self.norm_and_shift(norm, residual, last, context)
        return Residual(x, self.mix(shifted, context.backend)), last

    def mix(self, shifted: Sequence[Tensor], backend: Backend) -> Tensor:
        raise NotImplementedError


class HeadNorm(nn.Module):
    """Group normalization with one group per head, and the gate after it."""

    def __init__(self, spec: ModelSpec, gate: Literal["none", "silu", "bonus"]) -> None:
        super().__init__()
        self.formula = GatedHeadNorm(spec.dim_att, spec.head_size, gate)
        self.weight = nn.Parameter(torch.ones(spec.dim_att))
        self.bias = nn.Parameter(torch.zeros(spec.dim_att))

    def forward(self, backend: Backend, y: Tensor, *gating: Tensor) -> Tensor:
        """From [B, T, heads, N] to [B, T, heads x N]."""
        return backend.run(self.formula, (y.flatten(-2), *gating), (self.weight, self.bias))[0]


class Embedding(nn.Embedding):
    def forward(self, tokens: Tensor) -> Tensor:
        return matmul.embed(tokens, self.weight)


class Head(nn.Linear):
    """The output layer.

    A `readout` of (hidden, weight) takes the place of the matmul. It runs inside this module's call, which is where
    sharded strategies make the weight whole.
    """

    def forward(self, hidden: Tensor, readout: Callable[[Tensor, Tensor], Any] = matmul.linear) -> Any:
        return readout(hidden, self.weight)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return matmul.linear(x, self.weight)


def wkv6_receptance(r: Tensor) -> Tensor:
    """WKV6's output has the dtype of `r`, and would outgrow fp16 on a long sample."""
    return r.to(Kind.UNBOUNDED.dtype(r.dtype))


def linear(inputs: int, outputs: int) -> nn.Linear:
    return Linear(inputs, outputs, bias=False)


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def per_channel(width: int) -> nn.Parameter:
    return parameter(1, 1, width)


def init_matrices(mix: Mix, **gains: float) -> None:
    """Make the named linear layers orthogonal with these gains. Before 5.2, RWKV-LM also scaled tall ones up."""
    for name, gain in gains.items():
        weight = mix.get_parameter(f"{name}.weight")
        if gain == 0:
            weight.zero_()
        elif mix.spec.arch in ("v4", "v5.0", "v5.1"):
            init_orthogonal(weight, gain)
        else:
            nn.init.orthogonal_(weight, gain=gain)


def init_orthogonal(matrix: Tensor, scale: float) -> None:
    """Orthogonal, and scaled up for a tall matrix so that its rows keep the length `scale`."""
    rows, columns = matrix.shape
    nn.init.orthogonal_(matrix, gain=scale * max(1, rows / columns) ** 0.5)
