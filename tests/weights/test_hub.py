"""hf:// addresses, with the real client and a small stand-in for the hub on this machine."""

import json
import os
from pathlib import Path

import huggingface_hub
import pytest
import torch

import infctx
from infctx import UserError
from infctx.cli import main
from infctx.data.metadata import TokenizerMetadata
from infctx.weights.hub import download
from infctx.weights.metadata import read_metadata, write_metadata
from tests.weights.exports import assert_same_logits, export, logits_of, make


@pytest.fixture(autouse=True)
def fresh_hub(hub, tmp_path):
    (tmp_path / "hub/main").mkdir(parents=True)
    yield
    download.cache_clear()


def publish(hub, directory="hub/main", branch="main"):
    files = {file.relative_to(directory).as_posix(): file for file in Path(directory).rglob("*") if file.is_file()}
    hub.publish("owner/models", {name: file.read_bytes() for name, file in files.items()}, branch)


def test_a_file_at_a_revision_and_then_offline(hub, monkeypatch):
    latest, proposed = make("v7", "hub/main/v7/m.pth"), make("v7", "hub/refs-pr-1/v7/m.pth", seed=1)
    addresses = {
        "hf://owner/models/v7/m.pth": latest,
        "hf://owner/models/v7/m.pth@refs/pr/1": proposed,
        "hf://owner/models@refs%2Fpr%2F1/v7/m.pth": proposed,
    }
    publish(hub)
    publish(hub, "hub/refs-pr-1", "refs/pr/1")
    for hub.failure, is_offline in ((None, False), ("hang up", False), (503, False), (None, True)):
        download.cache_clear()
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)
        for address, model in addresses.items():
            assert torch.equal(logits_of(address), logits_of(model))
    assert infctx.load_model(Path("hf://owner/models/v7/m.pth")).spec == latest.spec
    assert hub.waited == 0


def test_a_download_waits_out_an_outage_and_follows_the_branch(hub):
    for content in (b"first", b"second"):
        download.cache_clear()
        hub.publish("owner/models", {"m.pth": content})
        hub.failure, hub.recovers_after = 503 if content == b"first" else None, 100
        assert download("hf://owner/models/m.pth").read_bytes() == content
    assert hub.waited >= 100


def test_a_file_that_another_program_cached_is_used_without_the_hub(hub):
    hub.publish("owner/models", {"m.pth": b"weights"})
    huggingface_hub.hf_hub_download("owner/models", "m.pth")
    hub.failure = "hang up"
    assert (download("hf://owner/models/m.pth").read_bytes(), hub.waited) == (b"weights", 0)


def test_a_directory_comes_with_its_shards_and_its_metadata(hub):
    model = make("v6")
    write_metadata(TokenizerMetadata(template={"format": "chat"}), "model.pth")
    export("model.pth hub/main fp32 --format fla")
    export("model.pth hub/main/sharded fp32 --format fla")
    os.rename("hub/main/sharded/model.safetensors", "hub/main/sharded/part.safetensors")
    index = {"weight_map": {"lm_head.weight": "part.safetensors"}}
    Path("hub/main/sharded/model.safetensors.index.json").write_text(json.dumps(index))
    publish(hub)
    for hub.failure in (None, "hang up"):
        download.cache_clear()
        for address in ("hf://owner/models/model.safetensors", "hf://owner/models", "hf://owner/models/sharded/"):
            assert_same_logits(logits_of(address), logits_of(model))
            assert read_metadata(address) == read_metadata("model.pth")
    assert hub.waited == 0


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://m.pth", "is no address"),
        ("hf://owner/models@a/m.pth@b", "is no address"),
        ("hf://owner/models/m.gguf", "does not read"),
        ("hf://owner/models/gone.pth", "Entry Not Found"),
        ("hf://owner/closed/m.pth", "403 Forbidden"),
        ("hf://owner/gone/m.pth", "Repository Not Found"),
        ("hf://owner/models/m.pth@gone", "Revision Not Found"),
        ("hf://owner/models", "no config.json with weights"),
    ],
)
def test_a_wrong_address(hub, address, message):
    publish(hub)
    hub.failure = 403 if "closed" in address else None
    with pytest.raises(UserError, match=message):
        infctx.load_model(address)
    assert hub.waited == 0


def test_every_command_takes_an_address(hub, project, capsys):
    address = "hf://owner/models/m.safetensors"
    project.use_model("v7", vocab_size=256)
    write_metadata(TokenizerMetadata("bytes"), "model.pth")
    export("model.pth hub/main/m.safetensors fp32")
    publish(hub)
    checkpoint = project.fit("--model.lora_r=2", f"--model.load_model={address}").last_checkpoint
    export(f"{checkpoint} tuned.pth fp32")
    export(f"{checkpoint} again.pth fp32 --base {address}")
    assert torch.equal(logits_of("tuned.pth"), logits_of("again.pth"))
    export(f"{address} fp32")
    assert torch.equal(logits_of("rwkv_model.pth"), logits_of("model.pth"))
    assert read_metadata("rwkv_model.pth") == TokenizerMetadata("bytes")
    main(["resize", address, "grown.pth", "--add_tokens=1"])
    main(["generate", address, "--prompt=Hi", "--max_tokens=1"])
    Path("text.txt").write_text("Some text.")
    data = ["--data.source=text", "--data.source_data_dir=text.txt", "--data.data_path=built"]
    main(["preview", f"--model.load_model={address}", *data])
    assert "(bytes tokenizer)" in capsys.readouterr().out
