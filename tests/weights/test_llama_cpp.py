"""GGUF files in llama.cpp's own server. INFCTX_TEST_LLAMA_CPP names the folder of its programs."""

import contextlib
import http.client
import json
import os
import random
import socket
import subprocess
import time
from pathlib import Path

import pytest
import torch

import infctx
from infctx import UserError
from infctx.data.formats.template import Template
from infctx.data.formats.types import Turn
from infctx.data.metadata import TokenizerMetadata
from infctx.tokenizer import load_tokenizer
from infctx.weights.metadata import write_metadata
from tests.chats import OTHER_TOOLS, prompts, random_chat
from tests.data.rows import encoded, options
from tests.weights.exports import CHAT, TEXTS, assert_same_logits, export, logits_of, make, make_answering

PROGRAMS = os.environ.get("INFCTX_TEST_LLAMA_CPP") and Path(os.environ["INFCTX_TEST_LLAMA_CPP"]).resolve()
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PROGRAMS, reason="INFCTX_TEST_LLAMA_CPP is not set")]


@contextlib.contextmanager
def served(file, more_flags=""):
    """A function that posts to a server of this model, on this machine."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ask(path, **body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
            return json.loads(connection.getresponse().read())

    flags = f"-m {file} --host 127.0.0.1 --port {port} -t 1 -c 1024 -np 1 --no-warmup --jinja --offline {more_flags}"
    with open("server.log", "wb") as log:
        server = subprocess.Popen([PROGRAMS / "llama-server", *flags.split()], stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while True:
            with contextlib.suppress(ConnectionError):
                if ask("/health").get("status") == "ok":
                    break
            assert server.poll() is None, Path("server.log").read_text(errors="replace")[-3000:]
            assert time.monotonic() < deadline
            time.sleep(0.05)
        yield ask
    finally:
        server.kill()
        server.wait()


def continuation(ask, prompt, count):
    """The greedy tokens, and for each the five likeliest ones and their log-probabilities."""
    settings = {"temperature": 0, "return_tokens": True, "n_probs": 5, "cache_prompt": False}
    reply = ask("/completion", prompt=prompt, n_predict=count, **settings)
    assert "tokens" in reply, reply
    steps = [step["top_logprobs"] for step in reply["completion_probabilities"]]
    ids, scores = (torch.tensor([[each[key] for each in step] for step in steps]) for key in ("id", "logprob"))
    return reply["tokens"], ids, scores


def assert_same_continuation(ask, model, tokenizer, text, count=32):
    prompt = tokenizer.encode(text)
    tokens, ids, scores = continuation(ask, text, count)
    assert len(tokens) == count
    expected = logits_of(model, torch.tensor([prompt + tokens]))[0, len(prompt) - 1 : -1]
    assert tokens == expected.argmax(-1).tolist()
    # Differences, because the server's fp32 sum over a large vocabulary shifts a step's scores by up to 1e-3.
    assert_same_logits(scores.diff(), expected.gather(1, ids).diff())
    return tokens


def speaking_ascii(model, tokenizer):
    """The server holds back the parts of a character, and random weights write little else."""
    with torch.no_grad():
        ascii_tokens = tokenizer.encode_batch([chr(code) for code in range(33, 127)])
        kept = [tokens[0] for tokens in ascii_tokens]
        rows = model.head.weight[kept] * 3
        model.head.weight.zero_()[kept] = rows
    torch.save(model.state_dict(), "model.pth")
    return model


@pytest.mark.parametrize(
    ("arch", "name", "sizes"),
    [
        ("v6", "bytes", {"vocab_size": 256, "n_layer": 7, "head_size": 64}),
        ("v7", "bytes", {"vocab_size": 256, "n_layer": 1, "head_size": 128}),
        ("v6", "world", {"vocab_size": 65536, "head_size": 16}),
        ("v7", "world", {"vocab_size": 65536, "n_layer": 3, "head_size": 64}),
        ("v7", "openai-community/gpt2", {"vocab_size": 50304, "head_size": 64}),
    ],
)
def test_the_same_tokens_in_and_out(arch, name, sizes):
    try:
        tokenizer = load_tokenizer(name)
    except UserError as error:
        pytest.skip(str(error))
    model = speaking_ascii(make(arch, n_embd=128, dim_ffn=96, **sizes), tokenizer)
    export("model.pth out.gguf fp32" + f" --tokenizer {name}" * ("/" in name))
    with served("out.gguf") as ask:
        for text in [*TEXTS, "".join(tokenizer.stream(range(1, tokenizer.vocab_size, 7)))]:
            assert ask("/tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(text)
            assert ask("/detokenize", tokens=tokenizer.encode(text))["content"] == text
        assert len(set(assert_same_continuation(ask, model, tokenizer, TEXTS[0]))) > 8
        if name == "world":
            turns = [Turn.of(turn["role"], turn["content"]) for turn in CHAT]
            prompt = ask("/apply-template", messages=CHAT)["prompt"]
            assert tokenizer.encode(prompt) == Template().prompt_tokens(turns, tokenizer)


@pytest.mark.parametrize("keys", [{}, OTHER_TOOLS], ids=["default", "other"])
def test_random_chats_get_the_tokens_of_training(keys):
    make("v7", n_layer=1, n_embd=64, head_size=64, vocab_size=65536)
    write_metadata(TokenizerMetadata("world", template=Template.of("chat", options(**keys)).to_json()), "model.pth")
    export("model.pth out.gguf")
    chats = [random_chat(random.Random(seed)) for seed in range(25)]
    with served("out.gguf") as ask:
        for chat, row in zip(chats, encoded(chats, load_tokenizer("world"), **keys), strict=True):
            for messages, tokens in prompts(chat, row):
                prompt = ask("/apply-template", messages=messages, tools=chat["tools"])["prompt"]
                assert ask("/tokenize", content=prompt)["tokens"] == tokens


def test_a_reply_ends_as_it_did_in_training():
    make_answering("v7")
    write_metadata(TokenizerMetadata("world", template={"separator_ends_reply": True, "format": "chat"}), "model.pth")
    export("model.pth out.gguf fp32")
    with served("out.gguf") as ask:
        (choice,) = ask("/v1/chat/completions", messages=CHAT, temperature=0, max_tokens=9)["choices"]
        assert (choice["message"]["content"].strip(), choice["finish_reason"]) == ("Yes", "stop")
        prompt = ask("/apply-template", messages=[CHAT[-1], choice["message"], CHAT[-1]])["prompt"]
        assert prompt == "User: More\n\nAssistant: Yes\n\nUser: More\n\nAssistant:"
        assert ask("/tokenize", content=TEXTS[0])["tokens"] == load_tokenizer("world").encode(TEXTS[0])


@pytest.mark.parametrize("arch", ["v6", "v7"])
def test_the_trained_models(assets, arch):
    export(f"{assets}/models/{arch}.pth out.gguf fp32")
    model = infctx.load_model(assets / f"models/{arch}.pth", wkv_backend="reference")
    # The RWKV-6 writes a zero byte, which is the end token, between any two others.
    with served("out.gguf", "--override-kv tokenizer.ggml.eos_token_id=int:255") as ask:
        assert_same_continuation(ask, model, load_tokenizer("bytes"), "This is a test of the")


@pytest.mark.parametrize("arch", ["v6", "v7"])
def test_bf16_and_its_quantization_stay_near(arch):
    from gguf import GGUFReader

    tokenizer = load_tokenizer("bytes")
    model = speaking_ascii(make(arch, dtype=torch.bfloat16, n_embd=64, head_size=64, vocab_size=256), tokenizer)
    export("model.pth out.gguf")
    export("model.pth q8.gguf q8_0")
    export("model.pth all.gguf fp32")
    subprocess.run([PROGRAMS / "llama-quantize", "all.gguf", "own.gguf", "Q8_0", "1"], check=True, capture_output=True)
    ours, theirs = ({one.name: one.data.tobytes() for one in GGUFReader(f).tensors} for f in ("q8.gguf", "own.gguf"))
    assert ours == theirs
    for file, tolerance in (("out.gguf", 0.1), ("q8.gguf", 0.5)):
        with served(file) as ask:
            tokens, _, scores = continuation(ask, "Hello", 16)
        expected = logits_of(model, torch.tensor([[*b"Hello", *tokens]]))[0, 4:-1].log_softmax(-1)
        torch.testing.assert_close(scores[:, 0], expected[range(16), tokens], atol=tolerance, rtol=0)
