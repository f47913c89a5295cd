"""Batches against one prompt at a time, and the penalties against the `rwkv` package."""

import random
from itertools import islice
from types import SimpleNamespace

import pytest
import torch

from infctx.generate import Penalties, Sampling, TextGenerator, sampler
from infctx.generate.batch import Request, answer_all
from infctx.model.adapters import set_initial_state
from tests.data.rows import built_in
from tests.models import random_model


@pytest.mark.parametrize("arch", ["v4", "v6", "v7"])
def test_a_batch_gives_each_row_what_it_gets_alone(arch):
    """The model has 12 tokens, so that stop texts and the end token often occur."""
    model, tokenizer, rng = random_model(arch, vocab_size=12).eval(), built_in("bytes"), random.Random(0)
    if arch == "v7":
        shape = (model.spec.n_head, model.spec.head_size, model.spec.head_size)
        set_initial_state(model, {f"blocks.{n}.att.time_state": torch.randn(shape) for n in range(model.spec.n_layer)})
    requests, expected = [], []
    for index in range(14):
        prompt, limit = rng.choices(range(12), k=rng.randrange(9)), rng.randrange(12)
        sampling = Sampling(rng.choice([0, 1, 3]), 0.9, 5, Penalties(rng.choice([0, 1]))).for_row(index)
        choose = sampler(sampling.temperature, sampling.top_p, sampling.seed)
        alone = TextGenerator(model, tokenizer, choose, penalties=sampling.penalties)
        text = bytes(islice(alone.tokens_after(prompt), limit)).decode()
        stop = text[3:5] if index % 3 == 0 else ""
        requests.append(Request(prompt, limit, sampling, [stop]))
        whole = text.partition("\0")[0]
        kept = whole.partition(stop)[0] if stop else whole
        expected.append((kept, kept == text))
    assert {was_cut for _, was_cut in expected} == {True, False}
    for batch_size in (1, 4, 64):
        answers = answer_all(model, tokenizer, requests, batch_size)
        assert [(answer.text, answer.was_cut) for answer in answers] == expected


def test_each_row_of_each_run_has_its_own_seed():
    seeds = [Sampling(seed=seed).for_row(index).seed for seed in (0, 1, None) for index in range(20)]
    assert len(set(seeds)) == 60
    assert Sampling(seed=1).for_row(3).seed == seeds[23]


def test_the_penalties_are_those_of_the_rwkv_package():
    from rwkv.utils import PIPELINE, PIPELINE_ARGS

    world, theirs, ours = built_in("world"), [], []
    tokens = random.Random(0).choices(
        [world.encode(text)[0] for text in ("a", " the", " ", "\t", "7", "12", "21")], k=30
    )
    pipeline, picks = object.__new__(PIPELINE), iter(tokens * 2)
    pipeline.model = SimpleNamespace(forward=lambda *_: (torch.zeros(world.vocab_size), None))
    pipeline.encode, pipeline.decode = world.encode, lambda ids: "".join(world.stream(ids))
    pipeline.sample_logits = lambda logits, **_: theirs.append(logits) or next(picks)
    pipeline.generate("a", len(tokens), PIPELINE_ARGS(alpha_presence=0.5, alpha_frequency=0.3, alpha_decay=0.9))
    choose = Penalties(0.5, 0.3, 0.9).applied(lambda logits: ours.append(logits) or next(picks), world)
    assert [choose(torch.zeros(world.vocab_size)) for _ in tokens] == tokens
    assert (torch.stack(ours) - torch.stack(theirs)).abs().max() < 1e-6
