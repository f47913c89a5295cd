"""hf:// addresses, with the real client and a small stand-in for the hub on this machine."""

import hashlib
import json
import os
import re
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub
import pytest
import torch

import infctx
from infctx import UserError
from infctx.cli import main
from infctx.weights.hub import download
from infctx.weights.metadata import TokenizerMetadata, read_metadata, write_metadata
from tests.weights.exports import assert_same_logits, export, logits_of, make


class Hub(BaseHTTPRequestHandler):
    """Serves the repository owner/models from the folder `hub`, which has a subfolder for each branch."""

    def do_HEAD(self):
        repository, revision, name = re.match(r"/(.*?)/resolve/([^/]+)/(.*)", self.path).groups()
        commits = {hashlib.sha1(path.name.encode()).hexdigest(): path.name for path in self.server.root.iterdir()}
        branch = commits.get(revision, unquote(revision).replace("/", "-"))
        file = self.server.root / branch / unquote(name)
        found = {"Repo": repository == "owner/models", "Revision": branch in commits.values(), "Entry": file.is_file()}
        missing = [what for what in found if not found[what]]
        content = b"" if missing else file.read_bytes()
        status = 403 if repository == "owner/closed" else 404 if missing else 200
        self.send_response(status)
        self.send_header("X-Error-Code", f"{missing[0]}NotFound" if status == 404 else "")
        self.send_header("X-Repo-Commit", hashlib.sha1(branch.encode()).hexdigest())
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root = tmp_path / "hub"
    (server.root / "main").mkdir(parents=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    place = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path / "cache", "token": False}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", partial(huggingface_hub.hf_hub_download, **place))
    yield
    download.cache_clear()
    server.shutdown()
    server.server_close()


def test_a_file_at_a_revision_and_then_offline(monkeypatch):
    latest, proposed = make("v7", "hub/main/v7/m.pth"), make("v7", "hub/refs-pr-1/v7/m.pth", seed=1)
    addresses = {
        "hf://owner/models/v7/m.pth": latest,
        "hf://owner/models/v7/m.pth@refs/pr/1": proposed,
        "hf://owner/models@refs%2Fpr%2F1/v7/m.pth": proposed,
    }
    for is_offline in (False, True):
        download.cache_clear()
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)
        for address, model in addresses.items():
            assert torch.equal(logits_of(address), logits_of(model))
    assert infctx.load_model(Path("hf://owner/models/v7/m.pth")).spec == latest.spec


def test_a_folder_comes_with_its_shards_and_its_record():
    model = make("v6")
    write_metadata(TokenizerMetadata(template={"format": "chat"}), "model.pth")
    export("model.pth hub/main fp32 --format fla")
    export("model.pth hub/main/sharded fp32 --format fla")
    os.rename("hub/main/sharded/model.safetensors", "hub/main/sharded/part.safetensors")
    index = {"weight_map": {"lm_head.weight": "part.safetensors"}}
    Path("hub/main/sharded/model.safetensors.index.json").write_text(json.dumps(index))
    for address in ("hf://owner/models/model.safetensors", "hf://owner/models", "hf://owner/models/sharded/"):
        assert_same_logits(logits_of(address), logits_of(model))
        assert read_metadata(address) == read_metadata("model.pth")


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
def test_a_wrong_address(address, message):
    with pytest.raises(UserError, match=message):
        infctx.load_model(address)


def test_every_command_takes_an_address(project, capsys):
    address = "hf://owner/models/m.safetensors"
    project.use_model("v7", vocab_size=256)
    write_metadata(TokenizerMetadata("bytes"), "model.pth")
    export("model.pth hub/main/m.safetensors fp32")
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
