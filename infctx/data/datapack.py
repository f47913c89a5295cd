"""A datapack: several data sets, each prepared by itself, mixed into one."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from infctx.data.account import Account
from infctx.data.datapack_config import Datapack, Entry, MakeOptions, naming, read_datapack
from infctx.data.fingerprint import digest, hash_files
from infctx.data.folder import locked, refresh_manifest, replacing
from infctx.data.formats.template_choice import mixed_text_fields
from infctx.data.manifest import MANIFEST_FILE, Manifest, file_sizes, read_manifest
from infctx.data.packing import SHUFFLE_SEED
from infctx.data.prepare import PreparedData, local_folder, open_prepared, prepare, reporting_os_errors
from infctx.data.spool import Layout, spooling
from infctx.data.storage import data_files, holds_dataset, write_dataset
from infctx.errors import UserError
from infctx.options.data import DataOptions
from infctx.tokenizer import MODEL_VOCAB_SIZES

__all__ = ["Datapack", "build_datapack", "read_datapack"]

log = logging.getLogger(__name__)

Work = Callable[[Path], PreparedData]


@dataclass(frozen=True)
class _Part:
    entry: Entry
    data: PreparedData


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
) -> PreparedData:
    """Opens the datapack that `config` describes, after building whatever is absent or stale.

    `in_folder(options, work)` calls `work` with the local folder that stands for `options.data_path`.
    With `skip_setup`, a datapack that is already built is used without a look at its entries.
    """
    datapack = read_datapack(config, make_options)
    # A slip among the built-in names shows at once, rather than after hours of building.
    named = ((entry.label, entry.options.tokenizer) for entry in datapack.entries if entry.options.source)
    _check_one_tokenizer([(label, name, name) for label, name in named if name in MODEL_VOCAB_SIZES])

    def work(folder: Path) -> PreparedData:
        with reporting_os_errors(folder), locked(folder):
            manifest = read_manifest(folder)
            if manifest is None and holds_dataset(folder):
                log.warning(
                    f"The data set in {folder} was not built by infctx, so it is used as it is and the datapack's "
                    "entries have no effect. To build them, name a new datapack.data_path."
                )
            elif manifest and skip_setup:
                log.info(f"The datapack in {folder} is used as it is, because data.skip_datapath_setup is true.")
            else:
                parts = _prepared_parts(datapack, lambda options: prepare_entry(options, vocab_size))
                manifest = _bring_up_to_date(folder, manifest, datapack, parts)
            return open_prepared(folder, manifest, vocab_size)

    return in_folder(datapack.options, work)


def weighted(rows: np.ndarray, weight: float) -> np.ndarray:
    """Whole copies of `rows`, and then a fixed sample of them for the fraction."""
    copies, extra = divmod(_weighted_count(len(rows), weight), len(rows))
    sample = np.sort(np.random.default_rng(SHUFFLE_SEED).permutation(len(rows))[:extra])
    return np.concatenate([np.tile(rows, copies), rows[sample]])


def _weighted_count(rows: int, weight: float) -> int:
    return max(1, math.floor(Fraction(str(weight)) * rows + Fraction(1, 2)))


def _prepared_parts(datapack: Datapack, prepare_entry: Callable[[DataOptions], PreparedData]) -> list[_Part]:
    parts: list[_Part] = []
    for entry in datapack.entries:
        log.info(f"Preparing the datapack's {entry.label}.")
        with naming(entry.label):
            parts.append(_Part(entry, prepare_entry(entry.options)))
        _check_one_tokenizer([(label, m.tokenizer, m.tokenizer_identity) for label, m in _with_known_tokenizer(parts)])
    return parts


def _with_known_tokenizer(parts: list[_Part]) -> list[tuple[str, Manifest]]:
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


def _bring_up_to_date(folder: Path, saved: Manifest | None, datapack: Datapack, parts: list[_Part]) -> Manifest:
    source_hashes: dict[str, str] = {}
    inputs: list[object] = [datapack.mixing_mode]
    for part in parts:
        content: object = part.data.fingerprint
        if content is None:  # Another program saved it, so its files stand in.
            hashes, settled = hash_files(data_files(part.data.folder), saved.source_hashes if saved else {})
            content = [hashes, part.entry.options.dataloader_swap_train_test_split]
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
    accounts = {title: account for part in parts for title, account in _accounts(part).items()}
    text = mixed_text_fields((part.data.manifest, part.entry.weight) for part in parts)
    if saved and saved.fingerprint == wanted:
        log.info(f"The datapack in {folder} is up to date.")
        return refresh_manifest(folder, saved, accounts=accounts, source_hashes=source_hashes, **text)

    with replacing(folder) as new:
        log.info(f"Mixing {len(parts)} data set(s) into {folder}.")
        _mix(new, datapack, parts, wanted)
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
            **text,
        )
        manifest.write(new / MANIFEST_FILE)
    return manifest


def _mix(folder: Path, datapack: Datapack, parts: list[_Part], fingerprint: str) -> None:
    trains, tests = [], []
    with spooling(folder) as spool:
        for part in tqdm(parts, desc="Mixing", unit=" data sets", disable=None, leave=False):
            rows = spool.extend(part.data.train.flat_rows())
            trains.append(weighted(rows, part.entry.weight))
            tests.append(spool.extend(part.data.test.flat_rows()))
        train = np.concatenate(trains)
        if datapack.mixing_mode == "shuffle":
            train = np.random.default_rng(SHUFFLE_SEED).permutation(train)
        max_rows = min(part.entry.options.processing_max_batch_size for part in parts)
        orders = {"train": train, "test": np.concatenate(tests)}
        splits = {name: spool.blocks(Layout(order), max_rows) for name, order in orders.items()}
        write_dataset(folder, splits, fingerprint, with_starts=any(part.data.train.has_starts for part in parts))


def _accounts(part: _Part) -> dict[str, Account]:
    train, test = part.data.train, part.data.test
    accounts = {title: Account.from_json(account.to_json()) for title, account in part.data.accounts.items()}
    if not accounts:
        kept, left_out = len(train) + len(test), train.rows_without_target + test.rows_without_target
        accounts["Saved data"] = account = Account(rows_read=kept + left_out, kept=kept)
        account.dropped.update({"rows with no trained token": left_out} if left_out else {})
    taken = _weighted_count(len(train), part.entry.weight)
    phrase = f"gave the datapack {taken:,} training rows, from {len(train):,} at dataset_weight {part.entry.weight:g}"
    next(iter(accounts.values())).arrangement.append(phrase)
    return {f"{title} of {part.entry.label}": account for title, account in accounts.items()}
