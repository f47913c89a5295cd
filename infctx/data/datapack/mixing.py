"""Mix a datapack's prepared entries into one dataset, in which no entry trains on what another holds out."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
from tqdm import tqdm

from infctx.config.data import DataOptions
from infctx.console import counted
from infctx.data.datapack.config import MAX_WEIGHT, Datapack, Entry, naming
from infctx.data.holdout import other_validation_remedy
from infctx.data.metadata import mixed_template, stored_template
from infctx.data.overlap import HashSet, copied_passages
from infctx.data.packing import fixed_shuffle
from infctx.data.stats import DatasetStats
from infctx.data.store.dataset import write_dataset
from infctx.data.store.directory import FORMAT_VERSION, Manifest, file_sizes
from infctx.data.store.fingerprint import digest
from infctx.data.store.prepared import PreparedData, foreign_content
from infctx.data.store.spool import RowOrder, Spool
from infctx.errors import UserError
from infctx.tokenizer import MODEL_VOCAB_SIZES

log = logging.getLogger(__name__)

_SHARE_TOLERANCE = 0.1


class _Part:
    """An entry with its prepared data. While mixing, `train` and `test` are the numbers of its rows in the spool."""

    train: np.ndarray
    test: np.ndarray

    def __init__(self, entry: Entry, data: PreparedData) -> None:
        self.entry, self.data, manifest = entry, data, data.manifest
        self.is_rechunked = any(stats.chunks for stats in data.stats.values())
        self.has_own_test = manifest is None or manifest.has_own_test or entry.options.dataloader_swap_train_test_split
        accounts = deepcopy(data.stats) or {"Saved data": _saved_stats(data)}
        self.accounts = {f"{title} of {entry.label}": stats for title, stats in accounts.items()}
        self.stats = next(iter(accounts.values()))

    def document_bounds(self, spool: Spool, rows: np.ndarray) -> np.ndarray:
        """Return the bounds of the documents in its rows. In chunks and some packs, end tokens mark them."""
        manifest, options = self.data.manifest, self.entry.options
        is_joined = self.is_rechunked or (options.packs and not options.packing_reset_state)
        separator = manifest.end_token if manifest and is_joined else None
        return spool.document_bounds(rows, separator, across_rows=self.is_rechunked)


class DatapackBuild:
    """The mixed dataset that a datapack asks for. Planning it prepares each entry."""

    def __init__(
        self, datapack: Datapack, prepare_entry: Callable[[DataOptions], PreparedData], saved: Manifest | None
    ) -> None:
        self._datapack = datapack
        self._parts: list[_Part] = []
        self._source_hashes: dict[str, str] = {}
        known: dict[str, Manifest] = {}  # The entries whose tokenizer is known, by label.
        inputs: list[object] = [FORMAT_VERSION, datapack.mixing_mode]
        for entry in datapack.entries:
            log.info(f"Preparing the datapack's {entry.label}.")
            with naming(entry.label):
                self._parts.append(_Part(entry, data := prepare_entry(entry.options)))
                if data.preference_rows:
                    raise UserError(
                        "Its rows are for preference tuning, which a datapack cannot mix. Put the files in one "
                        "directory, and name that in data.source_data_dir."
                    )
            content: object = data.fingerprint
            if data.manifest is None:
                content, settled = foreign_content(data.directory, entry.options, saved.source_hashes if saved else {})
                self._source_hashes |= settled
            elif data.tokenizer != "binidx":
                known[entry.label] = data.manifest
                _check_one_tokenizer([(label, one.tokenizer, one.tokenizer_identity) for label, one in known.items()])
            inputs.append([content, entry.amount])
        self.fingerprint, self._first_known = digest(inputs), next(iter(known.values()), None)

        are_sorted = [part.data.is_sorted for part in self._parts]
        self._is_sorted = datapack.mixing_mode == "concat" and all(are_sorted)
        if any(are_sorted) and not self._is_sorted:
            log.warning("sort_by_length has no effect in a datapack unless mixing_mode is concat and all entries sort.")
        if self._first_known and (unknown := [entry.label for entry in datapack.entries if entry.label not in known]):
            name = self._first_known.tokenizer
            log.warning(f"Nothing says which tokenizer made the datapack's {', '.join(unknown)}. It must be {name!r}.")

    def announcement(self, target: str) -> str:
        return f"Mixing {counted(len(self._parts), 'dataset')} into {target}"

    def refreshed(self, saved: Manifest) -> Manifest:
        """Update the fields of an up-to-date dataset's manifest that can change without changing its rows."""
        parts, entries = self._parts, self._datapack.entries
        titles = (title for part in parts for title in part.accounts)  # An entry may have been renamed.
        names = [entry.name for entry in entries]
        if len(set(names)) < len(names):
            names = [f"{number}-{name}" for number, name in enumerate(names)]
        total = _total_tokens(entries, [part.entry.weight * part.data.train.tokens for part in parts])
        repeats = [  # About how often each entry's rows are taken.
            (part.data.manifest, entry.share * total / part.data.train.tokens if entry.share else entry.weight)
            for entry, part in zip(entries, parts, strict=True)
        ]
        return replace(
            saved,
            entry_names=names,
            accounts=dict(zip(titles, saved.accounts.values(), strict=True)),
            source_hashes=self._source_hashes,
            tokenizer_settings=self._first_known.tokenizer_settings if self._first_known else None,
            template=stored_template(mixed_template(repeats)),
        )

    def write(self, directory: Path) -> Manifest:
        """Write the mixed splits into an empty directory, and return their manifest."""
        parts, first = self._parts, self._first_known
        with closing(Spool(directory)) as spool:
            for part in tqdm(parts, desc="Mixing", unit=" datasets", disable=None, leave=False):
                part.train, part.test = (spool.extend(side.flat_rows()) for side in (part.data.train, part.data.test))
            if len(parts) > 1:
                _separate(spool, parts)
            train, test = _training_rows(spool, parts), np.concatenate([part.test for part in parts])
            if self._datapack.mixing_mode == "shuffle":
                train = fixed_shuffle(train)
            max_rows = min(part.entry.options.processing_max_batch_size for part in parts)
            splits = spool.blocks(RowOrder(train), max_rows), spool.blocks(RowOrder(test), max_rows)
            write_dataset(directory, *splits, self.fingerprint, any(part.data.train.has_starts for part in parts))
        manifest = Manifest(
            fingerprint=self.fingerprint,
            tokenizer=first.tokenizer if first else "binidx",  # The name for ids that came ready-made.
            tokenizer_vocab_size=first.tokenizer_vocab_size if first else 0,
            tokenizer_identity=first.tokenizer_identity if first else "",
            end_token=first.end_token if first else 0,
            accounts={title: stats for part in parts for title, stats in part.accounts.items()},
            is_sorted=self._is_sorted,
            entry_test_rows=[len(part.test) for part in parts],
            source_hashes=self._source_hashes,
            files=file_sizes(directory),
        )
        return self.refreshed(manifest)


def check_tokenizer_names(datapack: Datapack) -> None:
    """Stop at once if the entries name different built-in tokenizers, rather than after hours of building."""
    named = ((entry.label, entry.options.tokenizer) for entry in datapack.entries if entry.options.source)
    _check_one_tokenizer([(label, name, name) for label, name in named if name in MODEL_VOCAB_SIZES])


def _check_one_tokenizer(tokenizers: list[tuple[str, str, str]]) -> None:
    """Stop unless all (entry label, tokenizer name, identity) triples agree in the name or in the identity."""
    for label, name, identity in tokenizers:
        first_label, first_name, first_identity = tokenizers[0]
        if name != first_name and (identity != first_identity or not identity):
            raise UserError(
                f"The datapack's {first_label} has the tokenizer {first_name!r}, but its {label} has {name!r}. "
                "One model cannot read both: set tokenizer once, under default, and build every entry with it."
            )


def _saved_stats(data: PreparedData) -> DatasetStats:
    kept, left_out = len(data.train) + len(data.test), data.train.rows_without_target + data.test.rows_without_target
    stats = DatasetStats(rows_read=kept + left_out, kept=kept)
    stats.drop(left_out, "rows with no trained token")
    return stats


def _training_rows(spool: Spool, parts: list[_Part]) -> np.ndarray:
    """Take each entry's rows by its weight or its share, and note in its statistics what it gave."""
    taken = [_repeated(part.train, _weighted_count(len(part.train), part.entry.weight)) for part in parts]
    total = _total_tokens([part.entry for part in parts], [int(spool.lengths(rows).sum()) for rows in taken])
    for number, part in enumerate(parts):
        if part.entry.share:
            with naming(part.entry.label):
                taken[number] = _repeated(part.train, _shared_count(spool.lengths(part.train), part.entry.share, total))

    tokens = np.array([spool.lengths(rows).sum() for rows in taken])
    targets = np.array([spool.targets(rows) for rows in taken])
    for part, rows, share, trained in zip(parts, taken, tokens / tokens.sum(), targets / targets.sum(), strict=True):
        entry = part.entry
        amount = f"dataset_share {entry.share:g}" if entry.share else f"dataset_weight {entry.weight:g}"
        part.stats.arrangement += [
            f"gave the datapack {len(rows):,} training rows, from {len(part.train):,} at {amount}",
            f"its share is {100 * share:.3g}% of the tokens, and {100 * trained:.3g}% of the trained tokens",
        ]
        if entry.share and abs(share / entry.share - 1) > _SHARE_TOLERANCE:
            log.warning(
                f"The datapack's {entry.label} has {100 * share:.3g}% of the tokens at {amount}, since rows are taken "
                "whole. More data or shorter rows would come nearer."
            )
    return np.concatenate(taken)


def _total_tokens(entries: list[Entry], tokens: Sequence[float]) -> float:
    """Entries with a weight fill what the shares leave. If there are none, the mix ends where one entry runs out."""
    shares = [entry.share for entry in entries if entry.share]
    if len(shares) == len(entries):
        return min(own / share for own, share in zip(tokens, shares, strict=True))
    return sum(own for entry, own in zip(entries, tokens, strict=True) if not entry.share) / (1 - sum(shares))


def _weighted_count(rows: int, weight: float) -> int:
    return max(min(1, rows), math.floor(Fraction(str(weight)) * rows + Fraction(1, 2)))


def _shared_count(lengths: np.ndarray, share: float, total: float) -> int:
    """Count the rows that come nearest to a share of `total` tokens, and at least one."""
    own, wanted = int(lengths.sum()), share * total
    if not (own and wanted):
        raise UserError(
            "dataset_share cannot be met, since all training rows of this entry, or of those that it is measured "
            "against, are held out by another entry. Remove the entry that repeats another."
        )
    if wanted > MAX_WEIGHT * own:
        raise UserError(
            f"dataset_share is {share:g}, which would repeat its {own:,} tokens {wanted / own:,.0f} times. "
            "Lower it, or lower the dataset_weight of the other entries."
        )
    copies, rest = divmod(round(wanted), own)
    reached = np.concatenate([[0], np.cumsum(fixed_shuffle(lengths))])
    return max(1, copies * len(lengths) + int(np.abs(reached - rest).argmin()))


def _repeated(rows: np.ndarray, count: int) -> np.ndarray:
    """Take all rows as often as they fit into `count`, and a fixed sample of them for the rest."""
    copies, extra = divmod(count, max(1, len(rows)))
    return np.concatenate([np.tile(rows, copies), rows[np.sort(fixed_shuffle(len(rows))[:extra])]])


def _separate(spool: Spool, parts: list[_Part]) -> None:
    """Remove overlap between entries: from training if test_split chose the row, and otherwise from validation."""
    test_bounds = {part: part.document_bounds(spool, part.test) for part in parts}
    test_hashes = {part: spool.hashes_between(bounds) for part, bounds in test_bounds.items()}
    held_out = HashSet(*(hashes for part, hashes in test_hashes.items() if not part.has_own_test))
    test_documents, test_rows = HashSet(*test_hashes.values()), HashSet(*(spool.hashes(part.test) for part in parts))

    is_excerpt, found_documents, found_chunks = np.zeros(len(spool), bool), [], []
    for part in parts:
        bounds = part.document_bounds(spool, part.train)
        hashes = spool.hashes_between(bounds)
        is_copy = held_out.contains(hashes)
        found_documents.append(test_documents.among(hashes[~is_copy]))
        if part.is_rechunked:
            is_whole = _covered(spool, part.train, bounds, is_copy) == 0
            found_chunks.append(test_rows.among(spool.hashes(part.train)[is_whole]))
        part.train = _without_documents(spool, part.train, bounds, is_copy)
        part.stats.drop(is_copy.sum(), "copies of what another entry holds out for validation")
        # Where either entry is rechunked, a validation row may lie anywhere within the training text.
        others = (other for other in parts if other is not part and (other.is_rechunked or part.is_rechunked))
        rows = [row for other in others for row in other.test]
        is_excerpt[rows] |= copied_passages(map(spool.row, rows), spool.texts(part.train))

    trained_documents, trained_chunks = HashSet(*found_documents), HashSet(*found_chunks)
    for part in parts:
        covered = _covered(spool, part.test, test_bounds[part], trained_documents.contains(test_hashes[part]))
        is_trained = is_excerpt[part.test] | (2 * covered >= spool.lengths(part.test))
        is_trained |= trained_chunks.contains(spool.hashes(part.test))
        part.stats.drop(is_trained.sum(), "validation rows that another entry trains on")
        saved = part.data.manifest
        if len(part.test) and is_trained.all() and saved and saved.format_version > 1 and saved.has_own_test:
            raise UserError(
                f"In the datapack's {part.entry.label}: All {len(part.test):,} of its validation rows are trained on "
                f"by another entry.\n{other_validation_remedy(part.entry.options)}"
            )
        part.test = part.test[~is_trained]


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
    positions = (np.arange(offsets[row], offsets[row + 1]) for row in partly)
    kept = (each[~is_copy[np.searchsorted(bounds, each, side="right") - 1]] for each in positions)
    rows = rows.copy()
    rows[partly] = spool.extend(map(spool.row_at, kept))
    return rows[covered < lengths]
