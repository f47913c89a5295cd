"""How much sooner one long sample ends when it is split over several ranks.

    python benchmarks/sequence_parallel.py [--ranks 2] [--device cuda]    measures it, through the real `fit`
    python benchmarks/sequence_parallel.py --priced                       prices it for 8 H100s, without a GPU

On a CPU each rank has one thread. The runs alternate, and each one's fastest step counts. A third run gives each
rank a sample of its own, with as many tokens in all. It shows what the machine's cores or GPUs can do together.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from datasets import disable_progress_bars
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import cost_model
from benchmarks.cost_model import BANDWIDTH, Meter, Shape
from benchmarks.speed import Bench
from infctx.bptt.sweep import Sweep
from infctx.model.sequence_parallel import SequenceGroup

LINK_BANDWIDTH, LINK_SECONDS = 300e9, 20e-6
"""What NCCL is taken to sustain on NVLink, whose datasheet says 450 GB/s each way, and a collective's latency."""
OPTIMIZER_BYTES = 40
"""For each parameter: clipping, AdamW and the 16-bit copy. Every rank does all of this under ddp."""


@dataclass(frozen=True, eq=False)
class PricedGroup(SequenceGroup):
    """Charges each all-gather to the card, with no overlap."""

    meter: Meter | None = None

    def gather(self, tensor: Tensor) -> Tensor:
        assert self.meter is not None
        self.meter.seconds["exchange"] += LINK_SECONDS + (self.size - 1) * tensor.nbytes / LINK_BANDWIDTH
        self.meter.launches += 4  # A collective keeps the host busy for longer than a launch.
        return tensor.new_empty(self.size, *tensor.shape)


def priced_seconds(shape: Shape, tokens: int, ranks: int) -> float:
    """Price one step: each segment forward and backward, all but the last once more forward, and the update."""
    meter = Meter()
    with cost_model.tracing(shape, meter) as (model, segment):
        sweep = Sweep(model, group=PricedGroup(1, ranks, meter=meter) if ranks > 1 else None)
        sweep.train([segment], 1.0)  # Makes the 16-bit copy.
        meter.take_seconds()
        with meter:
            sweep.advance(segment, 0, None)
            first_pass = meter.take_seconds()
            sweep.train([segment], 1.0)
        parameters = sum(parameter.numel() for parameter in model.parameters())
    segments = -(-tokens // (ranks * shape.length))
    update = OPTIMIZER_BYTES * parameters / BANDWIDTH + 2 * (ranks - 1) / ranks * 4 * parameters / LINK_BANDWIDTH
    return segments * meter.take_seconds() + (segments - 1) * first_pass + update


def print_prices(tokens: int) -> None:
    print(f"1.5B on one sample of {tokens:,} tokens. Priced for the {cost_model.CARD.name}, not measured.\n")
    print("| ctx_len | grad_cp | Seconds on 1 | Seconds on 8 | Speedup |\n|---|---|---|---|---|")
    for length, grad_cp in ((4096, True), (4096, False), (8192, False), (16384, False)):
        one, eight = (priced_seconds(Shape("1.5B", 24, 2048, 1, length, grad_cp), tokens, ranks) for ranks in (1, 8))
        print(
            f"| {length:,} | {'on' if grad_cp else 'off'} | {one:.1f} | {eight:.2f} | {one / eight:.2f} |", flush=True
        )


def step_seconds(bench: Bench, args: argparse.Namespace, ranks: int, split: int) -> list[float]:
    data = bench.random_data(args.shape, args.tokens * split // ranks, rows=ranks // split)
    flags = bench.flags(args.arch, args.shape, data, steps=args.steps)
    with tempfile.TemporaryDirectory() as logs:
        flags += [f"--trainer.devices={ranks}", f"--trainer.sequence_parallel={split}"]
        command = [sys.executable, "-m", "infctx", "fit", *flags, f"--trainer.default_root_dir={logs}"]
        result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
        if result.returncode:
            raise RuntimeError(result.stdout + result.stderr)
        with next(Path(logs).rglob("metrics.csv")).open() as file:
            return [
                args.tokens / 1000 / float(row["perf/cluster/kTokens_per_sec_step"]) for row in csv.DictReader(file)
            ]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--priced", action="store_true")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, help="65,536, or 1,048,576 with --priced")
    parser.add_argument("--ctx_len", type=int, default=2048)
    parser.add_argument("--arch", default="v7")
    parser.add_argument("--shape", default="tiny", help="one of speed.py's")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="32")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args(arguments, argparse.Namespace(toy=False))
    if args.priced:
        return print_prices(args.tokens or 2**20)
    args.tokens = args.tokens or 2**16
    disable_progress_bars()
    runs = {"one rank": (1, 1), "split": (args.ranks, args.ranks), "a sample for each rank": (args.ranks, 1)}
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    with tempfile.TemporaryDirectory() as directory, torch.no_grad():
        bench = Bench(args, Path(directory))
        bench.ctx_len = args.ctx_len
        for name in [*runs] * args.repeats:
            seconds[name] += step_seconds(bench, args, *runs[name])
            speedup = min(seconds["one rank"]) / min(seconds[name])
            print(f"{name}: {min(seconds[name]):.1f} s a step, {speedup:.2f} times as fast as one rank", flush=True)


if __name__ == "__main__":
    main()
