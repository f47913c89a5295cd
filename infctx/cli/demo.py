"""`infctx demo`: the whole workflow on text that every Python installation has."""

import json
import os
import shlex
from pathlib import Path

from infctx import api
from infctx.cli.generate import generate
from infctx.cli.models import export, init
from infctx.cli.parser import ShortErrors, number
from infctx.config.load import load_config
from infctx.console import ignoring_output_errors
from infctx.errors import UserError
from infctx.files import atomic_file, writing

_PROMPT = "A class definition "
_CONFIG = """\
# Written by `infctx demo`. Edit it, then run: infctx fit -c {config}
# `infctx fit --help` explains every key.
seed_everything: 1
trainer:
  accelerator: cpu
  precision: 32
  default_root_dir: {directory}  # Each run gets a directory of logs and checkpoints under this one.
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
  source_data_dir: {text}  # Put your own .txt file, or a directory of them, here.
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
    parser.add_argument("directory", nargs="?", type=Path, default=Path("infctx-demo"), help="by default infctx-demo")
    parser.add_argument("--steps", type=number(int, 1), help=f"how long to train; by default {_STEPS} steps")
    args = parser.parse_args(arguments)
    directory = args.directory.expanduser().resolve()
    config, untrained, trained = (directory / name for name in ("demo.yml", "demo-untrained.pth", "demo-trained.pth"))

    print(f"[1/4] A new model, and the text, in {directory}")
    _write_inputs(directory, config, untrained)
    sizes = ["--n_layer=3", "--n_embd=128", "--vocab_size=bytes"]
    init([*sizes, "--seed=1", "--skip-if-exists", str(untrained)])

    print("\n[2/4] Training")
    settings = load_config(config)
    result = api.train(load_config(settings, {"trainer.max_steps": args.steps} if args.steps else {}))
    if result.last_checkpoint is None:
        raise UserError(f"{config} turns checkpoints off, so there is nothing to export. Delete it to start afresh.")

    print("\n[3/4] Export")
    export([str(result.last_checkpoint), str(trained)])
    quiet = {"verbose": False, "log_level": "warning", "trainer.logger": False, "trainer.enable_progress_bar": False}
    before = api.validate(load_config(settings, quiet)).loss
    after = api.validate(load_config(settings, quiet | {"model.load_model": trained})).loss
    print(f"Loss on held-out text: {before:.3f} before training, {after:.3f} after (lower is better).")

    print("\n[4/4] What the model writes")
    generate([str(trained), "--prompt", _PROMPT, "--max_tokens=400", "--seed=1", "--device=cpu"])
    print(f"\nTo go on, edit {config} and run:\n  infctx fit -c {shlex.quote(str(config))}")


def _write_inputs(directory: Path, config: Path, model: Path) -> None:
    """Write the text and the config. Files that exist may have been edited, so they are kept."""
    from pydoc_data.topics import topics

    text = directory / "python-reference.txt"
    # Some topics repeat others, and a repeat would put held-out text into training.
    paragraphs = dict.fromkeys(part for _, topic in sorted(topics.items()) for part in topic.split("\n\n"))
    paths = {"directory": directory, "config": config, "model": model, "text": text, "data": directory / "demo-data"}
    quoted = {name: json.dumps(str(path), ensure_ascii=False) for name, path in paths.items()}
    for path, content in ((text, "\n\n".join(paragraphs)), (config, _CONFIG.format(steps=_STEPS, **quoted))):
        if os.path.exists(path):
            print(f"{path} exists, so it was kept.")
        else:
            with writing(path), atomic_file(path) as temporary:
                temporary.write_text(content, encoding="utf-8")
