import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from infctx.bptt import plan
from infctx.bptt.examples import training_example, training_windows, validation_example
from infctx.bptt.plan import _FirstFit, lay_out, shard_examples
from infctx.config.model import ModelOptions
from infctx.data.types import Sample

lengths = st.lists(st.integers(2, 70), max_size=12)


def numbered(lengths, **settings):
    """Token 1000 x row + t stands at position t, so a token tells where it came from."""
    options = ModelOptions(**settings)
    samples = [Sample(row, 1000 * row + np.arange(1, n + 1), np.ones(n, bool)) for row, n in enumerate(lengths)]
    return [training_example(sample, options, 0, 0) for sample in samples]


@given(lengths, st.integers(1, 20), st.integers(1, 4), st.sampled_from([-1, 1, 2]))
@settings(derandomize=True, deadline=None)
def test_every_target_is_laid_out_once_behind_its_own_context(lengths, width, rows, learning_range):
    examples = numbered(lengths, ctx_len=width, bptt_learning_range=learning_range)
    segments = lay_out(examples, width, rows)
    targets = np.concatenate([segment.targets for segment in segments])
    assert sorted(targets) == sorted(target for example in examples for target in example.targets[example.trained])
    last_tokens = []
    for segment in segments:
        assert segment.tokens.shape[0] <= rows
        assert segment.tokens.shape[1] <= width
        assert np.array_equal(segment.tokens.flatten()[segment.positions] + 1, segment.targets)
        assert np.array_equal(segment.resets, segment.tokens % 1000 == 1)
        for row, token in enumerate(segment.tokens[:, 0]):
            if token % 1000 > 1:
                assert segment.needs_state
                assert last_tokens[row] == token - 1
                assert lengths[token // 1000] - 1 > width
        last_tokens = segment.tokens[:, -1]


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 9)), max_size=30), st.integers(1, 10))
@settings(derandomize=True, deadline=None)
def test_first_fit_finds_what_a_scan_does(changes, size):
    tree, rooms = _FirstFit(13), [0] * 13
    for index, room in changes:
        tree.set(index, room)
        rooms[index] = room
        assert tree.find(size) == next((index for index, room in enumerate(rooms) if room >= size), None)


def test_the_work_of_packing_is_linear_in_the_samples(monkeypatch):
    looks, end, shortest = [], plan._Cell.end.fget, plan._Wave.shortest_row
    monkeypatch.setattr(plan._Cell, "end", property(lambda cell: looks.append(1) or end(cell)))
    monkeypatch.setattr(plan._Wave, "shortest_row", lambda wave: looks.append(1) or shortest(wave))
    lay_out(numbered(np.random.default_rng(0).integers(2, 100, 1000)), width=64, rows=8)
    assert 1000 <= len(looks) <= 3000


def test_short_rows_fill_the_gaps_and_idle_rows_are_not_computed():
    segments = lay_out(numbered([41, 9, 9, 9, 4]), width=16, rows=2)
    assert [segment.tokens.shape for segment in segments] == [(2, 16), (2, 16), (1, 16)]
    assert segments[2].resets.sum() == 1


def test_no_chain_is_longer_than_the_longest_example():
    lengths = np.random.default_rng(0).integers(80, 200, 64)
    links = "".join(str(int(segment.gradient_rows.any())) for segment in lay_out(numbered(lengths), width=4, rows=4))
    assert max(map(len, links.split("0"))) + 1 == 50
    assert len(links) < 1.1 * lengths.sum() / 16


@given(lengths, st.integers(1, 6))
@settings(derandomize=True, deadline=None)
def test_no_rank_exceeds_the_mean_by_more_than_one_example(lengths, ranks):
    examples = numbered(lengths)
    shares = shard_examples(examples, ranks)
    assert sorted(id(example) for share in shares for example in share) == sorted(map(id, examples))
    loads = [sum(map(len, share)) for share in shares]
    assert max(loads) <= np.mean(loads) + max(map(len, examples), default=0)


def test_a_sample_is_cut_to_the_largest_cutoff_that_it_reaches():
    options = ModelOptions(ctx_len=16, ctx_len_cutoffs=[32, 64], ctx_len_warmup_steps=[3, 7])
    kept, burn_in = training_windows(np.array([16, 31, 32, 63, 64, 500]), options)
    assert kept.tolist() == [16, 31, 32, 32, 64, 64]
    assert burn_in.tolist() == [0, 0, 3, 3, 7, 7]


def test_the_mask_marks_targets():
    sample = Sample(0, np.array([11, 12, 13, 21, 22, 23]), np.array([0, 0, 0, 1, 1, 1], bool))
    example = training_example(sample, ModelOptions(), 0, 0)
    assert example.targets[example.trained].tolist() == [21, 22, 23]
    assert example.inputs[example.trained].tolist() == [13, 21, 22]


def test_position_bias_runs_over_the_trained_tokens():
    sample = Sample(0, np.arange(6), np.array([0, 0, 1, 0, 1, 1], bool))
    options = ModelOptions(position_loss_bias=0.5)
    assert training_example(sample, options, 0, 0).weights.tolist() == [0, 0.5, 0, 1, 1.5]
    assert validation_example(sample, options).weights.tolist() == [0, 1, 0, 1, 1]


def test_token_dropout_differs_by_step_and_leaves_the_count():
    sample, options = Sample(0, np.arange(4001), np.ones(4001, bool)), ModelOptions(token_dropout_rate=0.25)
    first, again, second = (training_example(sample, options, 0, step) for step in (0, 0, 1))
    assert first.trained.sum() == 4000
    assert 2900 < first.weights.sum() < 3100
    assert np.array_equal(first.weights, again.weights)
    assert not np.array_equal(first.weights, second.weights)
