"""Conversations in a layout that the conversation_* keys describe: iopairs and sender."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from infctx.config.data_format import ConversationOptions
from infctx.data.formats.cells import Cells, by_plain_name, plain
from infctx.data.formats.chat import SPEAKERS_BY_ROLE
from infctx.data.formats.content import text_of
from infctx.data.formats.flags import is_trained
from infctx.data.formats.notices import ANSWER_NAMES
from infctx.data.formats.spans import Dropped, Span, Spans, unescape

USUAL_COLUMNS = ("conversation", "conversations", "messages")
_ASKING = {*SPEAKERS_BY_ROLE["system"], *SPEAKERS_BY_ROLE["user"], *SPEAKERS_BY_ROLE["tool"]}
_ANSWERING = {*SPEAKERS_BY_ROLE["assistant"], *ANSWER_NAMES}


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
        self._speakers: set[str] = set()
        self.unlisted: set[str] = set()
        """The speakers so far that the mask does not list, and that are therefore trained."""

    def spans(self, cells: Cells) -> Spans | Dropped | None:
        """None if the row has no conversation."""
        column = cells.first(self.columns)
        if column is None:
            return None
        spans, trained = [], []
        for turn in cells.objects(column, "turn"):
            is_wanted = is_trained(turn, strict=False)
            for speaker, prefix, text in self._utterances(turn):
                self._speakers.add(speaker)
                train = is_wanted and bool(self.mask.get(speaker, True))
                spans += [Span(prefix, True), Span(text, train), Span(self._suffixes.get(speaker, ""), True)]
                if text.strip():
                    trained.append(train)
        if self.mask and (unlisted := self._speakers - self.mask.keys() - self.unlisted):
            self._check_unlisted(cells, unlisted)
            self.unlisted |= unlisted
        if not any(trained):
            return Dropped(f"conversations with no text that data.{self.mask_key} trains")
        return Spans([*spans, Span(self._ending, True)], train_end=trained[-1])

    def _check_unlisted(self, cells: Cells, unlisted: set[str]) -> None:
        """Stop where the mask was surely meant to cover a speaker, rather than to leave it trained."""
        doubtful = unlisted & _ASKING
        if self.name == "iopairs":  # A field that no key mentions, such as an id.
            doubtful |= unlisted - _ANSWERING - self._prefixes.keys() - self._suffixes.keys()
            if len(self._speakers - self.mask.keys()) == 1 and not any(self.mask.values()):
                doubtful &= _ASKING  # It is the only field left to train.
        if not all(self.mask.values()) and self._speakers.isdisjoint(self.mask):
            doubtful |= unlisted - _ANSWERING
        if doubtful:
            mask = {name: bool(train) for name, train in self.mask.items()}
            mask |= {name: name not in doubtful for name in sorted(unlisted)}
            raise cells.error(
                f"data.{self.mask_key} does not list {sorted(doubtful)}, so that text would be trained. Give each name "
                "true to train it or false not to, as in this line under data:\n"
                f"  {self.mask_key}: {json.dumps(mask, ensure_ascii=False)}"
            )

    def _by_field(self, turn: Cells) -> Iterator[_Utterance]:
        for name in turn.names:
            is_flag = name in turn.read and name not in self._prefixes and name not in self.mask
            if turn.get(name) is not None and not is_flag:  # A table gives a turn the others' fields, as nulls.
                yield _Utterance(name, self._prefixes.get(name, ""), text_of(turn, name))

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
                yield _Utterance(plain(sender), prefix, text_of(turn, name))


def _texts(options: ConversationOptions, key: str) -> dict[str, str]:
    key = f"conversation_{key}"
    return {name: unescape(text) for name, text in by_plain_name(key, getattr(options, key)).items()}
