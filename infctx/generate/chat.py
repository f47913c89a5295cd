"""A conversation with a model, in the template that it was trained with."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice

from infctx.data.formats.template import ReplyBounds, Template
from infctx.data.formats.types import CHAT, Json, Role, Turn
from infctx.errors import UserError
from infctx.generate import TextGenerator
from infctx.tokenizer import Tokenizer

# How RWKV-7 G1 is told to think or not to. The last > is left to the model, as it may join the text after it.
_REPLY_STARTS = {None: "", True: "<think", False: "<think></think"}


@dataclass(frozen=True)
class Prompter:
    """Writes the prompt for a reply, and finds the reply in what the model writes after it."""

    template: Template = field(default_factory=Template)
    system: str | None = None
    tools: Sequence[Json] = ()
    think: bool | None = None
    """None leaves it to the model."""

    def __post_init__(self) -> None:
        if self.tools:
            self._require_tools()

    def tokens(self, turns: Sequence[Turn], tokenizer: Tokenizer, tools: Sequence[Json] = ()) -> list[int]:
        """Return the prompt after these turns. Their own system turn and `tools` take the place of the default ones."""
        template, roles = self.template, [turn.role for turn in turns]
        if tools or "tool" in roles:
            self._require_tools()
        if "assistant" in roles and not template.has_turns:
            raise UserError(f"The model's {template.format} template has no earlier turns. Pass only the last message.")
        if "system" in roles and not template.takes_system:
            raise UserError(f"The model's {template.format} template has no system text. Put it in the message.")
        if self.system and self.system.strip() and "system" not in roles:
            turns = [Turn.of("system", self.system), *turns]
        return template.prompt_tokens(turns, tokenizer, tools or self.tools) + self.reply_start(tokenizer)

    def reply_start(self, tokenizer: Tokenizer) -> list[int]:
        start = _REPLY_STARTS[self.think]
        return tokenizer.encode(self.template.bounds().opening + start) if start else []

    @cached_property
    def bounds(self) -> ReplyBounds:
        if self.think is None:
            return self.template.bounds()
        # Reasoning has blank lines, even if no trained reply had one.
        return self.template.ending_at_labels().bounds()._replace(opening="")

    def reply_in(self, pieces: Iterable[str]) -> Iterator[str]:
        """Yield the reply in the sampled text: with its reasoning, but without an empty block of it."""
        pieces = within_bounds(pieces, self.bounds)
        if self.think is not False:
            yield from chain([_REPLY_STARTS[True]] if self.think else [], pieces)
            return
        start = ""
        for piece in pieces:
            start += piece
            if text := start.removeprefix(">").lstrip():
                yield text
                break
        yield from pieces

    def _require_tools(self) -> None:
        if self.template.format != CHAT:
            raise UserError(
                f"The model's {self.template.format} template has no place for tools. Describe them in the message, "
                "or name a config with chats in -c."
            )


@dataclass
class Conversation:
    """Before each reply, the history is tokenized as in training, which may differ from the sampled tokens."""

    generator: TextGenerator
    prompter: Prompter
    history: Sequence[Turn] = ()
    was_cut: bool = False
    """Whether the last reply reached `max_tokens` before its end."""

    def reply(self, message: str, max_tokens: int, role: Role = "user") -> Iterator[str]:
        """Yield the reply in pieces as it is sampled. It enters the history only if it is read to its end."""
        tokenizer, turns = self.generator.tokenizer, [*self.history, Turn.of(role, message)]
        sampled = self.generator.tokens_after(self.prompter.tokens(turns, tokenizer))
        self.was_cut = False

        def until_end() -> Iterator[int]:
            for token in islice(sampled, max_tokens):
                if token == tokenizer.end_token:
                    return
                yield token
            self.was_cut = True

        pieces = []
        for piece in self.prompter.reply_in(tokenizer.stream(until_end())):
            pieces.append(piece)
            yield piece
        if self.prompter.template.has_turns:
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
