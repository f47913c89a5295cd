"""Resume a run whose data was prepared or streamed in format 1.

The same files and settings give other samples now, so such data cannot be built again. A run's dataset is found by
its fingerprint, which is recomputed here to tell whether the files or the settings have changed.
"""

import logging
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

from infctx.config.data import DataOptions
from infctx.console import without_warnings
from infctx.data.checks import may_build, readable_source
from infctx.data.datapack.config import Datapack, naming
from infctx.data.formats.cells import FLAGS, MASK_LISTS, Cells, parsed, row_flag
from infctx.data.formats.chat import SYSTEM_COLUMNS
from infctx.data.formats.columns import REASONING_COLUMNS
from infctx.data.formats.detect import RowReader
from infctx.data.formats.layouts import CHOSEN, REJECTED
from infctx.data.formats.template import Template
from infctx.data.sources.files import EXTENSIONS, is_of_kind
from infctx.data.sources.local import walk
from infctx.data.sources.open import open_source
from infctx.data.sources.row import LongText, Row, Source, plain
from infctx.data.store.dataset import holds_dataset
from infctx.data.store.directory import FORMAT_1_DIRECTORY, Manifest, is_remote, local_directory, read_manifest
from infctx.data.store.fingerprint import (
    ResumedRun,
    digest,
    fingerprint,
    hash_files,
    is_local,
    partial_hash,
    stream_fingerprint,
    swapped_fingerprint,
)
from infctx.data.store.prepared import foreign_content
from infctx.data.tokenize import configured_tokenizer
from infctx.data.transform import SourceRows
from infctx.data.types import Sample
from infctx.files import link_or_copy
from infctx.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# The keys that counted in format 1.
_KEYS = frozenset(
    """add_end_token autoTokenizer chat_assistant_prefix chat_clean_prompts chat_key chat_role_map chat_separator
    chat_suffix chat_system_prefix chat_tool_prefix chat_user_prefix conversation_end_of_conversation
    conversation_format conversation_input_key_map conversation_input_key_mask conversation_input_key_prefix_map
    conversation_key conversation_sender_key conversation_sender_mask conversation_sender_suffix
    conversation_sender_value_map custom_text_key data_prefix_skip_mask dataset_length dataset_offset
    disable_prompt_completion_mask max_token_size min_token_size multi_column_keys multi_column_prefix
    multi_column_separator multi_column_suffix multi_column_train_mask packing_batchsize packing_chunksize
    packing_in_sequence packing_min_ctx_len packing_reset_state reverse_train_dataset_before_save
    sort_asc source source_dataset_params source_dataset_split source_validation_split test_split
    test_split_shuffle""".split()  # noqa: SIM905
)
_TEST_PART = re.compile(r".*\|test, (\d+) files: (.*)")

_FIRST_ROWS = 1000
_END = "<|endoftext|>"
_SURPLUS_AFTER_END = re.compile(rf"{re.escape(_END)}(\s|{re.escape(_END)})+\Z")
_TAIL = 256
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_TURN_FIELDS = ({"role", "content"}, {"from", "value"})
_PROMPTERS, _ANSWERERS = ("system", "user", "human"), ("assistant", "gpt")
# What format 1 left unread beside a prompt and its answer.
_BESIDE_ANSWERS = frozenset(
    {*SYSTEM_COLUMNS, *REASONING_COLUMNS, *CHOSEN, *REJECTED, "history", "context", "response", "tools", "functions"}
)


def _saved_in(directory: Path) -> tuple[Path, Manifest] | None:
    """Find the dataset of format 1 in a data_path, whether or not that has been rebuilt since."""
    for place in (directory, directory / FORMAT_1_DIRECTORY):
        if (manifest := read_manifest(place)) and manifest.format_version == 1:
            return place, manifest
    return None


def data_of(resumed: ResumedRun | None, directory: Path) -> tuple[Path, Manifest] | None:
    """Return the dataset of format 1 that the run was trained on, if `directory` still holds it."""
    return found if resumed and (found := _saved_in(directory)) and resumed.had(found[1].fingerprint) else None


def carry_over(directory: Path, new: Path) -> None:
    """Copy the dataset of format 1 in `directory` into the new build, for the runs that were started on it."""
    manifest = read_manifest(directory)
    kept = directory if manifest and manifest.format_version == 1 else directory / FORMAT_1_DIRECTORY
    if kept.is_dir():
        shutil.copytree(kept, new / FORMAT_1_DIRECTORY, symlinks=True, copy_function=link_or_copy)


def with_reply_end(template: Template, rows: Iterable[Sample], tokenizer: Tokenizer) -> Template:
    """Find out from saved rows whether a blank line ends a reply. Format 1 did not record that in the dataset."""
    ending = template.turn_ending
    if not ending:
        return template
    is_seen, end = False, "".join(tokenizer.stream([tokenizer.end_token]))
    for row in rows:
        cuts = [0, *(np.flatnonzero(row.mask[1:] != row.mask[:-1]) + 1).tolist(), len(row.tokens)]
        runs = [(row.mask[a], "".join(tokenizer.stream(row.tokens[a:b].tolist()))) for a, b in pairwise(cuts)]
        for (_, before), (is_trained, answer) in pairwise(runs):
            if is_trained and before.endswith(template.style.label("assistant")):
                if ending in answer.removesuffix(end).removesuffix(ending):
                    return template
                is_seen = is_seen or answer.endswith(ending)
    return replace(template, separator_ends_reply=is_seen)


def resumed_stream(rows: SourceRows, resumed: ResumedRun) -> Source | None:
    """Return a source that gives the samples of format 1, if the run had those and they can still be made."""
    source, options = rows.source, rows.options
    files, identity = _files_and_identity(source)
    settings = old_fingerprint([*map(partial_hash, files), identity], rows.tokenizer, options)
    if resumed.fingerprint != stream_fingerprint(settings, options):
        return None
    if options.source in ("csv", "tsv"):  # Format 1 kept the space after a separator.
        parameters = {"skipinitialspace": False, **(options.source_dataset_params or {})}
        with without_warnings():
            source = open_source(replace(options, source_dataset_params=parameters), streaming=True)
    watch = RowWatch(source, options, resumed)
    return replace(source, read=watch.rows, cut=None) if watch.first_rows_are_unchanged() else None


def old_fingerprint(marks: list[str], tokenizer: Tokenizer, options: DataOptions) -> str:
    """Compute the fingerprint as format 1 did. A key that was added later counts only if it is set."""
    if options.chat_tool_prefix == DataOptions.chat_tool_prefix:  # This default has changed since.
        options = replace(options, chat_tool_prefix="User: ")
    return fingerprint(marks, tokenizer, replace(options, ignore_fields=None), version=1, always=_KEYS)


def has_changed(data: DataOptions | Datapack, vocab_size: int | None, saved: Manifest) -> bool:
    """Return whether the files or the settings are known to differ from those that `saved` was built from."""
    if isinstance(data, Datapack):
        possible = _datapack_fingerprints(data, vocab_size, saved)
    else:
        tokenizer = configured_tokenizer(data, vocab_size)
        possible = _source_fingerprints(data, tokenizer, saved)
        moved_to_the_hub = saved.source_hashes and not (is_local(data) or data.validation_data_dir)
        if not possible and (tokenizer.identity != saved.tokenizer_identity or moved_to_the_hub):
            return True
    if not possible:
        log.warning(
            "The run goes on with the data that it was started on. data.source and the keys that shape it cannot be "
            "compared with that data, so changes to them have no effect."
        )
    return bool(possible) and saved.fingerprint not in possible


def _source_fingerprints(options: DataOptions, tokenizer: Tokenizer, saved: Manifest | None) -> list[str]:
    """Return what format 1 may have recorded. Return nothing if the source is on the hub or cannot be opened."""
    source = readable_source(options)
    if source is None or source.is_text:  # Format 1 read text by line, under an identity that is no longer known.
        return []
    possible = []
    for files, identity in _readings(source, options):
        hashes, test = hash_files(files, saved.source_hashes if saved else {})[0], _TEST_PART.fullmatch(identity)
        marks = [*hashes, identity, f"{test[1]} test files, {test[2]}" if test else ""]
        possible.append(old_fingerprint(marks, tokenizer, options))
    return possible


def _datapack_fingerprints(datapack: Datapack, vocab_size: int | None, saved: Manifest) -> list[str]:
    inputs: list[object] = [datapack.mixing_mode]
    for entry in datapack.entries:
        with naming(entry.label), without_warnings():
            if (content := _entry_content(entry.options, vocab_size, saved)) is None:
                return []
        inputs.append([content, entry.amount])
    return [digest(inputs)]


def _entry_content(options: DataOptions, vocab_size: int | None, mixed: Manifest) -> object:
    """Return what represented an entry in the datapack's fingerprint, or None if that is unknown."""
    directory = None if is_remote(options.data_path) else local_directory(options)
    if directory and holds_dataset(directory) and read_manifest(directory) is None:
        return foreign_content(directory, options, mixed.source_hashes)[0]
    saved = found[1] if directory and (found := _saved_in(directory)) else None
    possible = []
    if may_build(options):
        possible = _source_fingerprints(options, configured_tokenizer(options, vocab_size), saved)
    own = next(iter(possible), None)
    if saved and (not possible or saved.fingerprint in possible):
        own = saved.fingerprint
    return swapped_fingerprint(own) if options.dataloader_swap_train_test_split else own


def _files_and_identity(source: Source) -> tuple[list[Path], str]:
    """Return the source's files and identity as in format 1, unless it now gives other training rows."""
    files, identity = source.version_1_files, source.version_1_identity
    return source.files if files is None else files, source.identity if identity is None else identity


def _readings(source: Source, options: DataOptions) -> Iterator[tuple[list[Path], str]]:
    """Yield the files and identity that the source may have had. Format 1 trained on a file whatever its name."""
    yield _files_and_identity(source)
    kind = "binidx" if options.tokenizer == "binidx" else str(options.source)
    root = Path(str(options.source_data_dir if options.source in EXTENSIONS else options.source)).expanduser()
    if kind not in EXTENSIONS or not root.is_dir():
        return
    test = source.test.files if source.test and options.validation_data_dir else []
    identity, held_out = source.identity if test else "", {file.resolve() for file in test}
    present = [file for file in walk(root) if file.resolve() not in held_out]
    read = set(source.files)
    for files in ([file for file in present if file in read], [file for file in present if is_of_kind(file, kind)]):
        if kind == "binidx":  # The index came first.
            files.sort(key=lambda file: (file.with_suffix(""), file.suffix != ".idx"))
        yield files + test, identity


class RowWatch:
    """Reports the first row whose sample differs from format 1, since a stream is too long to check beforehand."""

    def __init__(self, source: Source, options: DataOptions, resumed: ResumedRun) -> None:
        self._source, self._reader, self._resumed = source, RowReader(options, source.warn), resumed
        self._has_reported = False

    def first_rows_are_unchanged(self) -> bool:
        return not any(self._has_reported for _ in islice(self.rows(), _FIRST_ROWS))

    def rows(self) -> Iterator[Row]:
        for row in self._source:
            if not all(_is_unchanged(cells, self._reader.options) for cells in self._reader.cells(row)):
                self._report(row)
            long = {name: cell for name, cell in row.cells.items() if isinstance(cell, LongText)}
            watched = {name: LongText(partial(self._pieces, row, cell)) for name, cell in long.items()}
            yield replace(row, cells=row.cells | watched) if watched else row

    def _pieces(self, row: Row, text: LongText) -> Iterator[str]:
        tail = ""
        for piece in text.pieces():
            tail = (tail + piece[-_TAIL:])[-_TAIL:]
            yield piece
        if _SURPLUS_AFTER_END.search(tail):
            self._report(row)

    def _report(self, row: Row) -> None:
        if not self._has_reported:
            self._resumed.report_change(
                f"the earlier infctx that started this run gave other tokens or masks for rows such as {row.place}",
                "To train on the corrected samples from the first one, start a new run with the checkpoint as "
                "model.load_model.",
            )
            self._has_reported = True


def _is_unchanged(row: Cells, options: DataOptions) -> bool:
    """Return whether format 1 made the same sample of this row. In doubt, a row counts as changed."""
    cells = {plain(name): cell for name, cell in row.values.items() if not _is_blank(cell)}
    if row_flag(row, has_answer=False):
        return False
    if "input_ids" in cells:
        return True
    ends = (cell[-_TAIL:] for cell in cells.values() if isinstance(cell, str))
    if any(map(_SURPLUS_AFTER_END.search, ends)):
        return False
    named = {plain(name) for name in options.multi_column_keys or ()}
    chats = {*_CHAT_COLUMNS, *(plain(name) for name in (options.chat_key, options.conversation_key) if name)}
    answered = {"prompt", "completion", "instruction", "input", "output", *CHOSEN, *chats, *named}
    if plain(options.custom_text_key or "") in cells or answered.isdisjoint(cells):
        return True
    if not (_BESIDE_ANSWERS - named).isdisjoint(cells) or str(cells.get("label")).lower() == "false":
        return False
    if any(isinstance(parsed(cells[name]), list) for name in (MASK_LISTS - row.ignored).intersection(cells)):
        return False
    if options.multi_column_keys and plain(options.multi_column_keys[-1]) not in cells:
        return False
    return all(_is_unchanged_chat(cells[name], options) for name in chats & cells.keys())


def _is_unchanged_chat(turns: object, options: DataOptions) -> bool:
    """Accept plain text with one answer, at the end; or, with conversation_format, any turns without flags."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return False
    filled = [{plain(name): cell for name, cell in turn.items() if not _is_blank(cell)} for turn in turns]
    if options.conversation_format:
        return all(FLAGS.isdisjoint(turn) for turn in filled)
    for turn in filled:
        if turn.keys() not in _TURN_FIELDS or not all(isinstance(cell, str) for cell in turn.values()):
            return False
        speaker, text = turn.get("role") or turn["from"], turn.get("content") or turn["value"]
        is_last = turn is filled[-1]
        if _END in text or speaker not in (_ANSWERERS if is_last else _PROMPTERS) or (is_last and text[0] == " "):
            return False
    return True


def _is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str | list | dict) and not cell)
