"""Damage inside a checkpoint or a model is refused by name, and a fingerprint covers every value."""

import os
import random
import shutil
import time
import zipfile
from pathlib import Path

import pytest
import torch

import infctx
from infctx import UserError
from infctx.cli import main
from infctx.weights import fingerprint
from infctx.weights.read import fingerprint_of, read_checkpoint, read_file
from infctx.weights.tensor_files import DamagedFileError
from tests.models import random_model
from tests.project import ROOT
from tests.weights.exports import export, make

STORED = ROOT / "tests/stored/checkpoint-1"


def flip(path, offset, bit=0):
    with open(path, "rb+") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))


def middle_of(path, member):
    """The offset of a byte in the largest member with this in its name."""
    with zipfile.ZipFile(path) as archive:
        info = max((info for info in archive.infolist() if member in info.filename), key=lambda info: info.file_size)
        return Path(path).read_bytes().index(archive.read(info), info.header_offset) + info.file_size // 2


def settle():
    """A file that was changed within the clock's last tick is never taken for known."""
    time.sleep(0.03)


@pytest.mark.parametrize("name", ["file", "lora", "zero2", "zero3", "fsdp"])
def test_a_flipped_bit_in_any_file_of_a_checkpoint(name):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    checkpoint = Path(f"{name}.ckpt")
    for file in sorted(checkpoint.glob("*/*.pt")) if checkpoint.is_dir() else [checkpoint]:
        for member in ("/data/", "/data.pkl"):
            offset = middle_of(file, member)
            flip(file, offset)
            with pytest.raises(DamagedFileError, match=file.name):
                read_checkpoint(checkpoint)
            flip(file, offset)
    assert read_checkpoint(checkpoint)["global_step"] == 2


@pytest.mark.parametrize("damage", ["shard", "pointer"])
def test_an_incomplete_directory_is_damaged(damage):
    shutil.copytree(STORED / "zero2.ckpt", "last.ckpt")
    if damage == "shard":
        os.remove("last.ckpt/checkpoint/zero_pp_rank_1_mp_rank_00_optim_states.pt")
    else:
        Path("last.ckpt/latest").write_bytes(bytes(10))
    with pytest.raises(DamagedFileError, match=r"last\.ckpt"):
        read_checkpoint(Path("last.ckpt"))


def test_every_command_refuses_a_damaged_checkpoint(project, refusal):
    project.use_model("v7", vocab_size=256)
    shutil.copy(project.fit().last_checkpoint, "bad.ckpt")
    Path("text.txt").write_text("Some text.")
    flip("bad.ckpt", middle_of("bad.ckpt", "/data/"))
    for command in (
        "export bad.ckpt out.pth",
        "generate bad.ckpt --prompt=a",
        "evaluate bad.ckpt text.txt",
        "resize bad.ckpt out.pth --add_tokens=1",
    ):
        assert "bad.ckpt': it is truncated or damaged" in refusal(main, command.split())
    for flag in ("--ckpt_path=bad.ckpt", "--model.load_model=bad.ckpt"):
        assert "bad.ckpt': it is truncated or damaged" in refusal(project.fit, flag)
    assert not Path("out.pth").exists()


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_a_zeroed_block_in_a_model(share):
    make("v7", n_embd=32)
    with open("model.pth", "rb+") as file:
        file.seek(int(share * (os.path.getsize("model.pth") - 32768)))
        file.write(bytes(32768))
    with pytest.raises(DamagedFileError, match=r"model\.pth"):
        infctx.load_model("model.pth")


def test_no_flipped_bit_changes_what_is_read():
    """Some bytes of an archive, such as its padding, mean nothing. A flip in any other must be reported as damage."""
    content = {"infctx": {"format_version": 1}, "global_step": 7, "a": torch.arange(9.0), "b": torch.ones(2, 3)}
    torch.save(content, path := Path("tiny.ckpt"))
    draws, refused = random.Random(0), 0
    for offset in range(0, path.stat().st_size, 2):
        flip(path, offset, bit := draws.randrange(8))
        try:
            torch.testing.assert_close(read_file(path), content, atol=0, rtol=0)
        except DamagedFileError:
            refused += 1
        flip(path, offset, bit)
    assert refused > 200


def test_a_later_format_is_no_damage():
    torch.save({"infctx": {"format_version": 99}}, "later.ckpt")
    with pytest.raises(UserError, match="Upgrade infctx") as raised:
        read_checkpoint(Path("later.ckpt"))
    assert not isinstance(raised.value, DamagedFileError)


def test_a_model_without_checksums_loads_and_its_export_has_them():
    weights = random_model("v7").state_dict()
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        torch.save(weights, "model.pth")
        export("model.pth out.pth fp32")
    assert zipfile.ZipFile("model.pth").testzip()
    assert zipfile.ZipFile("out.pth").testzip() is None
    assert torch.equal(torch.load("out.pth")["head.weight"], weights["head.weight"])


def test_a_file_is_checked_once_until_it_changes(monkeypatch):
    make("v7")
    offset, times, opened = middle_of("model.pth", "/data/"), os.stat("model.pth"), []
    settle()
    infctx.load_model("model.pth")
    with monkeypatch.context() as patch:
        patch.setattr(zipfile.ZipFile, "open", lambda *arguments: opened.append(arguments))
        infctx.load_model("model.pth")
    assert not opened
    flip("model.pth", offset)
    os.utime("model.pth", ns=(times.st_atime_ns, times.st_mtime_ns))
    settle()
    with pytest.raises(DamagedFileError):
        infctx.load_model("model.pth")


def test_a_fingerprint_covers_every_value_and_is_cached(monkeypatch, tmp_path):
    monkeypatch.setenv("INFCTX_CACHE_DIR", str(tmp_path / "cache"))
    make("v7", dtype=torch.bfloat16, vocab_size=500)
    export("model.pth wide.safetensors fp32")
    settle()
    first = fingerprint_of("model.pth")
    assert fingerprint_of("wide.safetensors") == first
    with monkeypatch.context() as patch:
        patch.delattr(fingerprint, "_full_hash")
        assert fingerprint_of("model.pth") == first
    for entry in Path("cache/fingerprints").iterdir():
        entry.write_text('{"cut off')
    assert fingerprint_of("model.pth") == first

    weights = torch.load("model.pth")
    weights["emb.weight"][250, 3] += 1
    torch.save(weights, "model.pth")
    settle()
    changed = fingerprint_of("model.pth")
    assert not changed.matches(first.full)
    monkeypatch.setenv("INFCTX_CACHE_DIR", str(tmp_path / "model.pth/unusable"))
    assert fingerprint_of("model.pth") == changed


def test_files_of_format_1_are_checked_with_their_own_fingerprint(refusal):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    shutil.copytree(STORED.parent / "adapter-1/adapter", "adapter")
    weights = torch.load("model.pth")
    torch.save(weights | {"head.weight": weights["head.weight"] + 1}, "other.pth")
    for source in ("lora.ckpt", "adapter"):
        export(f"{source} out.pth --base model.pth")
        assert "another model" in refusal(export, f"{source} out.pth --base other.pth")
