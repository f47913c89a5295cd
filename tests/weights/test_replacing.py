"""What an export replaces and leaves behind, and which base model its adapter or state accepts."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import infctx
from infctx import UserError
from infctx.cli import main, models, run
from infctx.weights.read import read_checkpoint
from tests.models import relative_error, rwkv_package_logits
from tests.project import ROOT
from tests.weights.exports import TOKENS, assert_same_logits, contents, export, logits_of, make

BOTH = ("--model.lora_r=2", "--model.state_tuning=true", "--model.lr_init=0.1", "--model.adam_eps=1e-8")
COMMANDS = {
    "export": lambda *flags: main(["export", "model.pth", "out.pth", *flags]),
    "resize": lambda *flags: main(["resize", "model.pth", "out.pth", "--add_tokens=1", *flags]),
    "merge": lambda *flags: run(models.merge, ["model.pth", "model.pth", "out.pth", *flags]),
    "init": lambda *flags: main(["init", "--n_layer=1", "--n_embd=64", "--vocab_size=9", "out.pth", *flags]),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_replaces_only_its_own_results(refusal, name):
    def save_again():
        """As a program would that has trained it further."""
        torch.save({key: value + 1 for key, value in torch.load("out.pth").items()}, "out.pth")

    make("v7")
    command = COMMANDS[name]
    command()
    command()
    others = [lambda other=other: COMMANDS[other]("--force") for other in COMMANDS if other != name]
    for write in (save_again, lambda: Path("out.pth").write_text("notes"), *others):
        write()
        before = contents()
        assert "add --force" in refusal(command)
        assert contents() == before
        command("--force")
        assert contents() != before


@pytest.mark.parametrize("target", ["out.safetensors", "out.gguf", "out --format fla"])
def test_force_replaces_the_files_of_other_programs(refusal, target):
    make("v7", n_embd=64, head_size=64, vocab_size=256)
    Path("out").mkdir()
    for name in ("out.safetensors", "out.gguf", "out/model.safetensors"):
        safetensors.torch.save_file({"theirs": torch.ones(1)}, name)
    assert "add --force" in refusal(export, f"model.pth {target}")
    export(f"model.pth {target} --force")
    export(f"model.pth {target}")
    assert "the input" in refusal(export, "model.pth model.pth --force")


def test_force_keeps_a_model_of_another_format_and_suffix(refusal):
    make("v7")
    safetensors.torch.save_file({"emb.weight": torch.ones(1)}, "theirs.st")
    assert "no model in this format" in refusal(export, "model.pth theirs.st --force")


def test_exports_of_format_1_are_earlier_exports(refusal):
    def export_without_record(source, name):
        with open(name, "wb") as file:
            torch.save({key: value.bfloat16() for key, value in torch.load(source).items()}, file)

    shutil.copytree(ROOT / "tests/stored/usage-1", ".", dirs_exist_ok=True)
    make("v7")
    make("v7", "other.pth", seed=1)
    export("model.pth chat.pth")
    export_without_record("other.pth", "rwkv_model.pth")
    export("model.pth")
    export_without_record("other.pth", "converted.pth")
    assert "add --force" in refusal(export, "model.pth converted.pth")
    export("other.pth converted.pth")
    torch.save(torch.load("other.pth"), "rwkv_model.pth")
    assert "add --force" in refusal(export, "model.pth")


KILLED = """
import os, signal, sys
from infctx.cli import main
from infctx.weights.export import checkpoint

for target in sys.argv[3:]:
    if not (child := os.fork()):
        if sys.argv[2] == "named":
            del os.O_TMPFILE
        os.fsync = lambda descriptor: os.kill(os.getpid(), int(sys.argv[1]))
        main(["export", "model.pth", *target.split()])
        os._exit(0)
    assert os.waitpid(child, 0)[1]
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="unnamed files are Linux's")
@pytest.mark.parametrize(("number", "files"), [(signal.SIGKILL, "unnamed"), (signal.SIGTERM, "named")])
def test_a_killed_export_leaves_nothing(number, files):
    make("v7", n_embd=64, head_size=64, vocab_size=256)
    export("model.pth old --format fla")
    before, entries = contents(), set(Path().rglob("*"))
    targets = ["out.pth", "out.safetensors", "out.gguf", "out --format fla", "old fp32 --format fla"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", KILLED, str(int(number)), files, *targets], check=True, env=environment)
    assert (contents(), set(Path().rglob("*"))) == (before, entries)


def test_an_export_removes_what_a_killed_one_left_and_takes_names_literally(monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    make("v7", "m[1]*.pth")
    for name in (".o[a]*.pth.0123abcd.tmp", ".oa.pth.0123abcd.tmp"):
        Path(name).touch()
    export("m[1]*.pth o[a]*.pth")
    assert set(os.listdir()) == {"m[1]*.pth", "o[a]*.pth", ".oa.pth.0123abcd.tmp"}


@pytest.mark.parametrize("arch", ["v6", "v7"])
@pytest.mark.slow
def test_the_state_is_written_beside_the_model(project, capsys, refusal, arch):
    project.use_model(arch, vocab_size=256)
    checkpoint = project.fit(*BOTH).last_checkpoint
    expected = logits_of(str(checkpoint))
    export(f"{checkpoint}")
    assert checkpoint.with_name("rwkv_state.pth").exists()
    capsys.readouterr()
    export(f"{checkpoint} chat.pth fp32")
    notice = capsys.readouterr().err
    assert "chat-state.pth" in notice
    assert relative_error(rwkv_package_logits("chat.pth", TOKENS, "chat-state.pth")[0], expected[0]) < 1e-4
    if arch == "v7":
        main([*shlex.split(notice.partition("  infctx ")[2].splitlines()[0]), "--prompt=a", "--max_tokens=1"])
    export("chat.pth chat.safetensors fp32")
    export(f"{checkpoint} lora fp32 --format adapter")
    export("lora merged.pth fp32 --base model.pth")
    for model in ("chat.pth", "chat.safetensors", "merged.pth"):
        assert_same_logits(logits_of(infctx.load_model(model, state="lora-state.pth")), expected)
    resumed = project.fit("--model.load_adapter=lora", "--model.load_state=lora-state.pth", "--model.lr_init=0")
    assert_same_logits(logits_of(str(resumed.last_checkpoint)), expected)
    with pytest.raises(UserError, match="tuned together with LoRA"):
        infctx.load_model("model.pth", state="chat-state.pth")

    shutil.copy("model.pth", "new-state.pth")
    assert "add --force" in refusal(export, f"{checkpoint} new.pth")
    assert not Path("new.pth").exists()
    assert "add --force" in refusal(export, f"{checkpoint} chat.pth --format state")


@pytest.mark.parametrize("target", ["chat.pth", "chat --format adapter"])
def test_a_replaced_export_takes_its_state_along_and_no_other(project, target):
    project.use_model("v7", vocab_size=256)
    both, lora = project.fit(*BOTH).last_checkpoint, "lora.ckpt"
    checkpoint = torch.load(both)
    checkpoint["state_dict"] = {key: value for key, value in checkpoint["state_dict"].items() if "state" not in key}
    torch.save(checkpoint, lora)
    export(f"{both} {target}")
    export(f"{lora} chat.safetensors")
    export("chat.safetensors chat.pth")
    assert Path("chat-state.pth").exists()
    export(f"{lora} {target}")
    assert not any(Path().glob("chat-state*"))
    export(f"{both} chat-state.pth --format state")
    export(f"{lora} {target}")
    assert Path("chat-state.pth").exists()


@pytest.mark.slow
def test_another_base_stops_unless_it_is_allowed(project, refusal):
    project.use_model("v7", vocab_size=256)
    lora = project.fit("--model.lora_r=2").last_checkpoint
    state = project.fit("--model.state_tuning=true").last_checkpoint
    export(f"{lora} adapter --format adapter")
    export(f"{state} state.pth --format state")
    weights = torch.load("model.pth")
    weights["emb.weight"][128, 0] += 1
    torch.save(weights, "other.pth")
    for command in (
        f"export {lora} out.pth --base other.pth",
        "export adapter out.pth --base other.pth",
        f"generate {lora} --base other.pth --prompt=a --max_tokens=1",
        "generate other.pth --state state.pth --prompt=a --max_tokens=1",
        f"generate other.pth --state {state} --prompt=a --max_tokens=1",
    ):
        main(command.replace("other.pth", "model.pth").split())
        advice = refusal(main, command.split()).split()[-1].rstrip(".")
        assert advice == "--allow_mismatch=base_model"
        main([*command.split(), advice])
    for flag in ("--model.load_adapter=adapter", "--model.load_state=state.pth"):
        assert "another model" in refusal(project.fit, "--model.load_model=other.pth", flag)
    project.fit("--model.load_model=other.pth", "--model.load_adapter=adapter", advice)
    assert infctx.load_model("other.pth", state="state.pth", allow_mismatch="base_model").spec.has_initial_state
    with pytest.raises(UserError, match="another model"):
        infctx.load_model("other.pth", state="state.pth")


def test_the_directory_of_a_run_that_stopped_early_means_its_best_checkpoint(project, capsys, refusal):
    never_better = {"monitor": "validation/loss", "mode": "max", "patience": 1}
    stopper = {"class_path": "EarlyStopping", "init_args": never_better}
    project.use_model("v7", vocab_size=256)
    project.config["model"] |= {"lr_init": 1.0, "lr_final": -1}
    project.save_to().fit("--trainer.max_epochs=9", f"--trainer.callbacks+={stopper}")
    best = re.search(r"infctx export '?([^'\n]+)", capsys.readouterr().out)[1]
    assert not torch.equal(logits_of(best), logits_of("saved/last.ckpt"))
    Path("text.txt").write_text("Some text.")
    for command in ("export saved out.pth fp32", "generate saved --prompt=a --max_tokens=1", "evaluate saved text.txt"):
        main(command.split())
        assert capsys.readouterr().err.count(f"takes its best checkpoint, {best}.") == 1
    export("saved/last.ckpt last.pth fp32")
    assert "best" not in capsys.readouterr().err
    for path, expected in (("out.pth", best), ("saved", best), ("last.pth", "saved/last.ckpt")):
        assert torch.equal(logits_of(path), logits_of(expected))

    Path(best).rename("moved.ckpt")
    assert "name saved/last.ckpt" in refusal(export, "saved out.pth")
    Path("moved.ckpt").rename(best)
    project.save_to("next").fit("--model.load_model=saved", "--trainer.max_steps=1")
    assert read_checkpoint(Path("next"))["infctx"]["base_model"] == str(Path(best).resolve())
    assert capsys.readouterr().err.count("takes its best checkpoint") == 1
    # A run that has not stopped means its last step.
    checkpoint = torch.load("saved/last.ckpt")
    del checkpoint["callbacks"]["CheckpointCallback"]["result"]
    torch.save(checkpoint, "saved/last.ckpt")
    export("saved out.pth fp32")
    assert torch.equal(logits_of("out.pth"), logits_of("last.pth"))


def test_a_run_that_diverged_is_exported_only_by_force(refusal):
    checkpoint = torch.load(ROOT / "tests/stored/checkpoint-1/file.ckpt")
    checkpoint["infctx"]["validation_loss"] = float("nan")
    torch.save(checkpoint, "last.ckpt")
    assert "diverged" in refusal(export, "last.ckpt out.pth")
    export("last.ckpt out.pth --force")
    assert Path("out.pth").exists()
