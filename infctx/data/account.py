"""What became of the rows during a build."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Account:
    rows_read: int = 0
    rows_by_format: Counter[str] = field(default_factory=Counter)
    chunks: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    """By reason: a phrase that reads well after a number, and names the setting responsible."""

    def summary(self) -> str:
        formats = f" ({_counts(self.rows_by_format, 'as ')})" if self.rows_by_format else ""
        chunks = f", cut into {self.chunks:,} chunks" if self.chunks else ""
        return f"read {self.rows_read:,} rows{formats}{chunks}; dropped {_counts(self.dropped) or 'none'}"


def _counts(counter: Counter[str], link: str = "") -> str:
    return ", ".join(f"{count:,} {link}{label}" for label, count in counter.most_common())
