"""The token shift and the WKV operators as recurrences that sequence parallelism can split."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from infctx.ops.backends import Backend
from infctx.ops.fused.formulas import NormAndShift, Tensors
from infctx.ops.wkv import run_wkv
from infctx.ops.wkv_base import EMPTY_LOG_WEIGHT, Spans, WkvInputs, across_span, log_decay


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
    """WKV6 or WKV7, with `WkvInputs`. A summary is the offset and, below it, the transition or its diagonal."""

    backend: Backend

    def summarize(self, inputs: Tensors) -> tuple[Tensor, Tensor | None]:
        x = WkvInputs._make(inputs)
        spans = getattr(self.backend.wkv.implementation, "summarize", self._summarize_with_operator)(x)
        if x.u is None:
            return spans.offset_and_transition().to(x.state.dtype), spans.transitions
        log_w, offset = log_decay("wkv6", x.w.to(x.state.dtype)), spans.offset().to(x.state.dtype)
        diagonal = (log_w.sum(1) if x.w.ndim == 4 else log_w * x.k.shape[1]).exp().expand_as(offset[:, :, 0])
        if x.resets is not None:
            diagonal = diagonal * ~x.resets.any(1)[:, None, None]
        return torch.cat([offset, diagonal.unsqueeze(2)], dim=2), None

    def fold(self, state: Tensor, summaries: Tensor) -> Sequence[Tensor]:
        offsets, transitions = summaries.double().tensor_split([state.shape[2]], dim=3)
        return list(accumulate(zip(transitions, offsets, strict=True), _across, initial=state.double()))

    def own_gradient(self, inputs: Tensors, start: Tensor, kept: Tensor | None, d_outputs: Sequence[Tensor]) -> Tensor:
        x, (d_y,) = WkvInputs._make(inputs), d_outputs
        if summarize := getattr(self.backend.wkv.implementation, "summarize_backward", None):
            return summarize(x, d_y, kept).offset()
        return _gradient_from_output(inputs, self.backend, start, d_y)

    def fold_back(self, state: Tensor, summaries: Tensor, own_gradients: Tensor, d_final: Tensor) -> Sequence[Tensor]:
        transitions = summaries[:, :, :, state.shape[2] :].double()
        slices = zip(transitions if transitions.shape[3] == 1 else transitions.mT, own_gradients.double(), strict=True)
        return list(accumulate(list(slices)[::-1], _across, initial=d_final.double()))[::-1]

    def _summarize_with_operator(self, x: WkvInputs) -> Spans:
        """The offset is what becomes of a zero state, and the transition of the identity if nothing is written."""
        offset = run_wkv(x._replace(state=torch.zeros_like(x.state)), self.backend)[1].unsqueeze(1)
        if x.u is not None:
            return Spans(offset)
        identity = torch.diag_embed(torch.ones_like(x.state[..., 0]))
        unwritten = x._replace(state=identity, v=torch.zeros_like(x.v), reset_state=None)
        return Spans(offset, run_wkv(unwritten, self.backend)[1].unsqueeze(1))


@dataclass(frozen=True)
class ChannelWkv:
    """WKV4, with `WkvInputs`. A summary is the slice's own state and its total log decay."""

    backend: Backend

    def summarize(self, inputs: Tensors) -> tuple[Tensor, None]:
        x = WkvInputs._make(inputs)
        empty = torch.zeros_like(x.state)
        empty[:, 1] = EMPTY_LOG_WEIGHT
        total = (log_decay("wkv4", x.w.to(empty.dtype)) * x.k.shape[1]).expand(len(empty), 1, -1)
        if x.resets is not None:
            total = total.masked_fill(x.resets.any(1)[:, None, None], EMPTY_LOG_WEIGHT)
        return torch.cat([run_wkv(x._replace(state=empty), self.backend)[1], total], dim=1), None

    def fold(self, state: Tensor, summaries: Tensor) -> Sequence[Tensor]:
        return list(accumulate(summaries.double(), _merge_means, initial=state.double()))

    def own_gradient(self, inputs: Tensors, start: Tensor, kept: Tensor | None, d_outputs: Sequence[Tensor]) -> Tensor:
        return _gradient_from_output(inputs, self.backend, start, d_outputs[0])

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
    (mean, log_weight), (own_mean, own_log_weight, total_log_decay) = state.unbind(1), summary.unbind(1)
    log_weight = log_weight + total_log_decay
    merged = own_mean.lerp(mean, torch.sigmoid(log_weight - own_log_weight))
    return torch.stack([merged, torch.logaddexp(log_weight, own_log_weight)], dim=1)


def _gradient_from_output(inputs: Tensors, backend: Backend, start: Tensor, d_y: Tensor) -> Tensor:
    x = WkvInputs._make(None if tensor is None else tensor.detach() for tensor in inputs)
    return _state_gradient(lambda state: run_wkv(x._replace(state=state), backend)[0], start, d_y)


@torch.enable_grad()
def _state_gradient(function: Callable[[Tensor], Tensor], state: Tensor, d_output: Tensor) -> Tensor:
    state = state.detach().requires_grad_()
    return torch.autograd.grad(function(state), state, d_output)[0]
