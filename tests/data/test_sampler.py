import numpy as np
import pytest

from infctx.data.sampler import TokenBatches, epoch_steps


def test_each_epoch_has_every_row_once_in_its_own_order():
    first, again, second, reseeded = (list(epoch_steps(50, 8, *key)) for key in ((0, 1), (0, 1), (1, 1), (0, 2)))
    assert [len(step) for step in first] == [8] * 6 + [2]
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(50))
    assert np.array_equal(first[0], again[0])
    assert not np.array_equal(first[0], second[0])
    assert not np.array_equal(first[0], reseeded[0])


def test_without_a_seed_the_order_is_the_saved_one():
    assert np.concatenate(list(epoch_steps(5, 2, epoch=3))).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("seed", range(20))
def test_token_batches_hold_every_row_once_within_the_budget_in_a_fixed_number_of_steps(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.lognormal(3, 1.2, rng.integers(1, 200)).astype(np.int32) + 2
    batches = TokenBatches(lengths, budget := int(rng.integers(10, 400)), shuffles=seed > 3)
    epochs = [batches.epoch_steps(epoch, seed) for epoch in range(6)]
    for steps in epochs:
        assert len(steps) == len(batches) <= 2 * lengths.sum() / budget + 1
        assert sorted(np.concatenate(steps)) == list(range(len(lengths)))
        assert all(len(rows) == 1 or 0 < lengths[rows].sum() <= budget for rows in steps)
    orders = {tuple(np.concatenate(steps)) for steps in epochs}
    assert len(orders) > 1 or len(lengths) < 4 if batches.shuffles else orders == {tuple(range(len(lengths)))}
