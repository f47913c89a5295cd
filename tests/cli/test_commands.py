"""init, prepare, export and generate, and the launchers with the original's arguments."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from datasets import load_from_disk

import infctx
from infctx.cli import launchers, main
from infctx.generate import generate_text, sample_token
from infctx.model.spec import ARCHITECTURES
from infctx.tokenizer import load_tokenizer
from tests.models import random_model, relative_error, rwkv_package_logits
from tests.project import quick_only


@pytest.mark.parametrize("arch", quick_only(ARCHITECTURES, "v5.2", "v7"))
def test_from_init_to_the_rwkv_package(project, arch):
    rows = [{"prompt": f"{number} doubled is", "completion": f" {2 * number}"} for number in range(18)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    # Two heads: the rwkv package cannot load a 5.0 or 5.1 model that has one.
    main(["init", "--arch", arch, "--n_layer", "2", "--n_embd", "128", "--vocab_size", "256", "--force", "model.pth"])
    project.config["data"] = {"data_path": "built", "source": "json", "source_data_dir": "rows.jsonl"}
    project.config["model"] |= {"lr_init": 3e-3, "adam_eps": 1e-8, "ctx_len": 512}
    project.fit("--trainer.max_epochs=3")
    assert project.logged("substep")[-1] == 3 * 17
    assert project.logged("train/loss")[-1] < project.logged("train/loss")[0] - 1

    for dtype, arguments in ((torch.bfloat16, []), (torch.float32, ["fp32"])):
        main(["export", str(project.last_checkpoint), *arguments])
        exported = project.last_checkpoint.with_name("rwkv_model.pth")
        weights = torch.load(exported, weights_only=True)
        assert weights.keys() == torch.load("model.pth").keys()
        assert {tensor.dtype for tensor in weights.values()} == {dtype}
        tokens = list(b"7 doubled is 14")
        (logits,) = rwkv_package_logits(exported, [tokens])
        expected = project.model(project.last_checkpoint)(torch.tensor([tokens]))[0][0]
        assert relative_error(logits, expected) < (1e-5 if dtype == torch.float32 else 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v4", "v5.0", "v5.2", "v6", "v7"])
def test_a_trained_model_trains_on_and_goes_back_to_the_rwkv_package(project, assets, name):
    base, text = assets / "models" / f"{name}.pth", (assets / "data" / "tinyshakespeare.txt").read_text()[:600]
    Path("text.txt").write_text(text)
    project.config["data"] = {"data_path": "built", "source": "text", "source_data_dir": "text.txt"}
    project.config["model"] = {"load_model": str(base), "lr_init": 3e-4, "ctx_len": 64}
    project.fit("--data.text_rechunk_size=100", "--trainer.target_batch_size=2", "--trainer.max_epochs=3")
    main(["export", str(project.last_checkpoint), "tuned.pth", "fp32"])
    assert torch.load("tuned.pth").keys() == torch.load(base).keys()
    tokens = torch.tensor(list(text[:100].encode()))
    (before,), (after,) = (rwkv_package_logits(path, [tokens[:-1]]) for path in (base, "tuned.pth"))
    assert F.cross_entropy(after, tokens[1:]) < F.cross_entropy(before, tokens[1:]) - 0.1
    assert relative_error(infctx.load_model(project.last_checkpoint)(tokens[None, :-1])[0][0], after) < 1e-4


def test_init(project, refusal):
    def init(*arguments):
        main(["init", "--n_layer=1", "--n_embd=64", *arguments, "new.pth"])
        return torch.load("new.pth")["emb.weight"]

    first = init("--vocab_size=world", "--seed=1", "--emb-scale=0.5")
    assert (first.shape, first.dtype, first.max()) == ((65536, 64), torch.bfloat16, 0.5)
    assert torch.equal(init("--vocab_size=9", "--skip-if-exists"), first)
    assert torch.equal(init("--vocab_size=9", "--seed=1"), init("--vocab_size=9", "--seed=1"))
    assert not torch.equal(init("--vocab_size=9"), init("--vocab_size=9"))
    assert "not an untrained model" in refusal(main, ["init", "--n_layer=1", "--n_embd=64", "model.pth"])
    assert "not a multiple of the head size 48" in refusal(init, "--head_size=48")
    assert "'wrld' is neither a number" in refusal(init, "--vocab_size=wrld")
    assert "Unknown architecture 'v9'" in refusal(init, "--arch=v9")


def test_prepare_builds_what_fit_then_reuses(project, capsys):
    project.use_model("v7", vocab_size=256)
    Path("rows.csv").write_text("text\nfirst row\nsecond row\n007\n")
    project.config["data"] = {"data_path": "built", "source": "csv", "source_data_dir": "rows.csv"}
    main(["prepare", *project.arguments()[:2]])
    assert load_from_disk("built")["test"]["input_ids"] == [[*b"007", 0]]
    capsys.readouterr()
    project.fit()
    assert "up to date" in capsys.readouterr().err


def test_greedy_generation_matches_the_rwkv_package(assets, capsys):
    path, tokens = assets / "models" / "v5.2.pth", list(b"This is")
    main(["generate", str(path), "--prompt", "This is", "--temperature=0", "--max_tokens=30"])
    written = list(capsys.readouterr().out.removesuffix("\n").encode())
    (logits,) = rwkv_package_logits(path, [written])
    assert written == tokens + logits[len(tokens) - 1 : -1].argmax(dim=1).tolist()
    assert len(written) == len(tokens) + 30


def test_generation_is_seeded_and_streams():
    model, tokenizer, calls = random_model("v7", vocab_size=256).eval(), load_tokenizer("bytes"), []

    def text(seed):
        return "".join(generate_text(model, tokenizer, "a" * 1100, max_tokens=20, seed=seed, stop_at_end=False))

    assert text(1) == text(1) != text(2)
    model.ln_out.register_forward_hook(lambda *_: calls.append(1))
    next(generate_text(model, tokenizer, "", max_tokens=1000, seed=0, stop_at_end=False))
    assert len(calls) <= 4


def test_generation_stops_at_the_end_token():
    model = random_model("v7", vocab_size=256)
    with torch.no_grad():
        model.head.weight.zero_()
    assert list(generate_text(model, load_tokenizer("bytes"), "a", temperature=0)) == []


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [(1, 1, [0.2, 0.5, 0.3]), (1, 0.7, [0, 0.625, 0.375]), (1, 0, [0, 1, 0]), (0.5, 1, [4 / 38, 25 / 38, 9 / 38])],
)
def test_sampling_frequencies(temperature, top_p, expected):
    logits, generator = torch.tensor([0.2, 0.5, 0.3]).log(), torch.Generator().manual_seed(0)
    draws = [sample_token(logits, temperature, top_p, generator) for _ in range(4000)]
    assert [draws.count(token) / 4000 for token in range(3)] == pytest.approx(expected, abs=0.025)


def test_generate_with_the_wrong_tokenizer_or_device(project, refusal):
    command = ["generate", "model.pth", "--prompt=z"]
    assert "vocabulary of 50" in refusal(main, command)
    assert "token 122" in refusal(main, [*command, "--tokenizer=bytes"])
    assert "'tpu' is not available" in refusal(main, [*command, "--device=tpu"])


def test_dragon_test_ref_is_greedy(project, capsys):
    project.use_model("v5.2", vocab_size=256)
    for arguments in (["ref", "12"], ["ref", "12"], ["cpu fp32", "12"]):
        launchers.dragon_test(["model.pth", *arguments])
    _, first, second, sampled = capsys.readouterr().out.split("\nThe survey")
    assert first == second != sampled


@pytest.mark.slow
def test_the_scripts_of_the_original(project):
    project.script(
        "RWKV-v5/init_model.py", *["--n_layer", 1, "--n_embd", 64, "--vocab_size", 256, "--safe-init"], "model.pth"
    )
    assert infctx.load_model("model.pth").spec.arch == "v5.2"
    Path("book.txt").write_text("All work and no play. " * 20)
    project.config["data"] = {"data_path": "built", "source": "text", "source_data_dir": "book.txt"}
    project.config["data"] |= {"text_rechunk_size": 64, "skip_datapath_setup": True}
    arguments = project.arguments()
    for name in ("preload_datapath.py", "datapack_build.py"):
        assert "6 rows to train on" in project.script(f"RWKV-v5/{name}", "config.yml").stdout
    project.script("RWKV-v5/lightning_trainer.py", "fit", *arguments)
    project.script("RWKV-v5/export_checkpoint.py", project.last_checkpoint, "out/model.pth", "fp32", "-d")
    project.script("export_checkpoint.py", f"{project.last_checkpoint}/")
    assert project.last_checkpoint.with_name("rwkv_model.pth").exists()
    assert "dragons" in project.script("RWKV-v5/dragon_test.py", "out/model.pth", "ref", 5).stdout


def test_help_and_config_errors_need_no_torch(project):
    Path("bad.yml").write_text("model:\n  ctx: 1\n")
    for arguments, status in ((["--help"], 0), (["fit", "-c", "bad.yml"], 2), (["init", "--help"], 0)):
        command = [sys.executable, "-X", "importtime", "-m", "infctx", *arguments]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == status
        assert "infctx.cli" in result.stderr
        assert "torch" not in result.stderr


@pytest.mark.slow
def test_the_demo_learns_and_keeps_an_edited_config(project, capsys):
    main(["demo", "my demo: 1", "--steps=12"])
    before, after = map(float, capsys.readouterr().out.split("held-out text: ")[1].split()[0:4:3])
    assert after < before - 1.5
    config = Path("my demo: 1/demo.yml")
    config.write_text(edited := config.read_text().replace("max_steps: ", "max_steps: 1 #"))
    main(["demo", "my demo: 1"])
    assert config.read_text() == edited
    assert "Finished at step 1." in capsys.readouterr().out
