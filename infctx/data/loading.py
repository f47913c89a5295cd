"""From the data options to saved splits, wherever they are kept and whether they are one source or a datapack."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from infctx.config.data import DataOptions
from infctx.config.load import data_options, read_config
from infctx.data import checks
from infctx.data.datapack.build import build_datapack
from infctx.data.prepare import PreparedData, local_folder, prepare, swapped
from infctx.data.resumed import ResumedRun
from infctx.data.store.remote import is_remote, through_mirror

log = logging.getLogger(__name__)


def load_data(options: DataOptions, vocab_size: int | None, resumed: ResumedRun | None = None) -> PreparedData:
    """Opens the data, after building whatever is absent or stale. `vocab_size` is the model's, if there is one."""
    options.warn_of_idle_loading_keys()
    if not options.datapack_config_path:
        return _in_folder(options, lambda folder: prepare(options, vocab_size, folder, resumed))
    set_keys = [*checks.keys_for_building(options), *(key for key in ("source", "data_path") if getattr(options, key))]
    if idle := sorted(set(set_keys) - {"datapack_config_path"}):
        log.warning(f"These data keys have no effect, since the datapack has its own: {', '.join(idle)}.")
    data = load_datapack(read_config(options.datapack_config_path), vocab_size, options.skip_datapath_setup, resumed)
    return swapped(data) if options.dataloader_swap_train_test_split else data


def load_datapack(
    config: dict[str, Any], vocab_size: int | None, skip_setup: bool = False, resumed: ResumedRun | None = None
) -> PreparedData:
    return build_datapack(
        config,
        vocab_size,
        data_options,
        prepare_entry=load_data,
        in_folder=_in_folder,
        skip_setup=skip_setup,
        resumed=resumed,
    )


def _in_folder(options: DataOptions, work: Callable[[Path], PreparedData]) -> PreparedData:
    if is_remote(options.data_path):
        return through_mirror(str(options.data_path), options.data_path_storage_options, options.cache_dir, work)
    if options.data_path_storage_options:
        log.warning("data.data_path_storage_options has no effect, since data_path is a local folder.")
    return work(local_folder(options))
