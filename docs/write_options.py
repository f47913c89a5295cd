"""Rewrite the keys in config-example.yaml and docs/options.md from the texts that `--help` shows."""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Iterator
from dataclasses import MISSING, fields
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from infctx.config.data import DataOptions
from infctx.config.help_texts import CHECKPOINT_HELP, FLAG_HELP, LIGHTNING_HELP, TOP_LEVEL_HELP
from infctx.config.model import ModelOptions
from infctx.config.top_level import RunOptions
from infctx.training.trainer import InfctxTrainer

ROOT = Path(__file__).parent.parent
TRAINER_GROUPS = {
    "Hardware": "accelerator devices num_nodes join_timeout strategy precision grad_accum_dtype",
    "The length of the run": "max_epochs max_steps max_time",
    "Samples per step": "target_batch_size microbatch_size accumulate_grad_batches strict_batch_size "
    "use_distributed_sampler",
    "Guarding against bad steps": "gradient_clip_val gradient_clip_algorithm max_nonfinite_steps",
    "Validation": "val_check_interval check_val_every_n_epoch limit_val_batches val_batch_size val_microbatch_size "
    "num_sanity_val_steps",
    "Logs and progress": "logger log_every_n_steps default_root_dir enable_progress_bar enable_model_summary",
    "Saving": "checkpoint_tiers checkpoint_ratio callbacks",
}
# The keys that the example sets. It shows the others as comments, with their defaults.
EXAMPLE_VALUES = {
    "seed_everything": "1",
    "accelerator": "auto",
    "devices": "auto",
    "strategy": "auto",
    "precision": "bf16",
    "max_epochs": "1",
    "target_batch_size": "32",
    "microbatch_size": "1",
    "gradient_clip_val": "1.0",
    "callbacks": "\n    class_path: lightning.pytorch.callbacks.ModelCheckpoint\n    init_args:",
    "dirpath": "checkpoints",
    "every_n_train_steps": "100",
    "save_top_k": "3",
    "monitor": "step",
    "mode": "max",
    "save_last": "true",
    "load_model": "model.pth",
    "ctx_len": "2048",
    "lr_init": "6e-4",
    "lr_final": "6e-5",
    "warmup_steps": "10",
    "data_path": "datapath/example",
    "source": "text",
    "source_data_dir": "my-texts",
}


class Key(NamedTuple):
    name: str
    default: Any
    text: str


class Group(NamedTuple):
    heading: str
    keys: list[Key]
    depth: int = 1
    """How far its keys are indented in a config."""


def defaults_of(*classes: type) -> dict[str, Any]:
    return {name: argument.default for one in classes for name, argument in inspect.signature(one).parameters.items()}


def top_level_groups() -> Iterator[Group]:
    defaults = defaults_of(RunOptions) | {"inherit": [], "seed_everything": 0, "ckpt_path": None}
    yield Group("The run", [Key(name, defaults[name], text) for name, text in TOP_LEVEL_HELP.items()], depth=0)


def trainer_groups() -> Iterator[Group]:
    entries = re.findall(r"(?m)^    (\w+): (.*(?:\n        .*)*)", inspect.getdoc(InfctxTrainer.__init__))
    texts = LIGHTNING_HELP | {name: " ".join(text.split()) for name, text in entries}
    if odd := texts.keys() ^ " ".join(TRAINER_GROUPS.values()).split():
        raise ValueError(f"Each of {sorted(odd)} needs both an explanation and a place in TRAINER_GROUPS.")
    defaults = defaults_of(Trainer, InfctxTrainer)
    for heading, names in TRAINER_GROUPS.items():
        yield Group(heading, [Key(name, defaults[name], texts[name]) for name in names.split()])
    defaults = defaults_of(ModelCheckpoint)
    keys = [Key(name, defaults[name], text) for name, text in CHECKPOINT_HELP.items()]
    yield Group("The init_args of a ModelCheckpoint in callbacks", keys, depth=3)


def dataclass_groups(options: type) -> Iterator[Group]:
    for group in options.__bases__:
        body = ast.parse(inspect.getsource(group)).body[0].body
        texts = {
            first.target.id: " ".join(second.value.value.split())
            for first, second in pairwise(body)
            if isinstance(first, ast.AnnAssign)
        }
        defaults = {key.name: key.default_factory() if key.default is MISSING else key.default for key in fields(group)}
        yield Group(group.__doc__.rstrip("."), [Key(name, default, texts[name]) for name, default in defaults.items()])


def sections() -> dict[str, list[Group]]:
    """The top level is the section without a name."""
    return {
        "": [*top_level_groups()],
        "trainer": [*trainer_groups()],
        "model": [*dataclass_groups(ModelOptions)],
        "data": [*dataclass_groups(DataOptions)],
    }


def example_lines() -> Iterator[str]:
    for section, groups in sections().items():
        if section:
            yield f"{section}:"
        for heading, keys, depth in groups:
            indent = "  " * depth
            yield f"{indent}# ---- {heading}\n"
            for name, default, text in keys:
                comment = f"{indent}# "
                yield textwrap.fill(
                    text, 110, initial_indent=comment, subsequent_indent=comment, break_on_hyphens=False
                )
                if name in EXAMPLE_VALUES:
                    yield f"{indent}{name}: {EXAMPLE_VALUES[name]}\n".replace(" \n", "\n")
                else:
                    is_plain = isinstance(default, str) and re.fullmatch(r"\w+", default)
                    yield f"{comment}{name}: {default if is_plain else json.dumps(default)}\n"


def manual_lines() -> Iterator[str]:
    def escaped(text: str) -> str:
        return re.sub(r"([|<*])", r"\\\1", text)

    yield "## Flags of `fit` and `validate`\n\n| Flag | Meaning |\n|---|---|"
    yield from (f"| `{flag}` | {escaped(text)} |" for flag, text in FLAG_HELP.items())
    for section, groups in sections().items():
        yield f"\n## `{section}:`" if section else "\n## Top level"
        for heading, keys, _ in groups:
            yield f"\n### {heading}\n" if section else ""
            yield "| Key | Default | Meaning |\n|---|---|---|"
            for name, default, text in keys:
                shown = json.dumps(default).strip('"') or '""'
                yield f"| `{name}` | `{shown}` | {escaped(text)} |"


def contents() -> dict[Path, str]:
    """What each file should hold. The part above the first heading is kept as it is."""
    files = {"config-example.yaml": example_lines(), "docs/options.md": manual_lines()}
    texts = {}
    for name, lines in files.items():
        written = "\n".join(lines).rstrip()
        kept = (ROOT / name).read_text(encoding="utf-8").partition(written.partition("\n")[0] + "\n")[0].rstrip()
        texts[ROOT / name] = f"{kept}\n\n{written}\n"
    return texts


if __name__ == "__main__":
    for path, text in contents().items():
        path.write_text(text, encoding="utf-8")
