import math
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from infctx.data.types import Sample
from infctx.errors import UserError
from infctx.evaluate.loss import UNKNOWN, count_tokens, examples_of, measure_loss, token_bytes
from infctx.evaluate.options import Window
from infctx.evaluate.scorer import Scorer
from infctx.tokenizer import load_tokenizer
from tests.models import random_model, random_sample
from tests.tokenizer.test_tokenizer import TEXT, from_hub, save_tokenizer


def measured(model, rows, ctx_len=8, batch_rows=3, window=None, sizes=None):
    total = count_tokens(examples_of(rows, window))
    return measure_loss(Scorer(model, ctx_len, batch_rows), examples_of(rows, window), total, sizes)


@torch.no_grad()
def token_by_token(model, tokens):
    """Each token's loss but the first's."""
    state, losses = None, []
    for token, target in pairwise(tokens):
        logits, state = model(torch.tensor([[token]]), state)
        losses.append(-logits[0, 0].log_softmax(0)[target].item())
    return np.array(losses)


@torch.no_grad()
def whole(model, tokens):
    tokens = torch.as_tensor(tokens)
    return torch.nn.functional.cross_entropy(model(tokens[None, :-1])[0][0], tokens[1:], reduction="none").numpy()


@pytest.fixture(scope="module")
def model():
    return random_model("v7", n_layer=1).double()


@pytest.mark.parametrize("arch", ["v4", "v5.2", "v6", "v7"])
def test_the_loss_is_that_of_each_document_alone_token_by_token(arch):
    model = random_model(arch).double()
    documents = [random_sample(length, masked=masked) for length, masked in ((21, 0), (2, 0), (5, 3), (13, 9), (4, 1))]
    documents[0].mask[[7, 8, 19, 20]] = False
    tokens, mask = (np.concatenate([getattr(one, name) for one in documents[2:]]) for name in ("tokens", "mask"))
    rows = [*documents[:2], Sample(2, tokens, mask, starts=(5, 18))]
    model.wkv_backend = "reference"
    expected = np.concatenate([token_by_token(model, one.tokens)[one.mask[1:]] for one in documents])
    model.wkv_backend = "auto"
    for ctx_len, batch_rows in ((4, 3), (7, 1), (64, 2)):
        result = measured(model, rows, ctx_len, batch_rows)
        assert (result.tokens, result.documents) == (len(expected), 5)
        assert result.loss == pytest.approx(expected.mean(), abs=1e-11)
        assert result.perplexity == pytest.approx(math.exp(expected.mean()))


def test_windows_score_each_token_once_with_the_context_that_they_promise():
    generator = np.random.default_rng(0)
    for _ in range(300):
        length, size = generator.integers(2, 40), int(generator.integers(1, 12))
        stride, mask = int(generator.integers(1, size + 1)), generator.random(length) < 0.7
        seen = []
        for example in examples_of([Sample(0, np.arange(length), mask)], Window(size, stride)):
            assert example.inputs[0] == example.start
            for context in 1 + np.flatnonzero(example.trained):
                seen.append(position := example.targets[context - 1])
                assert min(position, size - stride + 1) <= context <= size
        assert seen == [position for position in range(1, length) if mask[position]]


def test_a_window_forgets_what_lies_before_it(model):
    row = random_sample(20)
    # A window of 8 at a stride of 5 reads from tokens 0, 5, 10 and 15.
    starts = [0] * 8 + [5] * 5 + [10] * 5 + [15]
    expected = [whole(model, row.tokens[start : target + 1])[-1] for target, start in enumerate(starts, 1)]
    assert measured(model, [row], window=Window(8, 5)).loss == pytest.approx(np.mean(expected), abs=1e-11)
    unlimited = measured(model, [row]).loss
    assert abs(unlimited - np.mean(expected)) > 1e-4
    assert measured(model, [row], window=Window(19, 2)).loss == pytest.approx(unlimited, abs=1e-11)


@pytest.mark.parametrize("window", [None, Window(64, 64), Window(6, 3)])
def test_the_bins_by_position(model, window):
    lengths = [*np.random.default_rng(1).integers(2, 34, 24), 41]
    rows = [random_sample(length, seed, masked=seed % 3 * (length > 3)) for seed, length in enumerate(lengths)]
    by_bin = defaultdict(lambda: defaultdict(list))
    for example in examples_of(rows, window):
        for index, loss in enumerate(whole(model, np.append(example.inputs, example.targets[-1])), 1):
            if example.trained[index - 1]:
                by_bin[int(math.log2(example.start + index))][example.id].append(loss)

    bins = measured(model, rows, ctx_len=4, window=window).by_position
    assert [(one.first, one.last) for one in bins] == [(1, 1), (2, 3), (4, 7), (8, 15), (16, 31), (32, 40)]
    for one, (_, documents) in zip(bins, sorted(by_bin.items()), strict=True):
        losses, count = np.concatenate(list(documents.values())), len(documents)
        assert (one.tokens, one.documents) == (len(losses), count)
        assert one.loss == pytest.approx(losses.mean(), abs=1e-11)
        assert one.thin == (count < 10 or len(losses) < 100)
        if count < 10:
            assert one.standard_error is None
        else:
            residuals = [sum(loss - losses.mean() for loss in own) for own in documents.values()]
            assert one.standard_error == pytest.approx(np.std(residuals, ddof=1) * count**0.5 / len(losses))
    assert {one.thin for one in bins} == {True, False}


def test_no_tensor_grows_with_the_length_and_short_rows_share_a_call(model, monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    def largest(length):
        with Largest() as watch:
            measured(model, [random_sample(length)], ctx_len=64)
        return watch.size

    assert largest(400) == largest(65)
    shapes, features = [], model.features
    monkeypatch.setattr(model, "features", lambda *a, **k: shapes.append(a[0].shape) or features(*a, **k))
    measured(model, [random_sample(5, seed) for seed in range(64)], ctx_len=64, batch_rows=2)
    assert shapes == [(2, 64)] * 2


def test_rows_are_read_only_a_little_ahead(model):
    rows = (random_sample(5, seed) for seed in range(1000))
    next(Scorer(model, 8, 2).score(examples_of(rows), 4000))
    assert len(list(rows)) > 900


def test_bits_per_byte_leaves_out_tokens_without_text(model, caplog):
    row, sizes = Sample(0, np.array([7, 3, 4, 0, 9, 3]), np.array([1, 1, 1, 1, 0, 1], bool)), np.arange(50)
    result = measured(model, [row], sizes=sizes)
    assert (result.tokens, result.bytes) == (4, 3 + 4 + 3)
    assert result.bits_per_byte == pytest.approx(whole(model, row.tokens)[[0, 1, 4]].sum() / math.log(2) / 10)

    sizes[4] = UNKNOWN
    result = measured(model, [row], sizes=sizes)
    assert (result.bits_per_byte, result.bytes) == (None, None)
    assert "no text for 1 of the scored tokens" in caplog.text


@pytest.mark.parametrize("name", ["bytes", "world", "local", pytest.param("neox", marks=pytest.mark.slow)])
def test_tokens_have_the_bytes_of_their_text(name, tmp_path):
    tokenizer = load_tokenizer(save_tokenizer(tmp_path)) if name == "local" else from_hub(name)
    sizes = token_bytes(tokenizer, tokenizer.vocab_size + 3)
    opening = 1 if name == "local" else 0  # It puts a space before every text.
    for text in (TEXT, "𓀀 a\ufffd\ufffd b\ufffd", "if x:\n        return 'é' . ,", "<0x41>"):
        assert sizes[tokenizer.encode(text)].sum() == opening + len(text.encode())
    assert (sizes[tokenizer.end_token], sizes[-1]) == (0, UNKNOWN)
    if name == "local":
        assert sizes[:2].tolist() == [UNKNOWN, 0]


def test_a_broken_model_is_no_result():
    model = random_model("v7", n_layer=1)
    model.ln_out.bias.data[0] = math.nan
    with pytest.raises(UserError, match="not a number"):
        measured(model, [random_sample(5)])
