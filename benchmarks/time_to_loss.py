"""Measure the tokens and seconds that Muon needs to reach AdamW's final held-out loss, through `infctx.api.train`.

    python benchmarks/time_to_loss.py --text tinyshakespeare.txt [--device cuda]

For each size of a new RWKV-7, each optimizer gets its best learning rate, found in factors of 2 on the first seed.
For each seed, Muon then trains for longer or shorter, each time with a complete schedule, until two runs end on either
side of AdamW's loss. Its tokens and seconds are interpolated between those two. Seconds count the training steps only.
"""

import argparse
import contextlib
import io
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from lightning.pytorch import Callback, LightningModule, Trainer

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # It must run from a clone that is not installed.

from infctx import api
from infctx.training.module import RWKVModule

ROW_LENGTH, HELD_OUT_SHARE, FIRST_RATE = 256, 0.05, 4e-3
SHORTER, LONGER = (0.75, 0.55, 0.4, 0.3, 0.2), (1.35, 1.8, 2.5)
"""The lengths of Muon's runs, relative to AdamW's."""


class Result(NamedTuple):
    loss: float
    tokens: float
    cpu_seconds: float
    wall_seconds: float

    def __str__(self) -> str:
        seconds = f"{self.cpu_seconds:.1f} s of CPU, {self.wall_seconds:.1f} s of wall time"
        return f"loss {self.loss:.4f}, {self.tokens:,.0f} tokens, {seconds}"


class Stopwatch(Callback):
    """Adds up the time of the training steps."""

    tokens, cpu_seconds, wall_seconds = 0, 0.0, 0.0

    def on_train_batch_start(self, *_: object, **__: object) -> None:
        self._start = time.process_time(), time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object, **__: object) -> None:
        self.cpu_seconds += time.process_time() - self._start[0]
        self.wall_seconds += time.perf_counter() - self._start[1]
        self.tokens = RWKVModule.of(pl_module).record.tokens


def train(
    args: argparse.Namespace, directory: Path, size: str, optimizer: str, seed: int, rate: float, steps: int
) -> Result:
    layers, width = map(int, size.split("x"))
    api.init(model := directory / "model.pth", n_layer=layers, n_embd=width, vocab_size=256, seed=seed, force=True)
    text = args.text.read_text(encoding="utf-8")
    rows = [{"text": text[start : start + ROW_LENGTH]} for start in range(0, len(text) - ROW_LENGTH, ROW_LENGTH)]
    held_out = math.ceil(HELD_OUT_SHARE * len(rows))
    config = {
        "seed_everything": seed,
        "log_level": "error",
        "trainer": {
            "accelerator": args.device,
            "devices": 1,
            "precision": 32 if args.device == "cpu" else "bf16",
            "max_steps": steps,
            "target_batch_size": args.batch,
            "microbatch_size": args.batch,
            "check_val_every_n_epoch": None,
            "val_check_interval": steps,
            "default_root_dir": str(directory),
            "logger": False,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
        },
        "model": {
            "load_model": str(model),
            "ctx_len": ROW_LENGTH,
            "grad_cp": False,
            "optimizer": optimizer,
            "lr_init": rate,
            "lr_final": rate / 10,
            "warmup_steps": min(10, steps // 4),
            "weight_decay": 0.1,
        },
        "data": {"data_path": str(directory / "data"), "tokenizer": "bytes"},
    }
    watch = Stopwatch()
    with contextlib.redirect_stdout(io.StringIO()):
        run = api.train(config, rows=rows[:-held_out], validation_rows=rows[-held_out:], callbacks=[watch])
    assert run.validation_loss is not None
    result = Result(run.validation_loss, watch.tokens, watch.cpu_seconds, watch.wall_seconds)
    print(f"{size} {optimizer}, seed {seed}, learning rate {rate:g}, {steps} steps: {result}", flush=True)
    return result


def best_rate(loss_at: Callable[[float], float], rate: float) -> float:
    """Return a learning rate whose loss is lower than that of its half and of its double."""
    for factor in (2, 0.5):
        while loss_at(rate * factor) < loss_at(rate):
            rate *= factor
    return rate


def reach(target: float, run: Callable[[int], Result], steps: int) -> Result:
    """Return the cost of a run that ends at the `target` loss. Between two runs, the loss is linear in log(cost)."""
    lengths = [round(share * steps) for share in (*LONGER[::-1], 1, *SHORTER)]
    middle = len(LONGER) + 1
    reaches = run(lengths[middle]).loss <= target
    for first, second in pairwise(lengths[middle:] if reaches else lengths[middle::-1]):
        near, far = run(first), run(second)
        if (far.loss <= target) != reaches:
            share = (target - near.loss) / (far.loss - near.loss)
            return Result(target, *(a * (b / a) ** share for a, b in zip(near[1:], far[1:], strict=True)))
    print(f"No two runs ended on either side of {target:.4f}, so the last run stands in as a bound.", flush=True)
    return far


def compare(run: Callable[[str, int, float, int], Result], seeds: int, steps: int) -> list[str]:
    """Return the cells of one size's row in the table."""
    adamw_rate = best_rate(lambda rate: run("adamw", 1, rate, steps).loss, FIRST_RATE)
    muon_rate = best_rate(lambda rate: run("muon", 1, rate, round(SHORTER[0] * steps)).loss, adamw_rate)
    losses, ratios = [], []
    for seed in range(1, seeds + 1):
        adamw = run("adamw", seed, adamw_rate, steps)
        muon = reach(adamw.loss, partial(run, "muon", seed, muon_rate), steps)
        print(f"Seed {seed}: AdamW has {adamw}; Muon needs {muon}", flush=True)
        losses.append(adamw.loss)
        ratios.append([a / b for a, b in zip(adamw[1:], muon[1:], strict=True)])
    spreads = [f"{statistics.mean(x):.2f}x ({min(x):.2f} to {max(x):.2f})" for x in zip(*ratios, strict=True)]
    return [f"{adamw_rate:g}, {muon_rate:g}", f"{statistics.mean(losses):.3f}", *spreads]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, required=True, help="any plain text, read as bytes")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--sizes", nargs="+", default=["2x64", "3x128"], help="layers x width")
    parser.add_argument("--steps", type=int, default=200, help="the length of AdamW's runs")
    parser.add_argument("--batch", type=int, default=8, help=f"rows of {ROW_LENGTH} characters in a step")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as directory:
        rows = [
            [size, *compare(cache(partial(train, args, Path(directory), size)), args.seeds, args.steps)]
            for size in args.sizes
        ]
    print("\n| Size | Learning rate: AdamW, Muon | AdamW's loss | Muon's gain: tokens | CPU time | Wall time |")
    print("|---|---|---|---|---|---|")
    for row in rows:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
