"""Resuming a run whose data was prepared or streamed in format version 1.

The same files and settings give other samples now, so such data cannot be built again. A run's own dataset is found
by its fingerprint, and that fingerprint is worked out once more to tell whether the files or the settings have changed.
"""

import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from infctx.config.data import DataOptions
from infctx.console import without_warnings
from infctx.data.resumed import RESUME_ON_SAVED, ResumedRun
from infctx.data.sources.files import EXTENSIONS, is_of_kind
from infctx.data.sources.open import open_source
from infctx.data.sources.row import Source
from infctx.data.sources.search import walk
from infctx.data.store.fingerprint import digest_build, hash_files, is_local, settings_that_count
from infctx.data.store.manifest import KEPT_FOLDER, Manifest, read_manifest
from infctx.errors import UserError
from infctx.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# The keys that counted in version 1.
_KEYS = frozenset(
    """add_end_token autoTokenizer chat_assistant_prefix chat_clean_prompts chat_key chat_role_map chat_separator
    chat_suffix chat_system_prefix chat_tool_prefix chat_user_prefix conversation_end_of_conversation
    conversation_format conversation_input_key_map conversation_input_key_mask conversation_input_key_prefix_map
    conversation_key conversation_sender_key conversation_sender_mask conversation_sender_suffix
    conversation_sender_value_map custom_text_key data_prefix_skip_mask dataset_length dataset_offset
    disable_prompt_completion_mask max_token_size min_token_size multi_column_keys multi_column_prefix
    multi_column_separator multi_column_suffix multi_column_train_mask packing_batchsize packing_chunksize
    packing_enable packing_in_sequence packing_min_ctx_len packing_reset_state reverse_train_dataset_before_save
    sort_asc source source_dataset_params source_dataset_split source_validation_split test_split
    test_split_shuffle""".split()  # noqa: SIM905
)
_DEFAULTS = {"chat_tool_prefix": "User: "}
"""Those that have changed since."""
_TEST_PART = re.compile(r".*\|test, (\d+) files: (.*)")


def saved_in(folder: Path) -> tuple[Path, Manifest] | None:
    """The dataset of version 1 that a data_path holds, whether or not it has been rebuilt."""
    for place in (folder, folder / KEPT_FOLDER):
        if (manifest := read_manifest(place)) and manifest.format_version == 1:
            return place, manifest
    return None


def data_of(
    resumed: ResumedRun | None, folder: Path, has_changed: Callable[[Manifest], bool]
) -> tuple[Path, Manifest] | None:
    """The dataset of version 1 that the run had, unless the config now asks for other data."""
    if resumed is None or (found := saved_in(folder)) is None or not resumed.had(found[1].fingerprint):
        return None
    if has_changed(found[1]):
        resumed.report_change(f"{found[0]} was built from other files or settings", RESUME_ON_SAVED)
        return None
    return found


def fingerprint(source_marks: list[str], tokenizer: Tokenizer, options: DataOptions) -> str:
    """A later key counts only if it is set."""
    settings = {
        key: _DEFAULTS[key] if key in _DEFAULTS and value == getattr(DataOptions, key) else value
        for key, value in settings_that_count(options).items()
        if key in _KEYS or (value != getattr(DataOptions, key) and key != "ignore_fields")
    }
    return digest_build(1, source_marks, tokenizer, options, settings)


def possible_fingerprints(options: DataOptions, tokenizer: Tokenizer, known: dict[str, str]) -> list[str] | None:
    """What version 1 may have recorded for these options. None if the source is on the hub, or cannot be opened."""
    if not is_local(options):
        return None
    try:
        with without_warnings():
            source = open_source(options)
    except UserError:
        return None
    if source.is_text:  # Version 1 read such a dataset by line, under an identity that is no longer known.
        return None
    return [
        fingerprint([*hash_files(files, known)[0], identity, _test_mark(identity)], tokenizer, options)
        for files, identity in _readings(source, options)
    ]


def has_changed(options: DataOptions, tokenizer: Tokenizer, saved: Manifest) -> bool:
    if (possible := possible_fingerprints(options, tokenizer, saved.source_hashes)) is not None:
        return saved.fingerprint not in possible
    moved_to_the_hub = saved.source_hashes and not (is_local(options) or options.validation_data_dir)
    if tokenizer.identity != saved.tokenizer_identity or moved_to_the_hub:
        return True
    warn_of_no_comparison(options)
    return False


def warn_of_no_comparison(options: DataOptions) -> None:
    log.warning(
        f"The run goes on with the data that it was started on. data.source ({options.source}) and the keys that "
        "shape it cannot be compared with that data, so changes to them have no effect."
    )


def files_and_identity(source: Source) -> tuple[list[Path], str]:
    """As they were in version 1, unless the source now gives other training rows."""
    files, identity = source.version_1_files, source.version_1_identity
    return source.files if files is None else files, source.identity if identity is None else identity


def _readings(source: Source, options: DataOptions) -> Iterator[tuple[list[Path], str]]:
    """The files and the identity that the source had. Version 1 trained on a file whatever its name."""
    yield files_and_identity(source)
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


def _test_mark(identity: str) -> str:
    match = _TEST_PART.fullmatch(identity)
    return f"{match[1]} test files, {match[2]}" if match else ""
