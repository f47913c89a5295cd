"""Choose which documents share a training row, from their lengths and last tokens."""

import numpy as np

from infctx.config.data import DataOptions
from infctx.data.store.dataset import TRAINED, FlatRows
from infctx.data.store.spool import RowOrder, Spool

# RWKV-infctx-trainer's seed, for packing and for mixing a datapack.
SHUFFLE_SEED = 101


def pack(spool: Spool, documents: np.ndarray, end_token: int, options: DataOptions) -> RowOrder:
    if not options.packing_in_sequence:
        documents = np.random.default_rng(SHUFFLE_SEED).permutation(documents)
    # Where the state runs on, only an end token tells the model that a new document begins.
    needs_end = (
        np.zeros(len(documents), bool) if options.packing_reset_state else spool.last_tokens(documents) != end_token
    )
    pack_of = assign_packs(spool.lengths(documents), needs_end, options)
    if options.reverse_train_dataset_before_save:
        pack_of = pack_of.max() - pack_of

    by_pack = np.argsort(pack_of, kind="stable")
    order, pack_of = documents[by_pack], pack_of[by_pack]
    gaps = np.flatnonzero(needs_end[by_pack][:-1] & (pack_of[:-1] == pack_of[1:])) + 1
    if len(gaps):
        separator = FlatRows(np.array([end_token], np.int32), np.array([TRAINED], np.int8), np.array([1]))
        order, pack_of = np.insert(order, gaps, spool.extend([separator])[0]), np.insert(pack_of, gaps, pack_of[gaps])
    return RowOrder(order, np.searchsorted(pack_of, np.arange(pack_of[-1] + 2)), options.packing_reset_state)


def assign_packs(lengths: np.ndarray, needs_end: np.ndarray, options: DataOptions) -> np.ndarray:
    """Assign each document to the first pack with room for it and for the end token that it may need.

    `packing_batchsize` consecutive packs share a capacity: the longest document that opened one of them, rounded up to
    `packing_chunksize`, and at least `packing_min_ctx_len`.
    """
    step, group_size = options.packing_chunksize, options.packing_batchsize
    rooms = _Rooms()
    pack_of = np.empty(len(lengths), np.int64)
    packs = capacity = 0
    for document, (length, gap) in enumerate(zip(map(int, lengths), map(int, needs_end), strict=True)):
        if rooms.largest >= length + gap:
            pack_of[document] = chosen = rooms.first_with(length + gap)
            rooms.set(chosen, rooms.get(chosen) - length - gap)
            continue
        group_start = packs - packs % group_size
        wanted = max(-(-length // step) * step, options.packing_min_ctx_len)
        if packs == group_start or wanted > capacity:
            for earlier in range(group_start, packs):
                rooms.set(earlier, rooms.get(earlier) + wanted - capacity)
            capacity = wanted
        rooms.set(packs, capacity - length - gap)
        pack_of[document] = packs
        packs += 1
    return pack_of


class _Rooms:
    """The free room in each pack, in a max segment tree, so that finding the first fit takes logarithmic time."""

    def __init__(self) -> None:
        self._leaves = 1
        self._tree = [0, 0]

    @property
    def largest(self) -> int:
        return self._tree[1]

    def get(self, pack: int) -> int:
        return self._tree[self._leaves + pack]

    def set(self, pack: int, room: int) -> None:
        if pack == self._leaves:
            self._double()
        tree, node = self._tree, self._leaves + pack
        while node and tree[node] != room:
            tree[node] = room
            if tree[node ^ 1] > room:
                room = tree[node ^ 1]
            node >>= 1

    def first_with(self, room: int) -> int:
        tree, node, leaves = self._tree, 1, self._leaves
        while node < leaves:
            node *= 2
            if tree[node] < room:
                node += 1
        return node - leaves

    def _double(self) -> None:
        leaves = self._tree[self._leaves :] + [0] * self._leaves
        self._leaves *= 2
        self._tree = tree = [0] * self._leaves + leaves
        for node in range(self._leaves - 1, 0, -1):
            tree[node] = max(tree[2 * node], tree[2 * node + 1])
