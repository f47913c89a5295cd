"""Kill a run with SIGKILL at random moments, resume it, and compare it with an unbroken one to the last bit.

python -m tests.survival --strategy zero2 --kills 50
"""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

import torch

from infctx.weights.read import read_checkpoint, read_weights
from tests.models import random_sample
from tests.project import STRATEGIES, Project

STEPS = 8


def survive(project, strategy, kills, seed=0):
    """Returns how many of the kills fell into a save. Every other one waits for a save to begin."""
    project.use_model("v7", n_embd=64, head_size=32, vocab_size=2000)
    project.use_rows([random_sample(length) for length in range(8, 44, 3)])
    project.config["trainer"] |= {"max_epochs": -1, "max_steps": STEPS, "gradient_clip_val": 1.0}
    project.config["model"] |= {"lr_init": 1e-2, "lr_final": 1e-3, "adam_eps": 1e-8, "dropout": 0.1}

    def start(folder, **keeping):
        project.save_to(folder, every_n_train_steps=1, save_last=True, monitor="step", mode="max", **keeping)
        return project.start(strategy, "--auto-resume-ckpt-dir=auto", devices=1 if strategy == "auto" else 2)

    job = start("unbroken", save_top_k=-1).wait_for("Checkpoints:")
    began = time.monotonic()
    job.wait_for("Finished at")
    seconds = time.monotonic() - began
    job.wait()
    unbroken = {step: Path("unbroken", name) for name, step in project.saved_steps("unbroken").items()}

    chance, done, in_saves = random.Random(seed), 0, 0
    while done < kills:
        folder = Path(tempfile.mkdtemp(prefix="killed-", dir=".")).resolve()
        job = start(str(folder), save_top_k=2).wait_for("Checkpoints:")
        time.sleep(chance.uniform(0, seconds))
        while done % 2 and not is_saving(folder) and None in job.statuses:
            time.sleep(0.0002)
        for process in chance.choice([job.processes, [chance.choice(job.processes)]]):
            process.kill()
        if "Finished at" in job.wait(None).output:
            continue
        done, in_saves = done + 1, in_saves + is_saving(folder)
        for path in folder.glob("*.ckpt"):
            assert_same(path, unbroken[read_checkpoint(path)["global_step"]])
        start(str(folder), save_top_k=2).wait()
        assert_same(folder / "last.ckpt", unbroken[STEPS])
        assert not any(folder.glob(".*.tmp"))
    return in_saves


def is_saving(folder):
    return any(name.endswith(".tmp") for name in os.listdir(folder))


def assert_same(path, expected_path):
    weights, expected = read_weights(path), read_weights(expected_path)
    assert weights.keys() == expected.keys()
    assert all(torch.equal(weights[name], expected[name]) for name in expected), f"{path} is not {expected_path}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", choices=["auto", *STRATEGIES], default="auto", help="auto is one process")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent.resolve())
    with tempfile.TemporaryDirectory() as temporary:
        os.chdir(temporary)
        in_saves = survive(Project(Path(temporary)), args.strategy, args.kills, args.seed)
    print(f"{args.kills} kills, {in_saves} of them during a save: every resumed run ended with the same bits.")
