"""A conversation with a model, in the template that it was trained with."""

from collections.abc import Iterable, Iterator
from itertools import islice

from infctx.data.formats.template import ReplyBounds, Template
from infctx.data.formats.turns import Turn
from infctx.generate import TextGenerator


class Conversation:
    """Each reply follows the tokens that training would make of the turns so far, which need not be those drawn."""

    def __init__(self, writer: TextGenerator, template: Template, system: str | None = None) -> None:
        self._writer, self._template, self._bounds = writer, template, template.bounds()
        self._instructions = [Turn.of("system", system)] if system and system.strip() else []
        self._turns: list[Turn] = []
        self.was_cut = False
        """Whether the last reply reached `max_tokens` before its end."""

    def forget(self) -> None:
        self._turns = []

    def reply(self, message: str, max_tokens: int) -> Iterator[str]:
        """In pieces, as they are drawn. An exchange that is not read to its end is forgotten."""
        tokenizer, turns = self._writer.tokenizer, [*self._turns, Turn.of("user", message)]
        drawn = self._writer.tokens_after(self._template.prompt_tokens([*self._instructions, *turns], tokenizer))
        self.was_cut = False

        def until_end() -> Iterator[int]:
            for token in islice(drawn, max_tokens):
                if token == tokenizer.end_token:
                    return
                yield token
            self.was_cut = True

        pieces = []
        for piece in within_bounds(tokenizer.stream(until_end()), self._bounds):
            pieces.append(piece)
            yield piece
        if self._template.has_turns:
            self._turns = [*turns, Turn.of("assistant", "".join(pieces))]


def within_bounds(pieces: Iterable[str], bounds: ReplyBounds) -> Iterator[str]:
    """The reply alone. Text that may yet turn out to be its ending is held back until that is known."""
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
