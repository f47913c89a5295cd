"""Mix a datapack's prepared entries into one dataset, in which no entry trains on what another holds out."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from infctx.config.data import DataOptions
from infctx.console import counted
from infctx.data.datapack.amounts import chosen_rows, rough_weights
from infctx.data.datapack.config import Datapack, Entry, naming
from infctx.data.holdout import other_validation_remedy
from infctx.data.metadata import mixed_template, stored_template
from infctx.data.overlap import HashSet, copied_passages, found_in
from infctx.data.packing import SHUFFLE_SEED
from infctx.data.stats import DatasetStats
from infctx.data.store.dataset import write_dataset
from infctx.data.store.fingerprint import digest
from infctx.data.store.manifest import FORMAT_VERSION, Manifest, file_sizes
from infctx.data.store.prepared import PreparedData, foreign_content
from infctx.data.store.spool import RowOrder, Spool, spooling
from infctx.errors import UserError
from infctx.tokenizer import MODEL_VOCAB_SIZES

log = logging.getLogger(__name__)

_SHARE_TOLERANCE = 0.1


@dataclass(frozen=True)
class Part:
    """An entry with its prepared data."""

    entry: Entry
    data: PreparedData

    @property
    def is_rechunked(self) -> bool:
        return any(stats.chunks for stats in self.data.stats.values())

    @property
    def has_own_test(self) -> bool:
        manifest = self.data.manifest
        return manifest is None or manifest.has_own_test or self.entry.options.dataloader_swap_train_test_split

    def stats(self) -> dict[str, DatasetStats]:
        """Return copies of the entry's statistics, under the titles that they have in the datapack."""
        by_title = {title: DatasetStats.from_json(stats.to_json()) for title, stats in self.data.stats.items()}
        if not by_title:
            train, test = self.data.train, self.data.test
            kept, left_out = len(train) + len(test), train.rows_without_target + test.rows_without_target
            by_title["Saved data"] = stats = DatasetStats(rows_read=kept + left_out, kept=kept)
            stats.dropped += Counter({"rows with no trained token": left_out})
        return {f"{title} of {self.entry.label}": stats for title, stats in by_title.items()}


@dataclass
class _Spooled:
    """An entry's rows, by their numbers in the spool."""

    part: Part
    train: np.ndarray
    test: np.ndarray
    dropped: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class DatapackBuild:
    """The mixed dataset that a datapack asks for. Planning it prepares each entry."""

    datapack: Datapack
    parts: list[Part]
    fingerprint: str
    source_hashes: dict[str, str]

    @classmethod
    def plan(
        cls, datapack: Datapack, prepare_entry: Callable[[DataOptions], PreparedData], saved: Manifest | None
    ) -> "DatapackBuild":
        parts: list[Part] = []
        source_hashes: dict[str, str] = {}
        inputs: list[object] = [FORMAT_VERSION, datapack.mixing_mode]
        for entry in datapack.entries:
            log.info(f"Preparing the datapack's {entry.label}.")
            with naming(entry.label):
                parts.append(Part(entry, data := prepare_entry(entry.options)))
                if data.preference_rows:
                    raise UserError(
                        "Its rows are for preference tuning, which a datapack cannot mix. Put the files in one "
                        "directory, and name that in data.source_data_dir."
                    )
            known = _with_known_tokenizer(parts)
            _check_one_tokenizer([(label, each.tokenizer, each.tokenizer_identity) for label, each in known])
            content: object = data.fingerprint
            if data.manifest is None:
                content, settled = foreign_content(data.directory, entry.options, saved.source_hashes if saved else {})
                source_hashes |= settled
            inputs.append([content, entry.amount])

        build = cls(datapack, parts, digest(inputs), source_hashes)
        if not build.is_sorted and any(part.data.is_sorted for part in parts):
            log.warning(
                "sort_by_length has no effect in a datapack unless mixing_mode is concat and every entry sorts."
            )
        if known and len(known) < len(parts):
            unknown = ", ".join(part.entry.label for part in parts if part.entry.label not in dict(known))
            log.warning(
                f"Nothing says which tokenizer made the datapack's {unknown}. It must be {known[0][1].tokenizer!r}."
            )
        return build

    @property
    def is_sorted(self) -> bool:
        return self.datapack.mixing_mode == "concat" and all(part.data.is_sorted for part in self.parts)

    def announcement(self, target: str) -> str:
        return f"Mixing {counted(len(self.parts), 'dataset')} into {target}"

    def refreshed(self, saved: Manifest) -> Manifest:
        """Update the fields of an up-to-date dataset's manifest that can change without changing its rows."""
        titles = (title for part in self.parts for title in part.stats())  # An entry may have been renamed.
        known, entries = _with_known_tokenizer(self.parts), self.datapack.entries
        weights = rough_weights(entries, [part.data.train.tokens for part in self.parts])
        manifests = [part.data.manifest for part in self.parts]
        names = [entry.name for entry in entries]
        if len(set(names)) < len(names):
            names = [f"{number}-{name}" for number, name in enumerate(names)]
        return replace(
            saved,
            entry_names=names,
            accounts=dict(zip(titles, saved.accounts.values(), strict=True)),
            source_hashes=self.source_hashes,
            tokenizer_settings=known[0][1].tokenizer_settings if known else None,
            template=stored_template(mixed_template(zip(manifests, weights, strict=True))),
        )

    def write(self, directory: Path) -> Manifest:
        """Write the mixed splits into an empty directory, and return their manifest."""
        stats, test_rows = _mix(directory, self.datapack, self.parts, self.fingerprint)
        first = next((manifest for _, manifest in _with_known_tokenizer(self.parts)), None)
        manifest = Manifest(
            fingerprint=self.fingerprint,
            tokenizer=first.tokenizer if first else "binidx",  # The name for ids that came ready-made.
            tokenizer_vocab_size=first.tokenizer_vocab_size if first else 0,
            tokenizer_identity=first.tokenizer_identity if first else "",
            end_token=first.end_token if first else 0,
            accounts=stats,
            is_sorted=self.is_sorted,
            entry_test_rows=test_rows,
            source_hashes=self.source_hashes,
            files=file_sizes(directory),
        )
        return self.refreshed(manifest)


def check_tokenizer_names(datapack: Datapack) -> None:
    """Stop at once if the entries name different built-in tokenizers, rather than after hours of building."""
    named = ((entry.label, entry.options.tokenizer) for entry in datapack.entries if entry.options.source)
    _check_one_tokenizer([(label, name, name) for label, name in named if name in MODEL_VOCAB_SIZES])


def _with_known_tokenizer(parts: list[Part]) -> list[tuple[str, Manifest]]:
    manifests = ((part.entry.label, part.data.manifest) for part in parts)
    return [(label, manifest) for label, manifest in manifests if manifest and manifest.tokenizer != "binidx"]


def _check_one_tokenizer(tokenizers: list[tuple[str, str, str]]) -> None:
    """Stop unless all (entry label, tokenizer name, identity) triples agree in the name or in the identity."""
    for label, name, identity in tokenizers:
        first_label, first_name, first_identity = tokenizers[0]
        if name != first_name and (identity != first_identity or not identity):
            raise UserError(
                f"The datapack's {first_label} has the tokenizer {first_name!r}, but its {label} has {name!r}. "
                "One model cannot read both: set tokenizer once, under default, and build every entry with it."
            )


def _mix(
    directory: Path, datapack: Datapack, parts: list[Part], fingerprint: str
) -> tuple[dict[str, DatasetStats], list[int]]:
    """Write the mixed dataset into the empty `directory`. Return its statistics, and each entry's test row count."""
    with spooling(directory / "spool") as spool:
        entries = [
            _Spooled(part, spool.extend(part.data.train.flat_rows()), spool.extend(part.data.test.flat_rows()))
            for part in tqdm(parts, desc="Mixing", unit=" datasets", disable=None, leave=False)
        ]
        if len(entries) > 1:
            _separate(spool, entries)
        chosen = chosen_rows(datapack.entries, [spool.lengths(each.train) for each in entries])
        taken = [each.train[rows] for each, rows in zip(entries, chosen, strict=True)]
        stats, train = _account(spool, entries, taken), np.concatenate(taken)
        if datapack.mixing_mode == "shuffle":
            train = np.random.default_rng(SHUFFLE_SEED).permutation(train)
        max_rows = min(part.entry.options.processing_max_batch_size for part in parts)
        orders = {"train": train, "test": np.concatenate([each.test for each in entries])}
        splits = {name: spool.blocks(RowOrder(order), max_rows) for name, order in orders.items()}
        write_dataset(directory, splits, fingerprint, with_starts=any(part.data.train.has_starts for part in parts))
    return stats, [len(each.test) for each in entries]


def _account(spool: Spool, entries: list[_Spooled], taken: list[np.ndarray]) -> dict[str, DatasetStats]:
    """Return the entries' statistics, with the rows that each gave and its final share."""
    tokens = np.array([spool.lengths(rows).sum() for rows in taken])
    targets = np.array([spool.targets(rows) for rows in taken])
    account: dict[str, DatasetStats] = {}
    for each, rows, share, trained in zip(entries, taken, tokens / tokens.sum(), targets / targets.sum(), strict=True):
        by_title, entry = each.part.stats(), each.part.entry
        first = next(iter(by_title.values()))
        first.dropped += each.dropped
        amount = f"dataset_share {entry.share:g}" if entry.share else f"dataset_weight {entry.weight:g}"
        first.arrangement += [
            f"gave the datapack {len(rows):,} training rows, from {len(each.train):,} at {amount}",
            f"its share is {100 * share:.3g}% of the tokens, and {100 * trained:.3g}% of the trained tokens",
        ]
        if entry.share and abs(share / entry.share - 1) > _SHARE_TOLERANCE:
            log.warning(
                f"The datapack's {entry.label} has {100 * share:.3g}% of the tokens at {amount}, since rows are taken "
                "whole. More data or shorter rows would come nearer."
            )
        account |= by_title
    return account


def _separate(spool: Spool, entries: list[_Spooled]) -> None:
    """Remove overlap between entries: from training if test_split chose the row, and otherwise from the test rows."""
    tests = [_documents(spool, each.test, each.part) for each in entries]
    test_hashes = [spool.hashes_between(bounds) for bounds in tests]
    chosen = [hashes for each, hashes in zip(entries, test_hashes, strict=True) if not each.part.has_own_test]
    held_out, all_tests = HashSet(np.concatenate([np.zeros(0, np.uint64), *chosen])), np.concatenate(test_hashes)
    test_rows = np.concatenate([spool.hashes(each.test) for each in entries])

    is_trained, is_trained_row = np.zeros(len(all_tests), bool), np.zeros(len(test_rows), bool)
    for each in entries:
        bounds = _documents(spool, each.train, each.part)
        hashes = spool.hashes_between(bounds)
        is_copy = held_out.contains(hashes)
        is_trained |= found_in(all_tests, [hashes[~is_copy]])
        if each.part.is_rechunked:
            is_whole = _covered(spool, each.train, bounds, is_copy) == 0
            is_trained_row |= found_in(test_rows, [spool.hashes(each.train)[is_whole]])
        each.train = _without_documents(spool, each.train, bounds, is_copy)
        each.dropped["copies of what another entry holds out for validation"] = int(is_copy.sum())

    by_document = np.split(is_trained, np.cumsum([len(hashes) for hashes in test_hashes])[:-1])
    by_row = np.split(is_trained_row, np.cumsum([len(each.test) for each in entries])[:-1])
    for each, bounds, documents, rows in zip(entries, tests, by_document, by_row, strict=True):
        rows |= 2 * _covered(spool, each.test, bounds, documents) >= spool.lengths(each.test)
    _mark_copied_passages(spool, entries, by_row)
    for each, rows in zip(entries, by_row, strict=True):
        each.dropped["validation rows that another entry trains on"] = int(rows.sum())
        each.test = each.test[~rows]
        manifest = each.part.data.manifest
        if len(rows) and rows.all() and manifest and manifest.format_version > 1 and manifest.has_own_test:
            with naming(each.part.entry.label):
                remedy = other_validation_remedy(each.part.entry.options)
                raise UserError(f"All {len(rows):,} of its validation rows are trained on by another entry.\n{remedy}")


def _mark_copied_passages(spool: Spool, entries: list[_Spooled], is_trained: list[np.ndarray]) -> None:
    """Mark the test rows that occur within another entry's training text, where either entry is rechunked."""
    for trained in entries:
        others = [
            (each.test, marks)
            for each, marks in zip(entries, is_trained, strict=True)
            if each is not trained and (each.part.is_rechunked or trained.part.is_rechunked)
        ]
        passages = (spool.row(row) for rows, _ in others for row in rows)
        copied = copied_passages(passages, (run.tokens for run in spool.runs(trained.train)))
        for rows, marks in others:
            marks |= copied[: len(rows)]
            copied = copied[len(rows) :]


def _documents(spool: Spool, rows: np.ndarray, part: Part) -> np.ndarray:
    """Return the bounds of the documents in an entry's rows. In chunks and some packs, end tokens mark them."""
    manifest, options = part.data.manifest, part.entry.options
    is_joined = part.is_rechunked or (options.packs and not options.packing_reset_state)
    separator = manifest.end_token if manifest and is_joined else None
    return spool.document_bounds(rows, separator, across_rows=part.is_rechunked)


def _covered(spool: Spool, rows: np.ndarray, bounds: np.ndarray, is_marked: np.ndarray) -> np.ndarray:
    """Count the tokens of each row that belong to the marked documents."""
    if not is_marked.any():
        return np.zeros(len(rows), np.int64)
    before = np.concatenate([[0], np.cumsum(np.diff(bounds) * is_marked)])
    return np.diff(np.interp(spool.bounds(rows), bounds, before).round().astype(np.int64))


def _without_documents(spool: Spool, rows: np.ndarray, bounds: np.ndarray, is_copy: np.ndarray) -> np.ndarray:
    """Remove the copied documents. A pack or a chunk that also holds others is spooled again without them."""
    covered, lengths, offsets = _covered(spool, rows, bounds, is_copy), spool.lengths(rows), spool.bounds(rows)
    partly = np.flatnonzero((covered > 0) & (covered < lengths))

    def kept_positions() -> Iterator[np.ndarray]:
        for row in partly:
            positions = np.arange(offsets[row], offsets[row + 1])
            yield positions[~is_copy[np.searchsorted(bounds, positions, side="right") - 1]]

    rows = rows.copy()
    rows[partly] = spool.extend(map(spool.row_at, kept_positions()))
    return rows[covered < lengths]
