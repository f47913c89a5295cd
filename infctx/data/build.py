"""Build the dataset of one source. Rows stream to disk once, and are then copied in their final order."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from infctx.config.data import DataOptions
from infctx.console import counted, without_warnings
from infctx.data.checks import check_columns
from infctx.data.holdout import Holdout
from infctx.data.metadata import stored_template, template_of, tokenizer_settings
from infctx.data.packing import arranged
from infctx.data.preference import with_mismatched_answers
from infctx.data.sources.open import Source, open_source, validation_files
from infctx.data.store.dataset import write_dataset
from infctx.data.store.directory import Manifest, file_sizes
from infctx.data.store.fingerprint import fingerprint, hash_files, is_local
from infctx.data.store.spool import RowOrder, Spool
from infctx.data.tokenize import configured_tokenizer
from infctx.data.transform import SourceRows
from infctx.network import Unreachable
from infctx.tokenizer import Tokenizer


class SourceBuild:
    """The dataset that one source and its options ask for. Planning it hashes the source, and tokenizes nothing."""

    def __init__(self, source: Source, options: DataOptions, vocab_size: int | None, saved: Manifest | None) -> None:
        self._rows = rows = SourceRows.of(source, options, vocab_size)
        hashes, self._source_hashes = hash_files(source.files, saved.source_hashes if saved else {})
        held_out = "" if source.test is None else f"{len(source.test.files)} test files, {source.test.identity}"
        self.fingerprint = fingerprint([*hashes, source.identity, held_out], rows.tokenizer, rows.options)
        self._settings_digest = _settings_digest(options, rows.tokenizer)
        self._tokenizer_name = options.tokenizer or rows.tokenizer.name
        self._origin = counted(len(source.files), "file") if is_local(options) else options.source

    def announcement(self, target: str) -> str:
        return f"Building {target} from {self._origin} with the tokenizer {self._tokenizer_name!r}"

    def refreshed(self, saved: Manifest) -> Manifest:
        """Update the fields of an up-to-date dataset's manifest that can change without changing its rows."""
        name, digest = self._tokenizer_name, self._settings_digest
        return replace(saved, tokenizer=name, source_hashes=self._source_hashes, settings_digest=digest)

    def write(self, directory: Path) -> Manifest:
        """Write the splits into an empty directory, and return their manifest."""
        source, options, tokenizer = self._rows.source, self._rows.options, self._rows.tokenizer
        check_columns(source, options)
        # The split, the order and the packs depend on all rows, so the rows go to disk first.
        with closing(Spool(directory)) as spool:
            holdout = Holdout(spool, self._rows)
            train, test = holdout.split()
            if options.preference_rows == "labels":
                train, test = with_mismatched_answers(spool, train), with_mismatched_answers(spool, test)
            ordering = arranged(spool, train, tokenizer.end_token, options, holdout.stats)
            max_rows, with_starts = options.processing_max_batch_size, bool(options.preference_rows)
            splits = spool.blocks(ordering, max_rows), spool.blocks(RowOrder(test), max_rows)
            write_dataset(directory, *splits, self.fingerprint, with_starts or ordering.mark_starts)
        stats = {"Source data": holdout.stats}
        if source.test:
            stats["Source's validation data"] = holdout.test_stats
        return Manifest(
            fingerprint=self.fingerprint,
            tokenizer=self._tokenizer_name,
            tokenizer_vocab_size=tokenizer.vocab_size,
            tokenizer_identity=tokenizer.identity,
            tokenizer_settings=tokenizer_settings(options),
            template=stored_template(template_of(options, list(stats.values()))),
            end_token=tokenizer.end_token,
            accounts=stats,
            is_sorted=options.keeps_order,
            has_own_test=holdout.has_own_test,
            preference_rows=options.preference_rows,
            source_hashes=self._source_hashes,
            settings_digest=self._settings_digest,
            files=file_sizes(directory),
        )


def plan_source(options: DataOptions, vocab_size: int | None, saved: Manifest | None) -> SourceBuild | None:
    """Return None if the hub cannot be reached and `saved` was built from it with these settings."""
    try:
        source = open_source(options, wait=saved is None)
    except Unreachable:
        if saved is None:
            raise
        with without_warnings():
            if saved.settings_digest == _settings_digest(options, configured_tokenizer(options, vocab_size)):
                return None
        try:
            source = open_source(options)
        except Unreachable as error:
            raise Unreachable(
                f"{error}\nThe data in data.data_path was built with other settings, or by an earlier infctx. "
                "To use it as it is, set data.skip_datapath_setup: true."
            ) from None
    return SourceBuild(source, options, vocab_size, saved)


def _settings_digest(options: DataOptions, tokenizer: Tokenizer) -> str:
    """Fingerprint everything about a source on the hub that is known without asking the hub."""
    if is_local(options):
        return ""
    # Only the hub can tell whether its files are text, and so whether these keys act.
    rechunking = f"{options.text_rechunk_size} {options.text_rechunk_auto} {options.text_rechunk_force}"
    marks = [*hash_files(validation_files(options), {})[0], rechunking, str(options.source_data_dir)]
    return fingerprint(marks, tokenizer, options)
