import csv
import itertools
import json
import logging
import math
import os
import signal
import sys
import warnings
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml

from infctx.cli import main
from infctx.errors import UserError
from infctx.figures import check_plot_path, new_figure, save_figure
from infctx.plot import logs
from infctx.plot.draw import View, draw, smoothed, thinned
from infctx.plot.logs import GRADIENT_NORM, LOSS, METRICS, VALIDATION_LOSS, Curve, Log
from infctx.plot.runs import describe, find_runs, names_of

TOKENS_PER_STEP = 1000
CLOCK = itertools.count()


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def wandb():
    import wandb

    yield wandb
    wandb.teardown()


def start(first, last, run="a", after=None, drift=0.0, every=1, saves=None, has_id=True):
    """Write the logs of one `fit`, resumed from a checkpoint of the start `after`. `drift` shifts its losses."""
    home = Path("runs", run, "lightning_logs") if run else Path("lightning_logs")
    directory = home / f"version_{len(list(home.glob('version_*')))}"
    directory.mkdir(parents=True)
    with (directory / "metrics.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["step", *METRICS])
        writer.writeheader()
        for step in range(first, last + 1):
            values = [3 + 1 / step + drift, "", 1e-3, 0.5, 2 + np.random.rand(), step * TOKENS_PER_STEP]
            if step % every == 0:
                writer.writerow(dict(zip(["step", *METRICS], [step - 1, *values], strict=True)))
            if step % 5 == 0:
                writer.writerow({"step": step - 1, VALIDATION_LOSS: 4 - step / 100 + drift})
    if has_id:
        now = f"{next(CLOCK):09}"
        record = json.loads((after / "run-id.json").read_text()) if after else {"id": now, "starts": []}
        record |= {"resumed_at": first - 1, "checkpoint_dir": saves and os.path.realpath(saves)}
        (directory / "run-id.json").write_text(json.dumps(record | {"starts": [*record["starts"], now]}))
    return directory


def runs(*names, join=False):
    return find_runs([str(name) for name in names], join)


def lineage(*names, join=False):
    return [[int(log.name.removeprefix("version_")) for log in run.logs] for run in runs(*names, join=join)]


def read_curves(file):
    return Log(file).curves


def svg_texts(path):
    return [element.text for element in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


class TestJoining:
    def test_steps_that_were_run_again_count_once_and_the_later_wins(self):
        start(11, 12, after=start(1, 17), drift=0.001)
        (run,) = runs("a")
        assert run.curves[LOSS].steps.tolist() == list(range(1, 13))
        assert run.curves[LOSS].values.tolist() == [3 + 1 / step + 0.001 * (step > 10) for step in range(1, 13)]
        assert run.curves[VALIDATION_LOSS].steps.tolist() == [5, 10]
        assert "version_1 continues version_0 from step 11, in place of its steps up to 17" in describe(run, "a")[1]

    def test_a_fresh_start_is_another_run(self):
        for last in (20, 15):
            start(11, last, after=start(1, 10))
        assert lineage("a") == [[0, 1], [2, 3]]
        assert names_of(runs("a")) == ["a/version_1", "a/version_3"]

    def test_going_back_to_a_checkpoint_gives_up_the_logs_after_it_unless_they_are_named(self):
        base = start(1, 20)
        low, high = start(11, 30, after=base), start(11, 15, after=base)
        assert lineage("a") == [[0, 2]]
        assert "version_1 is left out" in describe(runs("a")[0], "a")[2]
        assert lineage(low, high) == lineage(low, "a") == [[0, 1], [0, 2]]
        assert not any(run.abandoned for run in runs(low, "a"))
        start(31, 40, after=low)
        assert lineage("a") == [[0, 1, 3]]

    def test_a_log_that_is_gone_leaves_a_gap(self):
        middle = start(11, 25, after=start(1, 10))
        start(26, 40, after=middle)
        (middle / "metrics.csv").unlink()
        assert describe(*runs("a"), "a")[1].endswith("from step 26. The log before it ends at step 10.")

    def test_logs_in_other_directories_are_joined_when_named(self):
        start(11, 20, run="moved", after=start(1, 10))
        assert "--join" in describe(*runs("moved"), "moved")[1]
        assert lineage("moved", "a") == [[0, 0]]

    def test_logs_without_an_id_are_joined_only_on_request(self):
        for index in range(11):
            start(10 * index + 1, 10 * index + 15, has_id=False)
        (Path("runs/a/lightning_logs/version_1") / "run-id.json").write_text("{broken")
        assert lineage("a") == [[index] for index in range(11)]
        assert ["--join" in describe(run, "a")[-1] for run in runs("a")[:2]] == [False, True]
        (run,) = runs("a", join=True)
        assert run.curves[LOSS].steps.tolist() == list(range(1, 116))

    @pytest.mark.parametrize("seed", range(6))
    def test_any_series_of_crashes_gives_each_logged_step_once(self, seed):
        random, every, saved = np.random.default_rng(seed), (1, 4, 10)[seed % 3], 0
        previous = None
        for _ in range(4):
            reached = saved + int(random.integers(10, 25))
            previous = start(saved + 1, reached, after=previous, every=every)
            saved = int(random.integers(max(1, saved), reached + 1))
        (run,) = runs("a")
        assert run.curves[LOSS].steps.tolist() == list(range(every, reached + 1, every))
        assert run.curves[VALIDATION_LOSS].steps.tolist() == list(range(5, reached + 1, 5))


class TestFinding:
    def test_the_ways_to_name_a_run(self):
        first = start(1, 10)
        second = start(11, 20, after=first)
        start(1, 0)  # As `validate` leaves.
        Path("runs/a/checkpoints").mkdir()
        Path("runs/a/checkpoints/last.ckpt").touch()
        Path("a").mkdir()
        places = ["", "lightning_logs", "checkpoints", "checkpoints/last.ckpt"]
        for name in ("a", ".", second, second / "metrics.csv", *(f"runs/a/{place}" for place in places)):
            assert lineage(name) == [[0, 1]]
        assert lineage(first) == [[0]]
        assert lineage(second, first, "a") == [[0, 1]]

    def test_a_checkpoint_directory_picks_its_own_run(self):
        for name in ("first", "second"):
            start(1, 3, run=None, saves=name)
        Path("second/last.ckpt").mkdir(parents=True)
        assert lineage("second") == [[1]]

    def test_names_are_as_long_as_they_need_to_be(self):
        for name in ("sweep/1", "sweep/2", "other/1"):
            start(1, 3, run=name)
        assert names_of(runs("sweep")) == ["1", "2"]
        assert names_of(runs("runs")) == ["other/1", "sweep/1", "sweep/2"]

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            (["chta"], "Did you mean 'chat'?"),
            (["empty"], "has no metrics.csv or TensorBoard log"),
            (["online"], "View them at https://wandb.ai"),
            (["waiting"], "no training step yet"),
            (["table.csv"], "no column `step`"),
            (["runs/chat/lightning_logs/version_0/run-id.json"], "is not a log"),
            (["chat", "--from_step=4"], "the logs end at step 3"),
            (["chat", "--label=x", "--label=y"], "2 times for 1 run: 'chat'"),
            (["chat", "-o", "table.csv"], "not a name for a plot"),
        ],
    )
    def test_mistakes(self, refusal, arguments, message):
        start(1, 3, run="chat")
        start(1, 0, run="waiting")
        Path("runs/empty").mkdir()
        Path("runs/online/wandb/run-1").mkdir(parents=True)
        Path("runs/online/wandb/run-1/run-1.wandb").touch()
        Path("table.csv").write_text("a,b\n1,2\n")
        assert message in refusal(main, ["plot", *arguments])
        assert sorted(os.listdir()) == ["runs", "table.csv"]


class TestReading:
    def test_a_log_that_is_cut_anywhere_gives_its_whole_rows(self, monkeypatch):
        monkeypatch.setattr(logs, "_BLOCK_BYTES", 8)
        text, file = "step,run-train/loss\r\n0,2.25\r\n1,\r\n1,nan\r\n2,1.125\r\n", Path("metrics.csv")
        for size in range(len(text) + 1):
            file.write_bytes(text[:size].encode())
            whole = [value for value in (2.25, math.nan, 1.125) if f"{value}\r\n" in text[:size]]
            np.testing.assert_array_equal(read_curves(file)[LOSS].values, whole)

    def test_damaged_rows_are_counted(self, caplog):
        (file := Path("metrics.csv")).write_text("step,epoch,train/loss\n0,0,2\n1,0\n2,0,1\n")
        assert read_curves(file)[LOSS].steps.tolist() == [1, 3]
        assert "1 damaged row(s)" in caplog.text

    def test_event_files_need_tensorboard(self, refusal):
        Path("events.out.tfevents.1").touch()
        with mock.patch.dict(sys.modules, {"tensorboard.compat.proto.event_pb2": None}):
            assert "pip install tensorboard" in refusal(main, ["plot", "."])

    def test_a_run_with_only_wandb_logs_gets_a_warning_beside_other_runs(self, caplog):
        start(1, 3)
        for run in ("a", "old"):
            Path("runs", run, "wandb/run-1").mkdir(parents=True)
            Path("runs", run, "wandb/run-1/run-1.wandb").touch()
        assert (lineage("a"), caplog.text) == ([[0]], "")
        assert lineage("runs") == [[0]]
        assert "only wandb logs" in caplog.text

    def test_a_damaged_log_leaves_the_other_runs_to_be_drawn(self, caplog):
        start(1, 3)
        (start(1, 3) / "metrics.csv").write_text("a,b\n")
        assert lineage("a") == [[0]]
        assert "A log is left out" in caplog.text


class TestDrawing:
    def test_thinning_keeps_every_spike_of_a_million_steps(self):
        values = np.random.default_rng(0).random(1_000_000)
        values[[17, 500_000, 999_998]] = 9, -9, 1e30
        curve = Curve(np.arange(len(values)) + 1, values)
        thin = thinned(curve)
        assert len(thin) < 3000
        assert {1, 18, 500_001, 999_999, 1_000_000} <= set(thin.steps.tolist())
        assert np.abs(smoothed(curve, 1001, np.mean).values[1:-2] - 0.5).max() < 0.06

    def test_smoothing_is_a_centred_mean(self):
        values = np.random.default_rng(0).random(50)
        smooth = smoothed(Curve(np.arange(50), values), 7, np.mean).values
        np.testing.assert_allclose(smooth[3:-3], np.convolve(values, np.ones(7) / 7, "valid"))
        np.testing.assert_allclose(smooth[[0, 1, -1]], [values[0], values[:3].mean(), values[-4:].mean()])

    def test_the_panels_show_the_logged_values_by_tokens(self):
        start(11, 20, after=start(1, 10))
        (run,) = runs("a")
        run.curves[GRADIENT_NORM].values[11] = math.inf
        loss, validation, rate, norm, speed = draw([run], ["a"], View(by_tokens=True, window=5, from_step=6)).axes
        raw, smooth, resumed = loss.lines
        np.testing.assert_allclose(raw.get_xydata(), [(1000 * step, 3 + 1 / step) for step in range(6, 21)])
        assert smooth.get_ydata()[2] == pytest.approx(raw.get_ydata()[:5].mean())
        assert resumed.get_xdata()[0] == 10_000
        np.testing.assert_allclose(validation.lines[0].get_xydata(), [(10_000, 3.9), (15_000, 3.85), (20_000, 3.8)])
        assert set(rate.lines[0].get_ydata()) == {1e-3}
        assert norm.lines[2].get_xdata().tolist() == [12_000]
        assert 2000 <= min(speed.lines[0].get_ydata()) <= max(speed.lines[0].get_ydata()) <= 3000

    def test_one_step_beside_a_run_of_nans(self, capsys):
        start(1, 1, run="_$x^$")
        start(1, 4, run="中文\x1b", drift=math.nan)
        with warnings.catch_warnings(action="error"):
            main(["plot", "runs", "-o", "new/plot.svg"])
        assert {"_$x^$", "中文\\x1b", "NaN or infinite", "no values"} <= set(svg_texts("new/plot.svg"))
        assert capsys.readouterr().out.splitlines() == [
            "_$x^$: step 1, loss 4 at the end.",
            "中文\\x1b: steps 1 to 4.",
            "  4 step(s) had a NaN or infinite loss or gradient, first step 1.",
            "Wrote new/plot.svg.",
        ]


class TestFigures:
    def test_any_text_is_drawn_as_typed_with_one_warning_at_most(self, caplog):
        figure, axes = new_figure(figsize=(2, 2))
        lines = axes.plot([1, 500], label="_$\\wrong$ \U000f0000")
        axes.set_yscale("log")
        legend = axes.legend(handles=lines)
        with warnings.catch_warnings(action="error"), caplog.at_level(logging.WARNING):
            save_figure(figure, "plot.PNG")
        assert [text.get_text() for text in legend.get_texts()] == ["_$\\wrong$ \U000f0000"]
        assert [record.getMessage()[:21] for record in caplog.records] == ["The plot's fonts lack"]
        assert all(label.get_parse_math() for label in axes.get_yticklabels())
        assert Path("plot.PNG").read_bytes().startswith(b"\x89PNG")

    def test_a_failed_write_leaves_the_old_plot(self):
        Path("plot.svg").write_text("old")
        full = OSError(28, "No space left on device")
        with mock.patch.object(Path, "replace", side_effect=full), pytest.raises(UserError, match="No space left"):
            save_figure(new_figure()[0], "plot.svg")
        assert {path.name: path.read_text() for path in Path().iterdir()} == {"plot.svg": "old"}

    @pytest.mark.parametrize(("path", "message"), [(".", "is a directory"), ("file/a/b.png", "is a file")])
    def test_a_path_is_checked_beforehand(self, path, message):
        Path("file").touch()
        with pytest.raises(UserError, match=message):
            check_plot_path(path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "loggers",
    [None, ["TensorBoardLogger"], ["WandbLogger"], ["WandbLogger", "TensorBoardLogger", "CSVLogger"]],
    ids=str,
)
def test_a_real_run_that_crashed_and_was_stopped_has_the_curves_of_an_unbroken_one(project, capsys, wandb, loggers):
    project.config["trainer"] |= {"max_epochs": 4, "target_batch_size": 2}
    project.fit()
    printed = capsys.readouterr().out
    unbroken = project.logged(LOSS)

    def fit(*callbacks):
        project.save_to(None, *callbacks, every_n_train_steps=2).config["trainer"]["logger"] = loggers
        Path("config.yml").write_text(yaml.safe_dump(project.config))
        try:
            main(["fit", "-c", "config.yml", "--run_name=real", "--auto-resume-ckpt-dir=auto"])
        finally:
            wandb.finish()  # As the end of the process would.

    with pytest.raises(ZeroDivisionError):
        fit(("FailInUpdate", {"step": 4}))  # Nothing can be saved, so step 3 is run again.
    with pytest.raises(SystemExit):
        fit(("Signal", {"number": int(signal.SIGTERM), "step": 6}))
    fit()
    (run,) = runs("real")
    assert [log.first_step for log in run.logs] == [1, 3, 6]
    assert run.curves[LOSS].steps.tolist() == list(range(1, 9))
    assert run.curves[LOSS].values.tolist() == unbroken
    validation = run.curves[VALIDATION_LOSS]
    assert len(validation) >= 3
    for step, loss in zip(validation.steps, validation.values, strict=True):
        assert f"Validation loss after step {step}: {loss:.4f}" in printed
    assert all(log.is_csv for log in run.logs)
    with run.logs[-1].path.open("ab") as file:
        file.write(b"3,0.12345678901234")
    main(["plot", "real", str(project.run_folder)])
    assert "real: steps 1 to 8" in capsys.readouterr().out
    assert Path("infctx-plot.png").read_bytes().startswith(b"\x89PNG")
    if loggers == ["TensorBoardLogger"]:
        assert sorted(os.listdir("runs/real/lightning_logs")) == ["version_0", "version_1", "version_2"]
        for log in run.logs:
            log.path.unlink()
        assert runs("real")[0].curves[LOSS].values.tolist() == unbroken


@pytest.mark.slow
def test_only_a_resumed_run_keeps_its_id(project):
    project.save_to(None, every_n_train_steps=1).config["trainer"] |= {"target_batch_size": 2, "logger": None}
    Path("config.yml").write_text(yaml.safe_dump(project.config))

    def fit(name, steps, *flags):
        main(["fit", "-c", "config.yml", f"--run_name={name}", f"--trainer.max_steps={steps}", *flags])
        return runs(name)[-1].logs[-1].record

    first = fit("a", 1)
    resumed = fit("a", 2, "--auto-resume-ckpt-dir=auto")
    branch = fit("b", 3, "--ckpt_path=runs/a/checkpoints/last.ckpt", "--trainer.max_epochs=2")
    overwritten = fit("a", 1, "--overwrite-checkpoints")
    assert resumed.id == first.id
    assert len({first.id, branch.id, overwritten.id}) == 3
    assert [record.resumed_at for record in (first, resumed, branch, overwritten)] == [0, 1, 2, 0]
    assert lineage("a") == [[0, 1], [2]]
    with Path("runs/a/lightning_logs/version_1/metrics.csv").open() as file:
        assert all(math.isfinite(float(text)) for row in csv.DictReader(file) for text in row.values() if text)
