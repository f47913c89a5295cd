"""Print the table of what fits on one GPU, from `infctx check`. It needs no GPU, and its figures are computed.

python benchmarks/fits.py [--sizes 1.5B 2.9B] [--gpu-memory 24 80]
"""

import argparse
import contextlib
import io
import re
import tempfile
from pathlib import Path

from infctx.cli import main as infctx
from infctx.model.spec import PUBLISHED_SIZES

RECIPE = Path(__file__).resolve().parent.parent / "recipes/base.yaml"
# A stream needs no more than one row, and counts as full segments.
DATA = ["--data.streaming=true", "--data.text_rechunk_size=4096", "--trainer.max_steps=1000"]
NAMES = {"stage_2_offload": "Offload 2", "stage_3_offload": "Offload 3", "nf4": "LoRA in nf4", "lora_r": "LoRA"}


def cell(size: str, gpu_memory: float) -> str:
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output), contextlib.suppress(SystemExit):
        infctx(["check", "-c", str(RECIPE), *DATA, f"--size={size}", f"--gpu-memory={gpu_memory}"])
    report, _, problem = output.getvalue().partition("Error: ")
    if not problem:
        return f"**Full** {_sizes(report)}"
    if not problem.startswith("Each device needs"):
        raise RuntimeError(problem)
    changes = re.findall(r"(?m)^  (--.*)\n  gives (.*)", problem)
    names = (next(name for flag, name in NAMES.items() if flag in flags) for flags, _ in changes)
    return "<br>".join(f"{name} {_sizes(text)}" for name, (_, text) in zip(names, changes, strict=True)) or "Nothing"


def _sizes(text: str) -> str:
    shape, grad_cp = re.findall(r"(\d+ x [\d,]+) tokens with grad_cp (\w+)", text)[0]
    return f"({shape}{', cp' * (grad_cp == 'on')})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=list(PUBLISHED_SIZES))
    parser.add_argument("--gpu-memory", type=float, nargs="+", default=[16, 24, 48, 80])
    args = parser.parse_args()
    print("| RWKV-7 |", " | ".join(f"{memory:g} GB" for memory in args.gpu_memory), "|")
    print("|---" * (1 + len(args.gpu_memory)) + "|")
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        Path("my-texts").mkdir()
        Path("my-texts/text.txt").write_text("The quick brown fox.")
        for size in args.sizes:
            print(f"| {size} |", " | ".join(cell(size, memory) for memory in args.gpu_memory), "|", flush=True)


if __name__ == "__main__":
    main()
