"""Scoring: the loss of each token, without gradients. Validation, `evaluate` and objectives all use this pass."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from infctx.bptt.objective import LossSums
from infctx.bptt.plan import StepPlan
from infctx.bptt.segment import Runner, Segment, no_lockstep
from infctx.ops.backends import Backend
from infctx.ops.cross_entropy import head_cross_entropy
from infctx.ops.matmul import linear

_ARGMAX_ROWS = 64
"""How many rows of logits exist at a time while the most likely tokens are found."""


class TokenScores(NamedTuple):
    """The scores of one segment's M targets, on the model's device."""

    segment: Segment
    """Its `targets`, `example_ids` and `target_indices` say which token each score belongs to."""
    losses: Tensor
    """[M]: the cross-entropy in nats, which is the negative log-probability of the target."""
    predictions: Tensor | None = None
    """[M]: the most likely token, if `score` was asked for it."""


def score(runner: Runner, segments: Iterable[Segment], predict_among: int = 0) -> Iterator[TokenScores]:
    """Yield the scores of each segment, with one segment's activations in memory.

    A positive `predict_among` also finds the most likely of the token ids below it. In a distributed run, every rank
    must exhaust the iterator: at its end, it runs dummy passes until the other ranks have finished.
    """

    def score_tokens(segment: Segment, hidden: Tensor, weight: Tensor, backend: Backend) -> TokenScores:
        targets = runner.to_device(segment.targets)
        losses = head_cross_entropy(hidden, weight, targets, torch.ones_like(targets), backend=backend).token_losses
        if not predict_among:
            return TokenScores(segment, losses)
        predictions = [linear(rows, weight)[:, :predict_among].argmax(1) for rows in hidden.split(_ARGMAX_ROWS)]
        return TokenScores(segment, losses, torch.cat(predictions))

    run, state, all_done = torch.no_grad()(runner.run), None, False
    for index, (segment, following) in enumerate(pairwise(chain(segments, [None]))):
        assert segment is not None
        state = runner.incoming_state(segment, state)
        if runner.agree is no_lockstep and not len(segment.targets):
            state = runner.advance(segment, index, state)
            yield TokenScores(segment, runner.to_device(segment.weights, runner.sum_dtype), segment.targets)
            continue
        # The ranks only need to know whether any of them has another pass after this one.
        all_done = runner.wait_for_head_pass(1 if following is None else 2)
        scores, state = run(segment, index, state, score_tokens)
        yield scores
    while not all_done and runner.agree is not no_lockstep:
        all_done = runner.wait_for_head_pass(0)
        run(Segment.dummy(), 0, None, score_tokens)


def total_loss(runner: Runner, segments: Iterable[Segment], by_example: Tensor | None = None) -> LossSums:
    """Return this rank's summed loss on the segments, and add each example's cross-entropy to `by_example`."""
    sums = torch.zeros(len(LossSums._fields), dtype=runner.sum_dtype, device=runner.device)
    for segment, losses, _ in score(runner, segments):
        weights = runner.to_device(segment.weights, losses.dtype)
        sums += torch.stack([losses.sum(), (losses * weights).sum(), weights.count_nonzero()])
        if by_example is not None:  # On the CPU, where index_add_ is deterministic.
            by_example.index_add_(0, segment.example_ids, losses.cpu().double())
    return LossSums(*sums)


def example_losses(runner: Runner, plan: StepPlan, sum_over_ranks: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """Return the summed, unweighted cross-entropy of each of `plan.examples`, in float64 on the CPU."""
    sums = torch.zeros(len(plan.examples), dtype=torch.float64)
    total_loss(runner, plan.segments, sums)
    return sum_over_ranks(sums.to(runner.device)).cpu() if sum_over_ranks else sums
