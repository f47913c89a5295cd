"""A user's working directory with a small model, a saved data set and a config."""

import csv
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from datasets import Dataset, DatasetDict

import infctx
from infctx.cli import main
from infctx.weights.read import read_checkpoint
from infctx.weights.write import save_model
from tests.models import plain_loss, random_model, random_sample
from tests.ranks import Job, lightning_ranks

ROOT = Path(__file__).parent.parent
SAVER = "lightning.pytorch.callbacks.ModelCheckpoint"


def deepspeed(stage, *offloaded, **settings):
    """Nothing is compiled, and even toy weights are released, prefetched and reduced in several buckets."""
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0} | {part: {"device": "cpu"} for part in offloaded}
    zero |= {"reduce_bucket_size": 2000, "allgather_bucket_size": 2000, "stage3_prefetch_bucket_size": 500}
    config = {"zero_optimization": zero, "zero_force_ds_cpu_optimizer": False, **settings}
    return {"class_path": "lightning.pytorch.strategies.DeepSpeedStrategy", "init_args": {"config": config}}


STRATEGIES = {
    "ddp": "ddp",
    "fsdp": "fsdp",
    "zero1": deepspeed(1),
    "zero2": deepspeed(2),
    "zero2_offload": deepspeed(2, "offload_optimizer"),
    "zero3": deepspeed(3),
    "zero3_offload": deepspeed(3, "offload_optimizer", "offload_param"),
}


def slow(*values):
    """A test parameter that only `make test-full` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def quick_only(values, *chosen):
    return [value if value in chosen else slow(value) for value in values]


def quick(*names):
    """Every strategy as a test parameter, of which only the named ones are in `make test`."""
    return quick_only(STRATEGIES, *names)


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
        self.config["trainer"]["gradient_clip_val"] = 0
        self.config["trainer"]["num_sanity_val_steps"] = 0
        # Many small passes, whatever `auto` would choose.
        self.config["trainer"]["microbatch_size"], self.config["model"]["grad_cp"] = 1, True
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

    def save_to(self, dirpath="saved", *other_callbacks, **arguments):
        """The other callbacks are (name in tests.callbacks, arguments)."""
        others = [{"class_path": f"tests.callbacks.{name}", "init_args": init} for name, init in other_callbacks]
        saver = {"class_path": SAVER, "init_args": {"dirpath": dirpath, **arguments}}
        self.config["trainer"]["callbacks"] = [*others, saver] if others else saver
        return self

    def saved_steps(self, folder="saved"):
        return {path.name: read_checkpoint(path)["global_step"] for path in (self.folder / folder).glob("*.ckpt")}

    def fit(self, *overrides):
        main(["fit", *self.arguments(*overrides)])
        return self

    def validate(self, *overrides):
        main(["validate", *self.arguments(*overrides)])
        return self

    def start(self, strategy, *overrides, devices=2, nodes=1, command="fit", ranks=None, before=None):
        """On real ranks. `strategy` is a key of STRATEGIES, or what a user would write."""
        self.config["trainer"] |= {
            "strategy": STRATEGIES.get(str(strategy), strategy),
            "devices": devices,
            "num_nodes": nodes,
        }
        arguments = [command, *self.arguments(*overrides)]
        return Job(self.folder, arguments, ranks or lightning_ranks(devices, nodes), before)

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


def plain_update(project, batches, rates, weight_decay=0.0, clip=None, autocast=None, **adam):
    model = project.model().float() if autocast else project.model()
    groups = [
        {
            "params": [parameter],
            "multiplier": 2 if name.endswith(("time_decay", "w0")) else 3 if name.endswith("time_first") else 1,
            "weight_decay": weight_decay if name.endswith("weight") and parameter.dim() == 2 else 0,
        }
        for name, parameter in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, **{"eps": 100, "betas": (0.9, 0.99), **adam})
    for batch, rate in zip(batches, rates, strict=True):
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            objective, _ = plain_loss(model, batch)
        objective.backward()
        if clip:
            clip(model.parameters())
        for group in groups:
            group["lr"] = rate * group["multiplier"]
        optimizer.step()
        optimizer.zero_grad()
    return moved(model, project.model())


def clipped(limit):
    return lambda parameters: torch.nn.utils.clip_grad_norm_(parameters, limit)


def largest_difference(actual, expected):
    assert actual.keys() == expected.keys()
    return max((actual[name] - expected[name]).abs().max().item() for name in expected)


def joined(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()])
