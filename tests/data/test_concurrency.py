"""Several `infctx prepare` processes on one data_path."""

import os
import shutil
import subprocess
import sys

import pytest
import yaml

from infctx.cli import main
from tests.project import slow

PREPARE = """
import sys
from infctx.cli import main
from infctx import files

def pause(_):
    print("Paused", file=sys.stderr, flush=True)
    sys.stdin.read()

files._SILENT_SECONDS = 0
if {paused}:
    files.fsync = pause
main(["prepare", "-c", "config.yaml"])
"""


@pytest.fixture(params=["one source", slow("datapack")])
def start(request, project):
    project.write_texts("aa", "bb", "cc")
    config = {"data": project.keys()}
    if request.param == "datapack":
        entry = project.keys(data_path=str(project.root / "part"))
        config = {"datapack": {"data_path": str(project.data_path), "mixing_mode": "concat"}, "dataset": [entry]}
    (project.root / "config.yaml").write_text(yaml.safe_dump(config))
    processes = []

    def start_one(paused=False, prefix=()):
        command = [*prefix, sys.executable, "-c", PREPARE.format(paused=paused)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        processes.append(subprocess.Popen(command, cwd=project.root, text=True, **pipes))
        return processes[-1]

    yield start_one
    for process in processes:
        with process:
            process.kill()


def read_until(process, word):
    assert any(word in line for line in process.stdout), f"it ended without saying {word!r}"


def rest_of_output(process):
    process.stdin.close()
    output = process.stdout.read()
    assert process.wait() == 0, output
    return output


@pytest.mark.parametrize("killed", [False, True], ids=["finishes", "is killed"])
def test_the_others_wait_for_the_builder_and_one_takes_over_if_it_dies(project, start, killed):
    builder = start(paused=True)
    read_until(builder, "Paused")
    waiters = [start(), start()]
    for waiter in waiters:
        read_until(waiter, "Waiting for another process")
    assert not project.data_path.exists()
    if killed:
        builder.kill()
    else:
        rest_of_output(builder)
    outputs = [rest_of_output(waiter) for waiter in waiters]
    assert sum("Building" in output for output in outputs) == killed
    assert sum("up to date" in output for output in outputs) == 2 - killed
    assert sorted(project.shown(skip_datapath_setup=True)) == ["aa$", "bb$", "cc$"]
    assert not list(project.root.glob(".*-new"))


@pytest.mark.parametrize("keep_lock_file", [False, True])
def test_data_that_is_up_to_date_opens_in_a_read_only_directory(project, start, keep_lock_file):
    # Root writes anywhere, unless it gives that right up.
    prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []
    if prefix and (not shutil.which("setpriv") or subprocess.run([*prefix, "true"]).returncode):
        pytest.skip("root cannot be kept from writing here")
    main(["prepare", "-c", str(project.root / "config.yaml")])
    for lock_file in list(project.root.glob(".*-lock")) * (not keep_lock_file):
        lock_file.unlink()
    os.utime(project.source / "rows.jsonl", (0, 0))  # So that the manifest is due to be refreshed.
    subprocess.run(["chmod", "-R", "a-w", project.root], check=True)
    try:
        assert subprocess.run([*prefix, "touch", project.root / "probe"], capture_output=True).returncode
        assert "up to date" in rest_of_output(start(prefix=prefix))
    finally:
        subprocess.run(["chmod", "-R", "u+w", project.root], check=True)
