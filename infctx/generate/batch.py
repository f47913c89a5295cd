"""Answers many prompts at once. Each has its own state and random generator, so its batch changes only the rounding."""

from collections.abc import Iterator, Sequence
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

import torch
from tqdm import tqdm

from infctx.generate import Sampling, TextGenerator, check_prompt, sampler
from infctx.model.rwkv import RWKV
from infctx.model.state import LayerState, State, map_state
from infctx.tokenizer import Tokenizer

BATCH_SIZE = 64


class Request(NamedTuple):
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stops: Sequence[str] = ()
    """Each of these texts ends the answer."""
    stop_at_end: bool = True
    """Whether the end token ends the text."""


class Answer(NamedTuple):
    text: str
    """Without the prompt, the stop text and the end token."""
    tokens: int
    """How many were sampled, with those that ended it."""
    was_cut: bool
    """Whether it reached `max_tokens` before its end."""
    stop: str = ""
    """The stop text that ended it, if one did."""


class _Row:
    """A request under way."""

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer) -> None:
        self.index, self._request, self._tokenizer = index, request, tokenizer
        self._choose = request.sampling.penalties.applied(request.sampling.sampler(), tokenizer)
        self.tokens: list[int] = []
        # A token has at least one byte. The extra ones complete a character.
        self._tail = 4 + max((len(stop.encode()) for stop in request.stops), default=0)

    def advance(self, logits: torch.Tensor) -> Answer | None:
        """Sample one token. Return the answer if that finishes it."""
        request, tokens = self._request, self.tokens
        if not request.max_tokens:
            return Answer("", 0, was_cut=True)
        tokens.append(self._choose(logits))
        is_end = request.stop_at_end and tokens[-1] == self._tokenizer.end_token
        is_last = is_end or len(tokens) == request.max_tokens
        # The tail comes first, since decoding the whole text at each token would take quadratic time.
        if not (is_last or self._split(tokens[-self._tail :])[1]):
            return None
        text, stop = self._split(tokens[:-1] if is_end else tokens)
        return Answer(text, len(tokens), not (is_end or stop), stop) if is_last or stop else None

    def _split(self, tokens: list[int]) -> tuple[str, str]:
        """Return the text before the first stop text, and that stop text."""
        text = "".join(self._tokenizer.stream(tokens))
        found = [(text.index(stop), stop) for stop in self._request.stops if stop and stop in text]
        place, stop = min(found, default=(len(text), ""))
        return text[:place], stop


def answer_all(
    model: RWKV,
    tokenizer: Tokenizer,
    requests: Sequence[Request],
    batch_size: int = BATCH_SIZE,
    autocast: torch.dtype | None = None,
) -> Iterator[Answer]:
    """Yield the answers in the order of the requests, with a progress bar at a terminal.

    Each prompt is read by itself, in chunks, so nothing is padded. The next one takes the place of a finished row.
    """
    for request in requests:
        check_prompt(request.prompt, tokenizer, model.spec.vocab_size)
    forward = TextGenerator(model, tokenizer, sampler(0, 1, 0), autocast=autocast).forward
    waiting, finished, next_index, sampled = iter(range(len(requests))), dict[int, Answer](), 0, 0
    rows: list[_Row] = []
    state: State | None = None
    # Rows finish in bursts, so the rate is the overall one, and the bar also redraws while none does.
    style = {"desc": "Generating", "unit": " prompts", "smoothing": 0, "miniters": 0}
    with tqdm(total=len(requests), disable=None, leave=False, **style) as bar:
        while next_index < len(requests):
            passes = [forward([row.tokens[-1:] for row in rows], state)] if rows else []
            for index in islice(waiting, batch_size - len(rows)):
                rows.append(_Row(index, requests[index], tokenizer))
                passes.append(forward([list(requests[index].prompt) or [tokenizer.end_token]], None))
            logits, state = [one for logits, _ in passes for one in logits], _joined([state for _, state in passes])
            del passes  # A large model's states take gigabytes.
            for row, its_logits in zip(rows, logits, strict=True):
                if answer := row.advance(its_logits):
                    finished[row.index] = answer
            kept = [place for place, row in enumerate(rows) if row.index not in finished]
            sampled += len(rows)
            bar.set_postfix_str(f"{sampled:,} tokens", refresh=False)
            bar.update(len(rows) - len(kept))
            if len(kept) < len(rows):
                rows, state = [rows[place] for place in kept], map_state(itemgetter(kept), state)
            while next_index in finished:
                yield finished.pop(next_index)
                next_index += 1


def _joined(states: list[State]) -> State:
    if len(states) == 1:
        return states[0]
    return tuple(LayerState(*map(torch.cat, zip(*layers, strict=True))) for layers in zip(*states, strict=True))
