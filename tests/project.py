"""A user's working directory with a small model, a saved data set and a config."""

import csv
import subprocess
import sys
from pathlib import Path

import torch
import yaml
from datasets import Dataset, DatasetDict

import infctx
from infctx.cli import main
from infctx.weights.write import save_model
from tests.models import random_model, random_sample

ROOT = Path(__file__).parent.parent


class Project:
    """With `adam_eps` far above the gradients, an update is proportional to them and an error in scale shows."""

    def __init__(self, folder, arch="v7"):
        self.folder = folder
        self.runs = 0
        self.config = {
            "seed_everything": 3,
            "trainer": {"accelerator": "cpu", "precision": 32, "max_epochs": 1, "target_batch_size": 4},
            "model": {"load_model": "model.pth", "ctx_len": 16, "lr_init": 50.0, "adam_eps": 100.0, "weight_decay": 0},
            "data": {"data_path": "data"},
        }
        self.use_model(arch)
        self.use_rows([random_sample(length, masked=length // 3) for length in (70, 6, 41, 17)])

    def use_model(self, arch, **sizes):
        save_model(random_model(arch, **sizes), self.folder / "model.pth", torch.float32)

    def use_rows(self, train, test=None):
        """Saved as RWKV-infctx-trainer saves a data set."""
        self.train, self.test = train, test or [random_sample(30, seed=8), random_sample(5, seed=9, masked=3)]

        def split(samples):
            masks = [sample.mask.astype("int8") for sample in samples]
            tokens = [sample.tokens.astype("int32") for sample in samples]
            return Dataset.from_dict(
                {"input_ids": tokens, "token_type_ids": [0 * m for m in masks], "attention_mask": masks}
            )

        DatasetDict(train=split(self.train), test=split(self.test)).save_to_disk(self.folder / "data")

    def arguments(self, *overrides):
        """Each run gets a folder of its own for logs and checkpoints."""
        self.runs += 1
        self.run_folder = self.folder / f"run{self.runs}" / "lightning_logs" / "version_0"
        (self.folder / "config.yml").write_text(yaml.safe_dump(self.config))
        return ["-c", "config.yml", f"--trainer.default_root_dir=run{self.runs}", *map(str, overrides)]

    def fit(self, *overrides):
        main(["fit", *self.arguments(*overrides)])
        return self

    def validate(self, *overrides):
        main(["validate", *self.arguments(*overrides)])
        return self

    def script(self, name, *arguments, status=0, **run_arguments):
        command = [sys.executable, ROOT / name, *map(str, arguments)]
        result = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=900, **run_arguments)
        assert result.returncode == status, result.stderr
        return result

    @property
    def last_checkpoint(self):
        return self.run_folder / "checkpoints" / "last.ckpt"

    def model(self, path="model.pth"):
        return infctx.load_model(self.folder / path, dtype=torch.float64, wkv_backend="reference")

    def update(self, checkpoint=None):
        """How far the last run moved each parameter."""
        return moved(self.model(checkpoint or self.last_checkpoint), self.model())

    def logged(self, name):
        with (self.run_folder / "metrics.csv").open() as file:
            return [float(row[name]) for row in csv.DictReader(file) if row.get(name)]


def moved(after, before):
    return {name: (value - before.get_parameter(name)).detach() for name, value in after.named_parameters()}
