"""`PreparedData`: the open splits of a saved dataset, with its statistics."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from infctx.config.data import DataOptions
from infctx.config.preference import PreferenceRows
from infctx.console import counted
from infctx.data.resumed import swapped_fingerprint, without_overlap_fingerprint
from infctx.data.stats import DatasetStats
from infctx.data.store.dataset import Split, check_token_ids, data_files, open_dataset
from infctx.data.store.fingerprint import hash_files
from infctx.data.store.manifest import Manifest
from infctx.errors import UserError

log = logging.getLogger(__name__)

_PERCENTILES = {"shortest": 0, "10%": 10, "median": 50, "90%": 90, "99%": 99, "longest": 100}


@dataclass(frozen=True)
class PreparedData:
    train: Split
    test: Split
    """Empty if there is nothing to hold out, or if another program saved the dataset without test rows."""
    fingerprint: str | None
    """Changes whenever the rows may have changed. None if another program saved the dataset and all of it is used."""
    tokenizer: str | None
    """The name of the tokenizer that made the ids. None if another program saved the dataset."""
    is_sorted: bool = False
    """Whether the training rows are sorted by length, and so must not be shuffled."""
    directory: Path = field(default_factory=Path)
    manifest: Manifest | None = None
    test_entries: list[str] | None = None
    """The name of the datapack entry that each test row came from, by `Sample.row`. None if that is not known."""

    @classmethod
    def open(
        cls, directory: Path, manifest: Manifest | None, vocab_size: int | None, name: str | None = None
    ) -> "PreparedData":
        """Map the dataset and check its token ids against the model. Messages use `name` in place of the directory."""
        train, test = open_dataset(directory, name)
        if not train:
            raise UserError(
                f"Nothing in {train.name} can be trained: a row needs an attention_mask of 1 after its first token. "
                "Check data.data_path."
            )
        for split in (train, test):
            check_token_ids(split, vocab_size, manifest.tokenizer if manifest else None)
        if manifest is None:
            return cls(train, test, None, None, directory=directory)
        counts = zip(manifest.entry_names or (), manifest.entry_test_rows or (), strict=False)
        entries = [name for name, rows in counts for _ in range(rows)] or None
        return cls(
            train, test, manifest.fingerprint, manifest.tokenizer, manifest.is_sorted, directory, manifest, entries
        )

    @property
    def stats(self) -> dict[str, DatasetStats]:
        """The statistics of each part of the source, by title. Empty if another program saved the dataset."""
        return self.manifest.accounts if self.manifest else {}

    @property
    def preference_rows(self) -> PreferenceRows | None:
        return self.manifest.preference_rows if self.manifest else None

    def describe(self) -> str:
        """Return the report that `infctx prepare` prints: rows read and dropped, token counts and row lengths."""
        sections = {title: stats.lines() for title, stats in self.stats.items()}
        sections |= {"For training": _split_lines(self.train), "For validation": _split_lines(self.test)}
        return "\n".join("\n  ".join([f"{title}:", *lines]) for title, lines in sections.items())

    def without_overlap(self) -> "PreparedData":
        """Leave out the test rows that are also training rows, for a dataset that was split without comparing them."""
        is_trained = self.test.also_in(self.train)
        if not is_trained.any():
            return self
        log.warning(
            f"Left out {int(is_trained.sum()):,} of the {len(self.test):,} rows in {self.test.name}: they are also "
            "training rows. A build from the source, in a new data_path, keeps such copies out of training instead."
        )
        fingerprint = without_overlap_fingerprint(self.fingerprint)
        return replace(self, test=self.test.without(is_trained), fingerprint=fingerprint)

    def swapped(self) -> "PreparedData":
        """Exchange the splits, for dataloader_swap_train_test_split. Other rows train, so the fingerprint changes."""
        if not self.test:
            raise UserError(
                "data.dataloader_swap_train_test_split is true, but there are no test rows. Set it to false."
            )
        log.warning(
            f"data.dataloader_swap_train_test_split is true, so the {len(self.test):,} test rows are trained on, "
            f"and the {len(self.train):,} training rows serve for validation."
        )
        fingerprint = swapped_fingerprint(self.fingerprint)
        return replace(
            self, train=self.test, test=self.train, fingerprint=fingerprint, is_sorted=False, test_entries=None
        )


def foreign_content(directory: Path, options: DataOptions, known: dict[str, str]) -> tuple[object, dict[str, str]]:
    """Hash the files of another program's dataset, in place of a fingerprint. `known` is as in `hash_files`."""
    hashes, settled = hash_files(data_files(directory), known)
    return [hashes, options.dataloader_swap_train_test_split], settled


def _split_lines(split: Split) -> list[str]:
    lines = [counted(len(split), "row")]
    if split.rows_without_target:
        lines.append(f"left out {split.rows_without_target:,} saved rows with no trained token")
    if len(split):
        masked = split.tokens - split.targets
        lines.append(f"{split.tokens:,} tokens: {split.targets:,} trained, {masked:,} masked (only read)")
        lengths = np.percentile(split.lengths, list(_PERCENTILES.values()), method="nearest")
        shown = (f"{label} {length:,}" for label, length in zip(_PERCENTILES, lengths, strict=True))
        lines.append(f"tokens in a row: {'; '.join(shown)}")
    return lines
