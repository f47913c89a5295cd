import numpy as np
import pytest
from datasets import Dataset, load_from_disk

from infctx.config.data import DataOptions
from infctx.data.packing import assign_packs
from infctx.data.store import spool

IN_SEQUENCE = {"packing_enable": True, "packing_in_sequence": True}


def documents(split):
    """The tokens of each document, and which of them are targets."""
    return sorted(
        (tokens.tolist(), mask[1:].tolist())
        for sample in split
        for tokens, mask in zip(
            np.split(sample.tokens, sample.starts), np.split(sample.mask, sample.starts), strict=True
        )
    )


@pytest.mark.parametrize(
    ("keys", "lengths"),
    [
        ({"add_end_token": False, "packing_reset_state": False}, [15, 14, 12, 15]),
        ({"packing_reset_state": False}, [16, 15, 13, 16]),
        ({}, [16, 15, 13, 16]),
    ],
)
def test_the_packs_are_those_of_the_original(project, keys, lengths):
    project.write_texts(*("x" * length for length in (5, 9, 3, 7, 2, 12, 4, 6, 3)), "test")
    assert project.prepare(**IN_SEQUENCE, packing_chunksize=16, **keys).train.lengths.tolist() == lengths


@pytest.mark.parametrize(
    ("keys", "rows", "starts"),
    [
        ({}, ["aa$_b$", "cccc$"], (3,)),
        ({"add_end_token": False}, ["aa_b", "cccc"], (2,)),
        ({"packing_reset_state": False}, ["aa$bb$", "cccc$"], ()),
        ({"packing_reset_state": False, "add_end_token": False}, ["aa$bb", "cccc"], ()),
        ({"reverse_train_dataset_before_save": True}, ["cccc$", "aa$_b$"], ()),
        ({"sort_by_length": True, "sort_asc": False}, ["cccc$", "aa$_b$"], ()),
    ],
)
def test_what_lies_between_documents(project, keys, rows, starts):
    project.write_texts("aa", "bb", "cccc", "test")
    train = project.prepare(**IN_SEQUENCE, packing_chunksize=6, **keys).train
    assert (project.show(train), train[0].starts) == (rows, starts)
    saved = load_from_disk(project.data_path)["train"].to_dict()
    assert saved.get("document_starts", [[], []]) == [list(sample.starts) for sample in train]


def test_the_shuffle_is_that_of_the_datasets_library(project):
    texts = [f"{n}$" for n in range(20)]
    project.write_texts(*(text[:-1] for text in texts), "test")
    expected = "".join(Dataset.from_dict({"text": texts}).shuffle(seed=101)["text"])
    assert project.shown(packing_enable=True, packing_reset_state=False) == [expected, "test$"]


@pytest.mark.parametrize(("group_size", "lengths"), [(2, [16, 12, 6, 6]), (1, [16, 6, 6, 6, 6]), (9, [16, 12, 12])])
def test_packing_batchsize_sets_how_many_packs_share_a_capacity(project, group_size, lengths):
    project.write_texts("x" * 15, *["x" * 5] * 4, "test")
    train = project.prepare(**IN_SEQUENCE, packing_chunksize=8, packing_batchsize=group_size).train
    assert train.lengths.tolist() == lengths


@pytest.mark.parametrize("seed", range(15))
def test_each_document_joins_the_first_pack_with_room(seed):
    rng = np.random.default_rng(seed)
    lengths, needs_end = rng.geometric(0.1, 150) + 1, rng.random(150) < 0.3
    step, least, group_size = (int(rng.integers(1, top)) for top in (20, 30, 12))
    used, capacities, expected = [], {}, []
    for length, gap in zip(lengths, needs_end, strict=True):
        fitting = (n for n, size in enumerate(used) if size + length + gap <= capacities[n // group_size])
        expected.append(chosen := next(fitting, len(used)))
        if chosen == len(used):
            used.append(0)
            group = chosen // group_size
            capacities[group] = max(capacities.get(group, least), np.ceil(length / step) * step)
        used[chosen] += length + gap
    options = DataOptions(
        data_path="x", packing_chunksize=step, packing_min_ctx_len=least, packing_batchsize=group_size
    )
    assert assign_packs(lengths, needs_end, options).tolist() == expected


@pytest.mark.parametrize("seed", range(12))
def test_packing_keeps_every_document_once_with_its_targets(project, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(spool, "_BLOCK_TOKENS", int(rng.integers(1, 300)))
    monkeypatch.setattr(spool, "_BLOCK_ROWS", int(rng.integers(1, 30)))
    project.write_rows(
        *({"prompt": "q" * rng.integers(9), "completion": f"{n:0{rng.integers(2, 30)}}"} for n in range(60))
    )
    shared = {"add_end_token": bool(seed % 2), "test_split": 3}
    plain = project.prepare(**shared)
    keys = {key: bool(rng.integers(2)) for key in ("packing_in_sequence", "reverse_train_dataset_before_save")}
    packed = project.prepare(**shared, **keys, packing_enable=True, packing_chunksize=int(rng.integers(30, 90)))
    assert documents(packed.train) == documents(plain.train)
    assert (packed.train.targets, project.show(packed.test)) == (plain.train.targets, project.show(plain.test))
    assert len(packed.train) < len(plain.train)


def test_a_chat_has_the_same_trained_tokens_packed_and_unpacked(project):
    turns = [{"role": role, "content": f"{role} {n}"} for n in range(2) for role in ("user", "assistant")]
    project.write_rows(*[{"messages": turns}] * 4)
    plain, packed = project.prepare().train, project.prepare(packing_enable=True).train
    assert (len(packed), documents(packed)) == (1, documents(plain))
