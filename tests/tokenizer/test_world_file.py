"""Vocabularies in RWKV's own format, against the reader of the rwkv package."""

import json
import random
from pathlib import Path

import gguf
import pytest
import tokenizers
from rwkv import rwkv_tokenizer

from infctx.cli import main
from infctx.errors import UserError
from infctx.tokenizer import load_tokenizer, world
from infctx.tokenizer.world import load
from infctx.weights.metadata import read_metadata

STOCK = Path(rwkv_tokenizer.__file__).with_name("rwkv_vocab_v20230424.txt")
ADDED = {257: "<|call|>", 258: "it's \"", 259: "好 \\", 260: "\r\n\u2028", 263: "<|c", 70000: "<|far|>"}
TEXT = "<|call|> it's \"好 \\\r\n\u2028 <|cal <|far|>é"


def vocabulary_lines(added):
    single = {byte + 1: bytes([byte]) for byte in range(256)}
    sizes = {
        token: len(piece if isinstance(piece, bytes) else piece.encode()) for token, piece in (single | added).items()
    }
    return [f"{token} {piece!r} {sizes[token]}" for token, piece in (single | added).items()]


def save_vocabulary(file, added, more=(), newline="\n", encoding="utf-8"):
    Path(file).write_bytes(newline.join([*vocabulary_lines(added), *more]).encode(encoding))
    return str(file)


@pytest.mark.parametrize(
    ("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n\r\n", "utf-16"), (" \n", "utf-8")]
)
def test_a_file_gives_the_ids_of_the_rwkv_package_however_it_is_saved(tmp_path, newline, encoding):
    reference = rwkv_tokenizer.TRIE_TOKENIZER(plain := save_vocabulary(tmp_path / "plain.txt", ADDED))
    tokenizer = load_tokenizer(save_vocabulary(tmp_path / "saved", ADDED, [""], newline, encoding))
    rng = random.Random(0)
    texts = [
        TEXT,
        *("".join(word[: rng.randint(1, 9)] for word in rng.choices([*ADDED.values()], k=9)) for _ in range(99)),
    ]
    assert tokenizer.encode_batch(texts) == list(map(reference.encode, texts))
    assert {257, 258, 259, 260, 263, 70000} <= set(tokenizer.encode(TEXT))
    assert "".join(tokenizer.stream([*tokenizer.encode(TEXT), 261, 0])) == TEXT + "\ufffd<|endoftext|>"
    assert (tokenizer.vocab_size, tokenizer.identity) == (70001, load_tokenizer(plain).identity)


def test_without_a_compiler_the_ids_are_the_same(tmp_path, monkeypatch):
    file = save_vocabulary(tmp_path / "vocab.txt", ADDED)
    monkeypatch.setenv("CXX", "no-such-compiler")
    load.cache_clear()
    try:
        assert load_tokenizer(file).encode(TEXT) == rwkv_tokenizer.TRIE_TOKENIZER(file).encode(TEXT)
    finally:
        load.cache_clear()


def test_the_stock_file_is_world_and_stays_so_with_added_tokens(tmp_path):
    world = load_tokenizer("world")
    assert load_tokenizer(str(STOCK)).identity == world.identity
    (file := tmp_path / "more.txt").write_bytes(STOCK.read_bytes() + b"\n65530 '<|a|>' 5\n65536 '<|b|>' 5\n")
    more = load_tokenizer(str(file))
    assert more.encode("<|a|> Hello<|b|><|endoftext|>") == [65530, 36786, 65536, 0]
    assert (more.is_world, more.extends(world.vocabulary_hash())) == (True, True)
    assert more.identity != world.identity
    assert not world.extends(more.vocabulary_hash())


@pytest.mark.parametrize(("line", "tokens"), [("0 '<s>' 3", [0]), ("257 '<|endoftext|>' 13", [257])])
def test_a_file_may_name_the_end_token_or_take_its_usual_name(tmp_path, line, tokens):
    tokenizer = load_tokenizer(save_vocabulary(tmp_path / "vocab.txt", {}, [line]))
    assert tokenizer.encode(line.split("'")[1]) == tokens


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("257 open('made', 'w').name 4", "line 257: that is no entry"),
        ("257 'a' + 'b' 2", "line 257: that is no entry"),
        ("257 <|call|> 8", "in quotes"),
        ("257 '好吗' 2", "End the line with 6"),
        ("257 '\\x4' 1", "no valid Python string"),
        ("257 '' 0", "is empty"),
        ("256 'ab' 2", "an earlier line has the id 256"),
        ("257 'a' 1", "twice, as id 98 and as id 257"),
        ("99999999 'ab' 2", "ids must be below"),
    ],
)
def test_a_bad_line_is_named(tmp_path, monkeypatch, line, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        load_tokenizer(save_vocabulary("vocab.txt", {}, [line]))
    assert not Path("made").exists()


def test_the_remedies_for_a_missing_byte_and_for_a_directory_work(tmp_path):
    (file := tmp_path / "vocab.txt").write_text("\n".join(vocabulary_lines({})[1:]))
    with pytest.raises(UserError, match="lacks 1 of the single bytes") as missing:
        load_tokenizer(str(file))
    file.write_text(file.read_text() + "\n" + str(missing.value).rpartition("such as: ")[2])
    with pytest.raises(UserError, match="Name its vocabulary") as folder:
        load_tokenizer(str(tmp_path))
    assert load_tokenizer(str(folder.value).rpartition(": ")[2]).encode("\0") == [257]


def test_added_tokens_go_from_training_to_every_command_and_export(project, capsys):
    project.use_model("v7", n_embd=64, head_size=64, vocab_size=272)
    added = {token: piece for token, piece in ADDED.items() if token < 272}
    reference = rwkv_tokenizer.TRIE_TOKENIZER(save_vocabulary("vocab.txt", added))
    Path("rows.jsonl").write_text("".join(json.dumps({"text": f"{TEXT} {n}"}) + "\n" for n in range(5)))
    project.config["data"] = {"data_path": "built", "source": "json", "source_data_dir": "rows.jsonl"}
    checkpoint = str(project.fit("--data.tokenizer=vocab.txt").last_checkpoint)
    for arguments in (["out/a.pth"], ["a.gguf"], ["folder", "--format=fla"]):
        Path("out").mkdir(exist_ok=True)
        main(["export", checkpoint, *arguments])

    exported = tokenizers.Tokenizer.from_file("folder/tokenizer.json")
    assert exported.encode(TEXT).ids == reference.encode(TEXT)
    tokens = gguf.GGUFReader("a.gguf").fields["tokenizer.ggml.tokens"].contents()
    assert (len(set(tokens)), tokens[257], tokens[263]) == (272, "<|call|>", "<|c")

    # The file that training used has gone: one export has a copy beside it, and the other holds it.
    Path("vocab.txt").rename("out/vocab.txt")
    capsys.readouterr()
    for model in ("out/a.pth", "folder"):
        main(["evaluate", model, "rows.jsonl", "--json", "--rows=1"])
        result = json.loads(capsys.readouterr().out)
        assert result["tokens"] == len(reference.encode(f"{TEXT} 0"))
        assert result["bytes"] == len(f"{TEXT} 0".encode()) - len("<|call|>")
        main(["generate", model, "--prompt=<|call|>", "--max_tokens=2"])
        assert capsys.readouterr().out.startswith("<|call|>")
    main(["export", "folder", "b.gguf"])
    assert gguf.GGUFReader("b.gguf").fields["tokenizer.ggml.tokens"].contents() == tokens
    assert read_metadata("b.gguf").vocabulary == read_metadata(checkpoint).vocabulary


def test_the_quick_reading_of_the_stock_file_agrees_with_the_checked_one():
    assert world._stock_pieces() == world.read_world_file(world._stock_file())
