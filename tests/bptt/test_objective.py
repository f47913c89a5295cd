"""Custom objectives and scoring, against float64 autograd through each whole sample."""

from functools import partial
from queue import Queue
from threading import Barrier, Thread

import pytest
import torch
import torch.nn.functional as F

from infctx.bptt.objective import Objective
from infctx.bptt.score import example_losses, score, total_loss
from infctx.bptt.segment import NextPass, Runner
from infctx.bptt.sweep import Sweep
from infctx.errors import UserError
from tests.bptt.test_sweep import EXACT, plan_for
from tests.models import plain_loss, random_model, random_sample, take_gradients, worst_error

SAMPLES = [random_sample(9, masked=4), random_sample(70, masked=40), random_sample(33), random_sample(21, masked=2)]
TRAINED = sum(int(sample.mask[1:].sum()) for sample in SAMPLES)


@pytest.fixture(params=["cpp", "torch"])
def model(request):
    model = random_model("v7").double()
    model.wkv_backend = request.param
    return model


def whole(model):
    """For each sample: the logits, targets and target indices of its trained tokens."""
    for sample in SAMPLES:
        tokens, indices = torch.tensor(sample.tokens), 1 + torch.tensor(sample.mask[1:]).nonzero()[:, 0]
        yield model(tokens[None, :-1])[0][0, indices - 1], tokens[indices], indices


def summed_losses(model):
    return torch.stack([F.cross_entropy(logits, targets, reduction="sum") for logits, targets, _ in whole(model)])


def l2wrap(model):
    return sum(0.3 / 2 * logits.max(dim=1).values.square().sum() for logits, _, _ in whole(model))


def assert_gradient_of(summed_loss, model, objective, ranks=1):
    (summed_loss / TRAINED).backward()
    expected = take_gradients(model)
    plans = [plan_for(SAMPLES, 2, rank, ranks) for rank in range(ranks)]
    for plan in plans:
        sweep = Sweep(model, objective)
        others = sum(example_losses(sweep, other) for other in plans if other is not plan)
        weights = objective.example_weights(
            plan.examples, partial(example_losses, sweep, plan, partial(torch.add, other=others))
        )
        sums = sweep.train(plan.segments, plan.loss_factor / ranks, weights)
    assert worst_error(take_gradients(model), expected) < EXACT
    return sums


def test_negative_example_weights_leave_l2wrap_as_it_is(model):
    weights = torch.tensor([-2.0, 0.5, 0.0, -1.0])

    class Signed(Objective):
        def example_weights(self, examples, score):
            return weights.tolist()

    loss = (weights * summed_losses(model)).sum()
    sums = assert_gradient_of(loss + l2wrap(model), model, Signed(l2wrap=0.3))
    assert (sums.learned.item(), sums.data.item()) == pytest.approx((loss.item(), summed_losses(model).sum().item()))


def test_token_weights_by_example_position_and_target(model):
    class Weighted(Objective):
        def loss(self, hidden, head_weight, tokens):
            factors = tokens.target_indices - 9 * tokens.example_ids - tokens.targets
            return super().loss(hidden, head_weight, tokens.weighted(factors))

    loss = sum(
        ((indices - 9 * number - targets) * F.cross_entropy(logits, targets, reduction="none")).sum()
        for number, (logits, targets, indices) in enumerate(whole(model))
    )
    assert_gradient_of(loss + l2wrap(model), model, Weighted(l2wrap=0.3))


def test_a_loss_in_plain_pytorch(model):
    class Smoothed(Objective):
        def loss(self, hidden, head_weight, tokens):
            losses = F.cross_entropy(hidden @ head_weight.T, tokens.targets, reduction="none", label_smoothing=0.2)
            return (losses * tokens.weights).sum()

    loss = sum(F.cross_entropy(*row[:2], reduction="sum", label_smoothing=0.2) for row in whole(model))
    sums = assert_gradient_of(loss, model, Smoothed())
    assert [value.item() for value in sums] == pytest.approx([loss.item(), loss.item(), TRAINED])


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_preference_loss_is_scoring_and_then_one_weight_for_each_example(model, ranks):
    def preference_loss(losses):
        return -F.logsigmoid(0.01 * (losses[1::2] - losses[::2])).sum()

    class Preference(Objective):
        def example_weights(self, examples, score):
            return torch.func.grad(preference_loss)(score())

    assert_gradient_of(preference_loss(summed_losses(model)) + l2wrap(model), model, Preference(l2wrap=0.3), ranks)


def test_a_loss_must_be_a_scalar_and_need_not_use_the_head(model):
    objective, plan = Objective(), plan_for(SAMPLES)
    objective.loss = lambda hidden, *_: hidden.square().sum()
    Sweep(model, objective).train(plan.segments, 1.0)
    assert not take_gradients(model)["head.weight"].any()
    objective.loss = lambda hidden, *_: hidden.square().sum(1)
    with pytest.raises(UserError, match="Return its sum"):
        Sweep(model, objective).train(plan.segments, 1.0)


@pytest.mark.parametrize("arch", ["v4", "v5.0", "v5.1", "v5.2", "v6", "v7"])
def test_each_token_is_scored_once_under_its_example_and_index(arch):
    model, plan, found = random_model(arch).double(), plan_for(SAMPLES, 2), []
    for segment, losses, predictions in score(Runner(model), iter(plan.segments), predict_among=40):
        found += zip(
            *(x.tolist() for x in (segment.example_ids, segment.target_indices, losses, predictions)), strict=True
        )
    expected = [
        (number, index, pytest.approx(F.cross_entropy(row, target).item(), rel=EXACT), row[:40].argmax().item())
        for number, (logits, targets, indices) in enumerate(whole(model))
        for row, target, index in zip(logits, targets, indices.tolist(), strict=True)
    ]
    assert sorted(found) == expected
    mean = total_loss(Runner(model), plan.segments).data.item() / TRAINED
    assert mean == pytest.approx(plain_loss(model, SAMPLES)[1], rel=EXACT)


def test_ranks_in_lockstep_score_with_the_same_number_of_passes():
    ranks, passes = 5, Queue()  # One more than there are samples.
    votes, barrier = [None] * ranks, Barrier(ranks, timeout=30)

    def agree(rank, wanted):
        votes[rank] = wanted
        barrier.wait()
        agreed = NextPass(*map(max, zip(*votes, strict=True)))
        barrier.wait()
        return agreed

    def run(rank, model):
        heads = []
        model.head.register_forward_hook(lambda *_: heads.append(1))
        total_loss(Runner(model, agree=partial(agree, rank)), plan_for(SAMPLES, 1, rank, ranks).segments)
        passes.put(len(heads))

    models = [random_model("v4") for _ in range(ranks)]
    models[0](torch.zeros(1, 1, dtype=torch.int64))  # Loads the kernels before the threads start.
    threads = [Thread(target=run, args=pair) for pair in enumerate(models)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert list(passes.queue) == [5] * ranks
