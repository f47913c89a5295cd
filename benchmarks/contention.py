"""Training speed on a CPU beside other busy processes, with OpenMP's own wait policy and with infctx's.

    python benchmarks/contention.py [--busy 0 1 3] [--steps 5] [--toy]

Run it on a quiet machine. It prints a Markdown table.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

# The imports that start a measuring process. torch reads the policy as it loads, and infctx sets it.
POLICIES = {
    "OpenMP's default": "import torch, infctx",
    "Passive": "import infctx, torch",
    "torch imported first": "import torch, infctx.ops.threads as threads; threads.stop_spinning()",
}
_OPENMP_SETTINGS = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME")
# It ends by itself if this script is killed.
_BUSY = "import os, sys\nprint(flush=True)\nwhile os.getppid() == int(sys.argv[1]):\n    sum(range(100_000))"


def tokens_per_second(steps: int, is_toy: bool) -> float:
    """Time the forward and backward pass of a small RWKV-7 in this process, and return the median rate."""
    import torch

    from infctx.model.rwkv import new_model
    from infctx.model.spec import new_spec
    from infctx.ops.host_memory import reuse_memory

    layers, width, length = (1, 64, 32) if is_toy else (4, 256, 1024)
    reuse_memory()
    torch.manual_seed(0)
    model, tokens, seconds = new_model(new_spec("v7", layers, width, 256, 64)), torch.randint(256, (length + 1,)), []
    for _ in range(1 + steps):
        start = time.perf_counter()
        torch.nn.functional.cross_entropy(model(tokens[None, :-1])[0][0], tokens[1:]).backward()
        seconds.append(time.perf_counter() - start)
    return length / statistics.median(seconds[1:])  # The first pass builds the kernels.


def measure(imports: str, steps: int, is_toy: bool) -> float:
    """Return the rate in a fresh process that starts with `imports`."""
    code = (
        f"{imports}\nfrom benchmarks.contention import tokens_per_second\nprint(tokens_per_second({steps}, {is_toy}))"
    )
    environment = {name: value for name, value in os.environ.items() if name not in _OPENMP_SETTINGS}
    root = Path(__file__).resolve().parent.parent
    return float(subprocess.check_output([sys.executable, "-c", code], cwd=root, env=environment, text=True))


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            command = [sys.executable, "-c", _BUSY, str(os.getpid())]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            assert process.stdout is not None
            process.stdout.readline()
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--busy", type=int, nargs="+", default=[0, 1, 3], help="the numbers of other processes")
    parser.add_argument("--steps", type=int, default=5, help="timed steps for each figure")
    parser.add_argument("--toy", action="store_true", help="a tiny model, to see that the script works")
    args = parser.parse_args()

    print(f"Tokens/s on {os.cpu_count()} cores, and in brackets as a fraction of the first figure.\n")
    print(f"| Busy processes | {' | '.join(POLICIES)} |\n{'|---' * (1 + len(POLICIES))}|")
    first = 0.0
    for count in args.busy:
        with busy_processes(count):
            rates = [measure(imports, args.steps, args.toy) for imports in POLICIES.values()]
        first = first or rates[0]
        print(f"| {count} | {' | '.join(f'{rate:,.0f} ({rate / first:.2f})' for rate in rates)} |", flush=True)


if __name__ == "__main__":
    main()
