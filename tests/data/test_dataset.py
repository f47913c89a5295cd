import pickle

import numpy as np
import pyarrow as pa
import pytest

from infctx.data.store.dataset import Split, from_rows
from infctx.data.types import Tokenized
from infctx.errors import UserError


def table(tokens, masks):
    """In batches of two rows, so that row numbers must be carried across batches."""
    whole = pa.table({"input_ids": tokens, "attention_mask": masks})
    return pa.Table.from_batches(whole.to_batches(max_chunksize=2))


@pytest.mark.parametrize("list_type", [pa.list_(pa.int32()), pa.large_list(pa.uint16())])
def test_rows_without_a_target_are_left_out_and_reported_once(caplog, list_type):
    tokens = pa.array([[], [1, 2, 3], [4], [5, 6], [7, 8], []], list_type)
    split = Split(table(tokens, [[], [1, 0, 1], [1], [1, 0], [0, 1], []]))
    assert [(s.row, s.tokens.tolist(), s.mask.tolist()) for s in split] == [
        (1, [1, 2, 3], [True, False, True]),
        (4, [7, 8], [False, True]),
    ]
    assert (len(split), split.lengths.tolist(), split.tokens, split.targets) == (2, [3, 2], 5, 2)
    assert (split[0].tokens.dtype, split[0].mask.dtype, split.lengths.dtype) == (np.int64, bool, np.int64)
    (message,) = caplog.messages
    assert "Left out 4 of the 6 rows" in message


def test_a_split_in_memory_keeps_document_starts():
    rows = [Tokenized(np.arange(5), np.ones(5, bool), starts=(2, 4)), Tokenized(np.arange(2), np.ones(2, bool))]
    split = from_rows(rows, "some rows")
    assert [(s.mask.tolist(), s.starts) for s in split] == [([1, 1, 0, 1, 0], (2, 4)), ([1, 1], ())]
    assert (split.targets, len(from_rows([], "no rows"))) == (3, 0)


@pytest.mark.parametrize("starts", [[0], [4], [2, 1], [1, 1], [3]])
def test_malformed_document_starts(starts):
    columns = {"input_ids": [[1] * 4] * 2, "attention_mask": [[0, 0, 0, 1]] * 2, "document_starts": [[1], starts]}
    with pytest.raises(UserError, match="row 1 of the dataset, document_starts must rise"):
        Split(pa.table(columns))


def test_a_sample_is_the_callers_own_and_a_split_can_be_pickled():
    split = Split(table([[1, 2]], [[True, True]]))
    split[0].tokens[0] = 9
    assert pickle.loads(pickle.dumps(split))[0].tokens.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("tokens", "mask", "message"),
    [
        ([1, 2], [1], "row 3 of the dataset, input_ids has 2 entries, attention_mask 1"),
        ([1, 2], [1, 2], "row 3 of the dataset, attention_mask holds 2"),
        (None, [1], "row 3 of the dataset, input_ids is null"),
        ([1, None], [1, 1], "row 3 of the dataset, input_ids holds a null"),
        ([1.5, 2], [1, 1], "'input_ids' has the type list<item: double>"),
    ],
)
def test_malformed_rows(tokens, mask, message):
    with pytest.raises(UserError, match=message):
        Split(table([[1, 2]] * 3 + [tokens], [[1, 1]] * 3 + [mask]))
