"""Peak memory of `infctx fit` by the way of fine-tuning, on a bf16 RWKV-7 file of the 0.1B shape.

python benchmarks/tuning.py [--device cpu|cuda] [--n_layer 24 --n_embd 1024] [--toy] [--model.grad_cp=false ...]
"""

import argparse
import re
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.memory import Run, infctx, prepare

METHODS = {
    "Full": [],
    "LoRA": ["--model.lora_r=16"],
    "NF4 LoRA": ["--model.lora_r=16", "--model.quantization=nf4"],
    "State tuning": ["--model.state_tuning=true"],
}
# The optimizer's state appears at the end of the first step, so only the second holds it beside the activations.
STEPS = 2
TOY = {"n_layer": 2, "n_embd": 64, "vocab_size": 256, "ctx_len": 32}


def parse(arguments: list[str] | None) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--n_layer", type=int, default=12)
    parser.add_argument("--n_embd", type=int, default=768)
    parser.add_argument("--vocab_size", type=int, default=65536)
    parser.add_argument("--ctx_len", type=int, default=1024, help="also the length of each step's one sample")
    parser.add_argument("--toy", action="store_true", help="a tiny model, to see that the script works")
    if parser.parse_known_args(arguments)[0].toy:
        parser.set_defaults(**TOY)
    return parser.parse_known_args(arguments)


def planned(run: Run, label: str) -> str:
    """A line of the plan that `fit` printed."""
    return re.findall(rf"{label}: +(.*)", run.output)[0]


def main(arguments: list[str] | None = None) -> None:
    args, overrides = parse(arguments)
    with tempfile.TemporaryDirectory() as directory:
        sizes = [f"--{key}={getattr(args, key)}" for key in ("n_layer", "n_embd", "vocab_size")]
        settings = prepare(directory, args.ctx_len, STEPS, "--arch=v7", "--seed=0", *sizes)
        settings += [f"--trainer.accelerator={args.device}", "--trainer.devices=1", "--trainer.precision=bf16"]
        settings += [f"--trainer.max_steps={STEPS}", f"--model.ctx_len={args.ctx_len}", "--run_dir=run"]
        for index, (method, options) in enumerate(METHODS.items()):
            run = infctx(directory, "fit", *settings, *options, *overrides)
            if index == 0:
                print(*(planned(run, label) for label in ("Model", "Hardware", "Segments")), sep="\n")
                print("\n| Method | Trained parameters | Host peak | GPU peak | Checkpoint |\n|---|---|---|---|---|")
            saved = Path(directory, "run/checkpoints/last.ckpt")
            size = sum(file.stat().st_size for file in (saved, *saved.rglob("*")) if file.is_file())
            trained, gpu = planned(run, "Parameters").split()[0], f"{run.gpu:,.0f} MB" if run.gpu else ""
            print(f"| {method} | {trained} | {run.host:,.0f} MB | {gpu} | {size / 1e6:,.1f} MB |", flush=True)
            shutil.rmtree(Path(directory, "run"))


if __name__ == "__main__":
    main()
