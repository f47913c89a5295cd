"""Benchmark figures as the `rwkv` package gives them."""

import json
from pathlib import Path

import torch

from tests.models import rwkv_package_logits


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def package_scores(model, pairs, state_file=None, encode=str.encode):
    """The log-probability of each continuation after token 0 and its context, and whether it is the greedy one."""
    pairs = [([0, *encode(context)], [*encode(continuation)]) for context, continuation in pairs]
    # The package normalizes the embedding in the file's dtype, which for bf16 moves a logit by 0.01.
    torch.save({name: tensor.float() for name, tensor in torch.load(model).items()}, "in-fp32.pth")
    every_logits = rwkv_package_logits("in-fp32.pth", [context + target for context, target in pairs], state_file)
    scores = []
    for (context, target), logits in zip(pairs, every_logits, strict=True):
        rows = logits[len(context) - 1 : -1].double().log_softmax(1)
        scores.append((float(rows[torch.arange(len(target)), target].sum()), rows.argmax(1).tolist() == target))
    return scores


def package_continuation(model, context, count):
    """The bytes that greedy decoding writes after token 0 and the context."""
    tokens = [0, *context.encode()]
    for _ in range(count):
        tokens.append(int(rwkv_package_logits(model, [tokens])[0][-1].argmax()))
    return bytes(tokens[-count:])
