"""The small parts that the generations share."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from infctx.model.recurrences import ChannelWkv, MatrixWkv, TokenShift
from infctx.model.sequence_parallel import SequenceGroup
from infctx.model.spec import ModelSpec
from infctx.ops import matmul
from infctx.ops.backends import Backend
from infctx.ops.fused.formulas import GatedHeadNorm, Kind, NormAndShift, SquaredRelu, layer_norm
from infctx.ops.wkv import run_wkv
from infctx.ops.wkv_base import Operator, WkvInputs


class Context(NamedTuple):
    """What every layer of one forward pass needs besides its input."""

    resets: Tensor | None
    """[B, T]: true where a sample starts."""
    backend: Backend
    stops_at_state: bool = False
    """Whether only this block's state is needed, so that it may skip its channel mix."""
    group: SequenceGroup | None = None
    """The ranks that hold the other slices of these batch rows, if they are split."""


class Residual(NamedTuple):
    """The residual stream, `x + delta`. The addition is left to the next norm, whose kernel reads both anyway."""

    x: Tensor
    """In fp32 or wider."""
    delta: Tensor | None = None
    """The last mix's output, in the compute dtype."""

    def total(self) -> Tensor:
        return self.x if self.delta is None else self.x + self.delta

    def last_token(self) -> Tensor:
        return self.x[:, -1] if self.delta is None else self.x[:, -1] + self.delta[:, -1]


class LayerNorm(nn.LayerNorm):
    """A layer norm whose computation can be replaced by a fused `norm_fn(x, weight, bias)`.

    The function runs inside this module's call, which is where sharded strategies gather the weights.
    """

    def forward(self, x: Tensor, norm_fn: Callable[[Tensor, Tensor, Tensor], Any] = layer_norm) -> Any:
        return norm_fn(x, self.weight, self.bias)


class Mix(nn.Module):
    """A block's time mix or channel mix. Its parameters are empty until they are loaded or initialized."""

    LR_MULTIPLIERS: ClassVar[dict[str, float]] = {}
    """Learning rate multipliers, by parameter name."""

    shift: NormAndShift

    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__()
        self.spec = spec
        # Initial weights depend on the layer's position: depth rises from 0 to 1, and shallowness falls from 1.
        self.depth = layer / max(1, spec.n_layer - 1)
        self.shallowness = 1 - layer / spec.n_layer

    def initialize(self) -> None:
        """Give the parameters RWKV-LM's initial values."""
        raise NotImplementedError

    def shift_mixes(self) -> Sequence[Tensor]:
        """Return the token-shift lerp weights, in the order of the inputs that `mix` expects."""
        raise NotImplementedError

    def norm_and_shift(self, norm: LayerNorm, residual: Residual, last: Tensor, context: Context) -> Sequence[Tensor]:
        """Return the next call's `last` token, the summed residual stream, and this mix's token-shifted inputs."""

        def norm_fn(x: Tensor, weight: Tensor, bias: Tensor) -> Sequence[Tensor]:
            mixes, resets = self.shift_mixes(), context.resets

            def shift(last: Tensor) -> Sequence[Tensor]:
                total, next_last, *mixed = context.backend.run(
                    self.shift, (x, residual.delta, last), (weight, bias, *mixes), resets
                )
                return next_last, total, *mixed

            if context.group is None:
                return shift(last)
            with torch.no_grad():
                recurrence = TokenShift(self.shift, layer_norm(residual.last_token(), weight, bias))
            return context.group.run(recurrence, (resets, *mixes), last, shift)

        return norm(residual.x, norm_fn)

    def channel_ramp(self, exponent: float) -> Tensor:
        """Return a curve over the channels from 0 to just under 1."""
        return (torch.arange(self.spec.n_embd, dtype=torch.float64) / self.spec.n_embd) ** exponent


class TimeMixBase(Mix):
    """The time mix: the recurrent half of a block, which takes the place of attention."""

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
        last, x, *shifted = self.norm_and_shift(norm, residual, last, context)
        y, state, first_value = self.mix(shifted, state, first_value, context)
        return Residual(x, self.output(y)), last, state, first_value

    def mix(
        self, shifted: Sequence[Tensor], state: Tensor, first_value: Tensor | None, context: Context
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the output projection's input, the final state, and layer 0's value, which only RWKV-7 uses."""
        raise NotImplementedError

    @torch.compiler.disable
    def recur(self, state: Tensor, context: Context, **sequences: Tensor) -> tuple[Tensor, Tensor]:
        """Run WKV, and return its output and final state. Resets go back to any trained state."""
        trained = None if self.time_state is None else self.time_state.to(state.dtype)
        inputs = WkvInputs(state=state, resets=context.resets, reset_state=trained, **sequences)
        backend, group = context.backend, context.group
        if group is None:
            return run_wkv(inputs, backend)
        split = (ChannelWkv if self.OPERATOR == "wkv4" else MatrixWkv)(backend)
        state, y = group.run(split, inputs, state, lambda start: run_wkv(inputs._replace(state=start), backend)[::-1])
        return y, state

    def empty_state(self, zeros: Callable[..., Tensor]) -> Tensor:
        """Return the WKV state of no tokens. `zeros` makes a tensor of the given shape for each batch row."""
        return zeros(self.spec.n_head, self.spec.head_size, self.spec.head_size)

    def decay_curve(self, count: int, low: float, high: float) -> Tensor:
        """Return initial decay logits from the slowest to the fastest. Deeper layers have more slow ones."""
        return low + (high - low) * torch.linspace(0, 1, count, dtype=torch.float64) ** (0.7 + 1.3 * self.depth)

    def zigzag(self) -> Tensor:
        """Return 0, 1, -1, 0, 1, -1, ... over the channels."""
        return (torch.arange(1, self.spec.dim_att + 1) % 3 - 1).double()


class ChannelMixBase(Mix):
    """The channel mix: the feed-forward half of a block."""

    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__(spec, layer)
        self.activation = SquaredRelu(spec.dim_ffn)

    def forward(self, norm: LayerNorm, residual: Residual, last: Tensor, context: Context) -> tuple[Residual, Tensor]:
        last, x, *shifted = self.norm_and_shift(norm, residual, last, context)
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
        """Normalize and gate `y`, from [B, T, heads, N] to [B, T, heads x N]."""
        return backend.run(self.formula, (y.flatten(-2), *gating), (self.weight, self.bias))[0]


class Embedding(nn.Embedding):
    def forward(self, tokens: Tensor) -> Tensor:
        return matmul.embed(tokens, self.weight)


class Head(nn.Linear):
    """The output layer.

    A fused `loss_fn(hidden, weight)` can replace the matmul. It runs inside this module's call, which is where sharded
    strategies gather the weight.
    """

    def forward(self, hidden: Tensor, loss_fn: Callable[[Tensor, Tensor], Any] = matmul.linear) -> Any:
        return loss_fn(hidden, self.weight)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return matmul.linear(x, self.weight)


def wkv6_receptance(r: Tensor) -> Tensor:
    """Upcast an fp16 `r`: WKV6's output has its dtype, and would overflow fp16 on a long sample."""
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
    """Initialize a matrix as orthogonal. A tall one is scaled up so that its rows keep the length `scale`."""
    rows, columns = matrix.shape
    nn.init.orthogonal_(matrix, gain=scale * max(1, rows / columns) ** 0.5)
