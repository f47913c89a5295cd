import json
import shutil

import pytest
import torch

from infctx.data.metadata import TokenizerMetadata
from infctx.errors import UserError
from infctx.weights.metadata import read_metadata, write_metadata

USAGE = TokenizerMetadata(
    "world", {"world_add_endoftext_token": False}, "id", {"format": "chat", "keys": {"chat_suffix": "好"}}
)


@pytest.fixture
def model(tmp_path):
    torch.save({"weight": torch.zeros(3)}, path := tmp_path / "model.pth")
    write_metadata(USAGE, path)
    return path


def test_a_record_follows_its_file_and_no_other(model, tmp_path_factory, caplog):
    copy = shutil.copytree(model.parent, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)
    assert read_metadata(model) == read_metadata(copy / model.name) == USAGE
    torch.save({"weight": torch.ones(3)}, model)
    assert read_metadata(model) is None
    assert "written for another model" in caplog.text
    write_metadata(None, model)
    assert list(model.parent.iterdir()) == [model]


def test_a_record_in_a_directory(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"one")
    write_metadata(USAGE, tmp_path)
    (tmp_path / "model.gguf").write_text("Other files do not count.")
    assert read_metadata(tmp_path) == USAGE
    (tmp_path / "model.safetensors").write_bytes(b"two")
    assert read_metadata(tmp_path) is None


def test_a_checkpoint_from_before_there_were_records(tmp_path):
    torch.save({"infctx": {"format_version": 1}, "state_dict": {}}, tmp_path / "last.ckpt")
    assert read_metadata(tmp_path) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "Upgrade infctx"),
        ({"vocabulary": {"size": "many", "digest": "", "end_token": 0}}, "damaged"),
        ({"tokenizer": 5}, "damaged"),
        ({"belongs_to": None}, "damaged"),
        ({"tokenizer_settings": {"name": "x"}}, "damaged"),
    ],
)
def test_a_record_that_cannot_be_used(model, change, message):
    file = model.with_name("model.pth.infctx.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(UserError, match=message):
        read_metadata(model)
