"""Whether exact gradients matter: a symbol shown in a sample's first segment must be named as its last token.

python benchmarks/recall.py [--segments 8 32] [--seeds 3] [--steps 300 120] [--out results]

Only that token is trained. Each run is a real `infctx fit`, with and without model.bptt_truncated_learning.
"""

import argparse
import contextlib
import io
import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset, DatasetDict, disable_progress_bars

import infctx
from infctx.cli import main as infctx_main

CTX_LEN, SYMBOLS, BATCH, HELD_OUT, MEASUREMENTS = 16, 32, 32, 256, 6
QUESTION = 2 * SYMBOLS + 1


def samples(rows: int, segments: int, generator: np.random.Generator) -> np.ndarray:
    """Symbols are 1 to 32, and the filler 33 to 64."""
    tokens = generator.integers(SYMBOLS + 1, QUESTION, size=(rows, segments * CTX_LEN + 1), dtype=np.int32)
    tokens[:, 2:6] = tokens[:, -1:] = generator.integers(1, SYMBOLS + 1, size=(rows, 1))
    tokens[:, -2] = QUESTION
    return tokens


def split(tokens: np.ndarray) -> Dataset:
    mask = np.zeros_like(tokens, np.int8)
    mask[:, -1] = 1
    return Dataset.from_dict({"input_ids": tokens, "attention_mask": mask})


@torch.no_grad()
def accuracy(checkpoint: Path, tokens: np.ndarray) -> float:
    model, batch = infctx.load_model(checkpoint), torch.from_numpy(tokens).long()
    guesses = [model(rows[:, :-1])[0][:, -1].argmax(dim=1) for rows in batch.split(BATCH)]
    return (torch.cat(guesses) == batch[:, -1]).float().mean().item()


def run(arch: str, segments: int, truncated: bool, seed: int, steps: int) -> dict[int, float]:
    """The accuracy on new samples, by step."""
    generator, interval = np.random.default_rng(seed), max(1, steps // MEASUREMENTS)
    train, test = (samples(rows, segments, generator) for rows in (steps * BATCH, HELD_OUT))
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        DatasetDict(train=split(train), test=split(test)).save_to_disk("data")
        sizes = ["--n_layer=2", "--n_embd=64", f"--vocab_size={QUESTION + 1}"]
        infctx_main(["init", f"--arch={arch}", *sizes, f"--seed={seed}", "model.pth"])
        config = {
            "seed_everything": seed,
            "run_dir": ".",
            "run_name": "run",
            "log_level": "error",
            "trainer": {"devices": 1, "precision": 32, "max_epochs": 1, "limit_val_batches": 0, "gradient_clip_val": 1},
            "model": {"load_model": "model.pth", "ctx_len": CTX_LEN, "lr_init": 2e-3, "grad_cp": False},
            "data": {"data_path": "data"},
        }
        config["trainer"] |= {
            "target_batch_size": BATCH,
            "microbatch_size": BATCH,
            "checkpoint_tiers": [[interval, steps]],
        }
        Path("config.yml").write_text(json.dumps(config))
        infctx_main(["fit", "-c", "config.yml", f"--model.bptt_truncated_learning={truncated}"])
        saved = {int(path.stem.rpartition("=")[2]): path for path in Path("run").rglob("*step=*.ckpt")}
        return {step: accuracy(path, test) for step, path in sorted(saved.items())}


def plot(runs: list[dict[str, Any]], path: Path) -> None:
    import matplotlib.pyplot as plt

    lengths = sorted({row["segments"] for row in runs})
    figure, axes = plt.subplots(1, len(lengths), figsize=(4.5 * len(lengths), 3.2), squeeze=False, layout="constrained")
    for segments, axis in zip(lengths, axes[0], strict=True):
        for row in (row for row in runs if row["segments"] == segments):
            label = None if row["seed"] else "truncated" if row["truncated"] else "exact"
            steps, values = list(map(int, row["accuracy"])), row["accuracy"].values()
            axis.plot(
                steps, [100 * value for value in values], "o-", ms=3, color=f"C{int(row['truncated'])}", label=label
            )
        axis.set(
            title=f"The answer is in the first of {segments} segments", xlabel="step", ylabel="% right", ylim=(0, 104)
        )
        axis.legend()
    figure.savefig(path, dpi=90)


def main(arguments: list[str] | None = None) -> list[dict[str, Any]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", default="v7")
    parser.add_argument("--segments", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, nargs="+", default=[300, 120], help="for each number of segments")
    parser.add_argument(
        "--out", type=Path, default=Path("results"), help="the directory for recall.json and recall.png"
    )
    args = parser.parse_args(arguments)
    disable_progress_bars()
    args.out.mkdir(parents=True, exist_ok=True)
    runs = []
    lengths = zip(args.segments, args.steps, strict=True)
    for (segments, steps), truncated, seed in itertools.product(lengths, (False, True), range(args.seeds)):
        curve = run(args.arch, segments, truncated, seed, steps)
        runs.append({"segments": segments, "truncated": truncated, "seed": seed, "accuracy": curve})
        print(f"{segments} segments, {'truncated' if truncated else 'exact'}, seed {seed}:", curve, flush=True)
        (args.out / "recall.json").write_text(json.dumps(runs, indent=1))
    plot(runs, args.out / "recall.png")
    return runs


if __name__ == "__main__":
    main()
