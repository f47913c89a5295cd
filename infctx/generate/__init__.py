"""Text generation: samples a continuation one token at a time. `infctx.generate.api` starts from a model file."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

import torch
from torch import Tensor

from infctx.errors import UserError
from infctx.model.rwkv import RWKV
from infctx.model.state import State
from infctx.tokenizer import Tokenizer

Sampler = Callable[[Tensor], int]
"""Picks the next token from logits on the CPU."""


@dataclass
class TextGenerator:
    """Samples the tokens after a prompt. If a prompt extends the previous one, only the new part is processed."""

    model: RWKV
    tokenizer: Tokenizer
    choose: Sampler
    network: Callable[..., Any] | None = None
    """The model as a distributed strategy has wrapped it. If set, it is called instead of `model`."""
    chunk: int = 1024
    autocast: torch.dtype | None = None
    """None leaves autocast as the caller has it."""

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
        logits, state = self._forward(prompt[known:], state)
        self._prompt, self._state = prompt, state
        while True:
            token = self.choose(logits)
            yield token
            logits, state = self._forward([token], state)

    @torch.no_grad()
    def _forward(self, tokens: list[int], state: State | None) -> tuple[Tensor, State | None]:
        model, device = self.model, self.model.emb.weight.device
        with torch.autocast(device.type, self.autocast) if self.autocast else nullcontext():
            for chunk in torch.tensor([tokens], device=device).split(self.chunk, dim=1):
                logits, state = (self.network or model)(chunk, state, None, lambda hidden: model.head(hidden[0, -1]))
        # Vocabularies are padded with ids that stand for no text.
        return logits[: self.tokenizer.vocab_size].cpu(), state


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
    return continuation(
        TextGenerator(model, tokenizer, sampler(temperature, top_p, seed)), prompt, max_tokens, stop_at_end
    )


def continuation(generator: TextGenerator, prompt: str, max_tokens: int, stop_at_end: bool = True) -> Iterator[str]:
    tokenizer = generator.tokenizer
    tokens = islice(generator.tokens_after(tokenizer.encode(prompt)), max_tokens)
    return tokenizer.stream(takewhile(lambda token: not stop_at_end or token != tokenizer.end_token, tokens))


def check_prompt(tokens: list[int], tokenizer: Tokenizer, vocab_size: int) -> None:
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
    probabilities, order = ((logits.double() - logits.max()) / temperature).softmax(dim=0).sort(descending=True)
    kept = 1 + int((probabilities.cumsum(dim=0) < top_p).sum())
    return int(order[torch.multinomial(probabilities[:kept], 1, generator=generator)])
