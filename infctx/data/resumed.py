"""What the data needs to know of a run that goes on from a checkpoint."""

from dataclasses import dataclass

from infctx.data.store.fingerprint import digest
from infctx.mismatch import Mismatch, report_mismatch

RESUME_ON_SAVED = "Undo the change, or add --data.skip_datapath_setup=true to go on with the data that the run had."


@dataclass(frozen=True)
class ResumedRun:
    fingerprint: str | None
    """Of the data that the run had. None if another program saved that data."""
    trains: bool = True
    """False if the checkpoint is only measured, for which any data will do."""

    def had(self, saved: str | None) -> bool:
        """Whether the run had the dataset that was saved with this fingerprint."""
        return self.had_all_of(saved) or self.had_all_of(without_overlap_fingerprint(saved))

    def had_all_of(self, saved: str | None) -> bool:
        """Whether it had that dataset with every one of its test rows."""
        return self.fingerprint in (saved, swapped_fingerprint(saved))

    def report_change(self, cause: str, remedy: str) -> None:
        if self.trains:
            fact = f"The data has changed since the checkpoint was saved: {cause}."
            report_mismatch(Mismatch.RESUME_DATA, fact, remedy)


def swapped_fingerprint(saved: str | None) -> str | None:
    return saved and digest([saved, "swapped"])


def without_overlap_fingerprint(saved: str | None) -> str:
    """For a saved dataset that is opened without the test rows that are also training rows."""
    return digest([saved, "without overlap"])
