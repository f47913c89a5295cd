"""Rewrite the keys in config-example.yaml and docs/options.md from the texts that `--help` shows."""

import inspect
import json
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch.callbacks import ModelCheckpoint

from infctx.cli.training import flag_of
from infctx.config.data import DataOptions
from infctx.config.model import ModelOptions
from infctx.config.run import FILE_HELP, RunOptions
from infctx.config.schema import documented_groups
from infctx.config.trainer import CHECKPOINT_HELP, TrainerOptions

ROOT = Path(__file__).parent.parent
FLAG_HELP = {flag: FILE_HELP[flag] for flag in ("--config", "--print_config")}
FLAG_HELP |= {flag_of(key.name): key.help for key in list(documented_groups(RunOptions))[-1][1]}
# The keys that the example sets. It shows the others as comments, with their defaults.
EXAMPLE_VALUES = {
    "seed_everything": "1",
    "accelerator": "auto",
    "devices": "auto",
    "strategy": "auto",
    "precision": "bf16",
    "max_epochs": "1",
    "target_batch_size": "32",
    "microbatch_size": "auto",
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


def groups_of(options: type) -> Iterator[Group]:
    """Keys without a docstring, which are Lightning's, are left out."""
    for heading, keys in documented_groups(options):
        if explained := [Key(key.name, key.default, key.help) for key in keys if key.help]:
            yield Group(heading, explained)


def top_level_group() -> Group:
    heading, keys, _ = next(groups_of(RunOptions))
    return Group(heading, [Key("inherit", [], FILE_HELP["inherit"]), *keys], depth=0)


def checkpoint_group() -> Group:
    defaults = defaults_of(ModelCheckpoint)
    keys = [Key(name, defaults[name], text) for name, text in CHECKPOINT_HELP.items()]
    return Group("The init_args of a ModelCheckpoint in callbacks", keys, depth=3)


def sections() -> dict[str, list[Group]]:
    """The top level is the section without a name."""
    return {
        "": [top_level_group()],
        "trainer": [*groups_of(TrainerOptions), checkpoint_group()],
        "model": [*groups_of(ModelOptions)],
        "data": [*groups_of(DataOptions)],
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
