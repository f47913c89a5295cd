"""Text generation: samples a continuation one token at a time. `infctx.generate.api` starts from a model file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import islice, takewhile

import numpy as np
import torch
from torch import Tensor

from infctx.errors import UserError
from infctx.model.rwkv import RWKV
from infctx.model.state import State
from infctx.tokenizer import Tokenizer

Sampler = Callable[[Tensor], int]
"""Picks the next token from logits on the CPU."""


@dataclass(frozen=True)
class Penalties:
    """Lower the logits of the tokens that a text has used so far, as the `rwkv` package does. The prompt's are free."""

    presence: float = 0.0
    frequency: float = 0.0
    decay: float = 0.996

    def applied(self, choose: Sampler, tokenizer: Tokenizer) -> Sampler:
        """Return a sampler for one text, which counts the tokens that it picks."""
        if not (self.presence or self.frequency):
            return choose
        counts, seen = torch.zeros(2, tokenizer.vocab_size)

        def penalized(logits: Tensor) -> int:
            token = choose(logits - (self.presence * seen + self.frequency * counts)[: len(logits)])
            counts.mul_(self.decay)
            # The package tests for a substring, so "12" does not count and "21" does.
            counts[token] += "".join(tokenizer.stream([token])) not in " \t0123456789"
            seen[token] = 1
            return token

        return penalized


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    """0 picks the most likely token."""
    top_p: float = 0.7
    seed: int | None = None
    penalties: Penalties = Penalties()

    def sampler(self) -> Sampler:
        return sampler(self.temperature, self.top_p, self.seed)

    def for_row(self, index: int) -> "Sampling":
        """Return a copy with a seed of the row's own. Adding the index would repeat a seed in the next run."""
        return replace(self, seed=int(np.random.SeedSequence(self.seed, spawn_key=(index,)).generate_state(1)[0]))


@dataclass
class TextGenerator:
    """Samples the tokens after a prompt. If a prompt extends the previous one, only the new part is processed."""

    model: RWKV
    tokenizer: Tokenizer
    choose: Sampler
    network: Callable[..., tuple[Tensor, State]] | None = None
    """The model as a distributed strategy has wrapped it. If set, it is called instead of `model`."""
    chunk: int = 1024
    autocast: torch.dtype | None = None
    """None leaves autocast as the caller has it."""
    penalties: Penalties = Penalties()

    def __post_init__(self) -> None:
        self._prompt: list[int] = []
        self._state: State | None = None

    def tokens_after(self, prompt: list[int]) -> Iterator[int]:
        """Return an endless iterator of sampled tokens. The model runs only when the next one is requested."""
        # An empty prompt starts where a document does: after the previous end token.
        prompt = prompt or [self.tokenizer.end_token]
        check_prompt(prompt, self.tokenizer, self.model.spec.vocab_size)
        return self._sample(prompt)

    def _sample(self, prompt: list[int]) -> Iterator[int]:
        known, state = len(self._prompt), self._state
        if known >= len(prompt) or prompt[:known] != self._prompt:
            known, state = 0, None
        logits, state = self.forward([prompt[known:]], state)
        self._prompt, self._state = prompt, state
        choose = self.penalties.applied(self.choose, self.tokenizer)
        while True:
            token = choose(logits[0])
            yield token
            logits, state = self.forward([[token]], state)

    @torch.no_grad()
    def forward(self, rows: list[list[int]], state: State | None) -> tuple[Tensor, State]:
        """Read rows of equal length. Return the logits after each, on the CPU, and the state."""
        model, device = self.model, self.model.emb.weight.device
        with torch.autocast(device.type, self.autocast) if self.autocast else nullcontext():
            for chunk in torch.tensor(rows, device=device).split(self.chunk, dim=1):
                logits, state = (self.network or model)(chunk, state, None, lambda hidden: model.head(hidden[:, -1]))
        assert state is not None
        # Vocabularies are padded with ids that stand for no text.
        return logits[:, : self.tokenizer.vocab_size].cpu(), state


def generate_text(
    model: RWKV,
    tokenizer: Tokenizer,
    prompt: str,
    *,
    max_tokens: int = 200,
    temperature: float = 1.0,
    top_p: float = 0.7,
    seed: int | None = None,
    stop_at_end: bool = True,
) -> Iterator[str]:
    """Yield the continuation of `prompt` as it is sampled, in pieces of whole characters."""
    generator = TextGenerator(model, tokenizer, sampler(temperature, top_p, seed))
    return continuation(generator, prompt, max_tokens, stop_at_end)


def continuation(generator: TextGenerator, prompt: str, max_tokens: int, stop_at_end: bool = True) -> Iterator[str]:
    tokenizer = generator.tokenizer
    tokens = islice(generator.tokens_after(tokenizer.encode(prompt)), max_tokens)
    return tokenizer.stream(takewhile(lambda token: not stop_at_end or token != tokenizer.end_token, tokens))


def check_prompt(tokens: Sequence[int], tokenizer: Tokenizer, vocab_size: int) -> None:
    if max(tokens, default=0) >= vocab_size:
        raise UserError(
            f"The tokenizer {tokenizer.name!r} turns the prompt into token {max(tokens)}, but the model knows "
            f"only {vocab_size} tokens. Name the tokenizer that the model was trained with."
        )


def sampler(temperature: float, top_p: float, seed: int | None) -> Sampler:
    """Return a top-p sampler with its own random generator, so that torch's global one is not affected."""
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if seed is None else seed)
    return lambda logits: sample_token(logits, temperature, top_p, generator)


def sample_token(logits: Tensor, temperature: float, top_p: float, generator: torch.Generator) -> int:
    """Sample from the smallest set of most likely tokens whose probability, at this temperature, reaches `top_p`."""
    if not logits.max().isfinite():
        damaged = "Its weights are damaged: use an earlier checkpoint."
        remedy = "It may overflow in fp16: try --precision 32." if logits.dtype == torch.float16 else damaged
        raise UserError(f"The model computes NaN or infinity. {remedy}")
    if temperature == 0:
        return int(logits.argmax())
    probabilities = ((logits.double() - logits.max()) / temperature).softmax(dim=0).float()
    descending = np.sort(probabilities.numpy())[::-1]  # Many times faster than torch's sort, which also tracks ids.
    cutoff = descending[descending.cumsum(dtype=np.float64)[:-1].searchsorted(top_p)]
    # The Gumbel-max trick, with noise for every id, so that rounding changes the pick only in a near tie.
    noise = torch.rand(len(logits), generator=generator).clamp_(min=1e-30).log_().neg_()
    return int(((probabilities >= cutoff) * probabilities / noise).numpy().argmax())
