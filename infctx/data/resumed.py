"""Compare a dataset with the one that a resumed run was trained on."""

from dataclasses import dataclass

from infctx.data.store.fingerprint import digest
from infctx.mismatch import Mismatch, report_mismatch


@dataclass(frozen=True)
class ResumedRun:
    fingerprint: str | None
    """The fingerprint of the run's data. None if another program saved that data."""
    trains: bool = True
    """False if the checkpoint is only validated, which works on any data."""

    def had(self, saved: str | None) -> bool:
        """Return whether the run used the dataset that was saved with this fingerprint."""
        return self.had_all_of(saved) or self.had_all_of(without_overlap_fingerprint(saved))

    def had_all_of(self, saved: str | None) -> bool:
        """Return whether the run used that dataset with every one of its validation rows."""
        return self.fingerprint in (saved, swapped_fingerprint(saved))

    def report_change(self, cause: str, remedy: str) -> None:
        if self.trains:
            fact = f"The data has changed since the checkpoint was saved: {cause}."
            report_mismatch(Mismatch.RESUME_DATA, fact, remedy)


def swapped_fingerprint(saved: str | None) -> str | None:
    return saved and digest([saved, "swapped"])


def without_overlap_fingerprint(saved: str | None) -> str:
    """Return the fingerprint of a saved dataset without the validation rows that are also training rows."""
    return digest([saved, "without overlap"])
