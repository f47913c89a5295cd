"""The native World encoder, against the encoders of both packages."""

import importlib.util
import random
from pathlib import Path

import pytest

from infctx.tokenizer import load_tokenizer
from infctx.tokenizer.base import END_OF_TEXT
from infctx.tokenizer.world import Trie, _warn_of_slower_encoder, load

BYTES = [bytes([byte]) for byte in range(256)]


@pytest.fixture(scope="module")
def reference():
    from rwkv import rwkv_tokenizer

    return rwkv_tokenizer.TRIE_TOKENIZER(Path(rwkv_tokenizer.__file__).with_name("rwkv_vocab_v20230424.txt"))


@pytest.fixture(scope="module")
def world():
    return load_tokenizer("world", world_add_endoftext_token=False)


@pytest.fixture(scope="module")
def mixtures(reference):
    """Tokens that are whole, cut short or side by side, and random bytes. Many are not UTF-8."""
    rng, pieces = random.Random(0), list(reference.idx2token.values())
    cut = [b"".join(piece[: rng.randint(1, 12)] for piece in rng.choices(pieces, k=9)) for _ in range(2000)]
    return [b"", b"\0", END_OF_TEXT.encode(), b" " * 1000, *cut, *(rng.randbytes(40) for _ in range(500))]


def hide(monkeypatch, package):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == package else find_spec(name))


def encoded(trie, texts):
    return [ids.tolist() for ids in trie.encode(texts)]


@pytest.mark.parametrize("missing", [None, "pyrwkv_tokenizer"])
def test_the_vocabulary_of_either_package_is_read_as_rwkv_reads_it(monkeypatch, reference, missing):
    hide(monkeypatch, missing)
    world = load_tokenizer("world")
    assert world.pieces == {0: END_OF_TEXT.encode(), **reference.idx2token}
    assert world.vocab_size == len(world.pieces)


def test_any_bytes_get_the_ids_of_the_rwkv_package(world, reference, mixtures):
    trie = Trie(pieces := list(world.pieces.values())[1:])
    assert encoded(trie, pieces) == [[token] for token in range(1, world.vocab_size)]
    assert encoded(trie, mixtures) == [reference.encodeBytes(text) for text in mixtures]


def test_any_text_gets_the_ids_of_pyrwkv(world, mixtures):
    texts = [text.decode(errors="ignore") for text in (*world.pieces.values(), *mixtures, b"".join(mixtures))]
    assert world.encode_batch(texts) == pytest.importorskip("pyrwkv_tokenizer").RWKVTokenizer().encode_batch(texts)


@pytest.mark.parametrize("threads", [1, 7])
def test_a_match_falls_back_to_the_last_whole_piece_and_ends_with_its_text(threads):
    trie = Trie([*BYTES, b"ab", b"abcd"])
    trie._threads = threads
    texts = [b"abcabcd" * 100, b"", b"abc", b"d"] * 1000
    assert encoded(trie, texts) == [[257, 100, 258] * 100, [], [257, 100], [101]] * 1000
    assert encoded(trie, []) == []


def test_half_a_character_is_refused(world):
    with pytest.raises(UnicodeEncodeError):
        world.encode("a\ud83d")


@pytest.mark.parametrize("missing", [None, pytest.param("pyrwkv_tokenizer", marks=pytest.mark.slow)])
def test_without_a_compiler_a_slower_encoder_gives_the_same_ids_with_one_warning(monkeypatch, caplog, missing):
    texts = [f"{END_OF_TEXT} Hello <{END_OF_TEXT}{END_OF_TEXT}", "", "wörld 好。👩‍👩‍👧\0"]
    expected = load_tokenizer("world").encode_batch(texts)
    hide(monkeypatch, missing)
    monkeypatch.setenv("CXX", "no-such-compiler")
    load.cache_clear()
    _warn_of_slower_encoder.cache_clear()
    try:
        assert [load_tokenizer("world").encode_batch(texts) for _ in range(2)] == [expected] * 2
    finally:
        load.cache_clear()
    (notice,) = caplog.messages
    assert "slower encoder" in notice
    assert "no-such-compiler" in notice
