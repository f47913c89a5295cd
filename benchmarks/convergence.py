"""Train one small model in fp32, in fused bf16 and in unfused bf16, and compare the loss curves.

    python benchmarks/convergence.py TEXT_FILE [--device cuda]

The three runs of a seed share their initial weights and their batches, so they differ only by rounding.
"""

import argparse
import statistics
import sys
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # It must run from a clone that is not installed.

from infctx.bptt.segment import Segment
from infctx.bptt.sweep import Sweep
from infctx.model.rwkv import new_model
from infctx.model.spec import new_spec
from infctx.ops.step_weights import one_step

ROWS, LENGTH, SEGMENTS, LEARNING_RATE = 2, 32, 2, 1e-3


def loss_curve(text: Tensor, arch: str, seed: int, steps: int, device: torch.device, bf16: bool, fused: bool) -> Tensor:
    torch.manual_seed(seed)
    model = new_model(new_spec(arch, 2, 64, 256)).to(device)
    model.fused_kernels = fused
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.99), weight_decay=0, fused=True)
    length, losses = SEGMENTS * LENGTH, []
    for starts in torch.randint(len(text) - length, (steps, ROWS, 1)):
        autocast = torch.autocast(device.type, torch.bfloat16, enabled=bf16, cache_enabled=False)
        with autocast, one_step(model.parameters(), keeps_copies=True):
            sums = Sweep(model).train(_segments(text[starts + torch.arange(length + 1)]), 1 / (ROWS * length))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(sums.data / (ROWS * length))
    return torch.stack(losses).cpu()


def _segments(rows: Tensor) -> list[Segment]:
    return [
        Segment(
            tokens=rows[:, start : start + LENGTH],
            resets=torch.zeros(ROWS, LENGTH, dtype=torch.bool),
            positions=torch.arange(ROWS * LENGTH),
            targets=rows[:, start + 1 : start + LENGTH + 1].flatten(),
            weights=torch.ones(ROWS * LENGTH),
            needs_state=start > 0,
            gradient_rows=torch.full((ROWS,), start > 0),
        )
        for start in range(0, rows.shape[1] - 1, LENGTH)
    ]


def compare(text: Tensor, arch: str, seed: int, steps: int, device: torch.device) -> tuple[Tensor, float, float]:
    """The fp32 curve, and the mean distance from it of the fused and of the unfused bf16 curve."""
    exact = loss_curve(text, arch, seed, steps, device, bf16=False, fused=True)
    fused, unfused = (loss_curve(text, arch, seed, steps, device, bf16=True, fused=choice) for choice in (True, False))
    return exact, (fused - exact).abs().mean().item(), (unfused - exact).abs().mean().item()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="any plain text, read as bytes")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--archs", nargs="+", default=["v4", "v5.2", "v6", "v7"])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args(arguments)
    text = torch.tensor(list(args.text.read_bytes()))
    print("| RWKV | fp32 loss, first and last 10 steps | Mean distance from it: fused bf16 | Unfused bf16 |")
    print("|---|---|---|---|")
    for arch in args.archs:
        runs = [compare(text, arch, seed, args.steps, args.device) for seed in range(args.seeds)]
        curves, fused, unfused = zip(*runs, strict=True)
        curve = torch.stack(curves).mean(dim=0)
        distances = (f"{statistics.mean(part):.1e} ({min(part):.1e} to {max(part):.1e})" for part in (fused, unfused))
        print(
            f"| {arch[1:]} | {curve[:10].mean():.2f}, {curve[-10:].mean():.2f} | {' | '.join(distances)} |", flush=True
        )


if __name__ == "__main__":
    main()
