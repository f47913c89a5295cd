"""Peak memory of `infctx fit` on one sample, by the sample's length.

python benchmarks/memory.py [--arch v7] [--lengths 8192 131072] [--model.grad_cp=false ...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIG = """
trainer: {accelerator: cpu, precision: 32, max_steps: 1, limit_val_batches: 0}
model: {load_model: model.pth, ctx_len: 2048, lr_init: 1e-4}
data: {data_path: data, source: text, source_data_dir: text.txt, tokenizer: bytes, test_split: 1}
"""


def infctx(folder: str, *arguments: str) -> float:
    """Run a command and return its peak resident memory in MB."""
    command = [sys.executable, "-m", "infctx", *arguments]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise RuntimeError(log.read())
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure(arch: str, length: int, overrides: list[str]) -> tuple[float, float]:
    """The peak memory in MB and the seconds of a one-step run of a 4 x 256 model."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.yml").write_text(CONFIG)
        # One chunk to train on, and a short one that becomes the test row.
        Path(folder, "text.txt").write_text(("The quick brown fox. " * length)[: length + 100])
        settings = ["-c", "config.yml", f"--data.text_rechunk_size={length}"]
        infctx(folder, "init", "--arch", arch, "--n_layer=4", "--n_embd=256", "--vocab_size=bytes", "model.pth")
        infctx(folder, "prepare", *settings)
        start = time.perf_counter()
        return infctx(folder, "fit", *settings, *overrides), time.perf_counter() - start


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
