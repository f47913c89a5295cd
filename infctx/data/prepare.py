"""The one entry point to prepared data: open the dataset of a source or a datapack, and build it first if needed."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from infctx.config.data import DataOptions
from infctx.config.load import read_config
from infctx.console import counted
from infctx.data import format_1
from infctx.data.build import SourceBuild
from infctx.data.checks import check_not_stale, keys_for_building, may_build
from infctx.data.datapack.config import Datapack, read_datapack
from infctx.data.datapack.mixing import DatapackBuild, check_tokenizer_names
from infctx.data.resumed import RESUME_ON_SAVED, ResumedRun
from infctx.data.store.dataset import Split, holds_dataset
from infctx.data.store.directory import is_remote, local_directory, locked, replacing, update_manifest
from infctx.data.store.manifest import FORMAT_1_DIRECTORY, MANIFEST_FILE, Manifest, read_manifest
from infctx.data.store.prepared import PreparedData
from infctx.data.store.remote import holds_foreign_dataset, through_mirror
from infctx.errors import UserError

log = logging.getLogger(__name__)


def prepare_data(
    data: DataOptions | Datapack,
    vocab_size: int | None = None,
    resumed: ResumedRun | None = None,
    *,
    scratch: Path | None = None,
    adjust_entry: Callable[[DataOptions], DataOptions] | None = None,
) -> PreparedData:
    """Open the dataset at `data_path`, local or remote, after building it if it is missing or stale.

    Several processes may call this at once.

    Args:
        data: The data options, which may name a datapack file, or a datapack from `read_datapack`.
        vocab_size: The model's vocabulary size. It chooses the default tokenizer, and token ids are checked against it.
        resumed: The run that is being resumed, which stops instead of having its data replaced.
        scratch: Makes the call read-only: `data_path` is neither changed nor locked, and whatever must be built is
            built in this directory, which must exist for as long as the result is used.
        adjust_entry: Changes the options of each datapack entry before it is prepared.
    """
    return _Preparer(vocab_size, resumed, scratch, adjust_entry).prepare(data)


def needs_building(options: DataOptions, vocab_size: int | None) -> bool:
    """Return whether `prepare_data` would tokenize anything, for one source and a local `data_path`."""
    if not may_build(options):
        return False
    if (saved := read_manifest(directory := local_directory(options))) is None:
        return not holds_dataset(directory)
    build = SourceBuild.plan(options, vocab_size, saved)
    return build is not None and build.fingerprint != saved.fingerprint


def uses_saved_data(options: DataOptions) -> bool:
    """Return whether the dataset at `data_path` is used as it is, whatever the source holds."""
    if not may_build(options):
        return True
    if is_remote(options.data_path):
        return holds_foreign_dataset(str(options.data_path), options.data_path_storage_options, options.cache_dir)
    directory = Path(str(options.data_path)).expanduser()
    return holds_dataset(directory) and read_manifest(directory) is None


def holds_data_of(resumed: ResumedRun, directory: Path) -> bool:
    """Return whether the dataset that infctx built for the run is still in `directory`."""
    manifest = read_manifest(directory)
    return bool((manifest and resumed.had(manifest.fingerprint)) or format_1.data_of(resumed, directory))


@dataclass(frozen=True)
class _Preparer:
    """The steps of `prepare_data`, with its arguments as fields."""

    vocab_size: int | None
    resumed: ResumedRun | None
    scratch: Path | None
    adjust_entry: Callable[[DataOptions], DataOptions] | None

    def prepare(self, data: DataOptions | Datapack) -> PreparedData:
        if isinstance(data, Datapack):
            check_tokenizer_names(data)
            return self._at_data_path(data.options, partial(self._datapack, data))
        if self.scratch is None:
            _warn_of_ignored_keys(data)
        if data.datapack_config_path:
            prepared = self.prepare(read_datapack(read_config(data.datapack_config_path), data.skip_datapath_setup))
        else:
            prepared = self._at_data_path(data, partial(self._source, data))
        return prepared.swapped() if data.dataloader_swap_train_test_split else prepared

    def _at_data_path(self, options: DataOptions, work: Callable[[Path], PreparedData]) -> PreparedData:
        """Call `work` with the local directory of `data_path`, which for a remote one is its mirror."""
        storage_options = options.data_path_storage_options
        if is_remote(options.data_path):
            read_only = self.scratch is not None
            return through_mirror(str(options.data_path), storage_options, options.cache_dir, work, read_only)
        if storage_options:
            log.warning("data.data_path_storage_options has no effect, since data_path is a local directory.")
        return work(local_directory(options))

    def _source(self, options: DataOptions, directory: Path) -> PreparedData:
        builds = may_build(options)
        if not builds and not directory.parent.is_dir():  # Taking the lock would create it.
            raise _no_dataset(directory, options)
        with self._locked(directory):
            saved = read_manifest(directory)
            if own := format_1.data_of(self.resumed, directory):
                if not (builds and format_1.source_has_changed(options, self.vocab_size, own[1])):
                    return self._open(*own)
                self._report_change(*own)
            if not builds or (saved is None and holds_dataset(directory)):
                _accept_as_it_is(directory, saved, options)
                return self._open_as_it_is(directory, saved, [options] if builds else [], "data.data_path")
            if build := SourceBuild.plan(options, self.vocab_size, saved):
                return self._up_to_date(build, "dataset", options, directory, saved)
            log.warning(
                f"The hub cannot be asked whether {options.source} has changed, so the data in {directory} is used."
            )
            return self._open(directory, saved)

    def _datapack(self, datapack: Datapack, directory: Path) -> PreparedData:
        with self._locked(directory):
            saved = read_manifest(directory)
            if own := format_1.data_of(self.resumed, directory):
                if datapack.skip_setup or not format_1.datapack_has_changed(datapack, self.vocab_size, own[1]):
                    return self._open(*own)
                self._report_change(*own)
            if saved is None and holds_dataset(directory):
                log.warning(
                    f"The dataset in {directory} was not built by infctx, so it is used as it is and the datapack's "
                    "entries have no effect. To build them, name a new datapack.data_path."
                )
                sources = [] if datapack.skip_setup else [entry.options for entry in datapack.entries]
                return self._open_as_it_is(directory, saved, sources, "datapack.data_path")
            if saved and datapack.skip_setup:
                log.info(f"The datapack in {directory} is used as it is, because data.skip_datapath_setup is true.")
                return self._open(directory, saved)
            build = DatapackBuild.plan(datapack, self._entry, saved)
            return self._up_to_date(build, "datapack", datapack.options, directory, saved)

    def _entry(self, options: DataOptions) -> PreparedData:
        return replace(self, resumed=None).prepare(self.adjust_entry(options) if self.adjust_entry else options)

    @contextmanager
    def _locked(self, directory: Path) -> Iterator[None]:
        """Lock the directory unless the call is read-only, and turn an OSError into a UserError."""
        try:
            with nullcontext() if self.scratch else locked(directory):
                yield
        except OSError as error:
            target = self.scratch or f"the parent of data.data_path ({directory.parent})"
            raise UserError(
                f"The data could not be prepared: {error}\nCheck that the files in data.source_data_dir can be read, "
                f"and that {target} is a directory that can be written and has room."
            ) from error

    def _up_to_date(
        self,
        build: SourceBuild | DatapackBuild,
        noun: str,
        options: DataOptions,
        directory: Path,
        saved: Manifest | None,
    ) -> PreparedData:
        """Open the saved dataset if it has the fingerprint that `build` asks for, and build a new one otherwise."""
        if saved and saved.fingerprint == build.fingerprint:
            log.info(f"The {noun} in {options.data_path if self.scratch else directory} is up to date.")
            manifest = build.refreshed(saved)
            if manifest != saved and self.scratch is None:
                update_manifest(directory, manifest)
            return self._open(directory, manifest)

        if self.scratch:
            log.info(f"{build.announcement('a temporary dataset')}.")
            temporary = Path(tempfile.mkdtemp(dir=self.scratch))
            data = self._open(temporary, build.write(temporary), f"a temporary copy of {options.data_path}")
            if saved:
                log.warning(
                    f"{options.data_path!r} was built from other files or settings, or with another tokenizer. It "
                    "stays as it is, and these rows were built in a temporary directory. Their test split may hold "
                    f"text that a run on {options.data_path!r} has trained on; --data.skip_datapath_setup=true takes "
                    "that run's own rows."
                )
            return data

        if saved and saved.format_version > 1:
            self._report_change(directory, saved)
        with replacing(directory) as new:
            log.info(f"{build.announcement(str(directory))}{_reason_to_rebuild(directory, saved)}.")
            manifest = build.write(new)
            manifest.write(new / MANIFEST_FILE)
            format_1.carry_over(directory, new)
        return self._open(directory, manifest)

    def _report_change(self, directory: Path, saved: Manifest) -> None:
        """Stop a run that was trained on the saved dataset, which the config no longer describes."""
        if self.resumed and self.resumed.had(saved.fingerprint):
            self.resumed.report_change(f"{directory} was built from other files or settings", RESUME_ON_SAVED)

    def _open_as_it_is(
        self, directory: Path, saved: Manifest | None, sources: list[DataOptions], key: str
    ) -> PreparedData:
        """Open a dataset that is not rebuilt. Stop if another program saved it and one of `sources` is newer."""
        data = self._open(directory, saved)
        if sources and saved is None and not (self.resumed and self.resumed.had(None)):
            check_not_stale(directory, sources, key)
        return data

    def _open(self, directory: Path, manifest: Manifest | None, name: str | None = None) -> PreparedData:
        data = PreparedData.open(directory, manifest, self.vocab_size, name)
        for title, stats in data.stats.items():
            log.log(logging.WARNING if stats.dropped else logging.INFO, f"{title}: {stats.summary()}.")
        for_training, has_test = self.scratch is None, bool(data.test)
        # A resumed run keeps its test rows, so that its validation losses stay comparable.
        keeps_test_rows = self.resumed and self.resumed.had_all_of(data.fingerprint)
        if (manifest is None or manifest.format_version == 1) and not keeps_test_rows:
            data = data.without_overlap()
            if for_training and any("chat" in stats.rows_by_format for stats in data.stats.values()):
                log.warning(
                    f"An earlier infctx built the chats in {directory}, with masks that may not teach a model to end a "
                    "reply of several paragraphs. Set data.source to build them again."
                )
        if for_training:
            if manifest and not has_test:
                log.warning("There is no validation: nothing is left to hold out that differs from the training data.")
            log.info(f"Kept for training: {_size(data.train)}. For validation: {_size(data.test)}.")
        return data


def _warn_of_ignored_keys(options: DataOptions) -> None:
    options.warn_of_ignored_loading_keys()
    if options.datapack_config_path:
        keys = [*keys_for_building(options), *(key for key in ("source", "data_path") if getattr(options, key))]
        if keys:
            log.warning(f"These data keys have no effect, since the datapack has its own: {', '.join(sorted(keys))}.")


def _reason_to_rebuild(directory: Path, saved: Manifest | None) -> str:
    """Return the end of the sentence that announces a build."""
    if saved is None:
        return ""
    if saved.format_version == 1:
        return (
            ", because an earlier infctx built what is there. Runs that were started on that data still find it, "
            f"in {directory / FORMAT_1_DIRECTORY}; delete that directory when they have finished"
        )
    return ", because the files, the tokenizer or the settings have changed"


def _accept_as_it_is(directory: Path, manifest: Manifest | None, options: DataOptions) -> None:
    if not holds_dataset(directory):
        raise _no_dataset(directory, options)
    keys = keys_for_building(options)
    ignored = f" These keys have no effect on it: {', '.join(keys)}." if keys else ""
    if manifest is None:
        remedy = " To build from data.source instead, name a new data_path." if options.source else ""
        log.warning(
            f"The dataset in {directory} was not built by infctx, so nothing says what it was made from. "
            f"It is used as it is, with no end tokens added.{ignored}{remedy}"
        )
        return
    level = logging.WARNING if keys else logging.INFO
    log.log(level, f"The dataset in {directory} is used as it is, because {_why_not_built(options)}.{ignored}")


def _no_dataset(directory: Path, options: DataOptions) -> UserError:
    if (directory / "state.json").is_file():
        return UserError(
            f"data.data_path ({directory}) holds a single split. Name the directory above it, "
            "or save it as DatasetDict(train=..., test=...)."
        )
    remedy = "set skip_datapath_setup: false" if options.source else "set data.source and data.source_data_dir"
    return UserError(
        f"data.data_path ({directory}) holds no dataset, and none is built because {_why_not_built(options)}.\n"
        f"Correct the path, or {remedy} to build it."
    )


def _why_not_built(options: DataOptions) -> str:
    return "data.source is null" if options.source is None else "data.skip_datapath_setup is true"


def _size(split: Split) -> str:
    return f"{counted(len(split), 'row')}, {split.tokens:,} tokens, {split.targets:,} of them trained"
