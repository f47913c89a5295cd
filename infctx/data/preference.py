"""Rows for preference tuning. Like a pack, a row holds several documents, each of which starts from an empty state.

They are the prompt with the chosen answer, the prompt with the rejected answer and, for KTO, the prompt with another
row's answer. A row for KTO has only one of the first two, and a single untrained token in place of the other.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from infctx.config.data import DataOptions
from infctx.data.formats.detect import SAME
from infctx.data.overlap import hash_tokens
from infctx.data.stats import DatasetStats
from infctx.data.store.spool import Spool
from infctx.data.types import Sample, Tokenized

DOCUMENT_NAMES = ("chosen: made more likely", "rejected: made less likely")


def preference_rows(documents: Iterable[Tokenized], options: DataOptions, stats: DatasetStats) -> Iterator[Tokenized]:
    """Join each two documents into a row. If either is unfit, both are dropped."""
    remaining = iter(documents)
    for pair in zip(remaining, remaining, strict=True):
        if reason := _reason_to_drop(pair, options):
            stats.dropped[reason] += 1
        else:
            stats.kept += 1
            yield Tokenized.packed(pair)


def _reason_to_drop(pair: tuple[Tokenized, Tokenized], options: DataOptions) -> str | None:
    answers = [document for document in pair if len(document.tokens) > 1]
    lengths, least, most = [len(answer.tokens) for answer in answers], options.min_token_size, options.max_token_size
    if len(answers) < (2 if options.preference_rows == "pairs" else 1) or not all(each.mask.any() for each in answers):
        return "rows with an answer that has nothing to train"
    if any(answer.mask[0] for answer in answers):  # Nothing predicts a first token, so it could not be scored.
        return "rows with no prompt"
    if np.array_equal(pair[0].tokens, pair[1].tokens):
        return SAME.reason
    if min(lengths) < least:
        return f"rows whose prompt and answer are shorter than data.min_token_size ({least})"
    if 0 < most < max(lengths):
        return f"rows whose prompt and answer are longer than data.max_token_size ({most})"
    return None


def prompt_hashes(spool: Spool, rows: np.ndarray) -> np.ndarray:
    return np.fromiter((hash_tokens(_prompt_and_answer(spool, row)[0].tokens) for row in rows), np.uint64)


def with_mismatched_answers(spool: Spool, rows: np.ndarray) -> np.ndarray:
    """Spool the rows again, each with its prompt and the answer of another of them. Return their new numbers."""
    hashes = prompt_hashes(spool, rows)
    most = np.unique(hashes, return_counts=True)[1].max(initial=0)
    # In this order, rows with one prompt are neighbors. Shifting by the most of those reaches another prompt.
    order, others = np.argsort(hashes, kind="stable"), np.empty_like(rows)
    others[order] = np.roll(rows[order], min(most, len(rows) // 2))

    def extended(row: int, other: int) -> Tokenized:
        prompt, _ = _prompt_and_answer(spool, row)
        _, answer = _prompt_and_answer(spool, other)
        own = spool.read(row)
        return Tokenized.packed([own, prompt, answer])._replace(starts=(*own.starts, len(own.tokens)))

    return spool.extend_with(map(extended, rows, others))


def chosen_answers(rows: Iterable[Sample | Tokenized]) -> Iterator[Tokenized]:
    """Yield the prompt and the chosen answer of each row that has one."""
    return (Tokenized(row.tokens[: row.starts[0]], row.mask[: row.starts[0]]) for row in rows if row.starts[0] > 1)


def _prompt_and_answer(spool: Spool, number: int) -> tuple[Tokenized, Tokenized]:
    """Cut a row's first answered document where its answer begins."""
    tokens, mask, *_ = next(document for document in spool.read(number).documents() if len(document.tokens) > 1)
    border = mask.argmax()
    return Tokenized(tokens[:border], mask[:border]), Tokenized(tokens[border:], mask[border:])
