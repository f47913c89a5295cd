"""`infctx demo`: the whole workflow on text that every Python installation has."""

import json
import logging
import shlex
from pathlib import Path

from infctx.cli.export import export
from infctx.cli.generate import generate
from infctx.cli.init import init
from infctx.cli.parser import ShortErrors, number
from infctx.config.expand import expand_configs
from infctx.console import ignoring_output_errors
from infctx.errors import UserError

_PROMPT = "A class definition "
_CONFIG = """\
# Written by `infctx demo`. Edit it, then run: infctx fit -c {config}
# `infctx fit --help` explains every key.
seed_everything: 1
trainer:
  accelerator: cpu
  precision: 32
  default_root_dir: {folder}  # Each run gets a folder of logs and checkpoints under this one.
  max_steps: {steps}
  target_batch_size: 4
  microbatch_size: 4
  gradient_clip_val: 1.0
model:
  load_model: {model}
  ctx_len: 256
  grad_cp: false
  lr_init: 4e-3
  lr_final: 2e-4
  warmup_steps: 10
data:
  source: text
  source_data_dir: {text}  # Put your own .txt file, or a folder of them, here.
  data_path: {data}
  tokenizer: bytes
  text_rechunk_size: 512  # Twice ctx_len: the gradient is exact all the same.
  test_split: 0.02
  test_split_shuffle: true
"""
_STEPS = 800


@ignoring_output_errors()
def demo(arguments: list[str]) -> None:
    parser = ShortErrors(prog="infctx demo", description="Train a small RWKV-7 on the Python language reference.")
    parser.add_argument("folder", nargs="?", type=Path, default=Path("infctx-demo"), help="by default infctx-demo")
    parser.add_argument("--steps", type=number(int, 1), help=f"how long to train; by default {_STEPS} steps")
    args = parser.parse_args(arguments)
    folder = args.folder.expanduser().resolve()
    config, untrained, trained = (folder / name for name in ("demo.yml", "demo-untrained.pth", "demo-trained.pth"))

    print(f"[1/4] A new model, and the text, in {folder}")
    _write_inputs(folder, config, untrained)
    sizes = ["--n_layer=3", "--n_embd=128", "--vocab_size=bytes"]
    init([*sizes, "--seed=1", "--skip-if-exists", str(untrained)])

    from infctx.cli.lightning_cli import run_lightning

    settings = expand_configs(["-c", str(config)])

    def held_out_loss(*overrides: str) -> float:
        quiet = ["--verbose=false", "--trainer.logger=false", "--trainer.enable_progress_bar=false"]
        run = run_lightning(["validate", *settings, *quiet, *overrides])
        return float(run.trainer.callback_metrics["validation/loss"])

    print("\n[2/4] Training")
    run = run_lightning(["fit", *settings, *([f"--trainer.max_steps={args.steps}"] if args.steps else [])])
    if run.trainer.checkpoint_keeper is None:
        raise UserError(f"{config} turns checkpoints off, so there is nothing to export. Delete it to start afresh.")

    print("\n[3/4] Export")
    export([run.trainer.checkpoint_keeper.last_path, str(trained)])
    logging.getLogger("infctx").setLevel(logging.WARNING)  # The account of the data has been printed once.
    before, after = held_out_loss(), held_out_loss(f"--model.load_model={trained}")
    print(f"Loss on held-out text: {before:.3f} before training, {after:.3f} after (lower is better).")

    print("\n[4/4] What the model writes")
    generate([str(trained), "--prompt", _PROMPT, "--max_tokens=400", "--seed=1", "--device=cpu"])
    print(f"\nTo go on, edit {config} and run:\n  infctx fit -c {shlex.quote(str(config))}")


def _write_inputs(folder: Path, config: Path, model: Path) -> None:
    """Files that are there already may have been edited, so they stay."""
    from pydoc_data.topics import topics

    text = folder / "python-reference.txt"
    # Some topics repeat others, and a repeat would put held-out text into training.
    paragraphs = dict.fromkeys(part for _, topic in sorted(topics.items()) for part in topic.split("\n\n"))
    paths = {"folder": folder, "config": config, "model": model, "text": text, "data": folder / "demo-data"}
    quoted = {name: json.dumps(str(path), ensure_ascii=False) for name, path in paths.items()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in ((text, "\n\n".join(paragraphs)), (config, _CONFIG.format(steps=_STEPS, **quoted))):
            if path.exists():
                print(f"{path} exists, so it was kept.")
            else:
                path.write_text(content, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write to {str(folder)!r}: {error.strerror}. Name another folder.") from error
