"""Atomic writes leave the old content or the new, and nothing else."""

import errno
import os
from pathlib import Path

import pytest

from infctx import UserError, files


@pytest.fixture(autouse=True, params=["unnamed", "named"])
def temporary_files(request, monkeypatch, tmp_path):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


def write_file(text):
    with files.atomic_file(Path("out/a")) as temporary:
        temporary.write_text(text)


def write_files(text):
    with files.atomic_files(Path("out"), ["a"]) as temporaries:
        temporaries["a"].write_text(text)


def write_directory(text):
    with files.atomic_directory(Path("out")) as new:
        (new / "a").write_text(text)


def tree():
    return {str(path): path.is_file() and path.read_text() for path in Path().rglob("*")}


@pytest.mark.parametrize("write", [write_file, write_files, write_directory])
def test_a_full_disk_leaves_the_old_content(monkeypatch, write):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write("first")
    write("second")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(UserError, match="No space left"), files.writing(Path("out")):
        write("third")
    assert tree() == {"out": False, "out/a": "second"}


def test_a_directory_is_recovered_after_a_kill_between_its_renames():
    write_directory("old")
    Path("out").rename(files.hidden_sibling(Path("out"), "old"))
    files.hidden_sibling(Path("out"), "new").mkdir()
    files.recover_directory(Path("out"))
    assert tree() == {"out": False, "out/a": "old"}


def test_a_file_may_have_the_longest_name():
    with files.atomic_file(Path("語" * 85)) as temporary:
        temporary.write_text("text")
    assert tree() == {"語" * 85: "text"}
