"""A conversation with a model, in the template that it was trained with."""

from collections.abc import Iterable, Iterator
from itertools import islice

from infctx.data.formats.template import ReplyBounds, Template
from infctx.data.formats.types import Turn
from infctx.generate import TextGenerator


class Conversation:
    """Before each reply, the history is tokenized as in training, which may differ from the sampled tokens."""

    def __init__(self, generator: TextGenerator, template: Template, system: str | None = None) -> None:
        self._generator, self._template, self._bounds = generator, template, template.bounds()
        self._instructions = [Turn.of("system", system)] if system and system.strip() else []
        self.history: list[Turn] = []
        """The earlier user and assistant turns."""
        self.was_cut = False
        """Whether the last reply reached `max_tokens` before its end."""

    def forget(self) -> None:
        self.history = []

    def reply(self, message: str, max_tokens: int) -> Iterator[str]:
        """Yield the reply in pieces as it is sampled. It enters the history only if it is read to its end."""
        tokenizer, turns = self._generator.tokenizer, [*self.history, Turn.of("user", message)]
        sampled = self._generator.tokens_after(self._template.prompt_tokens([*self._instructions, *turns], tokenizer))
        self.was_cut = False

        def until_end() -> Iterator[int]:
            for token in islice(sampled, max_tokens):
                if token == tokenizer.end_token:
                    return
                yield token
            self.was_cut = True

        pieces = []
        for piece in within_bounds(tokenizer.stream(until_end()), self._bounds):
            pieces.append(piece)
            yield piece
        if self._template.has_turns:
            self.history = [*turns, Turn.of("assistant", "".join(pieces))]


def within_bounds(pieces: Iterable[str], bounds: ReplyBounds) -> Iterator[str]:
    """Yield the reply without the template's text. Text that may be the start of a stop string is held back."""
    endings, held, is_start = [*bounds.stops, bounds.closing], "", True
    for piece in pieces:
        held += piece
        if is_start and held:
            held, is_start = held.removeprefix(bounds.opening), False
        if found := [place for stop in bounds.stops if (place := held.find(stop)) >= 0]:
            held = held[: min(found)]
            break
        safe = next(place for place in range(len(held) + 1) if any(end.startswith(held[place:]) for end in endings))
        if safe:
            yield held[:safe]
            held = held[safe:]
    else:
        held = held.removesuffix(bounds.closing).rstrip()
    if held:
        yield held
