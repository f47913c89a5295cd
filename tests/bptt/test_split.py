"""Samples that are split over ranks, against one process. Threads stand in for the ranks."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from infctx.bptt.examples import training_example
from infctx.bptt.plan import Topology, plan_step
from infctx.bptt.score import example_losses
from infctx.bptt.segment import Runner
from infctx.bptt.split import check_split, choose_split
from infctx.bptt.sweep import Sweep
from infctx.config.model import ModelOptions
from infctx.errors import UserError
from infctx.model.adapters import add_initial_state
from infctx.model.sequence_parallel import SequenceGroup
from infctx.model.spec import ARCHITECTURES
from tests.models import plain_gradients, plain_loss, random_model, random_sample, take_gradients, worst_error

EXACT = 1e-10


@dataclass(frozen=True, eq=False)
class ThreadGroup(SequenceGroup):
    posted: list = None
    barrier: threading.Barrier = None

    def gather(self, tensor):
        self.posted[self.rank] = tensor
        self.barrier.wait()
        stacked = torch.stack(self.posted)
        self.barrier.wait()
        return stacked


def on_ranks(model, samples, work, size, groups=1, rows=1, **settings):
    options = ModelOptions(**{"ctx_len": 8, **settings})
    examples = [example for sample in samples if (example := training_example(sample, options, seed=0, step=0))]
    meetings = [([None] * size, threading.Barrier(size, timeout=60)) for _ in range(groups)]
    model(torch.zeros(1, 1, dtype=torch.int64))  # Chooses the kernels.

    def run(rank):
        topology = Topology(rank, size * groups).split(size)
        posted, barrier = meetings[topology.data_rank]
        group = ThreadGroup(topology.sequence_rank, size, None, posted, barrier) if size > 1 else None
        try:
            return work(copy.deepcopy(model), plan_step(examples, options, rows, topology), group)
        except threading.BrokenBarrierError:
            return None
        except Exception:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size * groups) as pool:
        return list(pool.map(run, range(size * groups)))


def split_gradients(model, samples, size, **settings):
    def train(model, plan, group):
        Sweep(model, group=group).train(plan.segments, plan.loss_factor)
        return take_gradients(model)

    shares = on_ranks(model, samples, train, size, **settings)
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    return {name: sum(share[name] for share in shares) / len(shares) for name in trained}


def assert_exact(model, samples, size, **settings):
    gradients = split_gradients(model, samples, size, **settings)
    model.wkv_backend = "reference"
    expected = plain_gradients(model, samples)[0]
    assert worst_error(gradients, {name: expected[name] for name in gradients}) < EXACT


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_one_sample_on_several_ranks(arch, size):
    model = random_model(arch).double()
    model.wkv_backend, model.grad_cp = "torch" if size == 3 else "cpp", size == 2
    assert_exact(model, [random_sample(8 * size + 12, masked=9)], size)


@pytest.mark.parametrize("seed", range(12))
def test_random_rows_masks_layouts_and_trained_parts(seed):
    rng = np.random.default_rng(seed)
    samples = [random_sample(int(length), row) for row, length in enumerate(rng.integers(1, 40, rng.integers(1, 6)))]
    samples = [replace(sample, mask=rng.random(len(sample.mask)) < rng.random()) for sample in samples]
    arch = ARCHITECTURES[seed % len(ARCHITECTURES)]
    model = random_model(arch, seed=seed)
    if seed >= len(ARCHITECTURES):  # Only some parts are trained, among them a state that resets return to.
        model.requires_grad_(False).blocks[1].ffn.requires_grad_()
        if arch != "v4":
            add_initial_state(model)
            for block in model.blocks:
                block.att.time_state = torch.nn.Parameter(torch.randn(block.att.time_state.shape))
    layout = {"groups": int(rng.integers(1, 3)), "rows": int(rng.integers(1, 4)), "ctx_len": int(rng.integers(3, 12))}
    assert_exact(model.double(), [*samples, random_sample(3)], int(rng.integers(2, 5)), **layout)


@pytest.mark.parametrize("settings", [{"bptt_learning_range": 3}, {"bptt_learning": False}])
def test_shortcuts_keep_their_meaning(settings):
    model, samples = random_model("v7").double(), [random_sample(61), random_sample(7)]
    expected = split_gradients(model, samples, 1, **settings)
    assert worst_error(split_gradients(model, samples, 2, rows=2, **settings), expected) < EXACT


@pytest.mark.parametrize("arch", ["v4", "v6", "v7"])
def test_scoring(arch):
    model, samples = random_model(arch), [random_sample(50, masked=40), random_sample(9), random_sample(4)]
    if arch == "v7":
        add_initial_state(model)
        for block in model.blocks:
            block.att.time_state = torch.nn.Parameter(torch.randn(2, 8, 8))
    parts = on_ranks(model.double(), samples, lambda m, plan, group: example_losses(Runner(m, group=group), plan), 3)
    expected = [plain_loss(model, [sample])[1] * sample.mask[1:].sum() for sample in samples]
    assert sum(parts).tolist() == pytest.approx(expected, rel=EXACT)


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ([1_000_000], 8),
        ([130_000] * 2, 4),
        ([130_000] * 8, 1),
        ([1_000_000, *[500] * 31], 8),
        ([150] * 3, 1),
        ([1500] * 4, 1),
        ([2048] * 60, 1),
        ([], 1),
    ],
)
def test_auto_splits_only_where_that_ends_the_step_sooner(lengths, expected):
    assert choose_split("auto", lengths, ModelOptions(ctx_len=4096), 1, 8) == expected


def test_a_truncated_gradient_is_never_split():
    options = ModelOptions(bptt_truncated_learning=True)
    assert choose_split("auto", [1_000_000], options, 1, 8) == 1
    with pytest.raises(UserError, match="bptt_truncated_learning"):
        check_split(2, options, 8)
    with pytest.raises(UserError, match="Set it to 1, 2, 3, 6 or auto"):
        check_split(4, ModelOptions(), 6)
