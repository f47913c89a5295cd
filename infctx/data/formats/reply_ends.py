"""Count what ends the replies in a dataset while it is tokenized. The recorded template takes its stops from this."""

from collections import Counter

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
        self._stop: tuple[str, int | None] | None = None

    def add(self, document: Spans, tokens: np.ndarray, mask: np.ndarray) -> None:
        counts, replies, (stop, token) = self._counts, document.replies, self._stop_token()
        # A chat model also learns its paragraphs from answers in other formats.
        answers = [reply.text for reply in replies] or [span.text.strip() for span in document.spans if span.train]
        if holding := sum(self._style.turn_ending in answer for answer in answers):
            counts[_HOLDING] += holding
        is_within = token is not None and any(stop in answer for answer in answers)
        if is_within:
            counts[_OTHER_TOKENS] += 1
        if not replies:
            return
        counts.update(_BEFORE + reply.next_role for reply in replies if reply.next_role)
        if separated := sum(reply.is_separated for reply in replies):
            counts[_SEPARATED] += separated
        expected = len(replies) if stop == self._style.suffix else separated
        if token is not None and expected and not is_within:
            # The text before can take a part of the stop into its own last token, as the Chinese full stop does.
            is_whole = np.count_nonzero(tokens[mask] == token) == expected
            counts[f"{_TOKEN}{token}" if is_whole else _OTHER_TOKENS] += 1

    def _stop_token(self) -> tuple[str, int | None]:
        """Return the suffix or the whole turn ending, if one of them is a single token."""
        if self._stop is None:
            texts = filter(None, (self._style.suffix, self._style.turn_ending))
            encoded = ((text, self._tokenizer.encode(text)) for text in texts)
            self._stop = next(((text, tokens[0]) for text, tokens in encoded if len(tokens) == 1), ("", None))
        return self._stop


def separator_ends_reply(counts: Counter[str]) -> bool:
    return counts[_SEPARATED] > 0 and not counts[_HOLDING]


def reply_end_token(counts: Counter[str]) -> int | None:
    """Return the token that ended every reply in mid-chat and occurred within none, if there is one."""
    tokens = [int(key.removeprefix(_TOKEN)) for key in counts if key.startswith(_TOKEN)]
    return tokens[0] if len(tokens) == 1 and not counts[_OTHER_TOKENS] else None


def next_roles(counts: Counter[str]) -> list[Role]:
    """Return the roles that spoke after a reply."""
    roles: list[Role] = ["user", "tool", "system", "assistant"]
    return [role for role in roles if counts[_BEFORE + role]]
