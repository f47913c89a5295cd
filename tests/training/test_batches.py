"""Steps that are counted in tokens, and what validation logs."""

import json
from itertools import pairwise
from pathlib import Path

import pytest
import yaml

from infctx import api
from infctx.plot.logs import VALIDATION_LOSS, Log
from tests.models import plain_loss, random_sample
from tests.project import largest_difference, plain_update

BY_TOKENS = {"target_batch_size": -1, "target_batch_tokens": 50}


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_step_takes_samples_up_to_the_token_budget(project, devices):
    project.use_rows([random_sample(length) for length in (20, 30, 70, 9, 11, 12, 19)])
    project.config["trainer"] |= BY_TOKENS
    project.config["data"]["dataloader_shuffle_training"] = False
    project.fit() if devices == 1 else project.start("ddp").wait()
    rows = project.train
    expected = plain_update(project, [rows[:2], rows[2:3], rows[3:6], rows[6:]], [50] * 4)
    assert largest_difference(project.update(), expected) < 1e-5


@pytest.mark.parametrize("streams", [False, True])
def test_a_run_in_tokens_resumes_to_the_same_bits(project, refusal, streams):
    project.use_model("v7", n_layer=1, vocab_size=256)
    Path("rows.jsonl").write_text("".join(json.dumps({"text": f"{n} " * (n % 7 + 1)}) + "\n" for n in range(12)))
    project.config["data"] = {"source": "json", "source_data_dir": "rows.jsonl", "tokenizer": "bytes"}
    project.config["data"] |= {"streaming": True} if streams else {"data_path": "built"}
    project.config["trainer"] |= BY_TOKENS | {"max_epochs": None, "max_steps": 6, "limit_val_batches": 0}
    project.save_to("whole", every_n_train_steps=2, save_top_k=-1).fit()
    tokens = [0, *project.logged("train/tok")]
    assert all(0 < after - before <= 50 for before, after in pairwise(tokens))
    resume = "--ckpt_path=whole/epoch=0-step=2.ckpt"
    project.save_to("resumed")
    if not streams:
        message = refusal(project.fit, resume, "--trainer.target_batch_tokens=60")
        assert "trained with 50 tokens a step, and this run has 60 tokens" in message
    project.fit(resume)
    assert largest_difference(project.update("resumed"), project.update("whole")) == 0


def test_validation_starts_before_training_and_covers_each_entry_of_a_datapack(project, capsys):
    project.use_model("v7", n_layer=1, vocab_size=256)
    entries = []
    for name in ("code", "old, prose"):
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"text": f"{name} {n}"}) + "\n" for n in range(5)))
        entries.append({"name": name, "source": "json", "source_data_dir": f"{name}.jsonl"})
    pack = {
        "datapack": {"data_path": "mixed", "mixing_mode": "concat"},
        "default": {"data_path": "parts", "tokenizer": "bytes"},
    }
    Path("pack.yml").write_text(yaml.safe_dump(pack | {"dataset": entries}))
    project.config["data"] = {"datapack_config_path": "pack.yml"}
    del project.config["trainer"]["num_sanity_val_steps"]
    project.save_to().fit("--auto-resume-ckpt-dir=auto")
    output = capsys.readouterr().out
    assert output.index("Batch:") < output.index("Validation loss before training") < output.index("after step 2")
    assert Log(project.run_folder / "metrics.csv").curves[VALIDATION_LOSS].steps.tolist() == [0, 2]
    test = list(api.prepare("config.yml").test)
    for name in ("code", "old, prose"):
        rows = [row for row in test if chr(row.tokens[0]) == name[0]]
        expected = [plain_loss(model, rows)[1] for model in (project.model(), project.model("saved"))]
        assert project.logged(f"validation/entry_loss/{name}") == pytest.approx(expected)
    project.fit("--auto-resume-ckpt-dir=auto", "--trainer.max_epochs=2")
    assert len(project.logged("validation/loss")) == 1
