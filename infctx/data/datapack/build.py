"""A datapack: several data sets, each prepared by itself, mixed into one."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from infctx.config.data import DataOptions
from infctx.console import counted, without_warnings
from infctx.data import version_1
from infctx.data.datapack.config import Datapack, MakeOptions, naming, read_datapack
from infctx.data.datapack.mixing import Part, mix
from infctx.data.foreign import check_not_stale
from infctx.data.formats.template_choice import mixed_text_fields
from infctx.data.pipeline import tokenizer_for
from infctx.data.prepare import (
    PreparedData,
    announce_rebuild,
    local_folder,
    open_prepared,
    prepare,
    reporting_os_errors,
)
from infctx.data.resumed import ResumedRun, swapped_fingerprint
from infctx.data.store.arrow_files import data_files, holds_dataset
from infctx.data.store.directory import is_remote, locked, refresh_manifest, replacing
from infctx.data.store.fingerprint import digest, hash_files
from infctx.data.store.manifest import FORMAT_VERSION, MANIFEST_FILE, Manifest, file_sizes, read_manifest
from infctx.errors import UserError
from infctx.tokenizer import MODEL_VOCAB_SIZES

__all__ = ["Datapack", "build_datapack", "read_datapack"]

log = logging.getLogger(__name__)

Work = Callable[[Path], PreparedData]


def _locally(options: DataOptions, work: Work) -> PreparedData:
    return work(local_folder(options))


def build_datapack(
    config: dict[str, Any],
    vocab_size: int | None,
    make_options: MakeOptions,
    *,
    prepare_entry: Callable[[DataOptions, int | None], PreparedData] = prepare,
    in_folder: Callable[[DataOptions, Work], PreparedData] = _locally,
    skip_setup: bool = False,
    resumed: ResumedRun | None = None,
) -> PreparedData:
    """Opens the datapack that `config` describes, after building whatever is absent or stale.

    `in_folder(options, work)` calls `work` with the local folder that stands for `options.data_path`.
    With `skip_setup`, a datapack that is already built is used without a look at its entries.
    """
    datapack = read_datapack(config, make_options)
    # A slip among the built-in names shows at once, rather than after hours of building.
    named = ((entry.label, entry.options.tokenizer) for entry in datapack.entries if entry.options.source)
    _check_one_tokenizer([(label, name, name) for label, name in named if name in MODEL_VOCAB_SIZES])

    def has_changed(saved: Manifest) -> bool:
        return not skip_setup and _has_changed_since_version_1(datapack, vocab_size, saved)

    def work(folder: Path) -> PreparedData:
        with reporting_os_errors(folder), locked(folder):
            manifest = read_manifest(folder)
            if own := version_1.data_of(resumed, folder, has_changed):
                return open_prepared(*own, vocab_size, resumed)
            if manifest is None and holds_dataset(folder):
                log.warning(
                    f"The data set in {folder} was not built by infctx, so it is used as it is and the datapack's "
                    "entries have no effect. To build them, name a new datapack.data_path."
                )
            elif manifest and skip_setup:
                log.info(f"The datapack in {folder} is used as it is, because data.skip_datapath_setup is true.")
            else:
                parts = _prepared_parts(datapack, lambda options: prepare_entry(options, vocab_size))
                manifest = _bring_up_to_date(folder, manifest, datapack, parts, resumed)
            data = open_prepared(folder, manifest, vocab_size, resumed)
            if manifest is None and not skip_setup and not (resumed and resumed.had(None)):
                check_not_stale(folder, (entry.options for entry in datapack.entries), "datapack.data_path")
            return data

    return in_folder(datapack.options, work)


def _has_changed_since_version_1(datapack: Datapack, vocab_size: int | None, saved: Manifest) -> bool:
    inputs: list[object] = [datapack.mixing_mode]
    for entry in datapack.entries:
        with naming(entry.label), without_warnings():
            content = _content_in_version_1(entry.options, vocab_size, saved)
        if content is None:
            version_1.warn_of_no_comparison(entry.options)
            return False
        inputs.append([content, entry.weight])
    return digest(inputs) != saved.fingerprint


def _content_in_version_1(options: DataOptions, vocab_size: int | None, mixed: Manifest) -> object:
    """What stood for an entry in the datapack's fingerprint, or None if that cannot be told."""
    folder = None if is_remote(options.data_path) else local_folder(options)
    if folder and holds_dataset(folder) and read_manifest(folder) is None:
        return _foreign_content(folder, options, mixed.source_hashes)[0]
    saved = found[1] if folder and (found := version_1.saved_in(folder)) else None
    possible = None
    if options.source is not None and not options.skip_datapath_setup:
        known = saved.source_hashes if saved else {}
        possible = version_1.possible_fingerprints(options, tokenizer_for(options, vocab_size), known)
    if saved and (possible is None or saved.fingerprint in possible):
        possible = [saved.fingerprint]
    if possible is None:
        return None
    return swapped_fingerprint(possible[0]) if options.dataloader_swap_train_test_split else possible[0]


def _foreign_content(folder: Path, options: DataOptions, known: dict[str, str]) -> tuple[object, dict[str, str]]:
    """Another program's dataset has no fingerprint, so its files stand in."""
    hashes, settled = hash_files(data_files(folder), known)
    return [hashes, options.dataloader_swap_train_test_split], settled


def _prepared_parts(datapack: Datapack, prepare_entry: Callable[[DataOptions], PreparedData]) -> list[Part]:
    parts: list[Part] = []
    for entry in datapack.entries:
        log.info(f"Preparing the datapack's {entry.label}.")
        with naming(entry.label):
            parts.append(Part(entry, prepare_entry(entry.options)))
        _check_one_tokenizer([(label, m.tokenizer, m.tokenizer_identity) for label, m in _with_known_tokenizer(parts)])
    return parts


def _with_known_tokenizer(parts: list[Part]) -> list[tuple[str, Manifest]]:
    manifests = ((part.entry.label, part.data.manifest) for part in parts)
    return [(label, manifest) for label, manifest in manifests if manifest and manifest.tokenizer != "binidx"]


def _check_one_tokenizer(tokenizers: list[tuple[str, str, str]]) -> None:
    """Each is an entry's label, and its tokenizer's name and identity. One tokenizer can go by two names."""
    for label, name, identity in tokenizers:
        first_label, first_name, first_identity = tokenizers[0]
        if name != first_name and (identity != first_identity or not identity):
            raise UserError(
                f"The datapack's {first_label} has the tokenizer {first_name!r}, but its {label} has {name!r}. "
                "One model cannot read both: set tokenizer once, under default, and build every entry with it."
            )


def _bring_up_to_date(
    folder: Path, saved: Manifest | None, datapack: Datapack, parts: list[Part], resumed: ResumedRun | None
) -> Manifest:
    source_hashes: dict[str, str] = {}
    inputs: list[object] = [FORMAT_VERSION, datapack.mixing_mode]
    for part in parts:
        content: object = part.data.fingerprint
        if part.data.manifest is None:
            known_hashes = saved.source_hashes if saved else {}
            content, settled = _foreign_content(part.data.folder, part.entry.options, known_hashes)
            source_hashes |= settled
        inputs.append([content, part.entry.weight])
    wanted = digest(inputs)

    is_sorted = datapack.mixing_mode == "concat" and all(part.data.is_sorted for part in parts)
    if not is_sorted and any(part.data.is_sorted for part in parts):
        log.warning("sort_by_length has no effect in a datapack unless mixing_mode is concat and every entry sorts.")
    known = _with_known_tokenizer(parts)
    if known and len(known) < len(parts):
        unknown = ", ".join(part.entry.label for part in parts if part.entry.label not in dict(known))
        log.warning(
            f"Nothing says which tokenizer made the datapack's {unknown}. It must be {known[0][1].tokenizer!r}."
        )
    text = mixed_text_fields((part.data.manifest, part.entry.weight) for part in parts)
    if saved and saved.fingerprint == wanted:
        log.info(f"The datapack in {folder} is up to date.")
        titles = (title for part in parts for title in part.accounts())  # An entry may have been renamed.
        accounts = dict(zip(titles, saved.accounts.values(), strict=True))
        return refresh_manifest(folder, saved, accounts=accounts, source_hashes=source_hashes, **text)

    reason = announce_rebuild(folder, saved, resumed)
    with replacing(folder) as new:
        log.info(f"Mixing {counted(len(parts), 'dataset')} into {folder}{reason}.")
        accounts = mix(new, datapack, parts, wanted)
        first = known[0][1] if known else None
        manifest = Manifest(
            fingerprint=wanted,
            tokenizer=first.tokenizer if first else "binidx",  # The name for ids that came ready made.
            tokenizer_vocab_size=first.tokenizer_vocab_size if first else 0,
            tokenizer_identity=first.tokenizer_identity if first else "",
            accounts=accounts,
            is_sorted=is_sorted,
            source_hashes=source_hashes,
            files=file_sizes(new),
            end_token=first.end_token if first else 0,
            **text,
        )
        manifest.write(new / MANIFEST_FILE)
    return manifest
