"""A data_path on S3, against a moto server on loopback."""

import logging
import shutil
import socket
import uuid
from itertools import count
from pathlib import Path
from unittest import mock

import pytest
from datasets import load_from_disk

from infctx import network
from infctx.cli import main
from infctx.data.store import remote

pytestmark = pytest.mark.slow
SECRET = "s3cr3t-that-must-not-leak"


@pytest.fixture(scope="module")
def storage():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    yield {"key": "testing", "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}"}
    server.stop()


@pytest.fixture
def bucket(storage, project, monkeypatch):
    import s3fs

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    system, name = s3fs.S3FileSystem(**storage, use_listings_cache=False), uuid.uuid4().hex
    system.mkdir(name)
    project.use_model("v7", vocab_size=256)
    Path("rows.csv").write_text("text\none\ntwo\nthree\n")
    project.config["data"] = {
        "data_path": f"s3://{name}/set",
        "data_path_storage_options": storage,
        "cache_dir": "cache",
    }
    project.config["data"] |= {"source": "csv", "source_data_dir": "rows.csv"}
    return system, name


def prepare(project, *overrides):
    main(["prepare", *project.arguments()[:2], *overrides])


def saved_text(name, storage):
    import s3fs

    copy = uuid.uuid4().hex  # From a URL, load_from_disk would reuse its first download.
    s3fs.S3FileSystem(**storage, use_listings_cache=False).get(f"{name}/set", copy, recursive=True)
    rows = load_from_disk(copy)["train"]
    return [bytes(row[:-1]).decode() for row in rows["input_ids"]]


def test_built_uploaded_reused_elsewhere_and_rebuilt(project, bucket, storage, capsys):
    prepare(project)
    assert saved_text(bucket[1], storage) == ["one", "two"]
    shutil.rmtree("cache")
    capsys.readouterr()
    assert project.fit().logged("train/tok")[-1] == 6
    notices = capsys.readouterr().err
    assert "up to date" in notices
    assert "Uploading" not in notices
    Path("rows.csv").write_text("text\nuno\ndos\ntres\n")
    prepare(project)
    assert saved_text(bucket[1], storage) == ["uno", "dos"]


@pytest.mark.parametrize(("call", "survivor"), [("put_file", ["one", "two"]), ("cp_file", ["uno", "dos"])])
def test_an_interrupted_upload_leaves_the_old_or_the_new(project, bucket, storage, refusal, call, survivor):
    prepare(project)
    Path("rows.csv").write_text("text\nuno\ndos\ntres\n")
    calls, original = [], remote._Store.__init__

    def failing_store(store, *arguments, **settings):
        original(store, *arguments, **settings)
        working = getattr(store._system, call)

        def fail_the_fourth(*paths):
            calls.append(paths)
            if len(calls) == 4:
                raise PermissionError(f"lost, with {SECRET}")
            working(*paths)

        setattr(store._system, call, fail_the_fourth)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(remote._Store, "__init__", failing_store)
        assert "lost, with ***" in refusal(prepare, project)
    prepare(project, "--data.skip_datapath_setup=true")
    assert saved_text(bucket[1], storage) == survivor


def test_an_outage_is_waited_out(project, bucket, storage, monkeypatch):
    import s3fs
    from botocore.exceptions import EndpointConnectionError

    calls, working = count(), s3fs.S3FileSystem._call_s3

    async def fail_now_and_then(*arguments, **settings):
        if next(calls) in (0, 1, 7, 8, 20):
            raise EndpointConnectionError(endpoint_url="the store")
        return await working(*arguments, **settings)

    monkeypatch.setattr(network, "_pause", lambda seconds: False)
    with mock.patch.multiple(network, PATIENCE_SECONDS=600, START_PATIENCE_SECONDS=600):
        monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", fail_now_and_then)
        prepare(project)
    assert next(calls) > 20
    assert saved_text(bucket[1], storage) == ["one", "two"]


def test_the_mirror_serves_without_a_connection(project, bucket, storage, capsys):
    prepare(project)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = {"endpoint_url": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        project.config["data"]["data_path_storage_options"] = storage | endpoint
        capsys.readouterr()
        prepare(project)
        main(["preview", *project.arguments()[:2]])
    assert capsys.readouterr().err.count("mirror of it is used") == 2


def test_a_path_is_a_name(project, bucket):
    system, name = bucket
    system.pipe(f"{name}/x::set1/other.txt", b"kept")
    prepare(project, f"--data.data_path=s3://{name}/x::set[1]*")
    assert {path.split("/")[1] for path in system.find(name)} == {"x::set1", "x::set[1]*"}


def test_preview_shows_a_foreign_data_set_since_that_is_what_trains(project, bucket, capsys):
    system, name = bucket
    main(["preview", *project.arguments()[:2]])
    assert "«t»⟦wo" in capsys.readouterr().out
    system.put("data", f"{name}/set", recursive=True)
    main(["preview", *project.arguments()[:2]])
    assert "row 1: 70 tokens" in capsys.readouterr().out


def test_other_files_are_left_alone(project, bucket, refusal):
    system, name = bucket
    system.pipe(f"{name}/set/thesis.txt", b"precious")
    assert "'thesis.txt', which is no dataset" in refusal(prepare, project)
    assert system.find(name) == [f"{name}/set/thesis.txt"]


@pytest.mark.parametrize("on_command_line", [False, True])
def test_the_secret_is_written_nowhere(project, bucket, storage, on_command_line):
    project.config["trainer"]["logger"] = [
        {"class_path": "WandbLogger", "init_args": {"project": "test"}},
        {"class_path": "CSVLogger", "init_args": {"save_dir": "csv"}},
    ]
    arguments = project.arguments(*[f"--data.data_path_storage_options={storage}"] * on_command_line)
    results = [project.script("lightning_trainer.py", "fit", *arguments, *more) for more in ([], ["--print_config"])]
    assert not any(SECRET in result.stdout + result.stderr for result in results)
    files = [path for path in project.folder.rglob("*") if path.is_file()]
    assert {".wandb", ".ckpt", ".yaml"} <= {path.suffix for path in files}
    assert [path.name for path in files if SECRET.encode() in path.read_bytes()] == ["config.yml"]
