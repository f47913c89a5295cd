"""Speed and memory of the real `fit`, as tables, JSON and a plot.

python benchmarks/speed.py [--device cuda] [--precision bf16] [--only shapes lengths ...] [--instructions gsm8k.jsonl]

The share of peak is the useful FLOP/s of whole steps (6 x matrix parameters without the embedding x tokens) over the
rate of the fastest matmul in the same precision, timed right before and after each step. The candidates are torch.mm
and oneDNN, on a 2048-cubed matmul and on the model's own largest ones.
"""

import argparse
import json
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset, DatasetDict, disable_progress_bars

from infctx.model.rwkv import RWKV
from infctx.model.spec import new_spec
from infctx.ops.matmul import cpu_has_bf16
from infctx.weights.write import save_model

# Layers, width, vocabulary, and steps to time.
SHAPES = {"tiny": (4, 256, 256, 9), "small": (6, 512, 65536, 3), "0.1B": (12, 768, 65536, 2)}
TOY_SHAPES = {"tiny": (2, 64, 256, 1), "small": (2, 64, 65536, 1)}
PEERS = {"transformers": "transformers", "rwkv7-hf": "rwkv7_hf"}
PARTS = ("shapes", "peers", "segments", "lengths", "instructions", "start")

Row = dict[str, Any]


class Bench:
    def __init__(self, args: argparse.Namespace, directory: Path) -> None:
        self.args, self.directory = args, directory
        self.table = TOY_SHAPES if args.toy else SHAPES
        self.ctx_len = 64 if args.toy else 2048

    def probe(self, *arguments: object) -> Row:
        began = time.time()
        # Without -P, kernels.py here would hide the package of that name from transformers.
        command = [sys.executable, "-P", Path(__file__).with_name("probe.py").resolve(), *map(str, arguments)]
        result = subprocess.run(command, cwd=self.directory, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(result.stdout + result.stderr)
        row = json.loads((self.directory / "probe.json").read_text())
        return row | {"first_step_at": row["first_step_at"] - began}

    def model(self, arch: str, shape: str) -> Path:
        """Random weights, since the official orthogonal ones are slow to draw and their zeros are untypical."""
        path = self.directory / f"{arch}-{shape}.pth"
        if not path.exists():
            model = RWKV(new_spec(arch, *self.table[shape][:3]))
            for tensor in model.state_dict().values():
                tensor.uniform_(-0.05, 0.05)
            save_model(model, path, torch.bfloat16)
        return path

    def random_data(self, shape: str, tokens: int, rows: int = 1) -> list[str]:
        path = self.directory / f"{shape}-{tokens}-{rows}"
        if not path.exists():
            ids = np.random.default_rng(0).integers(self.table[shape][2], size=(rows, tokens + 1), dtype=np.int32)
            split = Dataset.from_dict({"input_ids": ids, "attention_mask": np.ones_like(ids, np.int8)})
            DatasetDict(train=split, test=split.select([0])).save_to_disk(path)
        return [f"--data.data_path={path}", f"--trainer.target_batch_size={rows}"]

    def fit(self, *run: Any, **settings: Any) -> Row:
        return self.probe("fit", *self.flags(*run, **settings))

    def estimate(self, *run: Any) -> float:
        """The GB that `infctx check` expects."""
        command = [sys.executable, "-m", "infctx", "check", *self.flags(*run)]
        output = subprocess.run(command, cwd=self.directory, capture_output=True, text=True, check=True).stdout
        return float(re.findall(r"Memory: +([\d.]+) GB", output)[0])

    def flags(self, arch: str, shape: str, data: list[str], grad_cp: bool = False, steps: int = 0) -> list[str]:
        return [
            f"--model.load_model={self.model(arch, shape)}",
            f"--model.ctx_len={self.ctx_len}",
            f"--model.grad_cp={grad_cp}",
            "--model.lr_init=1e-5",
            f"--trainer.accelerator={self.args.device}",
            "--trainer.devices=1",
            f"--trainer.precision={self.args.precision}",
            f"--trainer.max_steps={steps or 1 + self.table[shape][3]}",
            "--trainer.gradient_clip_val=1",
            "--trainer.limit_val_batches=0",
            "--trainer.enable_checkpointing=false",
            *data,
        ]

    def shapes(self) -> Iterator[Row]:
        for shape in (shape for shape in self.table if shape in self.args.shapes):
            for arch in self.args.archs:
                for grad_cp in (False, True):
                    run = (arch, shape, self.random_data(shape, self.ctx_len), grad_cp)
                    row = self.fit(*run) | {"estimated_gb": self.estimate(*run)}
                    yield {"shape": shape, "arch": arch, "grad_cp": grad_cp} | row

    def peers(self) -> Iterator[Row]:
        for name, module in PEERS.items():
            if find_spec(module):
                row = self.probe(name, self.args.device, *self.table["tiny"][:3], self.ctx_len // 2)
                yield {"peer": name, "shape": "tiny"} | row
            else:
                print(f"{name} is not installed.")

    def segments(self) -> Iterator[Row]:
        """Each rate is taken as a share of its own peak, which cancels the machine's noise."""
        for shape in ("tiny", "small"):
            one = self.fit("v5", shape, self.random_data(shape, self.ctx_len))
            many = self.fit("v5", shape, self.random_data(shape, 16 * self.ctx_len), steps=4 if shape == "tiny" else 1)
            yield {"shape": shape, "segments": 16, "of_one_segment": many["share"] / one["share"]} | many

    def lengths(self) -> Iterator[Row]:
        """One step each, so that all hold the same optimizer state."""
        for segments in (4, 8) if self.args.toy else (4, 8, 64, 512):
            tokens = segments * self.ctx_len
            yield {"tokens": tokens} | self.fit("v5", "tiny", self.random_data("tiny", tokens), steps=1)

    def instructions(self) -> Iterator[Row]:
        if not self.args.instructions:
            print("Give --instructions, a JSON Lines file with the columns question and answer.")
            return
        source = ["--data.source=json", f"--data.source_data_dir={self.args.instructions.resolve()}"]
        source += ["--data.multi_column_keys=[question, answer]", "--trainer.target_batch_size=32"]
        full = self.fit("v5", "small", self.random_data("small", self.ctx_len, rows=3), steps=3)
        # The head skips masked tokens, so with the answers alone `share` counts some work that is not done.
        for trained, mask in (("all", "[true, true]"), ("answers", "[false, true]")):
            data = [*source, f"--data.multi_column_train_mask={mask}", f"--data.data_path=rows-{trained}"]
            rows = self.fit("v5", "small", data, steps=3)
            yield {"shape": "small", "trained": trained, "of_full_segments": rows["share"] / full["share"]} | rows

    def start(self) -> Iterator[Row]:
        (self.directory / "wrong.yml").write_text("model: {lr_int: 1}")
        mistakes = {"a misspelt key": ["fit", "-c", "wrong.yml"], "a bad value": ["fit", "--model.ctx_len=0"]}
        for name, arguments in {"--help": ["--help"], **mistakes}.items():
            began = time.perf_counter()
            result = subprocess.run(
                [sys.executable, "-m", "infctx", *arguments], cwd=self.directory, capture_output=True
            )
            if result.returncode != (2 if name in mistakes else 0):
                raise RuntimeError(result.stderr)
            yield {"until": name, "seconds": time.perf_counter() - began}
        shape = list(self.table)[-1]
        row = self.fit("v5", shape, self.random_data(shape, 16), steps=1)
        yield {"until": f"the first step begins, {shape}", "seconds": row["first_step_at"]}


def describe_hardware(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    threads = f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    return f"{name[1] if name else platform.machine()}, {threads}, torch {torch.__version__}"


def describe(row: Row) -> str:
    shown = {key: value for key, value in row.items() if key not in ("peak", "first_step_at")}
    return " | ".join(
        f"{key} {value:,.{0 if value > 999 else 2}f}" if isinstance(value, float) else f"{key} {value}"
        for key, value in shown.items()
    )


def plot(results: dict[str, Any], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(2, 2, figsize=(12, 9), height_ratios=(2, 1), layout="constrained")
    (speed, peaks), (times, memory) = axes
    figure.suptitle(f"{results['hardware']}\nThe peers run in fp32, on half the tokens.")
    rows = results.get("shapes", []) + results.get("peers", [])
    names = [f"{row['shape']}, {row.get('arch') or row['peer']}" for row in rows]
    labels = list(dict.fromkeys(names))
    for axis, key, title in ((speed, "share", "share of the fastest matmul's rate"), (peaks, "gb", "peak memory, GB")):
        for grad_cp, label in ((False, "grad_cp off"), (True, "grad_cp on")):
            bars = {
                labels.index(name) + 0.4 * grad_cp - 0.2: row[key]
                for name, row in zip(names, rows, strict=True)
                if row.get("grad_cp", False) == grad_cp
            }
            axis.bar_label(axis.barh(list(bars), list(bars.values()), 0.4, label=label), fmt="%.2f", padding=2)
        axis.set_yticks(range(len(labels)), labels)
        axis.invert_yaxis()
        axis.margins(x=0.1, y=0.02)
        axis.set(xlabel=title)
    peaks.legend()
    tokens, seconds, gigabytes = (
        [row[key] for row in results.get("lengths", [])] for key in ("tokens", "seconds", "gb")
    )
    if tokens:
        times.loglog(tokens, seconds, "o-")
        memory.semilogx(tokens, gigabytes, "o-")
    times.set(xlabel="tokens in the sample", ylabel="seconds a step")
    memory.set(xlabel="tokens in the sample", ylabel="peak memory, GB", ylim=(0, 1.2 * max([1, *gigabytes])))
    figure.savefig(path, dpi=90)


def main(arguments: list[str] | None = None) -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precision", choices=["32", "bf16"], help="by default 32 on a CPU, and bf16 on a GPU")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--archs", nargs="+", default=["v5", "v4", "v6", "v7"])
    parser.add_argument("--instructions", type=Path, help="such as GSM8K's test.jsonl")
    parser.add_argument("--out", type=Path, default=Path("results"), help="the directory for speed.json and speed.png")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to check that this still runs")
    args = parser.parse_args(arguments)
    on_cpu = args.device == "cpu"
    args.precision = args.precision or ("32" if on_cpu else "bf16")
    has_bf16 = cpu_has_bf16() if on_cpu else torch.cuda.is_bf16_supported(including_emulation=False)
    if args.precision == "bf16" and not has_bf16:
        parser.error(f"this {'CPU' if on_cpu else 'GPU'} has no bf16 instructions. Use --precision 32.")
    disable_progress_bars()
    args.out.mkdir(parents=True, exist_ok=True)
    record, hardware = args.out / "speed.json", f"{describe_hardware(args.device)}, precision {args.precision}"
    earlier = json.loads(record.read_text()) if record.exists() else {}
    # The parts that are not run again stay, unless they are from another machine or precision.
    kept = {part: rows for part, rows in earlier.items() if part not in args.only and earlier["hardware"] == hardware}
    results: dict[str, Any] = kept | {"hardware": hardware}
    print(hardware)
    with tempfile.TemporaryDirectory() as directory:
        bench = Bench(args, Path(directory))
        for part in args.only:
            print(f"\n{part}")
            for row in getattr(bench, part)():
                print(describe(row), flush=True)
                results.setdefault(part, []).append(row)
                record.write_text(json.dumps(results, indent=1))
    if find_spec("matplotlib"):
        plot(results, args.out / "speed.png")
    return results


if __name__ == "__main__":
    main()
