"""Count the rows that a build read, dropped and kept."""

from collections import Counter
from copy import copy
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
    """What ended the replies in chats: see `formats.reply_ends`."""

    @property
    def has_omissions(self) -> bool:
        """Whether anything in the rows that were read is not trained."""
        return bool(self.dropped or self.unread or self.preferences)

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
        return "; ".join(
            [*self.selection, self._read(), *self._left_out(), f"dropped {_counts(self.dropped) or 'none'}"]
        )

    def lines(self) -> list[str]:
        dropped = [f"dropped {count:,} {reason}" for reason, count in self.dropped.most_common()] or ["dropped none"]
        kept = f"kept {counted(self.kept, 'chunk' if self.chunks else 'row')}"
        return [*self.selection, self._read(), *self._left_out(), *dropped, kept, *self.arrangement]

    def to_json(self) -> dict[str, Any]:
        return {key: copy(value) for key, value in vars(self).items()}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "DatasetStats":
        counters: dict[str, Any] = {key: Counter(value) for key, value in saved.items() if isinstance(value, dict)}
        return cls(**(saved | counters))

    def _read(self) -> str:
        formats = f" ({_counts(self.rows_by_format, 'as ')})" if self.rows_by_format else ""
        chunks = f", cut into {counted(self.chunks, 'chunk')}" if self.chunks else ""
        return f"read {counted(self.rows_read, 'row')}{formats}{chunks}"

    def _left_out(self) -> list[str]:
        phrases = []
        if self.preferences:
            phrases.append(
                f"trained the chosen answer, and not the rejected one, of {counted(self.preferences, 'row')} "
                "(model.objective: dpo learns from both)"
            )
        if self.unread:
            phrases.append(f"left unread: {', '.join(self.unread)}")
        return phrases


def _counts(counter: Counter[str], link: str = "") -> str:
    return ", ".join(f"{count:,} {link}{label}" for label, count in counter.most_common())
