"""`infctx resize` and merge_model.py."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models

from infctx import load_model
from infctx.cli import main, run
from infctx.cli.models import merge as merge_command
from infctx.weights.write import save_model
from tests.models import random_model, random_sample, rwkv_package_logits


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(name, arch="v5.2", dtype=torch.float32, **sizes):
    save_model(random_model(arch, **sizes), Path(name), dtype)
    return torch.load(name)


def merge(*arguments):
    run(merge_command, ["source.pth", "target.pth", *arguments])


@pytest.mark.parametrize("arch", ["v4", "v5.2", "v6", "v7"])
def test_resize_keeps_the_old_logits_and_the_new_tokens_are_unlikely(arch):
    weights = make("old.pth", arch)
    # As in a trained model, all logits lie far below 0, where a row of zeros would win.
    weights["ln_out.bias"] += 2
    weights["head.weight"] -= 1
    torch.save(weights, "old.pth")
    main(["resize", "old.pth", "new.pth", "--add_tokens=6"])
    (old,) = rwkv_package_logits("old.pth", [[1, 7, 49, 3]])
    new, after_a_new_token = rwkv_package_logits("new.pth", [[1, 7, 49, 3], [55, 50]])
    assert old.max() < 0
    assert new.shape == (4, 56)
    torch.testing.assert_close(new[:, :50], old)
    assert new.softmax(-1)[:, 50:].max() < 1 / 50
    assert after_a_new_token.isfinite().all()


@pytest.mark.parametrize("size", ["--vocab_size=53", "--add_tokens=3", "--tokenizer=tokenizer.json"])
def test_resize_keeps_the_keys_and_dtypes(size):
    tokenizer = Tokenizer(models.WordLevel({"<|endoftext|>": 0} | {f"w{n}": n for n in range(1, 50)}, "w1"))
    tokenizer.add_special_tokens(["<a>", "<b>", "<c>"])
    tokenizer.save("tokenizer.json")
    old = make("old.pth", dtype=torch.bfloat16)
    old["blocks.0.att.time_decay"] = old["blocks.0.att.time_decay"].float()
    torch.save(old, "old.pth")
    main(["resize", "old.pth", "new.pth", size])
    new = torch.load("new.pth")
    assert [(key, value.dtype) for key, value in new.items()] == [(key, value.dtype) for key, value in old.items()]
    assert all(torch.equal(new[key][: len(value)], value) for key, value in old.items())
    assert load_model("new.pth").spec.vocab_size == 53


def test_a_checkpoint_is_resized_and_its_new_tokens_learn_apart(project):
    main(["resize", str(project.fit().last_checkpoint), "model.pth", "--vocab_size=60", "--force"])
    project.use_rows([random_sample(200, vocab_size=60)])
    update = project.fit().update()
    for key in ("emb.weight", "head.weight"):
        assert len(update[key][50:].unique(dim=0)) == 10


def test_the_base_of_a_lora_checkpoint_is_an_input(project, refusal):
    checkpoint = str(project.fit("--model.lora_r=2").last_checkpoint)
    assert "an input" in refusal(main, ["resize", checkpoint, "model.pth", "--add_tokens=1", "--force"])
    main(["resize", checkpoint, "new.pth", "--add_tokens=1"])
    assert load_model("new.pth").spec.vocab_size == 51


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("old.pth new.pth --vocab_size=49", "would shrink it"),
        ("old.pth new.pth --vocab_size=50", "already"),
        ("old.pth new.pth --add_tokens=0", "0 is not between"),
        ("old.pth new.pth", "one of the arguments"),
        ("old.pth new.pth --add_tokens=1 --vocab_size=60", "not allowed with"),
        ("old.pth new.pth --tokenizer=binidx", "no vocabulary"),
        ("old.pth new.pth --tokenizer=gone.json", "does not exist"),
        ("notes.txt new.pth --add_tokens=1", "no RWKV model"),
        ("old.pth ./old.pth --add_tokens=1 --force", "an input"),
        ("old.pth link.pth --add_tokens=1 --force", "an input"),
        ("old.pth notes.txt --add_tokens=1 --force", "no model"),
        ("old.pth new.ckpt --add_tokens=1", "a checkpoint"),
        ("old.pth other.pth --add_tokens=1", "--force"),
        ("old.pth . --add_tokens=1", "a directory"),
        ("old.pth notes.txt/new.pth --add_tokens=1", "Cannot write"),
    ],
)
def test_resize_refuses(refusal, arguments, message):
    make("old.pth")
    make("other.pth")
    Path("link.pth").symlink_to("old.pth")
    Path("notes.txt").write_text("notes")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in refusal(main, ["resize", *arguments.split()])
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.slow
def test_the_script_averages_in_the_target_s_dtype(project):
    source, target = make("source.pth", seed=1), make("target.pth", dtype=torch.bfloat16, n_layer=3)
    arguments = ["source.pth", "target.pth", "new/out.pth", "--write_mode", "AVERAGE", "--safe-init"]
    project.script("RWKV-v5/merge_model.py", *arguments, "--no-skip-if-exists")
    result = torch.load("new/out.pth")
    assert list(result) == list(target)
    for key, value in target.items():
        exact = (source[key] + value) / 2 if key in source else value.float()
        below = exact.view(torch.int32) & ~0xFFFF  # The bf16 value next to it toward zero.
        steps = (result[key].float().view(torch.int32) - below) >> 16
        assert result[key].dtype == torch.bfloat16
        assert ((steps == 0) | (steps == 1) & (below != exact.view(torch.int32))).all()


@pytest.mark.parametrize("arch", ["v5.2", "v7"])
@pytest.mark.parametrize(("mode", "share"), [("overwrite", 1), ("average", 0.5)])
def test_core_writes_into_the_centre(arch, mode, share):
    source, target = make("source.pth", arch, seed=1), make("target.pth", arch, n_embd=32)
    merge("out.pth", "--write_mode", mode)
    result = torch.load("out.pth")
    for key, centre in (("ln_out.bias", (slice(8, 24),)), ("blocks.1.att.key.weight", (slice(8, 24),) * 2)):
        target[key][centre] = share * source[key] + (1 - share) * target[key][centre]
        torch.testing.assert_close(result[key], target[key])
    assert rwkv_package_logits("out.pth", [[1, 2]])[0].isfinite().all()


def test_reshape_interpolates():
    source, target = make("source.pth", seed=1), make("target.pth", n_embd=32)
    merge("out.pth", "--resize_mode", "reshape")
    for key, value in torch.load("out.pth").items():
        mode = ("linear", "bilinear", "trilinear")[value.dim() - 1]
        expected = F.interpolate(source[key][None, None], target[key].shape, mode=mode, align_corners=True)
        torch.testing.assert_close(value, expected[0, 0])


def test_merge_tells_what_it_leaves_out_and_can_keep_an_output(capsys):
    make("source.pth", "v5.1")
    make("target.pth")
    merge("out.pth", "--skip-if-exists")
    assert re.search("RWKV-5.1 and the target RWKV-5.2.*left out: .*time_decay", capsys.readouterr().err, re.DOTALL)
    first = Path("out.pth").read_bytes()
    merge("out.pth", "--skip-if-exists", "--write_mode=average")
    assert Path("out.pth").read_bytes() == first
    merge("out.pth", "--write_mode=average")
    assert Path("out.pth").read_bytes() != first


@pytest.mark.parametrize(
    ("sizes", "arguments", "message"),
    [
        ({"n_layer": 3}, "out.pth", "deeper or wider"),
        ({"n_embd": 32}, "out.pth", "deeper or wider"),
        ({"vocab_size": 40}, "out.pth", "infctx resize"),
        ({"dim_ffn": 256}, "out.pth", "does not fit"),
        ({}, "target.pth", "an input"),
        ({}, "source.pth", "an input"),
        ({}, "out.pth --write_mode=add", "invalid choice"),
    ],
)
def test_merge_refuses(refusal, sizes, arguments, message):
    make("source.pth", **sizes)
    make("target.pth")
    assert message in refusal(merge, *arguments.split())
    assert not Path("out.pth").exists()
