"""Tokens per second of `infctx generate --prompts`, in a batch and one prompt at a time.

python benchmarks/generation.py [--device cuda] [--prompts 64] [--tokens 64] [--toy]

The model is RWKV-7 in the small shape of speed.py, with random weights. Their flat distribution is the slowest case
for top-p sampling. The time covers reading the prompts, of about 20 tokens each, and sampling, but not loading.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.speed import SHAPES, TOY_SHAPES
from infctx.cli import main as infctx
from infctx.generate.api import TextModel
from infctx.generate.batch import Answer, Request
from infctx.model.rwkv import RWKV
from infctx.model.spec import new_spec
from infctx.weights.write import save_model


def timed(directory: Path, batch_size: int, args: argparse.Namespace) -> tuple[list[str], float, float]:
    """Return the answers, and the tokens per second of wall time and of CPU time."""
    seconds, answers = [], TextModel.answers

    def measured(model: TextModel, requests: Sequence[Request], size: int) -> Iterator[Answer]:
        list(answers(model, [request._replace(max_tokens=2) for request in requests[:size]], size))  # Loads and warms.
        wall, cpu = time.perf_counter(), time.process_time()
        results = list(answers(model, requests, size))
        seconds.extend([time.perf_counter() - wall, time.process_time() - cpu])
        return iter(results)

    output = directory / f"{batch_size}.jsonl"
    flags = {
        "prompts": directory / "prompts.txt",
        "output": output,
        "batch_size": batch_size,
        "max_tokens": args.tokens,
    }
    flags |= {"device": args.device, "seed": 0}
    with mock.patch.object(TextModel, "answers", measured):
        infctx(["generate", str(directory / "model.pth"), "--ignore_end", *(f"--{k}={v}" for k, v in flags.items())])
    rows = [json.loads(line) for line in output.read_bytes().splitlines()]
    tokens = sum(row["generated_tokens"] for row in rows)
    return [row["generated"] for row in rows], tokens / seconds[0], tokens / seconds[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=64, help="for each prompt")
    parser.add_argument("--toy", action="store_true", help="a tiny model, to try the script")
    args = parser.parse_args()
    torch.manual_seed(0)
    model = RWKV(new_spec("v7", *(TOY_SHAPES if args.toy else SHAPES)["small"][:3]))
    for tensor in model.state_dict().values():
        tensor.uniform_(-0.05, 0.05)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        save_model(model, directory / "model.pth", torch.bfloat16)
        lines = (f"Story {n} begins{' very' * (n % 20)} long ago, in a town by the sea" for n in range(args.prompts))
        (directory / "prompts.txt").write_text("\n".join(lines))
        (alone, *slow), (together, *fast) = (timed(directory, size, args) for size in (1, args.prompts))
    print(f"\nTokens per second, with {torch.get_num_threads()} thread(s)\n")
    print(f"| Of | One at a time | {args.prompts} at once | Ratio |\n|---|---|---|---|")
    for clock, one, many in zip(("wall time", "CPU time"), slow, fast, strict=True):
        print(f"| {clock} | {one:,.1f} | {many:,.1f} | {many / one:.1f} |")
    print(f"\n{sum(a == b for a, b in zip(alone, together, strict=True))} of {len(alone)} answers are the same.")


if __name__ == "__main__":
    main()
