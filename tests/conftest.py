import gc
import os
from pathlib import Path
from unittest import mock

import pytest

# Set before any library is imported, and inherited by every process that a test starts.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    # Threads that spin while they wait make toy-sized work crawl on a busy machine.
    OMP_WAIT_POLICY="PASSIVE",
    MASTER_ADDR="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)


def pytest_collection_finish():
    # The imported libraries are millions of objects, which every full collection would go through again.
    gc.freeze()


@pytest.fixture(autouse=True)
def no_patience(request):
    """A server that cannot be reached is not waited for. The stand-in for the hub has a clock of its own."""
    if "hub" in request.fixturenames:
        yield
        return
    with mock.patch.multiple("infctx.network", START_PATIENCE_SECONDS=0, PATIENCE_SECONDS=0):
        yield


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from tests.hub import serving

    with serving(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture(scope="session")
def assets():
    """The folder of trained models, public data and real configs that is kept outside the repository."""
    folder = os.environ.get("INFCTX_TEST_ASSETS")
    if not folder:
        pytest.skip("INFCTX_TEST_ASSETS is not set")
    return Path(folder).resolve()


@pytest.fixture
def project(tmp_path, monkeypatch):
    from tests.project import Project

    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):  # A run leaves its seed there.
        yield Project(tmp_path)


@pytest.fixture
def refusal(capsys):
    """Calls a command that must fail as a user's mistake does, and returns its message."""

    def call(command, *arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            command(*arguments)
        assert stop.value.code == 2
        _, _, message = capsys.readouterr().err.partition("Error: ")
        assert 1 <= len(message.splitlines()) <= 4
        return message

    return call
