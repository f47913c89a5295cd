"""The build and its cache, on a library of one function."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from infctx.files import cache_directory
from infctx.native_build import BuildError, Recipe, find_compiler, load_library

# Counts its compilations, and waits in each one while the file "hold" exists.
COMPILER = """#!/bin/sh
here=$(dirname "$0")
case "$*" in *" -c "*)
    echo >> "$here/compilations"
    while [ -e "$here/hold" ]; do sleep 0.02; done;;
esac
exec c++ "$@"
"""


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.sources = folder / "source files"
        self.sources.mkdir(parents=True)
        (self.sources / "answer.h").write_text("#define ANSWER 42\n")
        (self.sources / "main.cpp").write_text('#include "answer.h"\nextern "C" int answer() { return ANSWER; }\n')
        self.compiler = folder / "compiler"
        self.compiler.write_text(COMPILER)
        self.compiler.chmod(0o755)
        self.hold = folder / "hold"
        self.cache = folder / "cache" / "kernels"
        self.recipe = Recipe("answer", (str(self.compiler),), self.sources, ("main.cpp",), ("-fPIC",))
        self.processes = []

    def answer(self):
        return load_library(self.recipe).answer()

    def start_process(self):
        script = (
            "from pathlib import PosixPath; from infctx.native_build import Recipe, load_library; "
            f"raise SystemExit(load_library({self.recipe!r}).answer())"
        )
        self.processes.append(subprocess.Popen([sys.executable, "-c", script], start_new_session=True))
        return self.processes[-1]

    def compilations(self):
        counter = self.folder / "compilations"
        return len(counter.read_text()) if counter.exists() else 0

    def wait_for_compilations(self, count):
        deadline = time.monotonic() + 60
        while self.compilations() < count:
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path / "a user's $folder")
    monkeypatch.setenv("INFCTX_CACHE_DIR", str(project.cache.parent))
    yield project
    project.hold.unlink(missing_ok=True)
    for process in project.processes:
        process.wait(60)


def test_builds_once_and_leaves_one_file(project):
    assert (project.answer(), project.answer(), project.compilations()) == (42, 42, 1)
    assert [path.suffix for path in project.cache.iterdir()] == [".so"]


def test_new_header_flags_or_compiler_version_rebuild(project):
    project.answer()
    (project.sources / "answer.h").write_text("#define ANSWER 43\n")
    assert project.answer() == 43
    project.recipe = replace(project.recipe, compile_flags=("-fPIC", "-O1"))
    project.answer()
    project.compiler.write_text(COMPILER.replace("exec", "echo newer; exec"))
    project.answer()
    assert project.compilations() == 4


def test_a_file_that_is_not_included_does_not_rebuild(project):
    project.answer()
    (project.sources / "other.h").write_text("#error")
    assert (project.answer(), project.compilations()) == (42, 1)


def test_killed_build_does_not_block_the_next(project):
    project.hold.touch()
    process = project.start_process()
    project.wait_for_compilations(1)
    os.killpg(process.pid, signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL
    project.hold.unlink()
    (abandoned,) = project.cache.iterdir()
    assert project.answer() == 42
    assert abandoned.exists()  # For all that anyone knows, it is still being built.

    os.utime(abandoned, (0, 0))
    load_library(replace(project.recipe, name="another"))
    assert not abandoned.exists()


def test_two_builds_race(project):
    project.hold.touch()
    processes = [project.start_process() for _ in range(2)]
    project.wait_for_compilations(2)
    project.hold.unlink()
    assert [process.wait(60) for process in processes] == [42, 42]
    assert (project.answer(), project.compilations()) == (42, 2)
    assert {path.suffix for path in project.cache.iterdir()} == {".so"}


@pytest.mark.parametrize("kept_bytes", [0, 5000])
def test_damaged_library_is_rebuilt(project, kept_bytes):
    assert project.start_process().wait(60) == 42
    (library,) = project.cache.iterdir()
    os.truncate(library, kept_bytes)
    assert (project.answer(), project.compilations()) == (42, 2)
    assert not library.exists()


def test_unwritable_cache_builds_elsewhere_and_says_so(project, caplog):
    project.cache.parent.touch()  # A file in the folder's place stops root too.
    assert project.answer() == 42
    (message,) = caplog.messages
    assert "INFCTX_CACHE_DIR" in message


def test_ninja_is_found_without_path(project, monkeypatch):
    project.compiler.write_text(f'#!/bin/sh\nexport PATH="{os.environ["PATH"]}"\nexec c++ "$@"\n')
    monkeypatch.setenv("PATH", "")
    assert project.answer() == 42


def test_missing_ninja_is_named(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "ninja", None)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(BuildError, match="pip install ninja"):
        project.answer()


def test_compiler_variable(project, monkeypatch):
    for value, arguments in [(str(project.compiler), ()), (f'"{project.compiler}" -g', ("-g",))]:
        monkeypatch.setenv("CXX", value)
        assert find_compiler("CXX", ["c++"]) == (str(project.compiler), *arguments)
    for value in ("no-such-compiler", '"unclosed'):
        monkeypatch.setenv("CXX", value)
        with pytest.raises(BuildError, match=value):
            find_compiler("CXX", ["c++"])


def test_cache_directory(monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.delenv("INFCTX_CACHE_DIR", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert cache_directory() == Path("/home/someone/.cache/infctx")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert cache_directory() == Path("/xdg/infctx")
    monkeypatch.setenv("INFCTX_CACHE_DIR", "~/chosen")
    assert cache_directory() == Path("/home/someone/chosen")
