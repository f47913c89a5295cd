"""Small models in files, and their exports."""

from itertools import pairwise
from pathlib import Path

import torch

import infctx
from infctx.cli import main
from infctx.tokenizer import load_tokenizer
from infctx.weights.write import save_model
from tests.models import random_model

TOKENS = torch.randint(50, (2, 11), generator=torch.Generator().manual_seed(0))
TEXTS = [
    "Hello, world!\n\nUser: it's 12345 \\x41 \\n [PAD65530] [unused 65530] <s>",
    "好。\n\n  \t𓀀 é Āā ÿ\x01\x7f\r\n" + " " * 150 + "=" * 99,
    "a<|endoftext|> b (?:c|d)* [^e] ${f}.",
]
CHAT = [
    {"role": "system", "content": " Be\r\n\r\nbrief. "},
    {"role": "user", "content": "Hi {{ you }}\n\n\nthere"},
    {"role": "assistant", "content": "One.\n\nTwo."},
    {"role": "user", "content": "More"},
]


def make(arch, name="model.pth", dtype=torch.float32, quiet_heads=False, **sizes):
    """With `quiet_heads`, the heads' outputs are so small that their norm's epsilon decides the logits."""
    model = random_model(arch, **sizes)
    for block in model.blocks if quiet_heads else ():
        block.att.receptance.weight.data *= 0.003
    save_model(model, Path(name), dtype)
    return infctx.load_model(name, wkv_backend="reference")


@torch.no_grad()
def make_answering(arch, reply=" Yes"):
    """A World model that only looks at the last token, and goes from a colon to `reply`, a blank line and "User:"."""
    model = random_model(arch, n_embd=64, head_size=64, vocab_size=65536)
    for name, tensor in model.state_dict().items():
        if name.endswith(("att.output.weight", "ffn.value.weight", "head.weight")):
            tensor.zero_()
    for token, following in pairwise(load_tokenizer("world").encode(f":{reply}\n\nUser:")):
        model.head.weight[following] = model.ln_out(model.blocks[0].ln0(model.emb.weight[token]))
    save_model(model, Path("model.pth"), torch.float32)


def export(arguments):
    main(["export", *arguments.split()])


@torch.no_grad()
def logits_of(model, tokens=TOKENS):
    return (infctx.load_model(model, wkv_backend="reference") if isinstance(model, str) else model)(tokens)[0]


def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
