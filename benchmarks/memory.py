"""Peak memory of `infctx fit` on one sample, by the sample's length.

python benchmarks/memory.py [--arch v7] [--lengths 8192 131072] [--model.grad_cp=false ...]
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

CONFIG = """
trainer: {accelerator: cpu, precision: 32, max_steps: 1, limit_val_batches: 0}
model: {load_model: model.pth, ctx_len: 2048, lr_init: 1e-4}
data: {data_path: data, source: text, source_data_dir: text.txt, tokenizer: bytes, test_split: 1}
"""


# On Linux, ru_maxrss starts at the peak of the process that started this one, which hides a smaller peak of its own.
_MEASURED = """
import re, resource, sys
from infctx.cli import main
main(sys.argv[1:])
if sys.platform == "linux":
    host = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
else:
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
torch = sys.modules.get("torch")
print("\\nPeaks:", host, torch.cuda.max_memory_allocated() if torch and torch.cuda.is_initialized() else 0)
"""


class Run(NamedTuple):
    host: float
    """The process's peak resident memory in MB."""
    gpu: float
    """The peak of the tensors on its GPU in MB, or 0."""
    output: str


def infctx(directory: str, *arguments: str) -> Run:
    """Run a command in a process of its own."""
    command = [sys.executable, "-c", _MEASURED, *arguments]
    result = subprocess.run(command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise RuntimeError(result.stdout)
    host, gpu = re.findall(r"Peaks: (\d+) (\d+)", result.stdout)[-1]
    return Run(int(host) / 1e6, int(gpu) / 1e6, result.stdout)


def prepare(directory: str, length: int, samples: int, *model: str) -> list[str]:
    """Write a new model and `samples` samples of `length` tokens, and return the arguments for `fit`."""
    Path(directory, "config.yml").write_text(CONFIG)
    # A short chunk more, which becomes the test row.
    size = samples * length + min(100, length // 2)
    Path(directory, "text.txt").write_text(("The quick brown fox. " * size)[:size])
    settings = ["-c", "config.yml", f"--data.text_rechunk_size={length}"]
    infctx(directory, "init", *model, "model.pth")
    infctx(directory, "prepare", *settings)
    return settings


def measure(arch: str, length: int, overrides: list[str]) -> tuple[float, float]:
    """The peak memory in MB and the seconds of a one-step run of a 4 x 256 model."""
    with tempfile.TemporaryDirectory() as directory:
        settings = prepare(directory, length, 1, f"--arch={arch}", "--n_layer=4", "--n_embd=256", "--vocab_size=bytes")
        start = time.perf_counter()
        return infctx(directory, "fit", *settings, *overrides).host, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--arch", default="v7")
    parser.add_argument("--lengths", type=int, nargs="+", default=[8192, 131072])
    args, overrides = parser.parse_known_args()
    first = None
    for length in args.lengths:
        peak, seconds = measure(args.arch, length, overrides)
        first = first or peak
        print(f"{length:>9,} tokens: {peak:7.0f} MB, {peak / first:.3f} x the first; {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
