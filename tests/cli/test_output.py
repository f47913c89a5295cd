"""Screens and logs that fail, and text that must not drive the terminal."""

import csv
import errno
import logging
import os
import pty
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from lightning.pytorch.loggers import CSVLogger

from infctx.cli import main, run
from infctx.errors import UserError
from infctx.training.callbacks.loggers import start_loggers
from infctx.weights.read import read_checkpoint
from tests.models import random_sample
from tests.project import ROOT

INIT = ["init", "--n_layer=1", "--n_embd=64", "--vocab_size=bytes"]


@pytest.fixture
def project(project):
    project.use_rows([random_sample(9), random_sample(6)], [random_sample(5)])
    project.config["trainer"]["target_batch_size"] = 1
    return project


@contextmanager
def output_to(kind):
    """Both standard streams fail: as a pipe whose reader has gone, or as a file on a full disk."""
    if kind == "pipe":
        reader, writer = os.pipe()
        os.close(reader)
    else:
        writer = os.open("/dev/full", os.O_WRONLY)
    with (
        open(writer, "w") as output,
        open(os.dup(writer), "w", buffering=1) as errors,
        mock.patch.multiple(sys, stdout=output, stderr=errors),
    ):
        yield


def status_of(command, *arguments):
    with pytest.raises(SystemExit) as stop:
        command(*arguments)
    return stop.value.code


@pytest.mark.parametrize(("kind", "status"), [("pipe", 141), ("disk", 2)])
def test_a_command_does_its_work_and_reports_lost_output(project, kind, status):
    for arguments in ([*INIT, "new.pth"], ["evaluate", "model.pth", "-c", project.arguments()[1], "--json"]):
        with output_to(kind):
            assert status_of(main, arguments) == status
    assert Path("new.pth").exists()


def test_a_run_outlives_its_screen_and_its_logger(project):
    project.config["model"] |= {"substep_logging": True}
    with output_to("pipe"), mock.patch.object(CSVLogger, "log_metrics", side_effect=ValueError("down")) as failing:
        project.fit()
    assert failing.called
    assert read_checkpoint(project.last_checkpoint)["global_step"] == 2


def test_ctrl_c_keeps_its_status_when_the_reader_has_died_of_it(project):
    project.save_to("saved", ("Signal", {"number": int(signal.SIGINT), "step": 2}))
    with output_to("pipe"):
        assert status_of(project.fit, "--trainer.max_epochs=2") == 130
    assert project.saved_steps()["last.ckpt"] == 2


@pytest.mark.slow
def test_a_run_outlives_its_terminal(project):
    Path("waits.py").write_text(
        "import os, time\n"
        "from lightning.pytorch import Callback\n"
        "class ForHangup(Callback):\n"
        "    def on_train_batch_end(self, *_):\n"
        "        open('waiting', 'w').close()\n"
        "        while os.isatty(0):\n"
        "            time.sleep(0.01)\n"
    )
    window, terminal = pty.openpty()
    arguments = ["fit", *project.arguments("--trainer.callbacks=waits.ForHangup")]
    with subprocess.Popen(
        [sys.executable, ROOT / "lightning_trainer.py", *arguments], preexec_fn=lambda: os.login_tty(terminal)
    ) as process:
        try:
            while not Path("waiting").exists() and process.poll() is None:
                time.sleep(0.05)
            os.close(terminal)
            os.close(window)
            assert process.wait(120) == 0
        finally:
            process.kill()
    assert read_checkpoint(project.last_checkpoint)["global_step"] == 2


def test_a_csv_log_loses_no_row_to_a_disk_that_is_full_for_a_while(tmp_path):
    logger = CSVLogger(tmp_path)
    start_loggers(SimpleNamespace(loggers=[logger]))
    path, limits = Path(logger.log_dir, "metrics.csv"), resource.getrlimit(resource.RLIMIT_FSIZE)
    rows = [{"loss": 1.5}, {"loss": 2.5}, {"new": 3.5}, {"loss": 4.5}]
    for step, row in enumerate(rows):
        logger.log_metrics(row, step)
        if step in (1, 2):
            before = path.read_bytes()
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 3, limits[1]))
            try:
                with pytest.raises(Exception, match="too large"):
                    logger.experiment.save()
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert path.read_bytes() == before
        else:
            logger.save()
    with path.open() as file:
        logged = [{name: float(text) for name, text in row.items() if text} for row in csv.DictReader(file)]
    assert logged == [row | {"step": step} for step, row in enumerate(rows)]


@pytest.mark.parametrize("command", ["check", "fit"])
def test_a_log_directory_that_cannot_be_written_is_an_error_at_the_start(project, refusal, command):
    with mock.patch("tempfile.TemporaryFile", side_effect=OSError(errno.EROFS, "Read-only file system")):
        message = refusal(main, [command, *project.arguments()])
    assert "Cannot write logs to 'run1/lightning_logs': Read-only file system" in message


def test_without_a_bar_the_losses_are_plain_lines_and_names_are_escaped(project, capsys):
    name = "\x1b]0;title\x07[1].pth"
    main([*INIT, name])
    Path("model.pth").replace(name)
    project.fit("--trainer.enable_progress_bar=false", f"--model.load_model={name}")
    assert status_of(project.fit, "--model.load_model=model.pth", f"--data.data_path={name}") == 2
    out, err = capsys.readouterr()
    for step, loss in enumerate(project_losses(), 1):
        assert f"\nStep {step}/2: loss {loss:.3f}, " in out
    assert "\nValidation loss after step 2: " in out
    assert out.count(r"\x1b]0;title\x07") == 2
    assert not set(out + err) & set("\x1b\x07\r")


def project_losses():
    with Path("run1/lightning_logs/version_0/metrics.csv").open() as file:
        return [float(row["train/loss"]) for row in csv.DictReader(file) if row["train/loss"]]


def test_errors_and_warnings_are_escaped(capsys):
    def command(_):
        logging.getLogger("infctx.data").warning("speaker \x1b[2J")
        raise UserError("file \x9b2J\r\udcff")

    assert status_of(run, command, []) == 2
    assert capsys.readouterr().err == "Note: speaker \\x1b[2J\nError: file \\x9b2J\\r\\udcff\n"


@pytest.mark.parametrize("size", ["--n_layer=100000000", "--n_embd=6400000", f"--vocab_size={10**30}"])
def test_a_model_too_large_for_memory_is_refused(tmp_path, refusal, size):
    assert "Lower --n_layer" in refusal(main, [*INIT, size, str(tmp_path / "huge.pth")])
