"""Conversations in a layout that the conversation_* keys describe: iopairs and sender."""

from collections.abc import Iterator
from typing import NamedTuple

from infctx.data.formats.cells import Cells, by_plain_name, plain
from infctx.data.formats.spans import Dropped, Span, Spans, unescape
from infctx.options.data_format import ConversationOptions

USUAL_COLUMNS = ("conversation", "conversations", "messages")


class _Utterance(NamedTuple):
    speaker: str
    """What the mask and the suffix are looked up by: the field's name for iopairs."""
    prefix: str
    text: str


class Conversations:
    def __init__(self, options: ConversationOptions) -> None:
        self.name = str(options.conversation_format)
        self.columns = (plain(options.conversation_key),) if options.conversation_key else USUAL_COLUMNS
        by_sender = self.name == "sender"
        self._utterances = self._by_sender if by_sender else self._by_field
        self.mask_key = "conversation_sender_mask" if by_sender else "conversation_input_key_mask"
        self.mask = by_plain_name(self.mask_key, getattr(options, self.mask_key))
        self._prefixes = _texts(options, "input_key_map" if by_sender else "input_key_prefix_map")
        self._suffixes = _texts(options, "sender_suffix")
        self._labels = _texts(options, "sender_value_map")
        self._sender_key = plain(options.conversation_sender_key)
        self._ending = unescape(options.conversation_end_of_conversation)
        self.speakers: set[str] = set()
        """All that the rows so far have had."""

    def spans(self, cells: Cells) -> Spans | Dropped | None:
        """None if the row has no conversation."""
        column = cells.first(self.columns)
        if column is None:
            return None
        spans, trained = [], []
        for turn in cells.objects(column, "turn"):
            for speaker, prefix, text in self._utterances(turn):
                self.speakers.add(speaker)
                train = bool(self.mask.get(speaker, True))
                spans += [Span(prefix, True), Span(text, train), Span(self._suffixes.get(speaker, ""), True)]
                if text.strip():
                    trained.append(train)
        if not any(trained):
            return Dropped(f"conversations with no text that data.{self.mask_key} trains")
        return Spans([*spans, Span(self._ending, True)], train_end=trained[-1])

    def _by_field(self, turn: Cells) -> Iterator[_Utterance]:
        for name in turn.names:
            if turn.get(name) is not None:  # A table gives every turn the fields of all the others, as nulls.
                yield _Utterance(name, self._prefixes.get(name, ""), turn.text(name))

    def _by_sender(self, turn: Cells) -> Iterator[_Utterance]:
        sender = turn.text(self._sender_key)
        if not sender:
            raise turn.error(
                f"the field {self._sender_key!r} (data.conversation_sender_key) is missing or empty. "
                f"The turn has the fields {list(turn.values)}."
            )
        if self._prefixes.keys().isdisjoint(turn.names):
            raise turn.error(
                f"none of the fields {list(self._prefixes)} (data.conversation_input_key_map) is there. "
                f"The turn has the fields {list(turn.values)}."
            )
        label = self._labels.get(plain(sender)) if self._labels else sender
        for name, template in self._prefixes.items():
            if turn.get(name) is not None:
                prefix = "" if label is None else template.replace("{sender}", label)
                yield _Utterance(plain(sender), prefix, turn.text(name))


def _texts(options: ConversationOptions, key: str) -> dict[str, str]:
    key = f"conversation_{key}"
    return {name: unescape(text) for name, text in by_plain_name(key, getattr(options, key)).items()}
