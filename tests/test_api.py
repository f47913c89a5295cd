"""The Python API, and the examples on its page."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from datasets import Dataset, DatasetDict
from lightning.pytorch import Callback
from torch.nn.functional import cross_entropy

import infctx
from infctx import api
from infctx.weights.read import read_weights
from tests.models import worst_error
from tests.project import ROOT

EXAMPLES = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/python.md").read_text())
SCRIPT = next(example for example in EXAMPLES if example.startswith("# train.py"))
ROWS = [{"text": "The pine bears cones, and keeps its needles all year."}, {"text": "The oak bears acorns."}]
HELD_OUT = [{"text": "The fir bears cones."}]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Only the rows go there. An empty cache would make every test compile the kernels."""
    monkeypatch.setattr("infctx.data.in_memory.cache_directory", lambda: tmp_path / "cache")


@pytest.fixture
def config(project):
    """Has no `data:` section."""
    project.use_model("v7", vocab_size=256)
    return {key: value for key, value in project.config.items() if key != "data"}


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_the_examples_of_the_page_run(project):
    names = {}
    for example in EXAMPLES:
        if example != SCRIPT:
            exec(example, names)
    assert names["answer"] == " acorns."
    assert len(names["record"].losses) == 4
    assert names["logits"].shape == (1, 1, 256)


@pytest.mark.slow
def test_the_script_for_several_devices_runs(project):
    Path("config.yml").write_text(yaml.safe_dump(project.config))
    Path("train.py").write_text(SCRIPT)
    python("train.py")
    infctx.load_model("from-two-devices.pth")


def test_an_objective_and_a_callback_act_as_in_a_plain_loop(config):
    def smoothed(logits, targets):
        return cross_entropy(logits, targets, label_smoothing=0.2, reduction="none")

    class SmoothedMeanOfRows(api.Objective):
        def example_weights(self, examples, score):
            return [16 / len(example) for example in examples]

        def loss(self, hidden, head_weight, tokens):
            return (smoothed(hidden @ head_weight.T, tokens.targets) * tokens.weights).sum()

    class StopAfterThreeSteps(Callback):
        def on_train_batch_end(self, trainer, *_):
            losses.append(float(trainer.callback_metrics["train/loss"]))
            trainer.should_stop = len(losses) == 3

    overrides = {"trainer.precision": 64, "trainer.max_epochs": 10, "trainer.target_batch_size": 2}
    overrides |= {"model.optimizer": "torch.optim.SGD", "model.lr_init": 0.1, "model.layerwise_lr": False}
    config, losses = api.load_config(config, overrides), []
    data = api.prepare(config, rows=ROWS, validation_rows=HELD_OUT)
    result = api.train(
        config, rows=ROWS, validation_rows=HELD_OUT, callbacks=[StopAfterThreeSteps()], objective=SmoothedMeanOfRows()
    )

    model = infctx.load_model("model.pth", dtype=torch.float64, wkv_backend="reference")
    start = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    samples, expected_losses = [torch.tensor(sample.tokens).long() for sample in data.train], []
    assert min(map(len, samples)) > config.model.ctx_len
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        means = [smoothed(model(tokens[None, :-1], None)[0][0], tokens[1:]).mean() for tokens in samples]
        loss = 16 * sum(means) / sum(len(tokens) - 1 for tokens in samples)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected_losses.append(loss.item())

    trained = read_weights(result.last_checkpoint)
    expected = {name: weight.detach() - start[name] for name, weight in model.named_parameters()}
    assert result.steps == 3
    assert losses == pytest.approx(expected_losses, rel=1e-6)  # Lightning logs in fp32.
    assert worst_error({name: trained[name] - start[name] for name in start}, expected) < 1e-9


def test_rows_in_any_form_give_the_same_data_and_loss(config):
    data = api.prepare(config, rows=ROWS, validation_rows=HELD_OUT)
    splits = DatasetDict(train=Dataset.from_list(ROWS), test=Dataset.from_list(HELD_OUT))
    assert (len(data.train), len(data.test)) == (2, 1)
    assert api.prepare(config, rows=splits).directory == data.directory
    assert api.prepare(config | {"data": {"max_token_size": 30}}, rows=splits).directory != data.directory
    loss = api.evaluate("model.pth", rows=splits["test"]).loss
    assert api.validate(config, rows=splits).loss == pytest.approx(loss)


def test_a_config_may_be_a_path_a_dictionary_or_an_object(config, capsys):
    config["data"] = {"tokenizer": "bytes", "chat_user_prefix": "Asker: "}
    Path("chat.yml").write_text(yaml.safe_dump(config))
    for form in ("chat.yml", Path("chat.yml"), config, api.load_config(config)):
        api.generate("model.pth", [{"role": "user", "content": "Hello"}], max_tokens=1, config=form)
        assert "Asker: MESSAGE" in capsys.readouterr().err
        assert api.passkey("model.pth", lengths=[200], depths=[0], trials=1, config=form).tokenizer == "bytes"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda config: api.train(config), "data_path is not set"),
        (lambda config: api.train(config, validation_rows=ROWS), "needs rows"),
        (lambda config: api.train(config | {"data": {"source": "text"}}, rows=ROWS), "Both rows and data.source"),
        (lambda config: api.train(config | {"data": {"data_path": "data"}}, rows=ROWS), "another program saved"),
        (lambda config: api.train(None), "The config is None"),
        (lambda config: api.train(config, rows=ROWS, objective=api.Objective), "Pass an instance of api.Objective"),
        (lambda config: api.train(config, rows=ROWS, objective="dpo"), "set model.objective"),
        (lambda config: api.train(config, rows=ROWS, callbacks=Callback()), "Pass a list of Callback instances"),
        (lambda config: api.validate(config, rows=ROWS, callbacks=[Callback]), "Pass a list of Callback instances"),
        (lambda config: api.evaluate(infctx.load_model("model.pth"), rows=ROWS), "class RWKV. Pass the path"),
        (lambda config: api.generate("model.pth", None), "The prompt is None"),
        (lambda config: api.export(None, "best.pth"), "The model is None"),
        (lambda config: api.prepare(config, rows=["text"]), "Row 1 of the training rows"),
        (lambda config: api.evaluate("model.pth"), "Neither data.source"),
        (lambda config: api.evaluate("model.pth", ROWS), "Pass rows as rows="),
        (lambda config: api.evaluate("model.pth", "config.yml"), "a config as config="),
        (lambda config: api.evaluate("model.pth", rows={"train": ROWS}), "one Dataset"),
        (lambda config: api.export("missing.ckpt"), "missing.ckpt"),
        (lambda config: api.init("new.pth", n_layer=0, n_embd=64, vocab_size=256), "n_layer"),
    ],
)
def test_a_mistake_is_a_user_error(config, call, message):
    with pytest.raises(api.UserError, match=message):
        call(config)


def test_a_script_sees_warnings_and_needs_no_torch_for_data_or_config_errors(project):
    script = f"""
import contextlib, os, sys
from infctx import api
os.environ["INFCTX_CACHE_DIR"] = "cache"
for config in ({{"model": {{"ctx_length": 8}}}}, {{}}):
    with contextlib.suppress(api.UserError):
        api.train(config)
for level in ("info", "error"):
    config = {{"log_level": level, "model": {{"load_model": level + ".pth"}}, "data": {{"tokenizer": "bytes"}}}}
    api.prepare(config, rows={ROWS}, validation_rows={HELD_OUT})
assert "torch" not in sys.modules
"""
    shown = python("-c", script).stderr
    assert "'info.pth' does not exist yet" in shown
    assert "error.pth" not in shown


def test_every_public_name_exists():
    assert all(getattr(api, name).__name__ == name for name in api.__all__)
