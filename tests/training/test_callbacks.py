"""The callbacks that Lightning ships, and a user's own."""

import inspect
import re
import signal
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, callbacks

from infctx.cli import main
from infctx.training.callbacks.metrics import check_monitors
from infctx.weights.read import read_checkpoint
from tests.models import random_sample
from tests.project import SAVER, largest_difference

SHIPPED = {
    name for name, value in vars(callbacks).items() if inspect.isclass(value) and issubclass(value, Callback)
} - {"EarlyStopping", "ModelCheckpoint"}  # test_checkpoints.py has those.
REFUSED = {
    "BackboneFinetuning": {},
    "BaseFinetuning": {},
    "BasePredictionWriter": {},
    "BatchSizeFinder": {},
    "Checkpoint": {},
    "GradientAccumulationScheduler": {"scheduling": {1: 3}},
    "LearningRateFinder": {},
    "ModelPruning": {"pruning_fn": "l1_unstructured"},
    "OnExceptionCheckpoint": {"dirpath": "failed"},
    "ProgressBar": {},
    "SpikeDetection": {},
    "StochasticWeightAveraging": {"swa_lrs": 0.1},
}
# Those of one group can share a run.
HARMLESS = [
    {
        "Callback": {},
        "DeviceStatsMonitor": {},
        "LambdaCallback": {},
        "LearningRateMonitor": {"log_momentum": True},
        "ModelSummary": {},
        "ThroughputMonitor": {"batch_size_fn": "operator.truth"},
        "Timer": {"duration": "00:01:00:00"},
        "TQDMProgressBar": {},
    },
    {"RichModelSummary": {}, "RichProgressBar": {}},
]
AVERAGING = {"EMAWeightAveraging": {"decay": 0.6}, "WeightAveraging": {}}
RESUME = "--auto-resume-ckpt-dir=saved"


def use(project, stock, *own, folder="saved", **saver):
    entries = [{"class_path": f"lightning.pytorch.callbacks.{name}", "init_args": init} for name, init in stock.items()]
    entries += [{"class_path": f"tests.callbacks.{name}", "init_args": init} for name, init in own]
    project.config["trainer"]["callbacks"] = [*entries, {"class_path": SAVER, "init_args": {"dirpath": folder} | saver}]
    return project


def weights(path, entry="state_dict"):
    return {name: tensor.double() for name, tensor in read_checkpoint(Path(path))[entry].items()}


def mixture(folder, shares):
    """The weighted sum, in float64, of the weights that a run saved after the given steps."""
    saved = {step: weights(f"{folder}/step={step}.ckpt") for step in shares}
    return {name: sum(share * saved[step][name] for step, share in shares.items()) for name in saved[min(shares)]}


@pytest.fixture
def project(project):
    """Two epochs of two steps."""
    project.use_rows([random_sample(length) for length in (20, 6, 9, 17)], [random_sample(12, seed=8)])
    project.config["trainer"] |= {"max_epochs": 2, "target_batch_size": 2}
    project.config["model"] |= {"lr_init": 1e-2, "adam_eps": 1e-3}
    return project


def every_step(project, *flags):
    use(project, {}, folder="plain", filename="{step}", every_n_train_steps=1, save_top_k=-1).fit(*flags)


def test_every_callback_of_the_installed_lightning_is_covered():
    assert {*REFUSED, *AVERAGING}.union(*HARMLESS) == SHIPPED


@pytest.mark.parametrize("name", REFUSED)
def test_a_callback_that_cannot_work_is_refused_by_check(project, refusal, name):
    use(project, {name: REFUSED[name]})
    assert f"has {name}, which cannot work" in refusal(main, ["check", *project.arguments()])


@pytest.mark.parametrize(
    ("name", "flag", "message"),
    [
        ("StochasticWeightAveraging", "--trainer.devices=1", "Replace it with WeightAveraging"),
        ("LearningRateMonitor", "--trainer.logger=false", "trainer.logger is false"),
        ("EMAWeightAveraging", "--trainer.strategy=fsdp", "Set trainer.strategy to ddp"),
        ("EMAWeightAveraging", "--trainer.callbacks+=WeightAveraging", "2 callbacks of the kind WeightAveraging"),
    ],
)
def test_fit_refuses_before_training(project, refusal, name, flag, message):
    assert message in refusal(use(project, {name: REFUSED.get(name, {})}).fit, flag)
    assert not Path("saved").exists()


@pytest.mark.slow
def test_the_other_callbacks_change_nothing_and_resume(project, capsys):
    every_step(project)
    for index, group in enumerate(HARMLESS):
        capsys.readouterr()
        use(project, group, folder=f"run-{index}").fit("--trainer.max_steps=3")
        project.fit(f"--auto-resume-ckpt-dir=run-{index}")
        assert largest_difference(weights(f"run-{index}"), weights("plain")) == 0
        assert "Step 4/4: loss" in capsys.readouterr().out


@pytest.mark.parametrize("flags", [pytest.param([], marks=pytest.mark.slow), ["--model.lora_r=2"]])
@pytest.mark.slow
def test_ema_is_validated_and_exported_and_survives_a_stop(project, flags):
    every_step(project, *flags)
    ema = {"EMAWeightAveraging": {"decay": 0.6}}
    stop = ("Signal", {"number": int(signal.SIGTERM), "step": 2, "in_validation": True})
    with pytest.raises(SystemExit):
        use(project, ema, stop).fit(*flags)
    use(project, ema).fit(RESUME, *flags)
    expected = mixture("plain", {1: 0.6**3, 2: 0.4 * 0.6**2, 3: 0.4 * 0.6, 4: 0.4})
    assert largest_difference(weights("saved"), expected) < 1e-6
    assert largest_difference(weights("plain"), expected) > 1e-3
    assert largest_difference(weights("saved") | weights("saved", "current_model_state"), weights("plain")) == 0

    during_training = project.logged("validation/loss")[-1]
    main(["export", "saved/last.ckpt", "average.pth", "fp32"])
    project.validate("--model.load_model=average.pth")
    assert project.logged("validation/loss") == [pytest.approx(during_training, abs=1e-5)]


@pytest.mark.slow
@pytest.mark.slow
def test_check_counts_the_average(project, capsys):
    project.use_model("v7", n_embd=128)
    main(["check", *use(project, {"WeightAveraging": {}}).arguments()])
    output = capsys.readouterr().out
    project.fit()
    estimate = 1e6 * float(re.search(r"checkpoints of ([\d.]+) MB", output)[1])
    assert estimate == pytest.approx(Path("saved/last.ckpt").stat().st_size, rel=0.05)


@pytest.mark.slow
def test_the_settings_of_averaging(project, capsys):
    every_step(project)
    use(project, {"WeightAveraging": {"device": "cpu"}}, folder="mean", save_weights_only=True).fit()
    assert largest_difference(weights("mean"), mixture("plain", dict.fromkeys((1, 2, 3, 4), 0.25))) < 1e-6

    by_epoch = {"EMAWeightAveraging": {"decay": 0.6, "update_every_n_steps": 0, "update_starting_at_epoch": 0}}
    use(project, by_epoch).fit("--trainer.max_steps=1")
    assert largest_difference(weights("saved"), weights("plain/step=1.ckpt")) == 0  # Nothing is averaged yet.
    project.fit(RESUME, "--trainer.max_steps=3").fit(RESUME)
    assert largest_difference(weights("saved"), mixture("plain", {2: 0.6, 4: 0.4})) < 1e-6

    capsys.readouterr()
    use(project, {"EMAWeightAveraging": {}}, folder="dropped").fit("--trainer.max_steps=3")
    assert "will still make up 100% of the average" in capsys.readouterr().err
    use(project, {}, folder="dropped").fit("--auto-resume-ckpt-dir=dropped")
    assert largest_difference(weights("dropped"), weights("plain")) == 0


@pytest.mark.slow
def test_ema_under_ddp_resumes_to_the_bit(project):
    every_step(project)
    ema = {"EMAWeightAveraging": {"decay": 0.6}}
    use(project, ema, folder="whole", filename="{step}", every_n_train_steps=3, save_top_k=-1).start("ddp").wait()
    use(project, ema).start("ddp", "--ckpt_path=whole/step=3.ckpt").wait()
    assert largest_difference(weights("saved"), weights("whole")) == 0
    expected = mixture("plain", {1: 0.6**3, 2: 0.4 * 0.6**2, 3: 0.4 * 0.6, 4: 0.4})
    assert largest_difference(weights("saved"), expected) < 1e-5


def test_a_nan_validation_loss_at_the_end_is_a_failure(project, refusal, monkeypatch):
    """The callback is in the working directory, which only `python -m` would put on the path."""
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    Path("overflows.py").write_text(
        "from lightning.pytorch import Callback\n"
        "class InValidation(Callback):\n"
        "    def on_validation_start(self, trainer, module):\n"
        "        module.model.ln_out.register_forward_hook(lambda _, __, output: output * float('nan'))\n"
    )
    use(project, {}).config["trainer"]["callbacks"].append("overflows.InValidation")
    for _ in range(2):  # The second finds nothing to train.
        assert "validation loss is nan" in refusal(project.fit, RESUME, "--trainer.max_epochs=1")
    assert torch.tensor(read_checkpoint(Path("saved"))["infctx"]["validation_loss"]).isnan()


def test_a_run_in_which_no_row_is_trained_fails(project, refusal):
    project.use_rows([random_sample(40, masked=30)])
    assert "learned nothing" in refusal(project.fit, "--model.ctx_len_cutoffs=[20]", "--trainer.max_steps=1")


def test_a_run_that_gets_worse_says_so(project, capsys):
    stopper = {"class_path": "EarlyStopping", "init_args": {"monitor": "validation/loss", "min_delta": 1e9}}
    project.config["model"] |= {"lr_init": 1.0, "lr_final": -1}
    project.fit(
        "--run_name=worse",
        "--trainer.max_epochs=4",
        "--trainer.num_sanity_val_steps=null",
        f"--trainer.callbacks+={stopper}",
    )
    assert "(worse than before training)" in capsys.readouterr().out
    last = next(Path().rglob("last.ckpt"))
    assert last.with_name(read_checkpoint(last)["callbacks"]["CheckpointCallback"]["result"]).match("best-*.ckpt")


def test_every_logged_metric_can_be_monitored(project):
    project.fit("--trainer.max_steps=1")
    names = next(Path().rglob("metrics.csv")).read_text().partition("\n")[0].split(",")
    assert {"train/loss", "validation/loss"} < set(names)
    check_monitors([callbacks.EarlyStopping(name) for name in names])
