import csv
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
from infctx.figures import check_picture_path, new_figure, save_figure
from infctx.plot import logs
from infctx.plot.drawing import View, draw, smoothed, thinned
from infctx.plot.finding import find_stretches
from infctx.plot.joining import forced_into_one, runs_of
from infctx.plot.logs import GRADIENT_NORM, LOSS, METRICS, VALIDATION_LOSS, Curve, read_curves
from infctx.plot.summary import describe, names_of

TOKENS_PER_STEP = 1000


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def wandb():
    import wandb

    yield wandb
    wandb.teardown()


def start(first, last, run="a", drift=0.0, every=1, saves=None, rate=1e-3, tokens=TOKENS_PER_STEP, **config):
    """The log folder of one `fit`, laid out as Lightning does. `drift` sets its losses apart from other starts'."""
    home = Path("runs", run, "lightning_logs") if run else Path("lightning_logs")
    folder = home / f"version_{len(list(home.glob('version_*')))}"
    folder.mkdir(parents=True)
    with (folder / "metrics.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["step", *METRICS])
        writer.writeheader()
        for step in range(first, last + 1):
            values = [3 + 1 / step + drift, "", rate, 0.5, 2 + np.random.rand(), step * tokens]
            if step % every == 0:
                own = (step - first + 1) * tokens / 1000
                writer.writerow(dict(zip(["step", *METRICS], [step - 1, *values, own], strict=True)))
            if step % 5 == 0:
                writer.writerow({"step": step - 1, VALIDATION_LOSS: 4 - step / 100 + drift})
    saver = saves and {"class_path": "ModelCheckpoint", "init_args": {"dirpath": saves}}
    trainer = {"callbacks": saver, "log_every_n_steps": every}
    config = {"run_name": run, "seed_everything": 1, "trainer": trainer, "model": {"lr_init": rate}} | config
    (folder / "resolved-config.yaml").write_text(yaml.safe_dump(config))
    return folder


def runs(*names):
    return runs_of([stretch for name in names for stretch in find_stretches(str(name))])


def lineage(*names):
    return [[stretch.version for stretch in run.stretches] for run in runs(*names)]


def svg_texts(path):
    return [element.text for element in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


AUTO = {"auto_resume_ckpt_dir": "auto"}


class TestJoining:
    def test_steps_that_were_run_again_count_once_and_the_later_wins(self):
        start(1, 17, **AUTO)
        start(11, 12, drift=0.001, **AUTO)
        (run,) = runs("a")
        assert run.curves[LOSS].steps.tolist() == list(range(1, 13))
        assert run.curves[LOSS].values.tolist() == [3 + 1 / step + 0.001 * (step > 10) for step in range(1, 13)]
        assert run.curves[VALIDATION_LOSS].steps.tolist() == [5, 10]
        assert "version_1 continues version_0 from step 11, in place of its steps up to 17" in describe(run, "a")[1]

    def test_a_fresh_start_is_another_run(self):
        for first, last in ((1, 10), (11, 20), (1, 10), (11, 15)):
            start(first, last, **AUTO)
        assert lineage("a") == [[0, 1], [2, 3]]
        assert names_of(runs("a")) == ["a/version_1", "a/version_3"]

    @pytest.mark.parametrize("source", ["first", "./first/", "{cwd}/first", "/moved/since/first", "first/last.ckpt"])
    def test_of_runs_with_the_same_counts_the_checkpoint_folder_decides(self, source):
        start(1, 10, run=None, saves="first")
        start(1, 10, run=None, saves="second", rate=1e-4)
        start(11, 20, run=None, saves="third", ckpt_path=source.format(cwd=Path.cwd()))
        assert lineage(".") == [[1], [0, 2]]

    def test_checkpoints_beside_the_logs(self):
        start(1, 14, run=None)
        start(1, 14, run=None, drift=0.001)
        for drift in (0.002, 0.003):
            start(11, 13, run=None, drift=drift, auto_resume_ckpt_dir="lightning_logs/version_0/checkpoints")
        assert lineage(".") == [[1], [0, 3]]

    def test_branches_from_one_checkpoint_keep_their_own_curves(self):
        start(1, 20, run=None, saves="base")
        for name, rate in (("low", 1e-4), ("high", 1e-2)):
            start(11, 20, run=None, saves=name, rate=rate, ckpt_path="base/step=10.ckpt")
        assert lineage(".") == [[0], [0, 1], [0, 2]]

    @pytest.mark.parametrize(
        "other",
        [{"seed_everything": 2}, {"tokens": 1001}, {"drift": 0.5}, {"first": 30}, {"drift": 1e-3, "saves": "other"}],
        ids=str,
    )
    def test_what_speaks_against_a_join(self, other):
        start(1, 15, **AUTO)
        start(**{"first": 11, "last": 40, **AUTO} | other)
        assert lineage("a") == [[0], [1]]
        assert "--join" in describe(runs("a")[1], "a")[1]
        assert forced_into_one(find_stretches("a")).curves[LOSS].steps[[0, -1]].tolist() == [1, 40]

    def test_a_repeated_loss_shows_the_origin_of_a_copied_checkpoint(self):
        start(1, 15)
        start(1, 15, drift=0.001)
        (start(11, 20, ckpt_path="backup/kept.ckpt") / "resolved-config.yaml").write_text("{broken")
        assert lineage("a") == [[1], [0, 2]]

    @pytest.mark.parametrize("seed", range(6))
    def test_any_series_of_crashes_gives_each_logged_step_once(self, seed):
        random, every, saved = np.random.default_rng(seed), (1, 4, 10)[seed % 3], 0
        for _ in range(4):
            reached = saved + int(random.integers(10, 25))
            start(saved + 1, reached, every=every, **AUTO)
            saved = int(random.integers(max(1, saved), reached + 1))
        (run,) = runs("a")
        assert run.curves[LOSS].steps.tolist() == list(range(every, reached + 1, every))
        assert run.curves[VALIDATION_LOSS].steps.tolist() == list(range(5, reached + 1, 5))


class TestFinding:
    def test_the_ways_to_name_a_run(self):
        first, second = start(1, 10, **AUTO), start(11, 20, **AUTO)
        start(1, 0)  # As `validate` leaves.
        Path("runs/a/checkpoints").mkdir()
        Path("runs/a/checkpoints/last.ckpt").touch()
        Path("a").mkdir()
        places = ["", "lightning_logs", "checkpoints", "checkpoints/last.ckpt"]
        for name in ("a", ".", second, second / "metrics.csv", *(f"runs/a/{place}" for place in places)):
            assert lineage(name) == [[0, 1]]
        assert lineage(first) == [[0]]
        assert lineage(second, first, "a") == [[0, 1]]

    def test_a_checkpoint_folder_picks_its_own_run(self):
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
            (["online"], "has no metrics.csv, TensorBoard log or wandb log"),
            (["waiting"], "no training step yet"),
            (["table.csv"], "no column `step`"),
            (["runs/chat/lightning_logs/version_0/resolved-config.yaml"], "is no log"),
            (["chat", "--from_step=4"], "the logs end at step 3"),
            (["chat", "--label=x", "--label=y"], "2 times for 1 run: 'chat'"),
            (["chat", "-o", "table.csv"], "no name for a picture"),
        ],
    )
    def test_mistakes(self, refusal, arguments, message):
        start(1, 3, run="chat")
        start(1, 0, run="waiting")
        Path("runs/online/wandb").mkdir(parents=True)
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

    @pytest.mark.parametrize(("name", "extra"), [("events.out.tfevents.1", "tensorboard"), ("run-1.wandb", "wandb")])
    def test_other_loggers_files_need_their_extra(self, refusal, name, extra):
        Path(name).touch()
        absent = dict.fromkeys(("tensorboard.compat.proto.event_pb2", "wandb.proto.wandb_internal_pb2"))
        with mock.patch.dict(sys.modules, absent):
            assert f"pip install {extra}" in refusal(main, ["plot", "."])

    def test_a_damaged_log_leaves_the_other_runs_to_be_drawn(self, caplog):
        start(1, 3)
        (start(1, 3) / "metrics.csv").write_text("a,b\n")
        assert lineage("a") == [[0]]
        assert "A log is left out" in caplog.text

    @pytest.mark.slow
    def test_a_wandb_file_of_many_blocks_whole_cut_and_damaged(self, wandb, caplog):
        losses = [math.nan, math.inf, *np.random.default_rng(0).random(598)]
        with wandb.init(dir=".", name="named", config={"trainer": {"log_every_n_steps": 7}}) as logger:
            for step, loss in enumerate(losses):
                logger.log({LOSS: loss, "trainer/global_step": step, "note": "x" * (70_000 if step == 5 else step)})
        (run,) = runs(".")
        assert runs("wandb/latest-run") == [run]
        assert (names_of([run]), run.latest.log_interval) == (["named"], 7)
        np.testing.assert_array_equal(run.curves[LOSS].values, losses)

        content, file, counts = run.latest.file.read_bytes(), Path("copy.wandb"), []
        for size in (0, 3, 7, 2**15, 2**17, 2**17 + 3, 200_000):
            file.write_bytes(content[:size])
            counts.append(len(read := read_curves(file)[LOSS].values))
            np.testing.assert_array_equal(read, losses[: len(read)])
        assert counts == sorted(counts)
        assert 100 < counts[-1] < 600
        assert "damaged" not in caplog.text
        file.write_bytes(content[:200_000] + b"\xff" * 9 + content[200_009:])
        assert len(read_curves(file)[LOSS]) == counts[-1]
        assert "only its first part" in caplog.text

    @pytest.mark.slow
    def test_one_wandb_run_is_joined_across_steps_that_its_log_lost(self, wandb):
        for second, (name, steps) in enumerate([("a", range(10)), ("b", range(30)), ("a", range(25, 40))]):
            with wandb.init(dir=".", id=name, name=f"run {name}", config={"trainer": {}}) as logger:
                for step in steps:
                    logger.log({LOSS: 1.0, "trainer/global_step": step})
                folder = Path(logger.dir).parent
            folder.rename(f"wandb/{'offline-' * (second == 0)}run-20260101_00000{second}-{name}")
        other, resumed = runs(".")
        assert names_of([other, resumed]) == ["run b", "run a"]
        assert resumed.curves[LOSS].steps.tolist() == [*range(1, 11), *range(26, 41)]
        assert describe(resumed, "a")[1].endswith("from step 26. The log before it ends at step 10.")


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
        start(1, 10, **AUTO)
        start(11, 20, **AUTO)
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
    def test_any_text_is_drawn_as_typed_with_one_notice_at_most(self, caplog):
        figure, axes = new_figure(figsize=(2, 2))
        axes.plot([1, 500], label="_$\\wrong$ \U000f0000")
        axes.plot([1, 2])
        axes.set_yscale("log")
        legend = axes.legend()
        with warnings.catch_warnings(action="error"), caplog.at_level(logging.WARNING):
            save_figure(figure, "picture.PNG")
        assert [text.get_text() for text in legend.get_texts()] == ["_$\\wrong$ \U000f0000"]
        assert [record.getMessage()[:21] for record in caplog.records] == ["No installed font has"]
        assert Path("picture.PNG").read_bytes().startswith(b"\x89PNG")

    def test_a_failed_write_leaves_the_old_picture(self):
        Path("picture.svg").write_text("old")
        full = OSError(28, "No space left on device")
        with mock.patch.object(Path, "replace", side_effect=full), pytest.raises(UserError, match="No space left"):
            save_figure(new_figure()[0], "picture.svg")
        assert {path.name: path.read_text() for path in Path().iterdir()} == {"picture.svg": "old"}

    @pytest.mark.parametrize(("path", "message"), [(".", "is a folder"), ("file/a/b.png", "is not a folder")])
    def test_a_path_is_checked_beforehand(self, path, message):
        Path("file").touch()
        with pytest.raises(UserError, match=message):
            check_picture_path(path)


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
        fit(("Fail", {"step": 4}))
    with pytest.raises(SystemExit):
        fit(("Signal", {"number": int(signal.SIGTERM), "step": 6}))
    fit()
    (run,) = runs("real")
    assert [stretch.first_step for stretch in run.stretches] == [1, 4, 6]
    assert run.curves[LOSS].steps.tolist() == list(range(1, 9))
    assert run.curves[LOSS].values.tolist() == unbroken
    validation = run.curves[VALIDATION_LOSS]
    assert len(validation) >= 3
    for step, loss in zip(validation.steps, validation.values, strict=True):
        assert f"Validation loss after step {step}: {loss:.4f}" in printed
    with run.latest.file.open("ab") as file:
        file.write(b"3,0.12345678901234")
    main(["plot", "real", str(project.run_folder)])
    assert "real: steps 1 to 8" in capsys.readouterr().out
    assert Path("infctx-plot.png").read_bytes().startswith(b"\x89PNG")
