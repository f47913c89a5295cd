"""Check the data options against the source: keys that are ignored, missing columns and stale datasets."""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import fields
from difflib import get_close_matches
from itertools import islice
from pathlib import Path

from infctx.config.data import DataOptions, PackingOptions
from infctx.config.data_format import ChatOptions, ConversationOptions, MultiColumnOptions
from infctx.console import without_warnings
from infctx.data.formats.cells import Cells
from infctx.data.formats.detect import LOOK_AHEAD, TOO_FEW, RowReader
from infctx.data.formats.types import CHAT, ESCAPE, MULTI_COLUMN, PAIR
from infctx.data.formats.unread import columns_advice, no_layout
from infctx.data.sources.open import open_source
from infctx.data.sources.row import Row, Source, WarningOnce, plain
from infctx.data.store.dataset import data_files
from infctx.data.store.directory import is_remote
from infctx.data.store.fingerprint import is_local
from infctx.errors import Mismatch, UserError, did_you_mean, report_mismatch
from infctx.tokenizer import Tokenizer
from infctx.tokenizer.world import WorldTokenizer

log = logging.getLogger(__name__)

_KEYS_THAT_NEED_NO_BUILD = ("data_path", "skip_datapath_setup", "datapack_", "cache_dir", "dataloader_", "streaming")


def may_build(options: DataOptions) -> bool:
    """Return whether the options ask for `data_path` to be built from a source."""
    return options.source is not None and not options.skip_datapath_setup


def changed_keys(options: DataOptions, keys: Iterable[str]) -> list[str]:
    """Return those of `keys` that are not at their default."""
    return [key for key in keys if getattr(options, key) != getattr(DataOptions, key)]


def keys_for_building(options: DataOptions) -> list[str]:
    """Return the keys that are set and that apply only when the data is built."""
    keys = (key for key in _keys_of(DataOptions) if not key.startswith(_KEYS_THAT_NEED_NO_BUILD) and key != "source")
    return changed_keys(options, sorted(keys))


def _keys_of(*groups: type) -> list[str]:
    return [field.name for group in groups for field in fields(group)]


def warn_of_no_effect(options: DataOptions, keys: Iterable[str], reason: str) -> None:
    """Warn of those of `keys` that are set."""
    if named := [f"data.{key}" for key in changed_keys(options, keys)]:
        log.warning(f"{', '.join(named)} {'has' if len(named) == 1 else 'have'} no effect: {reason}.")


def warn_of_ignored_loading_keys(options: DataOptions) -> None:
    is_datapack = bool(options.datapack_config_path)
    for keys, has_effect, reason in (
        (["streaming_shuffle_rows", "streaming_validation_rows"], options.streaming, "streaming is false"),
        (["dataloader_prefetch_factor"], options.dataloader_num_workers, "dataloader_num_workers is 0"),
        (["data_path_storage_options"], is_datapack or is_remote(options.data_path), "data_path is a local directory"),
        (["source", "data_path", *keys_for_building(options)], not is_datapack, "the datapack has its own keys"),
    ):
        if not has_effect:
            warn_of_no_effect(options, keys, reason)


def warn_of_ignored_building_keys(options: DataOptions, tokenizer: Tokenizer) -> None:
    is_sized, is_rechunked = options.text_rechunk_size > 0, options.chunk_size is not None
    is_shuffled = options.dataloader_shuffle_training and not options.keeps_order
    for keys, has_effect, reason in (
        (["text_rechunk_force", "text_rechunk_join"], is_sized, f"text_rechunk_size is {options.text_rechunk_size}"),
        (["text_rechunk_size", "text_rechunk_join"], is_rechunked or not is_sized, "text_rechunk_force is false"),
        (["disable_prompt_completion_mask"], options.source != "text", "a text file has no prompts"),
        (["world_add_endoftext_token"], isinstance(tokenizer, WorldTokenizer), f"the tokenizer is {tokenizer.name!r}"),
        (_keys_of(PackingOptions), options.packing_enable, "packing_enable is false"),
        (["packing_enable"], options.packs, "rechunked rows are full already"),
        (["sort_asc"], options.sort_by_length, "sort_by_length is false"),
        (["sort_by_length"], options.keeps_order, "packing shuffles the rows unless packing_in_sequence is true"),
        (["reverse_train_dataset_before_save"], not is_shuffled, "dataloader_shuffle_training shuffles the saved rows"),
    ):
        if not has_effect:
            warn_of_no_effect(options, keys, reason)


def check_columns(rows: Iterable[Row], options: DataOptions) -> None:
    """Stop at a key that names a missing column, and warn of keys without effect. Call it once for a source.

    It reads rows only until every key that is set has been seen to act, and never more than 10,000.
    """
    _warn_of_surprising_keys(options)
    probe = _SourceProbe(options)
    for row in islice(rows, LOOK_AHEAD):
        probe.add(row)
        if probe.used and not any(probe.findings()):
            return
    for finding in probe.findings() if probe.used else ():
        if isinstance(finding, UserError):
            raise finding
        log.warning(finding)


class _SourceProbe:
    """Collects the columns and formats of a source's first rows."""

    def __init__(self, options: DataOptions) -> None:
        self._options, self._reader = options, RowReader(options, WarningOnce(is_quiet=True))
        self._columns: set[str] = set()
        self.used: dict[str, Cells] = {}  # The first row of each format.
        self._first_dropped: Cells | None = None
        self._rows = 0
        keys_by_format = {
            str(options.custom_text_key): ["custom_text_key"] if options.custom_text_key else [],
            str(options.conversation_format): _keys_of(ConversationOptions),
            MULTI_COLUMN: _keys_of(MultiColumnOptions) if options.multi_column_keys != [] else [],
            CHAT: _keys_of(ChatOptions),
            PAIR: ["disable_prompt_completion_mask"] if options.source != "text" else [],  # Text has its own warning.
        }
        self._keys_by_format = {name: changed_keys(options, keys) for name, keys in keys_by_format.items()}

    def add(self, row: Row) -> None:
        self._rows += 1
        for cells in self._reader.cells(row):
            self._columns.update(cells.names)
            name, reading = self._reader.read(cells)
            self.used.setdefault(name, cells)
            if reading is TOO_FEW:
                self._first_dropped = self._first_dropped or cells

    def findings(self) -> Iterator[str | UserError]:
        options, reader = self._options, self._reader
        seen_all = self._rows < LOOK_AHEAD
        no_row = "no row" if seen_all else f"none of the first {LOOK_AHEAD:,} rows"
        first = next(iter(self.used.values()))
        if set(self.used) == {""}:
            if self._first_dropped and self._first_dropped.names.keys() - reader.multi_column.names:
                yield no_layout(self._first_dropped, options)
            yield f"In the source, {no_row} has text to train."
        if reader.missing_custom and not reader.has_custom and seen_all:
            yield reader.missing_custom
        for name, keys in self._keys_by_format.items():
            if keys and name not in self.used:
                yield (
                    f"These keys have no effect, because {no_row} is read as {name}: "
                    f"{', '.join(f'data.{key}' for key in keys)}. The first row has the columns {list(first.values)}."
                )
        if cells := self.used.get(MULTI_COLUMN):
            yield from self._missing_columns(cells, no_row)

    def _missing_columns(self, cells: Cells, no_row: str) -> Iterator[str | UserError]:
        """Report the multi-column keys that no row has. A missing answer or a likely misspelling is an error."""
        layout, is_named = self._reader.multi_column, bool(self._options.multi_column_keys)
        others = cells.names.keys() - layout.names
        for column in layout.columns:
            is_answer = column.train and column is layout.columns[-1]
            if column.name in self._columns or not (is_named or (is_answer and cells.read <= layout.names)):
                continue
            message = (
                f"{no_row} has the column {column.name!r} of data.multi_column_keys, which is "
                f"{[each.name for each in layout.columns]}.{did_you_mean(column.name, others)}"
            )
            advice = None if is_named else columns_advice(cells)
            message += f"\n{advice}" if advice else f" Set that key to some of {list(cells.values)}."
            is_misspelled = bool(get_close_matches(column.name, others, cutoff=0.8))
            yield cells.error(message) if is_answer or is_misspelled else f"In the source, {message}"


def _warn_of_surprising_keys(options: DataOptions) -> None:
    escaped = []
    for key in changed_keys(options, _keys_of(MultiColumnOptions, ConversationOptions, ChatOptions)):
        if not key.endswith(("_key", "_keys")) and any(map(ESCAPE.search, _texts(getattr(options, key)))):
            escaped.append(f"data.{key}")
    if escaped:
        log.warning(rf"In {', '.join(escaped)}, \n is read as a line break, \t as a tab and \\ as one backslash.")
    if options.dataset_length == 0:
        log.warning("data.dataset_length is 0, which sets no limit: all rows are used. Write -1 if that is meant.")
    keys = [plain(key) for key in options.multi_column_keys or ()]
    has_choice = options.multi_column_train_mask is not None or options.disable_prompt_completion_mask
    if "prompt" in keys and "completion" in keys and not has_choice:
        log.warning(
            "The prompt is trained too, since data.multi_column_keys trains every column that it names. To train only "
            f"the completion, set data.multi_column_train_mask: {json.dumps([key == 'completion' for key in keys])}."
        )
    warn_of_no_effect(
        options, options.ignored_conversation_keys, f"conversation_format is {options.conversation_format}"
    )


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.values())
    return map(str, value if isinstance(value, list) else [value])


def check_not_stale(directory: Path, sources: Iterable[DataOptions], key: str) -> None:
    """Stop if a local source file is newer than the dataset in `directory`, which the option `key` names."""
    saved = max((file.stat().st_mtime_ns for file in data_files(directory)), default=None)
    files = (file for source in filter(None, map(readable_source, sources)) for file in source.files)
    if saved is not None and (newer := next((file for file in files if file.stat().st_mtime_ns > saved), None)):
        report_mismatch(
            Mismatch.STALE_DATA,
            f"{newer} is newer than the dataset in {directory}, which another program built. "
            "infctx never rebuilds such a dataset, so changes to the file are not trained.",
            f"To build from the source, name a new directory in {key}. "
            "To use the saved dataset as it is, set data.skip_datapath_setup: true.",
        )


def readable_source(options: DataOptions) -> Source | None:
    """Open the source of saved data, if it is on this machine and can be read. The data does not need it."""
    if options.source is not None and is_local(options):
        with suppress(UserError), without_warnings():
            return open_source(options)
    return None
