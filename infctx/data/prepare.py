"""The one entry point to prepared data: open the dataset of a source or a datapack, and build it first if needed."""

import logging
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from infctx.config.data import DataOptions
from infctx.config.load import read_config
from infctx.data import format_1
from infctx.data.build import SourceBuild, plan_source
from infctx.data.checks import check_not_stale, keys_for_building, may_build, warn_of_ignored_loading_keys
from infctx.data.datapack.config import Datapack, read_datapack
from infctx.data.datapack.mixing import DatapackBuild, check_tokenizer_names
from infctx.data.store.dataset import STATE_FILE, holds_dataset
from infctx.data.store.directory import (
    FORMAT_1_DIRECTORY,
    MANIFEST_FILE,
    Manifest,
    is_remote,
    local_directory,
    locked,
    read_manifest,
    replacing,
    update_manifest,
)
from infctx.data.store.fingerprint import ResumedRun
from infctx.data.store.prepared import PreparedData
from infctx.data.store.remote import Mirror
from infctx.errors import UserError

log = logging.getLogger(__name__)


def prepare_data(
    data: DataOptions | Datapack,
    vocab_size: int | None = None,
    resumed: ResumedRun | None = None,
    *,
    scratch: Path | None = None,
    adjust_entry: Callable[[DataOptions], DataOptions] = lambda options: options,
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
    if uses_saved_data(options):
        return False
    if (saved := read_manifest(local_directory(options))) is None:
        return True
    build = plan_source(options, vocab_size, saved)
    return build is not None and build.fingerprint != saved.fingerprint


def uses_saved_data(options: DataOptions) -> bool:
    """Return whether the dataset at `data_path` is used as it is, whatever the source holds."""
    if not may_build(options):
        return True
    if is_remote(options.data_path):
        return Mirror(options).is_foreign()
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
    adjust_entry: Callable[[DataOptions], DataOptions]

    def prepare(self, data: DataOptions | Datapack) -> PreparedData:
        options = data.options if isinstance(data, Datapack) else data
        if isinstance(data, Datapack):
            check_tokenizer_names(data)
        if not self.scratch:
            warn_of_ignored_loading_keys(options)
        if path := options.datapack_config_path:
            prepared = self.prepare(read_datapack(read_config(path), options.skip_datapath_setup))
        elif is_remote(options.data_path):
            prepared = Mirror(options).use(partial(self._in_directory, data, options), read_only=bool(self.scratch))
        else:
            prepared = self._in_directory(data, options, local_directory(options))
        return prepared.swapped() if options.dataloader_swap_train_test_split else prepared

    def _entry(self, options: DataOptions) -> PreparedData:
        return replace(self, resumed=None).prepare(self.adjust_entry(options))

    def _in_directory(self, data: DataOptions | Datapack, options: DataOptions, directory: Path) -> PreparedData:
        if not (isinstance(data, Datapack) or may_build(data) or directory.parent.is_dir()):
            raise _no_dataset(directory, options)  # Before taking the lock, which would create the parent.
        try:
            with nullcontext() if self.scratch else locked(directory):
                return self._reused_or_built(data, options, directory)
        except OSError as error:
            target = self.scratch or f"the parent of data.data_path ({directory.parent})"
            raise UserError(
                f"The data could not be prepared: {error}\nCheck that the files in data.source_data_dir can be read, "
                f"and that {target} is a directory that can be written and has room."
            ) from error

    def _reused_or_built(self, data: DataOptions | Datapack, options: DataOptions, directory: Path) -> PreparedData:
        saved = read_manifest(directory)
        builds = not options.skip_datapath_setup if isinstance(data, Datapack) else may_build(data)
        if own := format_1.data_of(self.resumed, directory):
            if not (builds and format_1.has_changed(data, self.vocab_size, own[1])):
                return self._open(*own)
            self._report_change(*own)
        if holds_dataset(directory) and not (saved and builds):
            if saved is None:
                return self._open_foreign(data, options, directory)
            level = logging.WARNING if (ignored := _ignored_keys(options)) else logging.INFO
            log.log(level, f"The dataset in {directory} is used as it is, because {_why_not_built(options)}.{ignored}")
            return self._open(directory, saved)

        build: SourceBuild | DatapackBuild | None
        if isinstance(data, Datapack):
            build = DatapackBuild(data, self._entry, saved)
        elif not builds:
            raise _no_dataset(directory, options)
        elif (build := plan_source(data, self.vocab_size, saved)) is None:
            log.warning(f"The hub cannot be asked whether {data.source} has changed, so {directory} is used.")
            return self._open(directory, saved)

        if saved and saved.fingerprint == build.fingerprint:
            log.info(f"The dataset in {options.data_path if self.scratch else directory} is up to date.")
            if (manifest := build.refreshed(saved)) != saved and not self.scratch:
                update_manifest(directory, manifest)
            return self._open(directory, manifest)
        if self.scratch:
            return self._build_temporary(build, options.data_path, saved)
        return self._build(build, directory, saved)

    def _build(self, build: SourceBuild | DatapackBuild, directory: Path, saved: Manifest | None) -> PreparedData:
        reason = ""
        if saved and saved.format_version == 1:
            reason = (
                ", because an earlier infctx built what is there. Runs that were started on that data still find it, "
                f"in {directory / FORMAT_1_DIRECTORY}; delete that directory when they have finished"
            )
        elif saved:
            self._report_change(directory, saved)
            reason = ", because the files, the tokenizer or the settings have changed"
        with replacing(directory) as new:
            log.info(f"{build.announcement(str(directory))}{reason}.")
            manifest = build.write(new)
            manifest.write(new / MANIFEST_FILE)
            format_1.carry_over(directory, new)
        return self._open(directory, manifest)

    def _build_temporary(
        self, build: SourceBuild | DatapackBuild, data_path: str | None, saved: Manifest | None
    ) -> PreparedData:
        log.info(f"{build.announcement('a temporary dataset')}.")
        temporary = Path(tempfile.mkdtemp(dir=self.scratch))
        data = self._open(temporary, build.write(temporary), f"a temporary copy of {data_path}")
        if saved:
            log.warning(
                f"{data_path!r} was built from other files or settings, or with another tokenizer. It stays as it is, "
                "and these rows were built in a temporary directory. Their validation rows may hold text that a run on "
                f"{data_path!r} has trained on; --data.skip_datapath_setup=true takes that run's own rows."
            )
        return data

    def _report_change(self, directory: Path, saved: Manifest) -> None:
        """Stop a run that was trained on the saved dataset, which the config no longer describes."""
        if self.resumed and self.resumed.had(saved.fingerprint):
            self.resumed.report_change(
                f"{directory} was built from other files or settings",
                "Undo the change, or add --data.skip_datapath_setup=true to go on with the data that the run had.",
            )

    def _open_foreign(self, data: DataOptions | Datapack, options: DataOptions, directory: Path) -> PreparedData:
        """Open a dataset that another program saved, which is never rebuilt. Stop if a source is newer."""
        if isinstance(data, Datapack):
            sources, origin, key = [entry.options for entry in data.entries], "the entries", "datapack.data_path"
        else:
            sources, origin, key = [data] if data.source else [], "data.source", "data.data_path"
        remedy = f" To build from {origin} instead, name a new {key}." if sources else ""
        log.warning(
            f"The dataset in {directory} was not built by infctx, so nothing says what it was made from. "
            f"It is used as it is, with no end tokens added.{_ignored_keys(options)}{remedy}"
        )
        prepared = self._open(directory, None)
        if not (options.skip_datapath_setup or (self.resumed and self.resumed.had(None))):
            check_not_stale(directory, sources, key)
        return prepared

    def _open(self, directory: Path, manifest: Manifest | None, name: str | None = None) -> PreparedData:
        data = PreparedData.open(directory, manifest, self.vocab_size, name)
        for title, stats in data.stats.items():
            log.log(logging.WARNING if stats.dropped else logging.INFO, f"{title}: {stats.summary()}.")
        has_test = bool(data.test)
        # A resumed run keeps its validation rows, so that its losses stay comparable.
        keeps_test_rows = self.resumed and self.resumed.had_all_of(data.fingerprint)
        if (manifest is None or manifest.format_version == 1) and not keeps_test_rows:
            data = data.without_overlap()
            if not self.scratch and any("chat" in stats.rows_by_format for stats in data.stats.values()):
                log.warning(
                    f"An earlier infctx built the chats in {directory}, with masks that may not teach a model to end a "
                    "reply of several paragraphs. Set data.source to build them again."
                )
        if not self.scratch:
            if manifest and not has_test:
                log.warning("There is no validation: nothing is left to hold out that differs from the training data.")
            log.info(f"Kept for training: {data.train.size()}. For validation: {data.test.size()}.")
        return data


def _ignored_keys(options: DataOptions) -> str:
    keys = keys_for_building(options)
    return f" These keys have no effect on it: {', '.join(keys)}." if keys else ""


def _no_dataset(directory: Path, options: DataOptions) -> UserError:
    if (directory / STATE_FILE).is_file():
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
    return "data.skip_datapath_setup is true" if options.skip_datapath_setup else "data.source is null"
