"""The small parts that the generations share."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from infctx.model.spec import ModelSpec
from infctx.ops import products
from infctx.ops.backends import Operator
from infctx.ops.gating import head_norm
from infctx.ops.shift import blend_with_previous, previous_tokens


class Context(NamedTuple):
    """What every layer of one forward pass needs besides its input."""

    resets: Tensor | None
    """[B, T]: true where a sample starts."""
    backend: str
    stretches: Sequence[int] = ()
    """With a trained initial state: the lengths into which the resets of all lanes cut T."""
    stops_at_state: bool = False
    """Whether this block's output is of no use, so that it may leave out its channel mix."""


class Mix(nn.Module):
    """One of a block's two halves. Its parameters are empty until they are loaded or initialised."""

    LR_MULTIPLIERS: ClassVar[dict[str, float]] = {}
    """The parameters that learn faster than the rest, by name."""

    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__()
        self.spec = spec
        # The initial weights are graded from the first layer to the last by these two.
        self.depth = layer / max(1, spec.n_layer - 1)
        self.shallowness = 1 - layer / spec.n_layer

    def initialise(self) -> None:
        """Give the parameters RWKV-LM's initial values."""
        raise NotImplementedError

    def channel_ramp(self, exponent: float) -> Tensor:
        """A curve over the channels from 0 to just under 1."""
        return (torch.arange(self.spec.n_embd, dtype=torch.float64) / self.spec.n_embd) ** exponent


class TimeMixBase(Mix):
    """The half that remembers. Its `forward` takes (shift, state, first_value)."""

    OPERATOR: ClassVar[Operator]

    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__(spec, layer)
        self.receptance, self.key, self.value = (linear(spec.n_embd, spec.dim_att) for _ in range(3))
        self.output = linear(spec.dim_att, spec.n_embd)
        self.time_state = parameter(spec.n_head, spec.head_size, spec.head_size) if spec.has_initial_state else None

    @torch.compiler.disable
    def recur(
        self, operator: Callable[..., Any], inputs: Sequence[Tensor], state: Tensor, context: Context
    ) -> tuple[Tensor, Tensor]:
        """The kernels reset the state to zero. To start samples from a trained one, they run from reset to reset."""
        if self.time_state is None or context.resets is None:
            return operator(*inputs, state, context.resets, backend=context.backend)
        trained, outputs, start = self.time_state.to(state.dtype), [], 0
        pieces = [x.split(list(context.stretches), dim=1) if x.dim() == 4 else None for x in inputs]
        for index, length in enumerate(context.stretches):
            state = torch.where(context.resets[:, start, None, None, None], trained, state)
            stretch = [x if split is None else split[index] for x, split in zip(inputs, pieces, strict=True)]
            y, state = operator(*stretch, state, backend=context.backend)
            outputs.append(y)
            start += length
        return torch.cat(outputs, dim=1), state

    def empty_state(self, zeros: Callable[..., Tensor]) -> Tensor:
        """`zeros` makes a tensor of the given shape for each sample of the batch."""
        return zeros(self.spec.n_head, self.spec.head_size, self.spec.head_size)

    def decay_curve(self, count: int, low: float, high: float) -> Tensor:
        """Decay logits from the slowest to the fastest. Deeper layers have more slow ones."""
        return low + (high - low) * torch.linspace(0, 1, count, dtype=torch.float64) ** (0.7 + 1.3 * self.depth)

    def zigzag(self) -> Tensor:
        """0, 1, -1, 0, 1, -1, ... over the channels."""
        return (torch.arange(1, self.spec.dim_att + 1) % 3 - 1).double()


class HeadNorm(nn.Module):
    """Group normalisation with one group per head.

    A `form` from `ops.gating` adds the gate. It runs inside this call, where sharded strategies make the weights whole.
    """

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.heads = (spec.n_head, spec.head_size)
        self.weight = nn.Parameter(torch.ones(spec.dim_att))
        self.bias = nn.Parameter(torch.zeros(spec.dim_att))

    def forward(self, y: Tensor, form: Callable[..., Tensor] = head_norm, *arguments: Any) -> Tensor:
        """From [B, T, heads, N] to [B, T, heads x N]."""
        return form(y.flatten(-2), self.weight, self.bias, self.heads, *arguments)


class Head(nn.Linear):
    """The output layer.

    A `readout` of (hidden, weight) takes the place of the product. It runs inside this module's call, which is where
    sharded strategies make the weight whole.
    """

    def forward(self, hidden: Tensor, readout: Callable[[Tensor, Tensor], Any] = F.linear) -> Any:
        return readout(hidden, self.weight)


class Shift(NamedTuple):
    """A mix's input, with what precedes it."""

    x: Tensor
    last: Tensor
    context: Context

    def blends(self, *mixes: Tensor) -> Sequence[Tensor]:
        """Each mix is the share of the token before."""
        return blend_with_previous(self.x, self.last, self.context.resets, mixes, self.context.backend)

    def previous(self) -> Tensor:
        return previous_tokens(self.x, self.last, self.context.resets)

    def next_last(self) -> Tensor:
        # A copy, because a view would keep all of x alive for as long as the state.
        return self.x[:, -1].to(self.last.dtype, copy=True)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return products.linear(x, self.weight)


def wkv6_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype for WKV6's `r`, and so its output. That sum is not normalised, and outgrows fp16 on a long sample."""
    return torch.float32 if dtype == torch.float16 else dtype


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
