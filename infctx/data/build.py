"""Build the dataset of one source. Rows stream to disk once, and are then copied in their final order."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from infctx.config.data import DataOptions
from infctx.console import counted, without_warnings
from infctx.data.checks import check_columns
from infctx.data.holdout import Documents, split_rechunked, split_whole
from infctx.data.metadata import stored_template, template_of, tokenizer_settings
from infctx.data.packing import pack
from infctx.data.parallel import training_documents
from infctx.data.preference import with_mismatched_answers
from infctx.data.sources.open import Source, open_source, validation_files
from infctx.data.stats import DatasetStats
from infctx.data.store.dataset import write_dataset
from infctx.data.store.fingerprint import fingerprint, hash_files, is_local
from infctx.data.store.manifest import Manifest, file_sizes
from infctx.data.store.spool import RowOrder, Spool, spooling
from infctx.data.tokenize import configured_tokenizer
from infctx.data.transform import SourceRows
from infctx.data.types import Tokenized
from infctx.network import Unreachable
from infctx.tokenizer import Tokenizer

_TOKENS_PER_UPDATE = 1 << 18


@dataclass(frozen=True)
class SourceBuild:
    """The dataset that one source and its options ask for. Planning it hashes the source, and tokenizes nothing."""

    rows: SourceRows
    fingerprint: str
    source_hashes: dict[str, str]
    settings_digest: str
    origin: str
    """Describes the source in a message."""

    @classmethod
    def plan(cls, options: DataOptions, vocab_size: int | None, saved: Manifest | None) -> "SourceBuild | None":
        """Return None if the hub cannot be reached and `saved` was built from it with these settings."""
        if (source := _open_unless_offline(options, vocab_size, saved)) is None:
            return None
        rows = SourceRows.of(source, options, vocab_size)
        hashes, source_hashes = hash_files(source.files, saved.source_hashes if saved else {})
        held_out = "" if source.test is None else f"{len(source.test.files)} test files, {source.test.identity}"
        wanted = fingerprint([*hashes, source.identity, held_out], rows.tokenizer, rows.options)
        origin = counted(len(source.files), "file") if is_local(options) else str(options.source)
        return cls(rows, wanted, source_hashes, _settings_digest(options, rows.tokenizer), origin)

    @property
    def tokenizer_name(self) -> str:
        return self.rows.options.tokenizer or self.rows.tokenizer.name

    def announcement(self, target: str) -> str:
        return f"Building {target} from {self.origin} with the tokenizer {self.tokenizer_name!r}"

    def refreshed(self, saved: Manifest) -> Manifest:
        """Update the fields of an up-to-date dataset's manifest that can change without changing its rows."""
        return replace(
            saved, tokenizer=self.tokenizer_name, source_hashes=self.source_hashes, settings_digest=self.settings_digest
        )

    def write(self, directory: Path) -> Manifest:
        """Write the splits into an empty directory, and return their manifest."""
        source, options, tokenizer = self.rows.source, self.rows.options, self.rows.tokenizer
        check_columns(source, options)
        train = _documents(self.rows, is_train=True)
        test = None if source.test is None else _documents(self.rows, is_train=False)
        # The test split, the order and the packs depend on all rows, so the rows go to disk first.
        with spooling(directory / "spool") as spool:
            if options.joins_documents:
                sides = split_rechunked(spool, directory, train, test, tokenizer.end_token, options)
            else:
                sides = split_whole(spool, train, test, tokenizer.end_token, options)
            if options.preference_rows == "labels":
                sides = sides._replace(
                    train=with_mismatched_answers(spool, sides.train), test=with_mismatched_answers(spool, sides.test)
                )
            arranged = _arranged(spool, sides.train, tokenizer, options, train.stats)
            orderings = {"train": arranged, "test": RowOrder(sides.test)}
            splits = {
                name: spool.blocks(ordering, options.processing_max_batch_size) for name, ordering in orderings.items()
            }
            with_starts = arranged.mark_starts or bool(options.preference_rows)
            write_dataset(directory, splits, self.fingerprint, with_starts=with_starts)
        stats = {"Source data": train.stats} | ({"Source's validation data": test.stats} if test else {})
        return Manifest(
            fingerprint=self.fingerprint,
            tokenizer=self.tokenizer_name,
            tokenizer_vocab_size=tokenizer.vocab_size,
            tokenizer_identity=tokenizer.identity,
            tokenizer_settings=tokenizer_settings(options),
            template=stored_template(template_of(options, list(stats.values()))),
            end_token=tokenizer.end_token,
            accounts=stats,
            is_sorted=options.keeps_order,
            has_own_test=sides.has_own_test,
            preference_rows=options.preference_rows,
            source_hashes=self.source_hashes,
            settings_digest=self.settings_digest,
            files=file_sizes(directory),
        )


def _open_unless_offline(options: DataOptions, vocab_size: int | None, saved: Manifest | None) -> Source | None:
    """Open the source. Return None if the hub is unreachable and `saved` was built from it with these settings."""
    if saved is None:
        return open_source(options)
    try:
        return open_source(options, wait=False)
    except Unreachable:
        with without_warnings():
            if saved.settings_digest == _settings_digest(options, configured_tokenizer(options, vocab_size)):
                return None
    try:
        return open_source(options)
    except Unreachable as error:
        raise Unreachable(
            f"{error}\nThe data in data.data_path was built with other settings, or by an earlier infctx. "
            "To use it as it is, set data.skip_datapath_setup: true."
        ) from None


def _settings_digest(options: DataOptions, tokenizer: Tokenizer) -> str:
    """Fingerprint everything about a source on the hub that is known without asking the hub."""
    if is_local(options):
        return ""
    # Only the hub can tell whether its files are text, and so whether these keys act.
    rechunking = f"{options.text_rechunk_size} {options.text_rechunk_auto} {options.text_rechunk_force}"
    marks = [*hash_files(validation_files(options), {})[0], rechunking, str(options.source_data_dir)]
    return fingerprint(marks, tokenizer, options)


def _documents(rows: SourceRows, is_train: bool) -> Documents:
    stats = DatasetStats()

    def pieces() -> Iterator[Tokenized]:
        title = "Tokenizing" if is_train else "Tokenizing the validation data"
        with tqdm(desc=title, unit=" tokens", unit_scale=True, disable=None, leave=False) as bar:
            documents = training_documents(rows, stats) if is_train else rows.documents(stats, is_train=False)
            tokens = 0
            for piece in documents:
                if (tokens := tokens + len(piece.tokens)) >= _TOKENS_PER_UPDATE:
                    bar.set_postfix_str(f"{stats.rows_read:,} rows read", refresh=False)
                    bar.update(tokens)
                    tokens = 0
                yield piece

    return Documents(pieces(), stats)


def _arranged(
    spool: Spool, rows: np.ndarray, tokenizer: Tokenizer, options: DataOptions, stats: DatasetStats
) -> RowOrder:
    """Sort, pack or reverse the training rows, as the options ask."""
    if options.keeps_order:
        lengths = spool.lengths(rows)
        rows = rows[np.argsort(lengths if options.sort_asc else -lengths, kind="stable")]
        stats.arrangement.append(f"sorted the training rows, {'shortest' if options.sort_asc else 'longest'} first")
    if options.packs:
        ordering = pack(spool, rows, tokenizer.end_token, options)
        stats.arrangement.append(f"packed {len(rows):,} training rows into {ordering.rows:,}")
    else:
        ordering = RowOrder(rows[::-1] if options.reverse_train_dataset_before_save else rows)
    if options.reverse_train_dataset_before_save:
        stats.arrangement.append("reversed the training rows")
    return ordering
