"""Continue a text, one token at a time."""

from collections.abc import Iterator
from itertools import islice, takewhile

import torch
from torch import Tensor

from infctx.errors import UserError
from infctx.model.rwkv import RWKV
from infctx.tokenizer import Tokenizer

_PROMPT_CHUNK = 1024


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
    """The continuation of `prompt`, in pieces of whole characters, as they are drawn."""
    # An empty prompt starts where a document does: after the end of the one before.
    prompt_tokens = tokenizer.encode(prompt) or [tokenizer.end_token]
    if max(prompt_tokens) >= model.spec.vocab_size:
        raise UserError(
            f"The tokenizer {tokenizer.name!r} turns the prompt into token {max(prompt_tokens)}, but the model knows "
            f"only {model.spec.vocab_size} tokens. Name the tokenizer that the model was trained with."
        )
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if seed is None else seed)

    @torch.inference_mode()
    def draw() -> Iterator[int]:
        unread, state = prompt_tokens, None
        while True:
            for chunk in torch.tensor([unread], device=model.emb.weight.device).split(_PROMPT_CHUNK, dim=1):
                hidden, state = model.features(chunk, state)
            # Vocabularies are padded with ids that stand for no text.
            logits = model.head(hidden[0, -1])[: tokenizer.vocab_size]
            unread = [sample_token(logits.cpu(), temperature, top_p, generator)]
            yield unread[0]

    tokens = islice(draw(), max_tokens)
    return tokenizer.stream(takewhile(lambda token: not stop_at_end or token != tokenizer.end_token, tokens))


def sample_token(logits: Tensor, temperature: float, top_p: float, generator: torch.Generator) -> int:
    """Draw from the fewest likeliest tokens whose probability, at this temperature, reaches `top_p`."""
    if temperature == 0:
        return int(logits.argmax())
    probabilities, order = ((logits.double() - logits.max()) / temperature).softmax(dim=0).sort(descending=True)
    kept = 1 + int((probabilities.cumsum(dim=0) < top_p).sum())
    return int(order[torch.multinomial(probabilities[:kept], 1, generator=generator)])


def pick_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"The device {name!r} is not available here. Use 'cpu' or 'auto'.") from error
