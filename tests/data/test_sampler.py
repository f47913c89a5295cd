import numpy as np

from infctx.data.sampler import epoch_steps


def test_each_epoch_has_every_row_once_in_its_own_order():
    first, again, second, reseeded = (list(epoch_steps(50, 8, *key)) for key in ((0, 1), (0, 1), (1, 1), (0, 2)))
    assert [len(step) for step in first] == [8] * 6 + [2]
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(50))
    assert np.array_equal(first[0], again[0])
    assert not np.array_equal(first[0], second[0])
    assert not np.array_equal(first[0], reseeded[0])


def test_without_a_seed_the_order_is_the_saved_one():
    assert np.concatenate(list(epoch_steps(5, 2, epoch=3))).tolist() == [0, 1, 2, 3, 4]
