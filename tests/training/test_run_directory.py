"""Run folders, the saved config, the wandb run and the log level."""

import re
from pathlib import Path

import pytest
import yaml

from infctx.cli import main
from infctx.config.load import load_config
from infctx.errors import Mismatch, UserError, report_mismatch
from infctx.weights.read import read_checkpoint
from tests.models import worst_error

WANDB = {"class_path": "lightning.pytorch.loggers.WandbLogger", "init_args": {"offline": True}}
RESUME = "--auto-resume-ckpt-dir=auto"


def run(project, *flags, command="fit"):
    """Unlike `project.fit`, this leaves trainer.default_root_dir unset."""
    Path("config.yml").write_text(yaml.safe_dump(project.config))
    main([command, "-c", "config.yml", *flags])


def step_in(run_folder):
    return read_checkpoint(Path(run_folder, "checkpoints/last.ckpt"))["global_step"]


def saved(path):
    return yaml.safe_load(Path(path).read_text())


def test_a_layered_run_is_reproduced_by_its_saved_config_alone(project, refusal):
    project.config["model"] |= {"dropout": 0.1, "lr_init": 1}
    project.config["trainer"]["callbacks"] = {"class_path": "Timer", "init_args": {"duration": "00:01:00:00"}}
    project.config["data"]["multi_column_separator"] = "#"
    Path("base.yml").write_text(yaml.safe_dump(project.config))
    Path("top.yml").write_text("inherit: base.yml\nrun_name: 1e-4\nmodel: {lr_init: 20, lr_final: 30}")
    main(["validate", "-c", "top.yml", "--run_name=measured"])
    assert "validation/loss" in Path("runs/measured/lightning_logs/version_0/metrics.csv").read_text()
    main(["fit", "--model.lr_final=20", "-c", "top.yml", "--overwrite-checkpoints"])
    project.run_folder = Path("runs/1e-4/lightning_logs/version_0")
    assert project.logged("trainer/learning_rate") == [20]
    Path("base.yml").unlink()

    record = str(project.run_folder / "resolved-config.yaml")
    assert saved(record)["data"]["multi_column_separator"] == "#"
    assert "1e-4/checkpoints' holds the checkpoints of an earlier run" in refusal(main, ["fit", "-c", record])
    main(["fit", "-c", record, "--run_name=#007"])
    first, again = (project.update(f"runs/{name}/checkpoints/last.ckpt") for name in ("1e-4", "#007"))
    assert worst_error(again, first) == 0
    assert saved("runs/#007/lightning_logs/version_0/resolved-config.yaml") == saved(record) | {"run_name": "#007"}


@pytest.mark.slow
def test_a_named_run_resumes_and_keeps_each_record(project, capsys, monkeypatch):
    project.config |= {"run_name": "first", "run_dir": "out", "seed_everything": True}
    project.config["trainer"]["logger"] = False
    for epochs in (1, 2, 2, 3):
        monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
        run(project, RESUME, f"--trainer.max_epochs={epochs}")
        assert step_in("out/first") == epochs
    assert capsys.readouterr().err.count("There is no checkpoint") == 1
    run(project, RESUME, command="validate")
    records = {path.name: saved(path) for path in Path("out/first").glob("*.yaml")}
    assert records.pop("resolved-config-validate.yaml")
    assert {name: record["trainer"]["max_epochs"] for name, record in records.items()} == {
        "resolved-config.1.yaml": 1,
        "resolved-config.2.yaml": 2,
        "resolved-config.yaml": 3,
    }
    assert len({record["seed_everything"] for record in records.values()}) == 1


def test_what_the_config_places_stays_there(project):
    own = {"class_path": "CSVLogger", "init_args": {"save_dir": "own"}}
    project.save_to("saved").config["trainer"]["logger"] = [own, "CSVLogger"]
    run(project, "--run_dir=out")
    assert sorted(map(str, Path().rglob("metrics.csv"))) == [
        f"{folder}/lightning_logs/version_0/metrics.csv" for folder in ("out", "own")
    ]
    assert project.saved_steps()["last.ckpt"] == 1
    assert not Path("out/checkpoints").exists()


def test_a_logger_and_a_saver_from_flags_go_into_the_run_directory(project):
    run(project, "--run_name=a", "--trainer.logger=CSVLogger", "--trainer.callbacks.init_args.filename=mine")
    assert Path("runs/a/lightning_logs/version_0/metrics.csv").exists()
    assert Path("runs/a/checkpoints/mine.ckpt").exists()


@pytest.mark.slow
def test_a_resumed_run_continues_its_wandb_run(project):
    wandb = pytest.importorskip("wandb")
    project.config["trainer"]["logger"] = WANDB

    def wandb_id(name, epochs, *flags):
        try:
            run(project, f"--run_name={name}", f"--trainer.max_epochs={epochs}", *flags)
            assert wandb.run.name == name
            assert Path(wandb.run.dir).resolve().is_relative_to(project.folder / "runs" / name / "wandb")
            return wandb.run.id
        finally:
            wandb.finish()

    try:
        first = wandb_id("a", 1, RESUME)
        run(project, "--run_name=a", "--trainer.max_epochs=2", "--trainer.logger=false", RESUME)
        assert wandb_id("a", 3, RESUME, "--overwrite-checkpoints") == first
        assert wandb_id("branch", 4, "--ckpt_path=runs/a/checkpoints/last.ckpt") != first
        assert wandb_id("a", 4, RESUME, "--trainer.logger.init_args.id=mine") == "mine"
        assert wandb_id("a", 1, "--overwrite-checkpoints") not in (first, "mine")
    finally:
        wandb.teardown()
    assert not Path("wandb").exists()


@pytest.mark.slow
def test_a_deleted_wandb_run_or_a_missing_connection_does_not_block_resuming(project, monkeypatch, capsys):
    wandb = pytest.importorskip("wandb")
    project.config["trainer"]["logger"] = WANDB
    init = wandb.init

    def wandb_id(epochs, is_refused):
        def server(**arguments):
            if arguments.get("mode") != "offline" and is_refused(arguments["id"]):
                raise wandb.errors.CommError("refused")
            return init(**arguments)

        monkeypatch.setattr(wandb, "init", server)
        try:
            run(project, "--run_name=a", f"--trainer.max_epochs={epochs}", RESUME)
            assert step_in("runs/a") == epochs
            return wandb.run.id
        finally:
            wandb.finish()

    try:
        first = wandb_id(1, lambda _: False)
        second = wandb_id(2, lambda run_id: run_id == first)
        assert second != first
        assert wandb_id(3, lambda _: True) == second
    finally:
        wandb.teardown()
    errors = capsys.readouterr().err
    assert f"{first} cannot be continued" in errors
    assert list(Path(re.search("later, run: wandb sync (.*)", errors)[1]).glob(f"run-{second}.wandb"))


@pytest.mark.parametrize(
    ("kinds", "flags"),
    [(["lr_final", "tokenizer"], []), ([], ["lr_final", "tokenizer"]), (["lr_final"], ["tokenizer"])],
    ids=["list", "flags", "both"],
)
def test_allow_mismatch_adds_up_from_a_list_and_from_flags(project, kinds, flags):
    project.config["allow_mismatch"] = kinds
    with load_config(project.arguments(*(f"--allow_mismatch={kind}" for kind in flags))).applied():
        for kind in (Mismatch.LR_FINAL, Mismatch.TOKENIZER):
            report_mismatch(kind, "Fact.", "Remedy.")
        with pytest.raises(UserError, match="--allow_mismatch=resume_data"):
            report_mismatch(Mismatch.RESUME_DATA, "Fact.", "Remedy.")


@pytest.mark.parametrize(
    ("level", "shown"), [("debug", [1, 1, 1]), ("INFO", [0, 1, 1]), ("warning", [0, 0, 1]), ("error", [0, 0, 0])]
)
def test_the_log_level(project, capsys, level, shown):
    project.config["log_level"] = level
    run(project, "--run_name=a", RESUME, "--model.lr_final=60", "--allow_mismatch=lr_final")
    errors = capsys.readouterr().err
    assert [errors.count(text) for text in ("Applying the config", "no checkpoint in", "would RISE")] == shown
    for flags, count in (([], shown[2]), (["--log_level=warning"], 1)):
        run(project, "--model.load_model=typo.pth", *flags, command="prepare")
        assert capsys.readouterr().err.count("does not exist yet") == count


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--run_name=/abs", "no directory within run_dir"),
        ("--run_name=", "run_name is ''"),
        ("--run_name=" + "x" * 300, "Cannot write the run to"),
        ("--run_dir=model.pth/runs", "'model.pth' is a file"),
        ("--run_dir=s3://bucket", "local or mounted directory"),
        ("--log_level=loud", "log_level is 'loud'.*debug, info"),
        ("--trainer.run_name=a", "top level"),
    ],
)
def test_a_bad_run_key(project, refusal, flag, message):
    assert re.search(message, refusal(run, project, flag))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
def test_ranks_share_the_run_directory_and_the_wandb_run(project, strategy):
    project.config["run_name"] = "a"
    project.config["trainer"]["logger"] = WANDB
    for epochs in (1, 2):
        project.start(strategy, RESUME, f"--trainer.max_epochs={epochs}").wait()
        assert step_in("runs/a") == epochs
    ids = [path.name.rpartition("-")[2] for path in Path("runs/a/wandb").glob("offline-run-*")]
    assert ids == [ids[0]] * 2
