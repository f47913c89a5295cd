"""Write a tiny example of each format that infctx stores, at its present version: python -m tests.write_stored_formats

A folder that exists is never written again, since it stands for the files that users already have.
"""

import json
import os
import shutil
import tempfile
from contextlib import chdir
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import yaml

from infctx.cli import main
from infctx.config.data import DataOptions
from infctx.data.prepare import prepare_data
from infctx.data.store.directory import FORMAT_VERSION
from infctx.data.streaming import StreamedData
from infctx.data.types import Sample
from infctx.weights.adapters import ADAPTER_VERSION
from infctx.weights.metadata import METADATA_VERSION
from infctx.weights.read import CHECKPOINT_VERSION
from infctx.weights.write import EXPORT_VERSION
from tests.models import rwkv_package_logits
from tests.project import Project

STORED = Path(__file__).resolve().parent / "stored"
VERSIONS = {
    "checkpoint": CHECKPOINT_VERSION,
    "adapter": ADAPTER_VERSION,
    "data": FORMAT_VERSION,
    "state": EXPORT_VERSION,  # In the file's zip comment, because other programs count its entries.
    "sources": 1,  # What runs on data of format version 1 had, with its source files.
    "export": EXPORT_VERSION,
    "usage": METADATA_VERSION,
}
TINY = {"n_layer": 2, "n_embd": 8, "head_size": 8, "vocab_size": 12, "dim_ffn": 8}
PROMPT = [3, 1, 4, 1, 5, 9]
SAVED_STEP, LAST_STEP = 2, 4
LORA = ("--model.lora_r=2", "--model.lora_alpha=3")
# Each kind's strategy on two ranks, if any, and its flags.
CHECKPOINTS = {
    "file": (None, ()),
    "lora": (None, LORA),
    "zero2": ("zero2", ()),
    "zero3": ("zero3", ()),
    "fsdp": ("fsdp", ()),
}
EXPORTS = {"safetensors": "model.safetensors", "hf": "hf"}
_plain_save = torch.save


def set_up(project):
    """Shuffled epochs, Adam's moments and a decaying rate: all that a resumed run could get wrong."""
    lengths = enumerate((21, 5, 12, 9, 18, 7, 11))
    rows = [Sample(row, np.arange(row, row + size) ** 2 % 11 + 1, np.arange(size) > 1) for row, size in lengths]
    project.use_rows(rows[:6], rows[6:])
    project.config["trainer"] |= {"max_epochs": 2, "target_batch_size": 2, "max_steps": LAST_STEP}
    project.config["model"] |= {"ctx_len": 8, "lr_init": 5e-2, "lr_final": 1e-2, "adam_eps": 1e-3}
    return project


def save_without_paths(content, *args, **kwargs):
    def moved(value):
        if type(value) is dict:
            return {moved(key): moved(item) for key, item in value.items()}
        if type(value) is list:
            return list(map(moved, value))
        return value.replace(os.getcwd(), "/project") if type(value) is str else value

    _plain_save(moved(content), *args, **kwargs)


def hide_paths():
    torch.save = save_without_paths


def logits_of(checkpoint, state=None):
    """By the `rwkv` package, so that what is expected does not rest on infctx's own forward pass."""
    main(["export", str(checkpoint), "exported.pth", "fp32", "--base=model.pth"])
    (logits,) = rwkv_package_logits("exported.pth", [PROMPT], state)
    return [round(value, 6) for value in logits[-1].tolist()]


def write_checkpoint(project, folder):
    expected = {}
    for kind, (strategy, flags) in CHECKPOINTS.items():
        project.save_to(kind, every_n_train_steps=SAVED_STEP, save_top_k=-1, filename="{step}")
        if strategy:
            project.start(strategy, *flags, before=hide_paths).wait()
        else:
            project.fit(*flags)
        saved = Path(kind, f"step={SAVED_STEP}.ckpt")
        expected[kind] = {"flags": flags, "saved": logits_of(saved), "finished": logits_of(f"{kind}/last.ckpt")}
        if saved.is_dir():  # The script in it is DeepSpeed's own.
            shutil.copytree(saved, folder / f"{kind}.ckpt", ignore=shutil.ignore_patterns("*.py"))
        else:
            shutil.copy(saved, folder / f"{kind}.ckpt")
    return expected


def write_adapter(project, folder):
    project.fit(*LORA, "--model.lora_modules_to_save=[head]")
    main(["export", str(project.last_checkpoint), str(folder / "adapter"), "fp32", "--format=adapter"])
    return logits_of(project.last_checkpoint)


def write_state(project, folder):
    project.fit("--model.state_tuning=true", "--model.lr_init=1")
    main(["export", str(project.last_checkpoint), str(folder / "state.pth"), "fp32", "--format=state"])
    return logits_of("model.pth", folder / "state.pth")


def write_data(project, folder):
    pairs = {"train": [("Two and two?", " Four."), ("天空", "是蓝色的")], "test": [("Up", " and down.")]}
    for split, rows in pairs.items():
        lines = [json.dumps({"prompt": prompt, "completion": completion}) + "\n" for prompt, completion in rows]
        Path(f"{split}.jsonl").write_text("".join(lines))
    data = {"source": "json", "source_data_dir": "train.jsonl", "validation_data_dir": "test.jsonl"}
    Path("data.yml").write_text(yaml.safe_dump({"data": data | {"tokenizer": "bytes", "data_path": "prepared"}}))
    # The manifest names its sources only once they are a few seconds old.
    with mock.patch("infctx.data.store.fingerprint._SETTLED_AFTER_NS", float("inf")):
        main(["prepare", "-c", "data.yml"])
    shutil.copytree("prepared", folder / "data")

    def row(prompt, completion):
        tokens = [*prompt.encode(), *completion.encode(), 0]
        return {"tokens": tokens, "trained": [int(index >= len(prompt.encode())) for index in range(len(tokens))]}

    return {split: [row(*pair) for pair in rows] for split, rows in pairs.items()}


def write_sources(project, folder):
    """Each config's fingerprint and samples, beside its source files and what was prepared from them."""
    question, answer = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
    rows = {
        "rows/test.jsonl": [{"text": "meant for testing"}],
        "rows/train.jsonl": [{"text": text} for text in ("one", "two", "three", "four", "five", "two")],
        "pairs.jsonl": [{"prompt": f"{n}+1=", "completion": str(n + 1), "id": n} for n in range(4)],
        "one-answer.jsonl": [{"messages": [question, answer]}],
        "two-answers.jsonl": [{"messages": [question, answer] * 2}],
    }
    parts = [{"source_data_dir": "pairs.jsonl", "dataset_weight": 2}, {"source": None, "data_path": "prepared"}]
    default = {"data_path": "parts", "source": "json", "tokenizer": "bytes"}
    pack = {"datapack": {"data_path": "mixed", "mixing_mode": "concat"}, "default": default, "dataset": parts}
    local = {"source": "json", "tokenizer": "bytes"}
    stream = local | {"streaming": True}
    configs = {
        "prepared": local | {"source_data_dir": "rows", "data_path": "prepared", "test_split": 2},
        "datapack": {"datapack_config_path": "pack.yml"},
        "text": stream | {"source_data_dir": "rows/train.jsonl", "validation_data_dir": "rows/test.jsonl"},
        **{name: stream | {"source_data_dir": f"{name}.jsonl"} for name in ("pairs", "one-answer", "two-answers")},
    }
    expected = {}
    with chdir(folder), mock.patch("infctx.data.store.fingerprint._SETTLED_AFTER_NS", float("inf")):
        Path("rows").mkdir()
        for name, content in rows.items():
            Path(name).write_text("".join(json.dumps(row) + "\n" for row in content))
        Path("pack.yml").write_text(yaml.safe_dump(pack))
        for name, config in configs.items():
            data = (StreamedData if "streaming" in config else prepare_data)(DataOptions(**config), 256)
            expected[name] = {"config": config, "fingerprint": data.fingerprint, "samples": samples_of(data)}
        for lock in Path().rglob("*.infctx-lock"):
            lock.unlink()
    return expected


def samples_of(data):
    """The training and the test samples as text, with _ for a masked byte. A stream gives its first eight."""
    train = islice(data.samples(1, skip=0), 8) if isinstance(data, StreamedData) else data.train
    return [
        [bytes(np.where(one.mask, one.tokens, ord("_")).tolist()).decode() for one in split]
        for split in (train, data.test)
    ]


def write_export(project, folder):
    project.use_model("v4", **TINY)
    for kind, name in EXPORTS.items():
        main(["export", "model.pth", str(folder / name), "fp32", f"--format={kind}"])
    return logits_of("model.pth")


def write_usage(project, folder):
    project.use_model("v5.2", **TINY | {"vocab_size": 256})
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day."}]
    Path("chats.jsonl").write_text((json.dumps({"messages": chat}) + "\n") * 9)
    labels = {"chat_user_prefix": "Q: ", "chat_assistant_prefix": "A: "}
    project.config["data"] = {"source": "json", "source_data_dir": "chats.jsonl", "data_path": "chats", **labels}
    project.fit("--trainer.callbacks.init_args.save_weights_only=true")
    shutil.copy(project.last_checkpoint, folder / "chat.ckpt")
    main(["export", str(project.last_checkpoint), str(folder / "chat.pth")])
    return {"message": "Hi", "prompt": "Q: Hi\n\nA:"}


def write(name, target):
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch), mock.patch("torch.save", save_without_paths):
        project, folder = set_up(Project(Path.cwd())), Path.cwd() / "example"
        folder.mkdir()
        if name in ("checkpoint", "adapter", "state"):
            project.use_model("v5.2", **TINY)
            shutil.copy("model.pth", folder)
        (folder / "expected.json").write_text(json.dumps(globals()[f"write_{name}"](project, folder)) + "\n")
        for file in (file for file in folder.rglob("*") if file.is_file()):
            for path in (Path.cwd(), STORED.parent.parent):
                assert f"{path}/".encode() not in file.read_bytes(), f"{file.name} names {path}."
        shutil.copytree(folder, target)


if __name__ == "__main__":
    from tests import write_stored_formats  # The ranks must be able to import `hide_paths`.

    for name, version in VERSIONS.items():
        if not (target := STORED / f"{name}-{version}").exists():
            write_stored_formats.write(name, target)
            print(f"Wrote {target}")
