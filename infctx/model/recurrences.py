"""The token shift and the WKV operators as recurrences that sequence parallelism can split."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from infctx.ops.backends import Backend
from infctx.ops.fused.formulas import NormAndShift, Tensors
from infctx.ops.wkv import wkv4, wkv6, wkv7
from infctx.ops.wkv_base import EMPTY_LOG_WEIGHT, MatrixInputs, Spans, across_span, wkv4_log_decay, wkv6_log_decay


@dataclass(frozen=True)
class TokenShift:
    """The state is the last token, whatever came before. The inputs are the resets and the formula's mixes."""

    formula: NormAndShift
    last_token: Tensor

    def summarize(self, inputs: Tensors) -> tuple[Tensor, None]:
        return self.last_token, None

    def fold(self, state: Tensor, summaries: Tensor) -> Sequence[Tensor]:
        return [state, *summaries]

    def own_gradient(self, inputs: Tensors, start: Tensor, kept: Tensor | None, d_outputs: Sequence[Tensor]) -> Tensor:
        resets, *mixes = inputs
        first = torch.stack([gradient[:, 0] for gradient in d_outputs[1:]]).to(start.dtype)
        weights = torch.cat([mix.view(1, 1, -1) for mix in mixes if mix is not None]).to(start.dtype)
        gradient = (first[: len(weights)] * (1 - weights if self.formula.weighs_own_token else weights)).sum(0)
        if self.formula.gives_difference:
            gradient += first[-1]
        return gradient if resets is None else gradient.masked_fill_(resets[:, :1], 0)

    def fold_back(self, state: Tensor, summaries: Tensor, own_gradients: Tensor, d_final: Tensor) -> Sequence[Tensor]:
        return [*own_gradients, d_final]


@dataclass(frozen=True)
class MatrixWkv:
    """WKV6 or WKV7, with `MatrixInputs`. A summary is the offset and, below it, the transition or its diagonal."""

    backend: Backend

    def __call__(self, x: MatrixInputs) -> tuple[Tensor, Tensor]:
        if x.u is not None:
            return wkv6(x.r, x.k, x.v, x.w, x.u, x.state, x.resets, reset_state=x.reset_state, backend=self.backend)
        assert x.a is not None
        assert x.b is not None
        return wkv7(x.r, x.w, x.k, x.v, x.a, x.b, x.state, x.resets, reset_state=x.reset_state, backend=self.backend)

    def summarize(self, inputs: Tensors) -> tuple[Tensor, Tensor | None]:
        x = MatrixInputs._make(inputs)
        spans = getattr(self.backend.wkv.implementation, "summarize", self._summarize_with_operator)(x)
        if x.u is None:
            return spans.offset_and_transition().to(x.state.dtype), spans.transitions
        log_decay, offset = wkv6_log_decay(x.w.to(x.state.dtype)), spans.offset().to(x.state.dtype)
        diagonal = (log_decay.sum(1) if x.w.ndim == 4 else log_decay * x.r.shape[1]).exp().expand_as(offset[:, :, 0])
        if x.resets is not None:
            diagonal = diagonal * ~x.resets.any(1)[:, None, None]
        return torch.cat([offset, diagonal.unsqueeze(2)], dim=2), None

    def fold(self, state: Tensor, summaries: Tensor) -> Sequence[Tensor]:
        offsets, transitions = summaries.double().tensor_split([state.shape[2]], dim=3)
        return list(accumulate(zip(transitions, offsets, strict=True), _across, initial=state.double()))

    def own_gradient(self, inputs: Tensors, start: Tensor, kept: Tensor | None, d_outputs: Sequence[Tensor]) -> Tensor:
        x, (d_y,) = MatrixInputs._make(inputs), d_outputs
        if summarize := getattr(self.backend.wkv.implementation, "summarize_backward", None):
            return summarize(x, d_y, kept).offset()
        x = MatrixInputs._make(_detached(inputs))
        return _state_gradient(lambda state: self(x._replace(state=state))[0], start, d_y)

    def fold_back(self, state: Tensor, summaries: Tensor, own_gradients: Tensor, d_final: Tensor) -> Sequence[Tensor]:
        transitions = summaries[:, :, :, state.shape[2] :].double()
        slices = zip(transitions if transitions.shape[3] == 1 else transitions.mT, own_gradients.double(), strict=True)
        return list(accumulate(list(slices)[::-1], _across, initial=d_final.double()))[::-1]

    def _summarize_with_operator(self, x: MatrixInputs) -> Spans:
        """The offset is what becomes of a zero state, and the transition of the identity if nothing is written."""
        offset = self(x._replace(state=torch.zeros_like(x.state)))[1].unsqueeze(1)
        if x.u is not None:
            return Spans(offset)
        identity = torch.diag_embed(torch.ones_like(x.state[..., 0]))
        return Spans(offset, self(x._replace(state=identity, v=torch.zeros_like(x.v), reset_state=None))[1][:, None])


@dataclass(frozen=True)
class ChannelWkv:
    """WKV4, with the inputs (k, v, w, u, resets). A summary is the slice's own state and its total log decay."""

    backend: Backend

    def __call__(self, inputs: Tensors, state: Tensor) -> tuple[Tensor, Tensor]:
        return wkv4(*inputs[:4], state, inputs[4], backend=self.backend)  # type: ignore[arg-type, call-arg, misc]

    def summarize(self, inputs: Tensors) -> tuple[Tensor, None]:
        k, _, w, _, resets = inputs
        assert k is not None
        assert w is not None
        empty = k.new_zeros(len(k), 2, k.shape[2], dtype=torch.promote_types(k.dtype, torch.float32))
        empty[:, 1] = EMPTY_LOG_WEIGHT
        log_decay = (wkv4_log_decay(w.to(empty.dtype)) * k.shape[1]).expand(len(k), 1, -1)
        if resets is not None:
            log_decay = log_decay.masked_fill(resets.any(1)[:, None, None], EMPTY_LOG_WEIGHT)
        return torch.cat([self(inputs, empty)[1], log_decay], dim=1), None

    def fold(self, state: Tensor, summaries: Tensor) -> Sequence[Tensor]:
        return list(accumulate(summaries.double(), _merge_means, initial=state.double()))

    def own_gradient(self, inputs: Tensors, start: Tensor, kept: Tensor | None, d_outputs: Sequence[Tensor]) -> Tensor:
        return _state_gradient(lambda state: self(_detached(inputs), state)[0], start, d_outputs[0])

    def fold_back(self, state: Tensor, summaries: Tensor, own_gradients: Tensor, d_final: Tensor) -> Sequence[Tensor]:
        gradients, states = [d_final.double()], self.fold(state, summaries)
        for index in reversed(range(len(summaries))):
            merge = partial(_merge_means, summary=summaries[index].double())
            gradients.insert(0, _state_gradient(merge, states[index], gradients[0]) + own_gradients[index])
        return gradients


def _across(state: Tensor, summary: tuple[Tensor, Tensor]) -> Tensor:
    transition, offset = summary
    return offset.addcmul(state, transition) if transition.shape[2] == 1 else across_span(state, transition, offset)


def _merge_means(state: Tensor, summary: Tensor) -> Tensor:
    (mean, log_weight), (own_mean, own_log_weight, log_decay) = state.unbind(1), summary.unbind(1)
    log_weight = log_weight + log_decay
    merged = own_mean.lerp(mean, torch.sigmoid(log_weight - own_log_weight))
    return torch.stack([merged, torch.logaddexp(log_weight, own_log_weight)], dim=1)


def _detached(tensors: Tensors) -> Tensors:
    return [None if tensor is None else tensor.detach() for tensor in tensors]


@torch.enable_grad()
def _state_gradient(function: Callable[[Tensor], Tensor], state: Tensor, d_output: Tensor) -> Tensor:
    state = state.detach().requires_grad_()
    return torch.autograd.grad(function(state), state, d_output)[0]
