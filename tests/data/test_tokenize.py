import random
from itertools import pairwise, repeat

import numpy as np
import pytest

from infctx.data import tokenize as tokens
from infctx.data.sources.row import LongText
from infctx.data.stats import DatasetStats
from tests.data.rows import Row, documents, encoded, random_text, tokenizer_called


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(tokens, "_PIECE", 700)
    monkeypatch.setattr(tokens, "_LONG", 2000)


def awkward_text(rng):
    """With runs longer than a piece, in which a token depends on where the run began."""
    runs = ["a", " ", "\n", "ab", "-", "1", "好", "<|endoftext|>"]
    stretches = (random_text(rng, rng.randrange(900)) + rng.choice(runs) * rng.randrange(1500) for _ in range(4))
    return "".join(stretches) + "."


@pytest.mark.parametrize("name", ["bytes", "world", "bpe", "llama"])
def test_pieces_have_the_tokens_of_the_whole(name, tmp_path):
    rng, tokenizer, cuts = random.Random(2), tokenizer_called(name, tmp_path), 0
    for _ in range(12):
        text = awkward_text(rng)
        places = pairwise([0, *sorted(rng.choices(range(len(text)), k=9)), len(text)])
        long_text = LongText([text[start:stop] for start, stop in places].__iter__)
        *pieces, as_string = encoded([{"text": long_text}, {"text": text}], tokenizer)
        expected = [*tokenizer.encode(text), tokenizer.end_token]
        assert np.concatenate([piece.tokens for piece in pieces]).tolist() == expected == as_string.tokens.tolist()
        assert [piece.continues for piece in pieces] == [True] * (len(pieces) - 1) + [False]
        assert all(piece.mask.all() and len(piece.mask) == len(piece.tokens) for piece in pieces)
        cuts += len(pieces) - 1
    assert cuts > 50


def test_an_endless_text_comes_in_small_pieces():
    rows = [Row({"text": LongText(lambda: repeat("Some words. " * 100))})]
    piece = next(documents(rows))
    assert piece.continues
    assert len(piece.tokens) < 800


def test_a_blank_text_is_dropped():
    account = DatasetStats()
    assert encoded([{"text": LongText(lambda: iter([" ", "\n"]))}], account=account) == []
    assert account.dropped.total() == 1
