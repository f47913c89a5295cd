"""How the time of a resumed `fit` of one step grows with the number of kept checkpoints.

python benchmarks/resuming.py [--kept 60 600] [--repeats 5]

The runs share one process. Python's start-up and the imports, which would flatter the ratio, do not count.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
import time
from pathlib import Path

from infctx import cli

CONFIG = """
log_level: error
trainer:
  accelerator: cpu
  precision: 32
  target_batch_size: 1
  callbacks:
    class_path: lightning.pytorch.callbacks.ModelCheckpoint
    init_args: {every_n_train_steps: 1, save_top_k: -1}
model: {load_model: model.pth, ctx_len: 16, lr_init: 1e-3}
data: {data_path: data, source: json, source_data_dir: rows.jsonl, tokenizer: bytes, test_split: 0}
"""


def timed_fit(run_name: str, steps: int) -> float:
    start = time.perf_counter()
    cli.main(
        [
            "fit",
            "-c",
            "run.yml",
            f"--run_name={run_name}",
            f"--trainer.max_steps={steps}",
            "--auto-resume-ckpt-dir=auto",
        ]
    )
    return time.perf_counter() - start


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kept", type=int, nargs=2, default=[60, 600])
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args(arguments)
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        Path("run.yml").write_text(CONFIG)
        Path("rows.jsonl").write_text("".join(f'{{"text": "Row {number}"}}\n' for number in range(100)))
        cli.main(["init", "--arch=v7", "--n_layer=1", "--n_embd=64", "--vocab_size=bytes", "model.pth"])
        for kept in args.kept:
            timed_fit(f"kept-{kept}", kept)
        # The two take turns, so that other load on the machine slows both alike.
        rounds = [[timed_fit(f"kept-{kept}", kept + turn + 1) for kept in args.kept] for turn in range(args.repeats)]
    few, many = map(statistics.median, zip(*rounds, strict=True))
    print(f"{few:.2f} s beside {args.kept[0]} checkpoints, {many:.2f} s beside {args.kept[1]}: ratio {many / few:.2f}")


if __name__ == "__main__":
    main()
