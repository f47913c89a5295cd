"""The sweep against ordinary backpropagation through each whole sample."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from infctx.bptt.examples import training_example
from infctx.bptt.plan import Topology, plan_step
from infctx.bptt.sweep import Sweep
from infctx.config.model import ModelOptions
from infctx.data.types import Sample
from infctx.model.spec import ARCHITECTURES
from infctx.model.state import map_state
from tests.models import plain_gradients, random_model, random_sample, take_gradients, worst_error

EXACT = 1e-10


def plan_for(samples, lanes=1, rank=0, ranks=1, **settings):
    options = ModelOptions(**{"ctx_len": 16, **settings})
    examples = [training_example(sample, options, seed=0, step=0) for sample in samples]
    return plan_step([example for example in examples if example is not None], options, lanes, Topology(rank, ranks))


def swept(model, samples, sweep=None, **settings):
    plan = plan_for(samples, **settings)
    sums = (sweep or Sweep(model)).train(plan.segments, plan.loss_factor)
    return take_gradients(model), sums.data.item() / plan.total.trained


def assert_exact(model, samples, **settings):
    gradients, loss = swept(model, samples, **settings)
    backend, model.wkv_backend = model.wkv_backend, "reference"
    expected, expected_loss = plain_gradients(model, samples)
    model.wkv_backend = backend
    assert loss == pytest.approx(expected_loss, rel=EXACT)
    assert worst_error(gradients, expected) < EXACT
    return gradients


@pytest.fixture(params=ARCHITECTURES)
def model(request):
    return random_model(request.param).double()


@pytest.mark.parametrize("backend", ["cpp", "torch", "reference"])
@pytest.mark.parametrize("grad_cp", [False, True])
def test_segmented_equals_unsegmented(model, backend, grad_cp):
    model.wkv_backend, model.grad_cp = backend, grad_cp
    assert_exact(model, [random_sample(70), random_sample(9), random_sample(40, masked=20)], lanes=2)


def test_a_loss_at_the_end_reaches_a_token_in_the_first_segment(model):
    sample = random_sample(96, masked=88, vocab_size=49)
    sample.tokens[3] = 49
    assert assert_exact(model, [sample])["emb.weight"][49].abs().max() > 0
    assert not swept(model, [sample], bptt_truncated_learning=True)[0]["emb.weight"][49].any()


def test_a_masked_prompt_that_fills_several_segments(model):
    assert_exact(model, [random_sample(75, masked=64)])


@pytest.mark.parametrize("lanes", [1, 3])
def test_lengths_around_the_segment_size(model, lanes):
    samples = [random_sample(length) for length in (1, 2, 16, 17, 33)]
    assert plan_for(samples, lanes).total.trained == 1 + 15 + 16 + 32
    assert_exact(model, samples, lanes=lanes)


@pytest.mark.parametrize(("lanes", "ranks"), [(1, 1), (4, 1), (1, 2), (2, 5)])
def test_one_gradient_however_the_rows_are_spread(model, lanes, ranks):
    samples = [random_sample(targets + 1) for targets in (2, 5, 40, 90)]
    shares = [swept(model, samples, lanes=lanes, rank=rank, ranks=ranks)[0] for rank in range(ranks)]
    averaged = {name: sum(share[name] for share in shares) / ranks for name in shares[0]}
    assert worst_error(averaged, plain_gradients(model, samples)[0]) < EXACT


def test_samples_on_one_batch_row_do_not_see_each_other(model):
    def token_losses(first):
        (segment,) = plan_for([first, random_sample(17), random_sample(11)], ctx_len=64).segments
        logits, _ = model(segment.tokens, resets=segment.resets)
        return F.cross_entropy(logits[0], segment.targets, reduction="none")

    # The longest goes first on the lane, so that is the one whose change could leak.
    before, after = token_losses(random_sample(20, seed=1)), token_losses(random_sample(20, seed=2))
    assert not torch.equal(before[:19], after[:19])
    assert torch.equal(before[19:], after[19:])
    assert_exact(model, [random_sample(length) for length in (5, 17, 11)], ctx_len=64)


def test_without_bptt_the_gradient_is_the_same(model):
    samples = [random_sample(70), random_sample(9)]
    assert len(plan_for(samples, 2, bptt_learning=False).segments) == 1
    assert_exact(model, samples, lanes=2, bptt_learning=False)


@pytest.mark.parametrize("seed", range(12))
def test_random_rows_masks_and_layouts(seed):
    rng = np.random.default_rng(seed)
    samples = [random_sample(int(length), row) for row, length in enumerate(rng.integers(1, 60, rng.integers(1, 7)))]
    samples = [replace(sample, mask=rng.random(len(sample.mask)) < rng.random()) for sample in samples]
    model = random_model(ARCHITECTURES[seed % len(ARCHITECTURES)], seed=seed).double()
    assert_exact(model, [*samples, random_sample(5)], ctx_len=int(rng.integers(1, 24)), lanes=int(rng.integers(1, 5)))


def gradients_with_cuts(model, pieces_by_sample):
    """Each piece is (tokens, whether it is trained), and no gradient passes from a piece to the one before."""
    terms = []
    for pieces in pieces_by_sample:
        state = None
        for tokens, is_trained in pieces:
            logits, state = model(torch.tensor(tokens[None, :-1]), state)
            state = map_state(torch.Tensor.detach, state)
            if is_trained:
                losses = F.cross_entropy(logits[0], torch.tensor(tokens[1:]), reduction="none")
                terms.append(losses + 0.5e-4 * logits[0].max(dim=1).values ** 2)
    torch.cat(terms).mean().backward()
    return take_gradients(model)


@pytest.mark.parametrize("lanes", [1, 2, 3])
class TestShortcuts:
    long, medium, short = random_sample(71), random_sample(45), random_sample(9)

    def check(self, model, lanes, long_pieces, medium_pieces, **settings):
        gradients, _ = swept(model, [self.long, self.medium, self.short], lanes=lanes, **settings)
        pieces = [
            [(sample.tokens[start : stop + 1], is_trained) for start, stop, is_trained in spans]
            for sample, spans in ((self.long, long_pieces), (self.medium, medium_pieces), (self.short, [(0, 8, True)]))
        ]
        assert worst_error(gradients, gradients_with_cuts(model, pieces)) < EXACT

    def test_truncation(self, model, lanes):
        pieces = [(start, start + 32, True) for start in (0, 32, 64)]
        self.check(model, lanes, pieces, pieces[:2], ctx_len=32, bptt_truncated_learning=True)

    def test_range(self, model, lanes):
        long, medium = [(0, 38, False), (38, 70, True)], [(0, 12, False), (12, 44, True)]
        self.check(model, lanes, long, medium, bptt_learning_range=2)

    def test_range_with_truncation(self, model, lanes):
        long, medium = (
            [(0, 38, False), (38, 54, True), (54, 70, True)],
            [(0, 12, False), (12, 28, True), (28, 44, True)],
        )
        self.check(model, lanes, long, medium, bptt_learning_range=2, bptt_truncated_learning=True)

    @pytest.mark.parametrize("bptt_learning", [True, False])
    def test_cutoffs(self, model, lanes, bptt_learning):
        settings = {"ctx_len_cutoffs": [60, 4, 40, 100], "ctx_len_warmup_steps": [21, 1, 0, 9]}
        self.check(
            model, lanes, [(0, 21, False), (21, 59, True)], [(0, 39, True)], bptt_learning=bptt_learning, **settings
        )


@pytest.mark.parametrize("grad_cp", [False, True])
def test_dropout_is_the_same_in_both_passes(model, grad_cp):
    """Were it not, the gradient would not be that of any loss, and a finite difference would disagree with it."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.3
    model.grad_cp = grad_cp
    samples = [random_sample(50, masked=40)]
    gradients, loss = swept(model, samples, Sweep(model, dropout_seed=5))
    assert loss != swept(model, samples, Sweep(model, dropout_seed=6))[1]

    direction = gradients["emb.weight"] / gradients["emb.weight"].norm()
    losses = []
    for step in (1e-6, -2e-6):
        model.emb.weight.data += step * direction
        losses.append(swept(model, samples, Sweep(model, dropout_seed=5))[1])
    # L2Wrap is in the gradient but not in the loss, and sets the tolerance.
    assert (losses[0] - losses[1]) / 2e-6 == pytest.approx(gradients["emb.weight"].norm().item(), rel=1e-3)


def test_a_loss_scale_reaches_the_state_gradient_once(model):
    samples = [random_sample(70)]
    sweep = Sweep(model, backward=lambda objective, _: (1024 * objective).backward(), backward_scale=1024.0)
    unscaled = {name: gradient / 1024 for name, gradient in swept(model, samples, sweep)[0].items()}
    assert worst_error(unscaled, plain_gradients(model, samples)[0]) < EXACT


@pytest.mark.parametrize("samples", [[], [random_sample(60, masked=50), random_sample(16)]])
def test_every_backward_pass_reaches_every_parameter_and_one_is_last(model, samples):
    flags = []

    def backward(objective, is_last):
        objective.backward()
        assert all(gradient is not None for gradient in take_gradients(model).values())
        flags.append(is_last)

    plan = plan_for(samples)
    Sweep(model, backward=backward).train(plan.segments, plan.loss_factor)
    assert flags == [False] * (len(plan.segments) - 1) + [True]


@pytest.mark.parametrize(
    ("samples", "settings", "passes"),
    [
        ([random_sample(129)], {}, (7, 8)),
        ([random_sample(17, seed) for seed in range(4)], {}, (0, 4)),
        ([random_sample(129)], {"bptt_truncated_learning": True}, (0, 8)),
        ([random_sample(129)], {"bptt_learning_range": 2}, (7, 2)),
        ([Sample(0, np.arange(49), np.arange(49) < 17)], {}, (0, 1)),
    ],
)
def test_no_segment_is_computed_more_often_than_it_must_be(samples, settings, passes):
    model, with_gradients = random_model("v7"), []
    model.ln_out.register_forward_hook(lambda *_: with_gradients.append(torch.is_grad_enabled()))
    swept(model, samples, **settings)
    assert (with_gradients.count(False), with_gradients.count(True)) == passes
