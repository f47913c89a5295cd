"""From the data options to checked train and test splits, building them only when needed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from infctx.config.data import DataOptions
from infctx.console import counted, without_warnings
from infctx.data import checks, version_1
from infctx.data.build import build
from infctx.data.foreign import check_not_stale
from infctx.data.formats.template_choice import text_fields
from infctx.data.pipeline import tokenizer_for
from infctx.data.resumed import RESUME_ON_SAVED, ResumedRun, swapped_fingerprint, without_overlap_fingerprint
from infctx.data.sources.open import Source, effective_options, open_source, validation_files
from infctx.data.stats import DatasetStats
from infctx.data.store.arrow_files import holds_dataset, open_dataset
from infctx.data.store.dataset import Split
from infctx.data.store.directory import locked, refresh_manifest, replacing
from infctx.data.store.fingerprint import fingerprint, hash_files, is_local
from infctx.data.store.manifest import KEPT_FOLDER, MANIFEST_FILE, Manifest, file_sizes, read_manifest
from infctx.errors import UserError
from infctx.network import Unreachable
from infctx.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedData:
    train: Split
    test: Split
    """Empty if there is nothing to hold out, or if another program saved the dataset without test rows."""
    fingerprint: str | None
    """Changes whenever the rows may have. None for all the rows that another program saved."""
    tokenizer: str | None
    """The name of the tokenizer that made the ids. None if another program saved the data set."""
    is_sorted: bool = False
    """Whether the training rows are sorted by length, and so must not be shuffled."""
    folder: Path = field(default_factory=Path)
    manifest: Manifest | None = None

    @property
    def accounts(self) -> dict[str, DatasetStats]:
        return self.manifest.accounts if self.manifest else {}


def prepare(
    options: DataOptions, vocab_size: int | None, folder: Path | None = None, resumed: ResumedRun | None = None
) -> PreparedData:
    """Opens the data set at `data_path`, after building it if it is absent or stale.

    `vocab_size` is the model's, if there is a model. `folder` stands for a `data_path` that is not local.
    Several processes may call this at once.
    """
    folder = folder or local_folder(options)
    may_build = options.source is not None and not options.skip_datapath_setup
    if not may_build and not folder.parent.is_dir():  # Taking the lock would create it.
        raise _no_dataset(folder, options)

    def has_changed(saved: Manifest) -> bool:
        return may_build and version_1.has_changed(options, tokenizer_for(options, vocab_size), saved)

    with reporting_os_errors(folder), locked(folder):
        place, manifest = folder, read_manifest(folder)
        if own := version_1.data_of(resumed, folder, has_changed):
            place, manifest = own
        elif may_build and (manifest or not holds_dataset(folder)):
            manifest = _bring_up_to_date(folder, manifest, options, vocab_size, resumed)
        else:
            _accept_as_it_is(folder, manifest, options, vocab_size)
        data = open_prepared(place, manifest, vocab_size, resumed)
        if may_build and manifest is None and not (resumed and resumed.had(None)):
            check_not_stale(folder, [options], "data.data_path")
    return swapped(data) if options.dataloader_swap_train_test_split else data


def local_folder(options: DataOptions) -> Path:
    if not options.data_path:
        raise UserError("data.data_path is not set. Name the folder that holds the tokenized data, or is to hold it.")
    return Path(options.data_path).expanduser().resolve()


@contextmanager
def reporting_os_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"The data could not be prepared: {error}\nCheck that the files in data.source_data_dir can be read, and "
            f"that the parent of data.data_path ({folder.parent}) is a folder that can be written and has room."
        ) from error


def open_prepared(
    folder: Path, manifest: Manifest | None, vocab_size: int | None, resumed: ResumedRun | None = None
) -> PreparedData:
    """Checks the data set in `folder` against the model, and reports what it holds. Needs the lock."""
    train, test = open_dataset(folder)
    if manifest:
        data = PreparedData(train, test, manifest.fingerprint, manifest.tokenizer, manifest.is_sorted, folder, manifest)
    else:
        data = PreparedData(train, test, None, None, folder=folder)
    if not train:
        raise UserError(
            f"Nothing in {train.name} can be trained: a row needs an attention_mask of 1 after its first token. "
            "Check data.data_path."
        )
    for split in (train, test):
        checks.check_token_ids(split, vocab_size, data.tokenizer)
    for title, account in data.accounts.items():
        log.log(logging.WARNING if account.dropped else logging.INFO, f"{title}: {account.summary()}.")
    # A resumed run keeps its test rows, so that its validation losses stay comparable.
    if (manifest is None or manifest.format_version == 1) and not (resumed and resumed.had_all_of(data.fingerprint)):
        data = _without_overlap(data)
        if any("chat" in account.rows_by_format for account in data.accounts.values()):
            log.warning(
                f"An earlier infctx built the chats in {folder}, with masks that may not teach a model to end a reply "
                "of several paragraphs. Set data.source to build them again."
            )
    if manifest and not test:
        log.warning("There is no validation: nothing is left to hold out that differs from the training data.")
    log.info(f"Kept for training: {_size(train)}. For validation: {_size(data.test)}.")
    return data


def _without_overlap(data: PreparedData) -> PreparedData:
    """For a dataset that was split without a look at its content."""
    is_trained = data.test.also_in(data.train)
    if not is_trained.any():
        return data
    log.warning(
        f"Left out {int(is_trained.sum()):,} of the {len(data.test):,} rows in {data.test.name}: they are also "
        "training rows. A build from the source, in a new data_path, keeps such copies out of training instead."
    )
    return replace(data, test=data.test.without(is_trained), fingerprint=without_overlap_fingerprint(data.fingerprint))


def swapped(data: PreparedData) -> PreparedData:
    """For dataloader_swap_train_test_split. The fingerprint changes, because other rows are trained."""
    if not data.test:
        raise UserError("data.dataloader_swap_train_test_split is true, but there are no test rows. Set it to false.")
    log.warning(
        f"data.dataloader_swap_train_test_split is true, so the {len(data.test):,} test rows are trained on, "
        f"and the {len(data.train):,} training rows serve for validation."
    )
    mark = swapped_fingerprint(data.fingerprint)
    return replace(data, train=data.test, test=data.train, fingerprint=mark, is_sorted=False)


def holds_data_of(resumed: ResumedRun, folder: Path) -> bool:
    """Whether the dataset that infctx built for the run is still in `folder`."""
    manifests = (read_manifest(place) for place in (folder, folder / KEPT_FOLDER))
    return any(manifest and resumed.had(manifest.fingerprint) for manifest in manifests)


def announce_rebuild(folder: Path, saved: Manifest | None, resumed: ResumedRun | None) -> str:
    """Stop a resumed run before its data is replaced. Returns the reason for the build, to end a sentence with."""
    if saved is None:
        return ""
    if saved.format_version == 1:
        kept = folder / KEPT_FOLDER
        return (
            ", because an earlier infctx built what is there. Runs that were started on that data still find it, "
            f"in {kept}; delete that folder when they have finished"
        )
    if resumed and resumed.had(saved.fingerprint):
        resumed.report_change(f"{folder} was built from other files or settings", RESUME_ON_SAVED)
    return ", because the files, the tokenizer or the settings have changed"


def needs_building(options: DataOptions, vocab_size: int | None) -> bool:
    """Whether `prepare` would tokenize anything, for a local `data_path`."""
    if options.source is None or options.skip_datapath_setup:
        return False
    if (saved := read_manifest(folder := local_folder(options))) is None:
        return not holds_dataset(folder)
    if (source := _open_unless_offline(options, vocab_size, saved)) is None:
        return False
    options = effective_options(options, source)
    wanted, _ = _wanted_fingerprint(source, tokenizer_for(options, vocab_size), options, saved)
    return wanted != saved.fingerprint


def _open_unless_offline(options: DataOptions, vocab_size: int | None, saved: Manifest | None) -> Source | None:
    """None if the hub cannot be reached, and `saved` was built from it with these settings."""
    if saved is None:
        return open_source(options)
    try:
        return open_source(options, wait=False)
    except Unreachable:
        with without_warnings():
            if saved.settings_digest == _settings_digest(options, tokenizer_for(options, vocab_size)):
                return None
    try:
        return open_source(options)
    except Unreachable as error:
        raise Unreachable(
            f"{error}\nThe data in data.data_path was built with other settings, or by an earlier infctx. "
            "To use it as it is, set data.skip_datapath_setup: true."
        ) from None


def _settings_digest(options: DataOptions, tokenizer: Tokenizer) -> str:
    if is_local(options):
        return ""
    # Only the hub can tell whether its files are text, and so whether these keys act.
    rechunking = f"{options.text_rechunk_size} {options.text_rechunk_auto} {options.text_rechunk_force}"
    marks = [*hash_files(validation_files(options), {})[0], rechunking, str(options.source_data_dir)]
    return fingerprint(marks, tokenizer, options)


def _wanted_fingerprint(
    source: Source, tokenizer: Tokenizer, options: DataOptions, saved: Manifest | None
) -> tuple[str, dict[str, str]]:
    hashes, source_hashes = hash_files(source.files, saved.source_hashes if saved else {})
    held_out = "" if source.test is None else f"{len(source.test.files)} test files, {source.test.identity}"
    return fingerprint([*hashes, source.identity, held_out], tokenizer, options), source_hashes


def _bring_up_to_date(
    folder: Path, saved: Manifest | None, options: DataOptions, vocab_size: int | None, resumed: ResumedRun | None
) -> Manifest:
    if (source := _open_unless_offline(options, vocab_size, saved)) is None:
        log.warning(f"The hub cannot be asked whether {options.source} has changed, so the data in {folder} is used.")
        return cast(Manifest, saved)
    configured, options = options, effective_options(options, source)
    tokenizer = tokenizer_for(options, vocab_size)
    settings = _settings_digest(configured, tokenizer)
    name = options.tokenizer or tokenizer.name
    wanted, source_hashes = _wanted_fingerprint(source, tokenizer, options, saved)

    if saved and saved.fingerprint == wanted:
        log.info(f"The data set in {folder} is up to date.")
        return refresh_manifest(folder, saved, tokenizer=name, source_hashes=source_hashes, settings_digest=settings)

    reason = announce_rebuild(folder, saved, resumed)
    with replacing(folder) as new:
        origin = counted(len(source.files), "file") if is_local(configured) else configured.source
        log.info(f"Building {folder} from {origin} with the tokenizer {name!r}{reason}.")
        accounts, has_own_test = build(new, source, tokenizer, options, wanted)
        manifest = Manifest(
            fingerprint=wanted,
            tokenizer=name,
            tokenizer_vocab_size=tokenizer.vocab_size,
            tokenizer_identity=tokenizer.identity,
            accounts=accounts,
            is_sorted=options.keeps_order,
            source_hashes=source_hashes,
            files=file_sizes(new),
            end_token=tokenizer.end_token,
            has_own_test=has_own_test,
            settings_digest=settings,
            **text_fields(options, accounts.values()),
        )
        manifest.write(new / MANIFEST_FILE)
    return manifest


def _accept_as_it_is(folder: Path, manifest: Manifest | None, options: DataOptions, vocab_size: int | None) -> None:
    if not holds_dataset(folder):
        raise _no_dataset(folder, options)
    keys = checks.keys_for_building(options)
    idle = f" These keys have no effect on it: {', '.join(keys)}." if keys else ""
    if manifest is None:
        remedy = " To build from data.source instead, name a new data_path." if options.source else ""
        log.warning(
            f"The data set in {folder} was not built by infctx, so nothing says what it was made from. "
            f"It is used as it is, with no end tokens added.{idle}{remedy}"
        )
        return
    level = logging.WARNING if keys else logging.INFO
    log.log(level, f"The data set in {folder} is used as it is, because {_why_not_built(options)}.{idle}")


def _no_dataset(folder: Path, options: DataOptions) -> UserError:
    if (folder / "state.json").is_file():
        return UserError(
            f"data.data_path ({folder}) holds a single split. Name the folder above it, "
            "or save it as DatasetDict(train=..., test=...)."
        )
    remedy = "set skip_datapath_setup: false" if options.source else "set data.source and data.source_data_dir"
    return UserError(
        f"data.data_path ({folder}) holds no data set, and none is built because {_why_not_built(options)}.\n"
        f"Correct the path, or {remedy} to build it."
    )


def _why_not_built(options: DataOptions) -> str:
    return "data.source is null" if options.source is None else "data.skip_datapath_setup is true"


def _size(split: Split) -> str:
    return f"{counted(len(split), 'row')}, {split.tokens:,} tokens, {split.targets:,} of them trained"
