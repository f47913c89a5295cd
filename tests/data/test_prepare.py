import errno
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from datasets import Dataset, DatasetDict, load_from_disk
from filelock import FileLock
from fsspec.implementations.memory import MemoryFileSystem

from infctx.config.data import DataOptions
from infctx.data.prepare import needs_building, prepare_data
from infctx.data.store import fingerprint
from infctx.data.store.directory import MANIFEST_FILE
from infctx.data.store.fingerprint import ResumedRun
from infctx.errors import Mismatch, UserError, allowing
from infctx.tokenizer.base import ByteTokenizer
from tests.hub import serving

NO_SOURCE = {"source": None, "source_data_dir": None, "tokenizer": None}


def snapshot(root):
    return {path: (path.read_bytes(), path.stat().st_ino) for path in root.rglob("*") if path.is_file()}


def save_like_the_original(project, **splits):
    def dataset(rows):
        zeros, ones = ([[value] * len(row) for row in rows] for value in (0, 1))
        return Dataset.from_dict({"input_ids": rows, "token_type_ids": zeros, "attention_mask": ones})

    shards = {name: min(2, len(rows)) for name, rows in splits.items()}
    DatasetDict({name: dataset(rows) for name, rows in splits.items()}).save_to_disk(
        project.data_path, num_shards=shards
    )


def start_prepare(project, before=""):
    script = (
        "import logging, os, pathlib; logging.basicConfig(level='INFO')\n"
        "from infctx.data.prepare import prepare_data; from infctx.config.data import DataOptions\n"
        f"{before}\nprint(prepare_data(DataOptions(**{project.keys()!a}), None).fingerprint)"
    )
    return subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.fixture
def built(project, caplog):
    project.write_texts("aa", "bb", "cc")
    data = project.prepare()
    caplog.clear()
    return data


def test_the_datasets_library_opens_what_is_saved(project, built):
    saved = load_from_disk(project.data_path)
    assert saved["train"].to_dict() == {"input_ids": [[97, 97, 0], [98, 98, 0]], "attention_mask": [[1, 1, 1]] * 2}
    assert saved["test"].to_dict() == {"input_ids": [[99, 99, 0]], "attention_mask": [[1, 1, 1]]}
    assert json.loads((project.data_path / MANIFEST_FILE).read_text())["format_version"] == 2


def test_the_tokenizer_follows_the_model(project):
    project.write_texts("a", "b")
    assert [project.prepare(size, tokenizer=None).tokenizer for size in (256, 65536)] == ["bytes", "world"]


@pytest.mark.parametrize(
    "keys",
    [
        {"tokenizer": "world"},
        {"add_end_token": False},
        {"test_split": 2},
        {"text_rechunk_force": True},
        {"packing_enable": True},
        {"sort_by_length": True},
        {"dataset_offset": 1},
        {"data_prefix_skip_mask": 1},
    ],
    ids=str,
)
def test_a_setting_that_matters_rebuilds(project, built, caplog, keys):
    assert project.prepare(**keys).fingerprint != built.fingerprint
    assert "Building" in caplog.text


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"dataloader_shuffle_training": False},
        {"text_rechunk_size": 64},
        {"packing_chunksize": 8},
        {"sort_asc": False},
        {"processing_max_batch_size": 1},
        {"cache_dir": "elsewhere"},
        {"streaming_shuffle_rows": 5},
        {"data_path_storage_options": {"secret": "x"}},
    ],
    ids=str,
)
def test_other_settings_reuse(project, built, keys):
    before = snapshot(project.data_path / "train")
    assert project.prepare(**keys).fingerprint == built.fingerprint
    assert snapshot(project.data_path / "train") == before


def test_credentials_of_the_source_are_not_in_the_fingerprint(project):
    def mark(parameters):
        options = DataOptions(**project.keys(source="me/set", source_dataset_params=parameters))
        return fingerprint.fingerprint([], ByteTokenizer(), options)

    assert mark({"token": "a"}) == mark({"token": "b", "storage_options": {"secret": "c"}}) == mark(None)
    assert mark({"token": "a", "name": "en"}) == mark({"name": "en"}) != mark(None)


def test_cache_dir_is_idle_for_local_files_unless_it_holds_a_mirror(project, caplog):
    project.write_texts("a", "b")
    keys = {"cache_dir": str(project.root / "cache")}
    prepare_data(DataOptions(**project.keys(**keys, data_path=f"memory://{project.root.name}")), None)
    assert "no effect" not in caplog.text
    project.prepare(**keys, data_path=str(project.root / "mirrors" / "mine"))
    assert "data.cache_dir has no effect" in caplog.text


def test_storage_options_are_never_saved(project):
    project.write_texts("a", "b")
    project.prepare(data_path_storage_options={"secret": "hunter2"})
    assert not any(b"hunter2" in content for content, _ in snapshot(project.data_path).values())


def test_moved_sources_reuse(project, built, caplog):
    moved = shutil.move(project.source, project.root / "moved")
    assert project.prepare(source_data_dir=str(moved)).fingerprint == built.fingerprint
    assert "up to date" in caplog.text


def test_an_edit_that_keeps_size_and_time_rebuilds(project, built):
    status = (project.source / "rows.jsonl").stat()
    os.utime(project.write_texts("aa", "XX", "cc"), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert project.shown() == ["aa$", "XX$", "cc$"]
    assert project.show(built.train) == ["aa$", "bb$"], "a run in progress keeps its data"


def test_a_file_is_hashed_again_only_while_its_time_is_too_recent_to_trust(project, built, monkeypatch):
    hashed, hash_file = [], fingerprint._hash_file
    monkeypatch.setattr(fingerprint, "_hash_file", lambda file: hashed.append(file) or hash_file(file))
    for settled_after, hashes in [(10**12, 3), (0, 1)]:
        monkeypatch.setattr(fingerprint, "_SETTLED_AFTER_NS", settled_after)
        (project.source / "rows.jsonl").touch()
        hashed.clear()
        for _ in range(3):
            project.prepare()
        assert len(hashed) == hashes


@pytest.mark.parametrize("keys", [{"skip_datapath_setup": True}, {"source": None}], ids=str)
def test_without_building_the_saved_data_is_used_as_it_is(project, built, caplog, keys):
    shutil.rmtree(project.source)
    data = project.prepare(**keys, max_token_size=2)
    assert (data.fingerprint, data.tokenizer, len(data.train)) == (built.fingerprint, "bytes", 2)
    assert "no effect on it: max_token_size, source_data_dir, tokenizer" in caplog.text


@pytest.mark.parametrize("data_path", ["datapath", "missing/datapath"])
@pytest.mark.parametrize(("key", "value"), [("skip_datapath_setup", True), ("source", None)])
def test_without_building_there_must_be_data(project, key, value, data_path):
    with pytest.raises(UserError, match=f"holds no dataset, and none is built because data.{key} is"):
        project.prepare(**{key: value}, data_path=str(project.root / data_path))
    assert not (project.root / "missing").exists()


def test_a_failed_build_leaves_the_old_data(project, built):
    before = snapshot(project.data_path)
    with pytest.raises(UserError):
        project.prepare(min_token_size=99)
    assert snapshot(project.data_path) == before
    assert not list(project.root.glob(".*-new"))


@pytest.mark.parametrize("moved", ["datapath", ".datapath.infctx-new"], ids=["before the swap", "within the swap"])
def test_a_killed_build_leaves_the_old_data_and_no_lock(project, built, moved):
    project.write_texts("new", "rows")
    die = (
        "rename = pathlib.Path.rename\n"
        f"pathlib.Path.rename = lambda a, b: os.kill(os.getpid(), 9) if a.name == {moved!r} else rename(a, b)"
    )
    process = start_prepare(project, die)
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert project.shown(skip_datapath_setup=True) == ["aa$", "bb$", "cc$"]
    assert project.shown() == ["new$", "rows$"]


def test_processes_that_start_together_build_once(project):
    project.write_texts(*(f"row {n}" for n in range(10_000)))
    results = [process.communicate() for process in [start_prepare(project) for _ in range(3)]]
    assert {out.strip() for out, _ in results} == {project.prepare().fingerprint}
    assert sum("Building" in errors for _, errors in results) == 1


def test_data_in_a_read_only_place_is_used_without_a_lock(project, built, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(FileLock, "acquire", refuse)
    assert project.prepare().fingerprint == built.fingerprint


def test_a_linked_data_path_stays_a_link(project, built):
    link = project.root / "link"
    link.symlink_to(project.data_path)
    project.prepare(data_path=str(link), test_split=2)
    assert link.is_symlink()
    assert len(project.prepare(**NO_SOURCE).test) == 2


@pytest.mark.parametrize("name", ["notes.txt", "train/notes.txt"])
def test_a_users_file_beside_the_data_blocks_a_rebuild_but_not_reuse(project, built, name):
    (project.data_path / name).write_text("mine")
    project.prepare()
    before = snapshot(project.data_path)
    with pytest.raises(UserError, match=f"did not write, such as {name}"):
        project.prepare(test_split=2)
    assert snapshot(project.data_path) == before


@pytest.mark.parametrize(
    ("data_path", "message"),
    [("source", "did not write"), ("source/rows.jsonl", "is a file"), ("source/rows.jsonl/x", "could not be prepared")],
)
def test_the_source_is_never_overwritten(project, data_path, message):
    file = project.write_texts("a", "b")
    before = file.read_bytes()
    with pytest.raises(UserError, match=message):
        project.prepare(data_path=str(project.root / data_path))
    assert file.read_bytes() == before


def test_an_empty_directory_is_filled_unless_it_is_the_working_directory(project, monkeypatch):
    project.write_texts("a", "b")
    project.data_path.mkdir()
    with monkeypatch.context() as patch:
        patch.chdir(project.data_path)
        with pytest.raises(UserError, match="working directory"):
            project.prepare()
    assert project.shown() == ["a$", "b$"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (MANIFEST_FILE, '{"format_version": 3}', "format version 3.*Upgrade"),
        (MANIFEST_FILE, "{", "is damaged"),
        ("train/data-00000-of-00001.arrow", "", "was changed or removed"),
    ],
)
def test_data_that_the_manifest_does_not_vouch_for_is_refused_and_kept(project, built, name, content, message):
    (project.data_path / name).write_text(content)
    before = snapshot(project.data_path)
    with pytest.raises(UserError, match=message):
        project.prepare()
    assert snapshot(project.data_path) == before


@pytest.mark.parametrize("keys", [NO_SOURCE, {}, {"source": "teven/enwiki_100k"}], ids=["null", "json", "hub"])
def test_the_originals_data_is_used_as_it_is(project, caplog, keys):
    project.write_texts("other", "rows")
    save_like_the_original(project, train=[[97, 98], [99], [100, 101]], test=[[102, 103]])
    before = snapshot(project.data_path)
    data = project.prepare(256, **keys)
    assert (project.show(data.train), project.show(data.test)) == (["ab", "de"], ["fg"])
    assert (data.fingerprint, data.tokenizer) == (None, None)
    assert "was not built by infctx" in caplog.text
    assert snapshot(project.data_path) == before


def test_foreign_data_may_lack_a_test_split(project):
    save_like_the_original(project, train=[[1, 2]])
    test = project.prepare(**NO_SOURCE).test
    assert (len(test), test.tokens, test.targets, test.lengths.tolist()) == (0, 0, 0, [])


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ({"train": [[1, 2], [3, 4], [5, 256]]}, "Row 2 of the train split .* id 256, .* only 256 tokens"),
        ({"train": [[1, 2]], "test": [[1, 2], [-100, 3]]}, "Row 1 of the test split .* id -100"),
        ({"train": [[1], [2]]}, "Nothing in the train split .* can be trained"),
        ({"test": [[1, 2]]}, r"has the splits \['test'\]"),
    ],
)
def test_unusable_foreign_data(project, splits, message):
    save_like_the_original(project, **splits)
    with pytest.raises(UserError, match=message):
        project.prepare(256, **NO_SOURCE)


def test_foreign_data_in_another_form(project):
    DatasetDict(train=Dataset.from_dict({"text": ["a"]})).save_to_disk(project.data_path)
    with pytest.raises(UserError, match="the column 'input_ids' is missing"):
        project.prepare(**NO_SOURCE)
    with pytest.raises(UserError, match="holds a single split"):
        project.prepare(**NO_SOURCE, data_path=str(project.data_path / "train"))
    os.truncate(next(project.data_path.glob("train/*.arrow")), 100)
    with pytest.raises(UserError, match="is damaged"):
        project.prepare(**NO_SOURCE)


def test_the_originals_data_is_refused_once_its_source_is_newer(project):
    file = project.write_texts("other", "rows")
    save_like_the_original(project, train=[[97, 98]], test=[[99, 100]])
    os.utime(file, (file.stat().st_mtime + 60,) * 2)
    with pytest.raises(
        UserError, match=r"(?s)rows.jsonl is newer.*new directory.*skip_datapath_setup.*allow_mismatch=stale_data"
    ):
        project.prepare()
    assert project.shown(data_path=str(project.root / "new")) == ["other$", "rows$"]
    assert project.shown(skip_datapath_setup=True) == ["ab", "cd"]
    assert project.show(prepare_data(DataOptions(**project.keys()), resumed=ResumedRun(None)).train) == ["ab"]
    with allowing(Mismatch.STALE_DATA):
        assert project.shown() == ["ab", "cd"]


def test_a_resumed_run_stops_before_its_data_is_replaced(project, built):
    project.write_texts("other", "rows")
    with pytest.raises(UserError, match=r"(?s)skip_datapath_setup=true.*allow_mismatch=resume_data"):
        prepare_data(DataOptions(**project.keys()), resumed=ResumedRun(built.fingerprint))
    assert project.prepare(skip_datapath_setup=True).fingerprint == built.fingerprint


def test_an_edit_of_the_row_function_rebuilds(project, monkeypatch):
    project.write_texts("aa", "bb")
    monkeypatch.chdir(project.root)
    marks = set()
    for body in ("row", "dict(row)"):
        (project.root / "edited_rows.py").write_text(f"def convert(row):\n    return {body}\n")
        marks.add(project.prepare(row_function="edited_rows.convert").fingerprint)
    assert len(marks) == 2


@pytest.mark.parametrize("name", ["train.jsonl", "train.txt"])
def test_data_from_the_hub_is_used_without_a_connection_unless_the_settings_differ(project, monkeypatch, caplog, name):
    keys = {"source": "me/rows", "source_data_dir": None}
    with serving(project.root, monkeypatch) as hub:
        hub.publish("me/rows", {name: '{"text": "aa"}\n{"text": "bb"}\n'})
        built = project.prepare(**keys)
        hub.failure = 503
        shutil.rmtree(project.root / "infctx-cache")
        assert not needs_building(DataOptions(**project.keys(**keys)), None)
        assert (project.prepare(**keys).fingerprint, hub.waited) == (built.fingerprint, 0)
        assert "cannot be asked whether me/rows has changed" in caplog.text
        for change in ({"source": "me/others"}, {"source_data_dir": "en"}, {"text_rechunk_size": 8}):
            with pytest.raises(UserError, match="skip_datapath_setup: true"):
                project.prepare(**keys | change)
        assert project.prepare(**keys | change, skip_datapath_setup=True).fingerprint == built.fingerprint


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_read_only_call_never_changes_data_path(project, tmp_path_factory, caplog, is_remote):
    project.write_texts("aa", "bb", "cc")
    path = f"memory://{project.root.name}" if is_remote else str(project.data_path)
    keys = {"data_path": path, "cache_dir": str(tmp_path_factory.mktemp("cache")) if is_remote else None}
    scratch = tmp_path_factory.mktemp("scratch")

    def read(**changes):
        caplog.clear()
        before = project.files(), dict(MemoryFileSystem.store)
        data = prepare_data(DataOptions(**project.keys(**keys, **changes)), scratch=scratch)
        assert (project.files(), MemoryFileSystem.store) == before
        assert "Kept for training" not in caplog.text
        assert str(scratch) not in caplog.text
        return data

    assert project.show(read().test) == ["cc$"]
    assert "Building a temporary dataset" in caplog.text
    assert "stays as it is" not in caplog.text
    saved = project.prepare(**keys)
    assert (read().fingerprint, read().directory) == (saved.fingerprint, saved.directory)
    assert project.show(read(test_split=2).test) == ["bb$", "cc$"]
    assert f"may hold text that a run on {path!r} has trained on" in caplog.text

    if is_remote:  # The upload was complete, and copying it into place had not begun.
        store = MemoryFileSystem()
        for name in store.find(path):
            store.mv(name, name.replace(project.root.name, f"{project.root.name}/.infctx-upload"))
        assert read(skip_datapath_setup=True).fingerprint == saved.fingerprint
