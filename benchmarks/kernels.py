"""Check every kernel against float64, then time the kernels, their alternatives and whole training steps.

    python benchmarks/kernels.py                 on the first GPU; needs only torch
    python benchmarks/kernels.py --device cpu    the C++ kernels; add --toy for a run of seconds

It prints Markdown, and ends with status 1 if a check fails. --only picks parts, such as: --only steps
"""

import argparse
import platform
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # It must run from a clone that is not installed.

from benchmarks.kernel_checks import Checks
from benchmarks.kernel_setup import CPU, GPU, TOY
from benchmarks.kernel_times import Timings
from infctx.ops.threads import stop_spinning

PARTS = ("checks", "wkv", "fused", "steps")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to see that everything runs")
    args = parser.parse_args(arguments)
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. For the C++ kernels, add --device cpu.")
    if args.device.type == "cuda":
        hardware, sizes = torch.cuda.get_device_name(args.device), GPU
    else:
        stop_spinning()
        capability = torch.backends.cpu.get_cpu_capability()
        hardware, sizes = f"{platform.machine()} CPU with {capability}, {torch.get_num_threads()} threads", CPU
    print(f"## {hardware}; torch {torch.__version__}")
    torch.manual_seed(0)
    checks, timings = (kind(args.device, TOY if args.toy else sizes) for kind in (Checks, Timings))
    if "checks" in args.only:
        checks.run()
    timings.run(args.only)
    failures = checks.failures + timings.failures
    verdict = f"{failures} checks FAILED." if failures else "All checks passed."
    print("", *sorted(checks.notes | timings.notes), verdict, sep="\n")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
