"""Running a model over passages, with one call's activations in memory."""

import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from infctx.errors import UserError
from infctx.evaluate.lanes import Call, calls_for
from infctx.evaluate.passages import Passage
from infctx.model.rwkv import RWKV
from infctx.model.state import State, map_state
from infctx.ops.cross_entropy import head_cross_entropy
from infctx.ops.matmul import compute_dtype

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOG_LINES = 30
_PROGRESS = "{desc} {n_fmt}/{total_fmt} tokens |{bar}| {elapsed}, {remaining} left, {rate_noinv_fmt}"
_GUESSES_AT_ONCE = 64


class Reading(NamedTuple):
    """The arrays have an entry for each of `call.scored`."""

    call: Call
    losses: np.ndarray
    guesses: np.ndarray
    """The likeliest tokens. Empty unless they were asked for."""


@dataclass(frozen=True)
class Reader:
    model: RWKV
    ctx_len: int
    lanes: int
    autocast: torch.dtype | None = None

    def read(self, passages: Iterable[Passage], total: int, guess_among: int = 0) -> Iterator[Reading]:
        """`total` is the number of predictions in the passages. `guess_among` is a number of token ids, from 0."""
        state = None
        for call in _with_progress(calls_for(passages, self.ctx_len, self.lanes), total):
            try:
                reading, state = self._run(call, state, guess_among)
            except torch.OutOfMemoryError as error:
                raise UserError(
                    f"The device ran out of memory. Lower --microbatch_size ({self.lanes}) or --ctx_len "
                    f"({self.ctx_len}), which leaves the result the same."
                ) from error
            if not np.isfinite(reading.losses).all():
                remedy = "Try --precision 32." if self.autocast else "Its weights may be damaged: try an earlier save."
                raise UserError(f"The model's output is infinite or not a number. {remedy}")
            yield reading

    @torch.no_grad()
    def _run(self, call: Call, state: State | None, guess_among: int) -> tuple[Reading, State]:
        model, device = self.model, self.model.head.weight.device

        def on_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(device)

        if state is not None and len(state[0].wkv) > len(call.lanes):
            state = map_state(itemgetter(on_device(call.lanes)), state)
        resets = on_device(call.resets) if call.resets.any() else None
        losses, guesses = np.zeros(0), np.zeros(0, np.int64)
        with torch.autocast(device.type, self.autocast, enabled=self.autocast is not None):
            hidden, state = model.features(on_device(call.tokens), state, resets, state_only=not len(call.places))
            if len(call.places):
                hidden = hidden.flatten(0, 1)[on_device(call.places)]
                readout = partial(
                    head_cross_entropy,
                    targets=on_device(call.scored.targets),
                    token_weights=torch.ones(len(hidden), device=device),
                    backend=model.backend_on(device, compute_dtype(hidden)),
                )
                losses = model.head(hidden, readout).token_losses.cpu().double().numpy()
                if guess_among:
                    pieces = hidden.split(_GUESSES_AT_ONCE)
                    guesses = torch.cat([model.head(rows)[:, :guess_among].argmax(1) for rows in pieces]).cpu().numpy()
        return Reading(call, losses, guesses), state


def _with_progress(calls: Iterator[Call], total: int) -> Iterator[Call]:
    """A bar on a terminal, and elsewhere a line now and then."""
    started = told = time.monotonic()
    done = 0
    with tqdm(
        desc="Reading", total=total, unit=" tok", unit_scale=True, bar_format=_PROGRESS, disable=None, leave=False
    ) as bar:
        for call in calls:
            yield call
            done += call.read
            bar.update(call.read)
            if bar.disable and (now := time.monotonic()) - told >= _SECONDS_BETWEEN_LOG_LINES:
                left, told = tqdm.format_interval((now - started) * (total - done) / done), now
                log.info(f"Read {done:,} of {total:,} tokens; {left} left.")
