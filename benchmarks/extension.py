"""Whether training on long samples extends a model's recall, with exact and with truncated gradients.

python benchmarks/extension.py [--seeds 3] [--out results]

A new model learns the passkey task on samples of one segment. It is then trained further on long samples, once with
each kind of gradient. All three models take `infctx evaluate --passkey`, whose keys none of them has seen.
"""

import argparse
import contextlib
import io
import json
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from infctx.cli import main as infctx_main
from infctx.evaluate.passkey import _FILLER, _NEEDLE, _OPENING, _QUESTION, PasskeyTest
from infctx.tokenizer import load_tokenizer

CTX_LEN, VOCAB_SIZE, VOCABULARY = 64, 320, "vocabulary.txt"
KEY_DIGITS = 5
MODELS = {"short": "Before", "exact": "Extended, exact gradients", "truncated": "Extended, truncated gradients"}

Recall = dict[str, dict[int, float]]
"""The share of keys found, by model and length."""


class Phase(NamedTuple):
    shortest: int
    longest: int
    batch: int
    steps: int
    learning_rate: float


class Test(NamedTuple):
    lengths: Sequence[int]
    trials: int
    seed: int


SHORT = Phase(shortest=16, longest=CTX_LEN - KEY_DIGITS, batch=32, steps=500, learning_rate=4e-3)
LONG = Phase(shortest=512, longest=1024, batch=8, steps=100, learning_rate=1e-3)
TEST = Test(lengths=[2**power for power in range(5, 14)], trials=40, seed=0)


def infctx(*arguments: object) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        infctx_main(list(map(str, arguments)))
    return output.getvalue()


def write_vocabulary() -> None:
    """Each digit is a token, and so is each of the test's phrases, which keeps the shortest samples short."""
    phrases = [_OPENING, *_NEEDLE.split("{key}"), _QUESTION, *re.findall(r" [^.]+\.", f" {_FILLER}")]
    pieces = [bytes([byte]) for byte in range(256)] + [phrase.encode() for phrase in phrases]
    Path(VOCABULARY).write_text("".join(f"{token} {piece!r} {len(piece)}\n" for token, piece in enumerate(pieces, 1)))


def answered_prompts(lengths: Sequence[int], depths: Sequence[int], trials: int, seed: int) -> Iterator[str]:
    tokenizer = load_tokenizer(VOCABULARY)
    for example in PasskeyTest(tokenizer, VOCAB_SIZE, lengths, depths, trials, seed).examples():
        yield "".join(tokenizer.stream([*example.inputs, example.targets[-1]]))


def write_samples(path: str, phase: Phase, test: Test, generator: np.random.Generator) -> None:
    """The key is at any depth, and is never one of the test's."""
    test_keys = {text[-KEY_DIGITS:] for text in answered_prompts(test.lengths, [0], test.trials, test.seed)}
    keys = [key for key in map(str, range(10 ** (KEY_DIGITS - 1), 10**KEY_DIGITS)) if key not in test_keys]
    lengths = range(phase.shortest, phase.longest + 1, max(1, phase.longest // 80))
    texts = list(answered_prompts(lengths, range(0, 101, 2), trials=1, seed=0))
    with open(path, "w") as file:
        for text, key in generator.integers([len(texts), len(keys)], size=(phase.steps * phase.batch + 1, 2)):
            print(json.dumps({"text": re.sub(r"\d+", keys[key], texts[text])}), file=file)


def train(name: str, start: str, data: str, phase: Phase, seed: int) -> None:
    config = {
        "run_name": name,
        "seed_everything": seed,
        "log_level": "error",
        "trainer": {
            "devices": 1,
            "precision": 32,
            "max_epochs": 1,
            "limit_val_batches": 0,
            "target_batch_size": phase.batch,
            "microbatch_size": phase.batch,
        },
        "model": {
            "load_model": start,
            "ctx_len": CTX_LEN,
            "bptt_truncated_learning": name == "truncated",
            "grad_cp": False,
            "optimizer": "muon",
            "lr_init": phase.learning_rate,
            "lr_final": phase.learning_rate / 10,
            "warmup_ratio": 0.03,
        },
        "data": {
            "data_path": f"datapath/{data}",
            "source": "json",
            "source_data_dir": data,
            "tokenizer": VOCABULARY,
            "test_split": 1,
        },
    }
    Path("config.yml").write_text(json.dumps(config))
    infctx("fit", "-c", "config.yml")
    infctx("export", f"runs/{name}/checkpoints", f"{name}.pth", "fp32")


def recall(name: str, test: Test) -> dict[int, float]:
    """The key is at the start, so that the length is the distance over which it must be remembered."""
    grid = ["--lengths", *test.lengths, "--depths=0", f"--trials={test.trials}", f"--seed={test.seed}"]
    result = json.loads(infctx("evaluate", f"{name}.pth", "--passkey", *grid, "--json", "--log_level=error"))
    return {cell["length"]: cell["found"] / cell["trials"] for cell in result["cells"]}


def run(seed: int, short: Phase, long: Phase, test: Test) -> Recall:
    generator, results = np.random.default_rng(seed), {}
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_vocabulary()
        write_samples("short.jsonl", short, test, generator)
        write_samples("long.jsonl", long, test, generator)
        infctx(
            "init", "--arch=v7", "--n_layer=2", "--n_embd=64", f"--vocab_size={VOCAB_SIZE}", f"--seed={seed}", "new.pth"
        )
        for name in MODELS:
            start = ("new.pth", "short.jsonl", short) if name == "short" else ("short.pth", "long.jsonl", long)
            train(name, *start, seed)
            results[name] = recall(name, test)
            print(f"Seed {seed}, {name}, after {time.process_time():.0f} s of CPU time: {results[name]}", flush=True)
    return results


def plot(runs: list[Recall], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axis, lengths = figure.subplots(), list(runs[0]["short"])
    for (name, label), color, style in zip(MODELS.items(), ("gray", "C0", "C1"), ("s:", "o-", "^--"), strict=True):
        found = 100 * np.array([list(run[name].values()) for run in runs])
        axis.plot(lengths, found.mean(axis=0), style, color=color, label=label)
        axis.fill_between(lengths, found.min(axis=0), found.max(axis=0), color=color, alpha=0.15, linewidth=0)
    for length, text in ((CTX_LEN, "longest sample before"), (LONG.longest, "longest sample in the extension")):
        axis.axvline(length, color="black", linewidth=0.5)
        axis.text(length, 1.02, text, transform=axis.get_xaxis_transform(), ha="center", fontsize="small")
    axis.set_xscale("log", base=2)
    axis.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axis.set(xlabel="Tokens in the prompt, with the key at its start", ylabel="Keys found (%)", ylim=(-4, 104))
    figure.legend(loc="outside lower center", ncols=len(MODELS), frameon=False)
    figure.savefig(path, dpi=90)


def main(arguments: list[str] | None = None) -> list[Recall]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--toy", action="store_true", help="a few steps, to test the script")
    parser.add_argument("--out", type=Path, default=Path("results"), help="for extension.json and extension.png")
    args = parser.parse_args(arguments)
    sizes = (SHORT, LONG, TEST)
    if args.toy:
        sizes = (SHORT._replace(steps=2), Phase(128, 130, 2, 2, 1e-3), Test([32, 128], trials=2, seed=0))
    args.out.mkdir(parents=True, exist_ok=True)
    runs = []
    for seed in range(args.seeds):
        runs.append(run(seed, *sizes))
        (args.out / "extension.json").write_text(json.dumps(runs, indent=1))
    plot(runs, args.out / "extension.png")
    return runs


if __name__ == "__main__":
    main()
