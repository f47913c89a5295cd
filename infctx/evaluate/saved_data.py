"""A config's prepared data, opened so that whatever must be built is built in a scratch folder.

Each data_path gets a stand-in there, of links to its files. If these are up to date they are read. If not, the build
replaces the links, and the run's own folder stays as it is.
"""

import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from infctx.config.data import DataOptions
from infctx.config.load import data_options, read_config
from infctx.data import prepare as preparing
from infctx.data.datapack import build as datapack
from infctx.data.prepare import PreparedData, local_folder, prepare, swapped
from infctx.data.store.arrow_files import holds_dataset
from infctx.data.store.manifest import MANIFEST_FILE, Manifest, read_manifest
from infctx.data.store.remote import is_remote, through_mirror
from infctx.errors import UserError
from infctx.evaluate.log_filter import filtered
from infctx.weights.data_tokenizer import DataTokenizer

log = logging.getLogger(__name__)

Work = Callable[[Path], PreparedData]


class SavedData:
    """The data lives as long as `scratch` does."""

    def __init__(self, scratch: Path, tokenizer: DataTokenizer) -> None:
        self._scratch, self._vocab_size, self._tokenizer = scratch, tokenizer.model.vocab_size, tokenizer

    def open(self, options: DataOptions, in_datapack: bool = False) -> PreparedData:
        if options.datapack_config_path:
            data = self.open_datapack(read_config(options.datapack_config_path), options.skip_datapath_setup)
            return swapped(data) if options.dataloader_swap_train_test_split else data
        may_build = options.source is not None and not options.skip_datapath_setup
        options = self._tokenizer.suit(options, in_datapack)
        return self._in_folder(options, partial(prepare, options, self._vocab_size), may_build)

    def open_datapack(self, config: dict[str, Any], skip_setup: bool) -> PreparedData:
        return datapack.build_datapack(
            config,
            self._vocab_size,
            data_options,
            prepare_entry=lambda options, _: self.open(options, in_datapack=True),
            in_folder=self._in_folder,
            skip_setup=skip_setup,
        )

    def _in_folder(self, options: DataOptions, work: Work, may_build: bool = True) -> PreparedData:
        work = partial(self._in_stand_in, str(options.data_path), work) if may_build else work
        if is_remote(options.data_path):  # A mirror that stays the same is not uploaded.
            return through_mirror(str(options.data_path), options.data_path_storage_options, options.cache_dir, work)
        return work(local_folder(options))

    def _in_stand_in(self, data_path: str, work: Work, folder: Path) -> PreparedData:
        saved = read_manifest(folder)
        if saved is None and holds_dataset(folder):  # Another program's, which is never rebuilt.
            return work(folder)
        stand_in = Path(tempfile.mkdtemp(dir=self._scratch)) / "data"
        if saved:
            _link(folder, stand_in, saved)
        try:
            with _called(stand_in, data_path):
                data = work(stand_in)
        except UserError as error:
            raise UserError(str(error).replace(str(stand_in), f"a temporary copy of {data_path}")) from None
        if saved and data.manifest and data.manifest.fingerprint != saved.fingerprint:
            log.warning(
                f"{data_path!r} was built from other files or settings, or with another tokenizer. It stays as it is, "
                "and these rows were built in a temporary folder. Their test split may hold text that a run on "
                f"{data_path!r} has trained on; --data.skip_datapath_setup=true takes that run's own rows."
            )
        return data


@contextmanager
def _called(stand_in: Path, data_path: str) -> Iterator[None]:
    """The stand-in's own path would mean nothing to the user."""

    def reword(record: logging.LogRecord) -> bool:
        message = record.getMessage().replace(f"Building {stand_in}", "Building a temporary data set")
        record.msg, record.args = message.replace(str(stand_in), data_path), ()
        return True

    with filtered(preparing.log, reword), filtered(datapack.log, reword):
        yield


def _link(folder: Path, stand_in: Path, manifest: Manifest) -> None:
    stand_in.mkdir()
    shutil.copyfile(folder / MANIFEST_FILE, stand_in / MANIFEST_FILE)
    for name in manifest.files:
        (stand_in / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            (stand_in / name).symlink_to(folder / name)
        except OSError:  # Windows allows links only to some users.
            shutil.copyfile(folder / name, stand_in / name)
