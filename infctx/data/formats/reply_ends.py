"""Count what ends the replies in a dataset while it is tokenized. The recorded template takes its stops from this."""

from collections import Counter
from functools import cached_property

import numpy as np

from infctx.data.formats.rendering import ChatStyle
from infctx.data.formats.types import Role, Spans
from infctx.tokenizer import Tokenizer

# The keys of `DatasetStats.reply_ends`, which manifests store.
_SEPARATED = "replies followed by the separator"
_HOLDING = "answers that hold the turn ending"
_BEFORE = "replies before "
_TOKEN = "chats whose replies end in token "
_OTHER_TOKENS = "rows in which no one token ends the replies"


class ReplyEndCounter:
    def __init__(self, style: ChatStyle, tokenizer: Tokenizer, counts: Counter[str]) -> None:
        self._style, self._tokenizer, self._counts = style, tokenizer, counts

    def add(self, document: Spans, tokens: np.ndarray, mask: np.ndarray) -> None:
        counts, replies, (stop, token) = self._counts, document.replies, self._stop
        # A chat model also learns its paragraphs from answers in other formats.
        answers = [text for text, _, _ in replies] or [span.text.strip() for span in document.spans if span.train]
        if holding := sum(self._style.turn_ending in answer for answer in answers):
            counts[_HOLDING] += holding
        if is_within := token is not None and any(stop in answer for answer in answers):
            counts[_OTHER_TOKENS] += 1
        if not replies:
            return
        counts.update(_BEFORE + role for _, _, role in replies if role)
        if separated := sum(is_separated for _, is_separated, _ in replies):
            counts[_SEPARATED] += separated
        expected = len(replies) if stop == self._style.suffix else separated
        if token is not None and expected and not is_within:
            # The text before can take a part of the stop into its own last token, as the Chinese full stop does.
            is_whole = np.count_nonzero(tokens[mask] == token) == expected
            counts[f"{_TOKEN}{token}" if is_whole else _OTHER_TOKENS] += 1

    @cached_property
    def _stop(self) -> tuple[str, int | None]:
        """The suffix or the whole turn ending, with its token, if one of them is a single token."""
        texts = filter(None, (self._style.suffix, self._style.turn_ending))
        encoded = ((text, self._tokenizer.encode(text)) for text in texts)
        return next(((text, tokens[0]) for text, tokens in encoded if len(tokens) == 1), ("", None))


def reply_ends(counts: Counter[str]) -> tuple[bool, int | None, list[Role]]:
    """Return a `Template`'s separator_ends_reply, reply_end_token and next_roles."""
    tokens = [int(key.removeprefix(_TOKEN)) for key in counts if key.startswith(_TOKEN)]
    token = tokens[0] if len(tokens) == 1 and not counts[_OTHER_TOKENS] else None
    roles: list[Role] = ["user", "tool", "system", "assistant"]
    return counts[_SEPARATED] > 0 and not counts[_HOLDING], token, [role for role in roles if counts[_BEFORE + role]]
