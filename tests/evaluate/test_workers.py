"""Evaluation on several processes gives the result of one."""

import json
from pathlib import Path

import pytest
import torch

from infctx import UserError, api
from infctx.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def model_and_text(project, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    project.use_model("v7", vocab_size=256)
    Path("book.txt").write_text("One long document, which every process reads a part of. " * 9)


def test_one_document_on_three_processes(capsys):
    results = []
    for devices in (1, 3):
        flags = [f"--devices={devices}", "--device=cpu", "--precision=64", "--ctx_len=50", "--tokenizer=bytes"]
        main(["evaluate", "model.pth", "book.txt", "--json", *flags])
        results.append(json.loads(capsys.readouterr().out))
    alone, split = ([result["loss"], *(part["loss"] for part in result["by_position"])] for result in results)
    assert split == pytest.approx(alone, rel=1e-10)
    assert results[0]["tokens"] == results[1]["tokens"] > 500
    assert not torch.distributed.is_initialized()


def test_a_worker_that_cannot_start_is_reported(monkeypatch):
    monkeypatch.setattr("sys.executable", "false")
    with pytest.raises(UserError, match="device 1 ended with status 1"):
        api.passkey("model.pth", lengths=[512], trials=1, tokenizer="bytes", device="cpu", devices=2)
