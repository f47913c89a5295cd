"""From the data options to checked train and test splits, building them only when needed."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from infctx.data import checks
from infctx.data.build import build
from infctx.data.fingerprint import fingerprint, hash_files
from infctx.data.folder import locked, replacing, update_manifest
from infctx.data.manifest import MANIFEST_FILE, Manifest, file_sizes, read_manifest
from infctx.data.sources import open_source
from infctx.data.split import Split
from infctx.data.storage import holds_dataset, open_dataset
from infctx.errors import UserError
from infctx.options.data import DataOptions
from infctx.tokenizer import default_tokenizer, load_tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedData:
    train: Split
    test: Split
    """Empty only if another program saved the data set without test rows."""
    fingerprint: str | None
    """Changes whenever the rows may have. None if another program saved the data set."""
    tokenizer: str | None
    """The name of the tokenizer that made the ids. None if another program saved the data set."""


def prepare(options: DataOptions, vocab_size: int | None) -> PreparedData:
    """Opens the data set at `data_path`, after building it if it is absent or stale.

    `vocab_size` is the model's, if there is a model. Several processes may call this at once.
    """
    folder = Path(str(options.data_path)).expanduser().resolve()
    may_build = options.source is not None and not options.skip_datapath_setup
    if not may_build and not folder.parent.is_dir():  # Taking the lock would create it.
        raise _no_dataset(folder, options)
    try:
        with locked(folder):
            manifest = read_manifest(folder)
            if may_build and (manifest or not holds_dataset(folder)):
                manifest = _bring_up_to_date(folder, manifest, options, vocab_size)
            else:
                _accept_as_it_is(folder, manifest, options, vocab_size)
            train, test = open_dataset(folder)
    except OSError as error:
        raise UserError(
            f"The data could not be prepared: {error}\nCheck that the files in data.source_data_dir can be read, and "
            f"that the parent of data.data_path ({folder.parent}) is a folder that can be written and has room."
        ) from error

    data = PreparedData(
        train, test, manifest.fingerprint if manifest else None, manifest.tokenizer if manifest else None
    )
    if not train:
        raise UserError(
            f"Nothing in {train.name} can be trained: a row needs an attention_mask of 1 after its first token. "
            "Check data.data_path."
        )
    for split in (train, test):
        checks.check_token_ids(split, vocab_size, data.tokenizer)
    if manifest:
        log.log(logging.WARNING if manifest.rows_dropped else logging.INFO, f"Source data: {manifest.account}.")
    else:
        checks.warn_of_neox_ids(train, vocab_size)
    log.info(f"Kept for training: {_size(train)}. For validation: {_size(test)}.")
    return data


def _bring_up_to_date(folder: Path, saved: Manifest | None, options: DataOptions, vocab_size: int | None) -> Manifest:
    source = open_source(options)
    name = options.tokenizer or default_tokenizer(vocab_size)
    tokenizer = load_tokenizer(name, world_add_endoftext_token=options.world_add_endoftext_token)
    checks.warn_of_wrong_tokenizer(name, tokenizer.vocab_size, vocab_size)
    checks.warn_of_idle_keys(options, name)
    hashes, source_hashes = hash_files(source.files, saved.source_hashes if saved else {})
    wanted = fingerprint(hashes, tokenizer, options)

    if saved and saved.fingerprint == wanted:
        log.info(f"The data set in {folder} is up to date.")
        manifest = replace(saved, tokenizer=name, source_hashes=source_hashes)
        if manifest != saved:
            update_manifest(folder, manifest)
        return manifest

    with replacing(folder) as new:
        reason = ", because the files, the tokenizer or the settings have changed" if saved else ""
        log.info(f"Building {folder} from {len(source.files):,} file(s) with the tokenizer {name!r}{reason}.")
        account = build(new, source, tokenizer, options, wanted)
        manifest = Manifest(
            fingerprint=wanted,
            tokenizer=name,
            tokenizer_vocab_size=tokenizer.vocab_size,
            account=account.summary(),
            rows_dropped=account.dropped.total(),
            source_hashes=source_hashes,
            files=file_sizes(new),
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
    checks.warn_of_wrong_tokenizer(manifest.tokenizer, manifest.tokenizer_vocab_size, vocab_size)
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
    return f"{len(split):,} rows, {split.tokens:,} tokens, {split.targets:,} of them trained"
