"""Count the rows that a build read, dropped and kept."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from infctx.console import counted

MOST_UNREAD_NAMES = 100


@dataclass
class DatasetStats:
    rows_read: int = 0
    rows_by_format: Counter[str] = field(default_factory=Counter)
    chunks: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    """Counts by reason. A reason is a phrase that follows a number and names the setting responsible."""
    kept: int = 0
    """The number of rows kept, or of chunks after rechunking."""
    selection: list[str] = field(default_factory=list)
    """Phrases that describe the rows that dataset_offset and dataset_length left unread."""
    arrangement: list[str] = field(default_factory=list)
    """Phrases that describe how the kept rows were split, sorted and packed."""
    unread: list[str] = field(default_factory=list)
    """The fields that some row filled and that its layout does not read."""
    preferences: int = 0
    """The number of rows whose chosen answer is trained and whose rejected answer is not."""
    reply_ends: Counter[str] = field(default_factory=Counter)
    """What ended the replies in chats: see `formats.rendering`."""

    @property
    def has_omissions(self) -> bool:
        """Whether anything in the rows that were read is not trained."""
        return bool(self.dropped or self.unread or self.preferences)

    def drop(self, count: int, reason: str) -> None:
        if count:
            self.dropped[reason] += int(count)

    def add(self, later: "DatasetStats") -> None:
        """Add what reading and tokenizing some later rows has counted."""
        self.rows_read += later.rows_read
        self.preferences += later.preferences
        self.rows_by_format.update(later.rows_by_format)
        self.dropped.update(later.dropped)
        self.reply_ends.update(later.reply_ends)
        if len(self.unread) < MOST_UNREAD_NAMES:
            self.unread += [name for name in later.unread if name not in self.unread]

    def summary(self) -> str:
        return "; ".join([*self._reading(), f"dropped {', '.join(_counts(self.dropped)) or 'none'}"])

    def lines(self) -> list[str]:
        dropped = [f"dropped {phrase}" for phrase in _counts(self.dropped) or ["none"]]
        kept = f"kept {counted(self.kept, 'chunk' if self.chunks else 'row')}"
        return [*self._reading(), *dropped, kept, *self.arrangement]

    def to_json(self) -> dict[str, object]:
        return vars(self)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "DatasetStats":
        counters: dict[str, Any] = {key: Counter(value) for key, value in saved.items() if isinstance(value, dict)}
        return cls(**(saved | counters))

    def _reading(self) -> Iterator[str]:
        yield from self.selection
        formats = f" ({', '.join(_counts(self.rows_by_format, 'as '))})" if self.rows_by_format else ""
        chunks = f", cut into {counted(self.chunks, 'chunk')}" if self.chunks else ""
        yield f"read {counted(self.rows_read, 'row')}{formats}{chunks}"
        if self.preferences:
            rows = f"{counted(self.preferences, 'row')} (model.objective: dpo learns from both)"
            yield f"trained the chosen answer, and not the rejected one, of {rows}"
        if self.unread:
            yield f"left unread: {', '.join(self.unread)}"


def _counts(counter: Counter[str], link: str = "") -> list[str]:
    return [f"{count:,} {link}{label}" for label, count in counter.most_common()]
