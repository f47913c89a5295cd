"""`PreparedData`: the open splits of a saved dataset, with its statistics."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from infctx.config.data import DataOptions
from infctx.config.preference import PreferenceRows
from infctx.console import counted
from infctx.data.stats import DatasetStats
from infctx.data.store.dataset import Split, check_token_ids, data_files, open_dataset
from infctx.data.store.directory import Manifest
from infctx.data.store.fingerprint import hash_files, swapped_fingerprint, without_overlap_fingerprint
from infctx.errors import UserError

log = logging.getLogger(__name__)

_PERCENTILES = {"shortest": 0, "10%": 10, "median": 50, "90%": 90, "99%": 99, "longest": 100}


@dataclass(frozen=True)
class PreparedData:
    """Where another program saved the dataset, the fields after `directory` have their defaults."""

    train: Split
    test: Split
    """The validation rows. There may be none."""
    directory: Path
    manifest: Manifest | None = None
    fingerprint: str | None = None
    """Changes whenever the rows may have changed."""
    tokenizer: str | None = None
    """The name of the tokenizer that made the ids."""
    is_sorted: bool = False
    """Whether the training rows are sorted by length, and so must not be shuffled."""
    test_entries: list[str] | None = None
    """The name of the datapack entry that each validation row came from, by `Sample.row`."""

    @classmethod
    def open(cls, directory: Path, saved: Manifest | None, vocab_size: int | None, name: str | None) -> "PreparedData":
        """Map the dataset and check its token ids against the model. Messages use `name` in place of the directory."""
        train, test = open_dataset(directory, name)
        if not train:
            raise UserError(
                f"Nothing in {train.name} can be trained: a row needs an attention_mask of 1 after its first token. "
                "Check data.data_path."
            )
        for split in (train, test):
            check_token_ids(split, vocab_size, saved.tokenizer if saved else None)
        if saved is None:
            return cls(train, test, directory)
        counts = zip(saved.entry_names or (), saved.entry_test_rows or (), strict=False)
        entries = [entry for entry, rows in counts for _ in range(rows)] or None
        return cls(train, test, directory, saved, saved.fingerprint, saved.tokenizer, saved.is_sorted, entries)

    @property
    def stats(self) -> dict[str, DatasetStats]:
        """The statistics of each part of the source, by title."""
        return self.manifest.accounts if self.manifest else {}

    @property
    def preference_rows(self) -> PreferenceRows | None:
        return self.manifest.preference_rows if self.manifest else None

    def describe(self) -> str:
        """Return the report that `infctx prepare` prints: rows read and dropped, token counts and row lengths."""
        sections = [(title, *stats.lines()) for title, stats in self.stats.items()]
        sections += [("For training", *_split_lines(self.train)), ("For validation", *_split_lines(self.test))]
        return "\n".join("\n  ".join([f"{title}:", *lines]) for title, *lines in sections)

    def without_overlap(self) -> "PreparedData":
        """Leave out the validation rows that are also training rows, if the split was made without comparing them."""
        test = self.test.without_rows_of(self.train)
        if len(test) == len(self.test):
            return self
        log.warning(
            f"Left out {len(self.test) - len(test):,} of the {len(self.test):,} rows in {test.name}: they are also "
            "training rows. A build from the source, in a new data_path, keeps such copies out of training instead."
        )
        return replace(self, test=test, fingerprint=without_overlap_fingerprint(self.fingerprint))

    def swapped(self) -> "PreparedData":
        """Exchange the splits. Other rows train, so the fingerprint changes."""
        key = "data.dataloader_swap_train_test_split"
        if not self.test:
            raise UserError(f"{key} is true, but there are no validation rows. Set it to false.")
        log.warning(
            f"{key} is true, so the {len(self.test):,} validation rows are trained on, "
            f"and the {len(self.train):,} training rows serve for validation."
        )
        changed = swapped_fingerprint(self.fingerprint)
        return replace(self, train=self.test, test=self.train, fingerprint=changed, is_sorted=False, test_entries=None)


def foreign_content(directory: Path, options: DataOptions, known: dict[str, str]) -> tuple[object, dict[str, str]]:
    """Hash the files of another program's dataset, in place of a fingerprint. `known` is as in `hash_files`."""
    hashes, settled = hash_files(data_files(directory), known)
    return [hashes, options.dataloader_swap_train_test_split], settled


def _split_lines(split: Split) -> Iterator[str]:
    yield counted(len(split), "row")
    if split.rows_without_target:
        yield f"left out {split.rows_without_target:,} saved rows with no trained token"
    if len(split):
        yield f"{split.tokens:,} tokens: {split.targets:,} trained, {split.tokens - split.targets:,} masked (only read)"
        lengths = np.percentile(split.lengths, list(_PERCENTILES.values()), method="nearest")
        yield "tokens in a row: " + "; ".join(map("{} {:,}".format, _PERCENTILES, lengths))
