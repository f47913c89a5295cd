import importlib.util
import json
import random
import subprocess
import sys
from itertools import islice, repeat

import huggingface_hub
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

from infctx.errors import UserError
from infctx.tokenizer import default_tokenizer, load_tokenizer

TEXT = " Hello,  wörld!\n\n好。鬱龘 👩‍👩‍👧 \t tail "


def from_hub(name):
    try:
        return load_tokenizer(name)
    except UserError as error:
        if "hub failed" not in str(error):
            raise
        pytest.skip(f"the Hugging Face hub cannot be reached for {name}")


def save_tokenizer(folder, end="</s>"):
    """In the style of Llama's: spaces as ▁, bytes for the rest, and a start token, padding and truncation to ignore."""
    pieces = ["<unk>", "<s>", end, "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    definition = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 9},
            "direction": "Right",
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "<unk>",
        },
        "added_tokens": [{"id": id_, "content": piece, **flags} for id_, piece in enumerate(pieces[:3])],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "byte_fallback": True,
            "vocab": {piece: id_ for id_, piece in enumerate(pieces)},
            "merges": ["▁ a"],
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return str(folder)


@pytest.fixture(scope="module", params=["bytes", "world", "neox", "local"])
def tokenizer(request, tmp_path_factory):
    if request.param == "local":
        return load_tokenizer(save_tokenizer(tmp_path_factory.mktemp("tokenizer")))
    return from_hub(request.param)


def test_streaming_gives_the_text_back_in_whole_characters(tokenizer):
    assert "".join(tokenizer.stream(tokenizer.encode(TEXT))) == TEXT


def test_a_batch_is_its_texts_one_by_one(tokenizer):
    texts = ["", TEXT, *(f"a {n}" for n in range(100))]
    assert tokenizer.encode_batch(texts) == [tokenizer.encode(text) for text in texts]
    assert (tokenizer.encode(""), tokenizer.encode_batch([])) == ([], [])


def test_streaming_is_lazy(tokenizer):
    endless = repeat(tokenizer.encode("b")[-1])
    assert list(islice(tokenizer.stream(endless), 3)) == ["b"] * 3


def test_a_cut_character_is_flushed_at_the_end(tokenizer):
    assert "".join(tokenizer.stream(tokenizer.encode("b𓀀")[:-1])).replace("\ufffd", "?").startswith("b?")


@pytest.mark.parametrize("unknown", [-1, 65535, 2**40])
def test_an_unknown_id_is_one_replacement_character(tokenizer, unknown):
    b = tokenizer.encode("b")[-1]
    assert "".join(tokenizer.stream([b, unknown, b])) == "b\ufffdb"


def test_any_ids_decode(tokenizer):
    ids = random.Random(0).choices(range(min(tokenizer.vocab_size + 5, 400)), k=2000)
    assert "".join(tokenizer.stream([*ids, *tokenizer.encode("b")])).endswith("b")


@pytest.mark.parametrize("missing", [None, "pyrwkv_tokenizer"])
def test_world_reads_the_end_token_with_either_package(monkeypatch, missing):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == missing else find_spec(name))
    texts = ["<|endoftext|> Hello<|endoftext|><|endoftext|>", "Hello "]
    assert load_tokenizer("world").encode_batch(texts) == [[0, 36786, 0, 0], [33155, 33]]


def test_world_can_read_the_end_token_as_text():
    assert 0 not in load_tokenizer("world", world_add_endoftext_token=False).encode("<|endoftext|>")


@pytest.mark.parametrize("name", ["world", "neox", "local"])
def test_a_quoted_end_token_can_stay_text(name, tmp_path):
    tokenizer = load_tokenizer(save_tokenizer(tmp_path)) if name == "local" else from_hub(name)
    text = f"a{tokenizer.end_text}b<s>"
    tokens = tokenizer.end_as_text.encode(text)
    assert tokenizer.end_token in tokenizer.encode(text)
    assert tokenizer.end_token not in tokens
    assert "".join(tokenizer.stream(tokens)) == text
    assert tokens[-1] == tokenizer.encode(text)[-1]  # Where <s> is a token, it stays one.


def test_neox_and_then_offline(monkeypatch):
    from_hub("neox")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    neox = load_tokenizer("neox")
    assert (neox.vocab_size, neox.end_token) == (50277, 0)
    assert neox.encode("Hello world<|endoftext|>") == [12092, 1533, 0]


def test_a_hub_tokenizer_has_its_own_end_token():
    gpt2 = from_hub("openai-community/gpt2")
    assert (gpt2.vocab_size, gpt2.end_token, gpt2.encode("Hello world")) == (50257, 50256, [15496, 995])


@pytest.mark.parametrize("suffix", ["", "/tokenizer.json"])
def test_a_local_tokenizer_adds_and_cuts_nothing(tmp_path, suffix):
    local = load_tokenizer(save_tokenizer(tmp_path) + suffix)
    assert (local.vocab_size, local.end_token, local.encode("abbb a")) == (263, 2, [6, 5, 5, 5, 6])


@pytest.mark.parametrize("declared", ["<stop>", {"content": "<stop>"}])
def test_the_end_token_comes_from_the_settings_or_is_0_with_a_warning(tmp_path, caplog, declared):
    guessed = load_tokenizer(save_tokenizer(tmp_path, end="<stop>"))
    assert guessed.end_token == 0
    assert "names no end token" in caplog.text
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": declared}))
    told = load_tokenizer(str(tmp_path))
    assert told.end_token == 2
    assert told.identity != guessed.identity


def test_an_edited_tokenizer_has_another_identity(tmp_path):
    first, second = (load_tokenizer(save_tokenizer(tmp_path, end)).identity for end in ("</s>", "<eos>"))
    assert first != second


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("neox", "'neox' could not be loaded.*no connection"),
        ("wrold", "Did you mean 'world'"),
        ("World", "Write it as 'world'"),
        ("./nowhere", "does not exist"),
        (".", "cannot be read from tokenizer.json"),
        ("other.json", "cannot be read from other.json"),
    ],
)
def test_mistakes_are_short_errors(tmp_path, monkeypatch, name, message):
    def fail(*args, **kwargs):
        raise LocalEntryNotFoundError("no connection\n" * 20)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.json").write_text('{"a": 1}')
    with pytest.raises(UserError, match=message) as caught:
        load_tokenizer(name)
    assert str(caught.value).count("\n") <= 1


def test_default_tokenizer():
    sizes = [None, 50277, 50432, 65529, 65536, 256]
    assert [default_tokenizer(size) for size in sizes] == ["neox", "neox", "neox", "world", "world", "bytes"]
    with pytest.raises(UserError, match=r"50257 tokens(?s:.*)data\.tokenizer"):
        default_tokenizer(50257)


def test_preparing_data_imports_nothing_heavy():
    heavy = "{'torch', 'lightning', 'datasets', 'tokenizers', 'huggingface_hub'}"
    subprocess.run(
        [sys.executable, "-c", f"import sys, infctx.data.prepare; assert not {heavy} & {{*sys.modules}}"], check=True
    )


def test_binidx_needs_no_tokenizer():
    tokenizer = load_tokenizer("binidx")
    assert (tokenizer.end_token, "".join(tokenizer.stream([7, 70000]))) == (0, "<7><70000>")
    with pytest.raises(UserError, match="cannot encode text"):
        tokenizer.encode("a")


def test_auto_tokenizer_acts_or_warns(tmp_path, caplog):
    (tmp_path / "inner").mkdir()
    save_tokenizer(tmp_path / "inner")
    settings = {"kwargs": {"subfolder": "inner", "revision": "v2"}, "props": {"eos_token": "<s>", "pad_token": "b"}}
    assert load_tokenizer(str(tmp_path), auto_tokenizer=settings).end_token == 1
    assert caplog.messages[-1].endswith(": revision, pad_token.")
    load_tokenizer("bytes", auto_tokenizer=settings)
    assert caplog.messages[-1].endswith("'bytes': subfolder, revision, eos_token, pad_token.")


@pytest.mark.parametrize("key", ["eos_token", "additional_special_tokens", "add_prefix_space"])
@pytest.mark.parametrize("value", ["absent", True])
def test_auto_tokenizer_refuses_what_it_cannot_do(tmp_path, key, value):
    save_tokenizer(tmp_path)
    with pytest.raises(UserError, match=f"data.autoTokenizer sets {key}"):
        load_tokenizer(str(tmp_path), auto_tokenizer={"kwargs": {key: value}})


def test_add_prefix_space():
    plain = from_hub("neox")
    spaced = load_tokenizer("neox", auto_tokenizer={"kwargs": {"add_prefix_space": True}})
    assert spaced.encode("Hello") == plain.encode(" Hello")
    assert spaced.identity != plain.identity
