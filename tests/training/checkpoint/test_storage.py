import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from infctx.files import staging_path
from infctx.training.checkpoint import storage
from infctx.weights.sharded import content_directory


class Killed(BaseException):
    pass


def stage(path, kind, text):
    staged = staging_path(path)
    files = [staged] if kind == "file" else [staged / storage.CONTENT / name for name in "ab"]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return staged


def read(path):
    return {path.read_text()} if path.is_file() else {(content_directory(path) / name).read_text() for name in "ab"}


def at_every_change(tmp_path, prepare, action):
    """The folder as a kill before each change to the file system would leave it, and at the end."""
    folder, snapshots = tmp_path / "work", []
    folder.mkdir()
    prepared, count = prepare(folder), itertools.count()

    def snapshot():
        snapshots.append(shutil.copytree(folder, tmp_path / str(next(count))))

    def watched(name):
        real = getattr(os, name)
        return mock.patch.object(os, name, lambda *args, **named: (snapshot(), real(*args, **named))[1])

    with watched("rename"), watched("replace"), watched("unlink"), watched("rmdir"), watched("link"):
        action(folder, prepared)
    snapshot()
    return snapshots


@pytest.mark.parametrize("new", ["file", "folder"])
@pytest.mark.parametrize("old", ["file", "folder"])
def test_a_replaced_checkpoint_is_always_whole(tmp_path, old, new):
    def prepare(folder):
        storage.publish(stage(folder / "last.ckpt", old, "old"), folder / "last.ckpt")
        storage.publish(stage(folder / "new.tmp", new, "new"), folder / "source")

    *before, end = at_every_change(tmp_path, prepare, lambda at, _: storage.duplicate(at / "source", at / "last.ckpt"))
    for folder in before:
        contents = [read(path) for path in folder.glob("*.ckpt" if old != new else "last.ckpt")]
        assert contents
        assert all(content in ({"old"}, {"new"}) for content in contents)
    assert read(end / "last.ckpt") == {"new"}
    assert sorted(os.listdir(end)) == ["last.ckpt", "source"]
    assert new == "file" or len(os.listdir(end / "last.ckpt")) == 2


def test_a_removed_directory_is_whole_or_gone_and_an_export_in_it_stays(tmp_path):
    def prepare(folder):
        storage.publish(stage(folder / "5.ckpt", "folder", "old"), folder / "5.ckpt")
        (folder / "5.ckpt/rwkv_model.pth").write_text("mine")

    *before, end = at_every_change(tmp_path, prepare, lambda folder, _: storage.remove(folder / "5.ckpt"))
    for folder in before:
        assert all(read(path) == {"old"} for path in folder.glob("*.ckpt"))
        storage.remove_leftovers(folder)
        assert [path.read_text() for path in folder.rglob("*.pth")] == ["mine"]
        assert not any(folder.glob(".*"))
    assert os.listdir(end) == ["5-rwkv_model.pth"]


def test_a_duplicate_is_copied_where_there_are_no_hard_links(tmp_path):
    storage.publish(stage(tmp_path / "a.ckpt", "folder", "new"), tmp_path / "a.ckpt")
    storage.duplicate(tmp_path / "a.ckpt", tmp_path / "linked.ckpt")
    with mock.patch.object(os, "link", side_effect=PermissionError):
        storage.duplicate(tmp_path / "a.ckpt", tmp_path / "copied.ckpt")
    links = {name: Path(tmp_path, name, "checkpoint/a").stat().st_nlink for name in ("linked.ckpt", "copied.ckpt")}
    assert links == {"linked.ckpt": 2, "copied.ckpt": 1}
    assert read(tmp_path / "copied.ckpt") == {"new"}
