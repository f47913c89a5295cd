"""Put the training rows in their saved order: sort them, pack them into longer rows, and reverse them."""

import numpy as np

from infctx.config.data import DataOptions
from infctx.data.stats import DatasetStats
from infctx.data.store.spool import RowOrder, Spool
from infctx.data.types import Tokenized

# RWKV-infctx-trainer's seed, for packing and for mixing a datapack.
_SHUFFLE_SEED = 101


def fixed_shuffle(rows: np.ndarray | int) -> np.ndarray:
    return np.random.default_rng(_SHUFFLE_SEED).permutation(rows)


def arranged(spool: Spool, rows: np.ndarray, end_token: int, options: DataOptions, stats: DatasetStats) -> RowOrder:
    if options.keeps_order:
        lengths = spool.lengths(rows)
        rows = rows[np.argsort(lengths if options.sort_asc else -lengths, kind="stable")]
        stats.arrangement.append(f"sorted the training rows, {'shortest' if options.sort_asc else 'longest'} first")
    if options.packs:
        ordering = _packed(spool, rows, end_token, options)
        stats.arrangement.append(f"packed {len(rows):,} training rows into {ordering.rows:,}")
    else:
        ordering = RowOrder(rows[::-1] if options.reverse_train_dataset_before_save else rows)
    if options.reverse_train_dataset_before_save:
        stats.arrangement.append("reversed the training rows")
    return ordering


def _packed(spool: Spool, documents: np.ndarray, end_token: int, options: DataOptions) -> RowOrder:
    if not options.packing_in_sequence:
        documents = fixed_shuffle(documents)
    # Where the state runs on, only an end token tells the model that a new document begins.
    resets = options.packing_reset_state
    needs_end = np.zeros(len(documents), bool) if resets else spool.last_tokens(documents) != end_token
    pack_of = assign_packs(spool.lengths(documents), needs_end, options)
    if options.reverse_train_dataset_before_save:
        pack_of = pack_of.max() - pack_of

    by_pack = np.argsort(pack_of, kind="stable")
    order, pack_of = documents[by_pack], pack_of[by_pack]
    gaps = np.flatnonzero(needs_end[by_pack][:-1] & (pack_of[:-1] == pack_of[1:])) + 1
    (separator,) = spool.extend_with([Tokenized(np.array([end_token]), np.array([True]))])
    order, pack_of = np.insert(order, gaps, separator), np.insert(pack_of, gaps, pack_of[gaps])
    return RowOrder(order, np.searchsorted(pack_of, np.arange(pack_of[-1] + 2)), resets)


def assign_packs(lengths: np.ndarray, needs_end: np.ndarray, options: DataOptions) -> np.ndarray:
    """Assign each document to the first pack with room for it and for the end token that it may need.

    `packing_batchsize` consecutive packs share a capacity: the longest document that opened one of them, rounded up to
    `packing_chunksize`, and at least `packing_min_ctx_len`.
    """
    step, group_size = options.packing_chunksize, options.packing_batchsize
    # Any two packs hold more than `step` tokens, since the later one began with a document that did not fit.
    rooms = _Rooms(min(len(lengths), 2 * int(lengths.sum() + needs_end.sum()) // step + 1))
    pack_of = np.empty(len(lengths), np.int64)
    packs = capacity = 0
    for document, (length, gap) in enumerate(zip(map(int, lengths), map(int, needs_end), strict=True)):
        if (chosen := rooms.first_with(length + gap)) is None:
            group_start = packs - packs % group_size
            wanted = max(-(-length // step) * step, options.packing_min_ctx_len)
            if packs == group_start or wanted > capacity:
                for earlier in range(group_start, packs):
                    rooms.add(earlier, wanted - capacity)
                capacity = wanted
            rooms.add(packs, capacity)
            chosen, packs = packs, packs + 1
        rooms.add(chosen, -length - gap)
        pack_of[document] = chosen
    return pack_of


class _Rooms:
    """The free room in each pack, in a max segment tree, so that finding the first fit takes logarithmic time."""

    def __init__(self, most_packs: int) -> None:
        self._leaves = 1 << (most_packs - 1).bit_length()
        self._tree = [0] * 2 * self._leaves

    def add(self, pack: int, tokens: int) -> None:
        tree, node = self._tree, self._leaves + pack
        room = tree[node] + tokens
        while node and tree[node] != room:
            tree[node] = room
            if tree[node ^ 1] > room:
                room = tree[node ^ 1]
            node >>= 1

    def first_with(self, room: int) -> int | None:
        tree, node, leaves = self._tree, 1, self._leaves
        if tree[node] < room:
            return None
        while node < leaves:
            node *= 2
            if tree[node] < room:
                node += 1
        return node - leaves
