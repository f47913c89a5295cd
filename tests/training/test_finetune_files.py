"""The checkpoints, adapters and state files of a fine-tune: exporting them, loading them, and keeping the base safe."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from infctx import load_model
from infctx.cli import main
from tests.models import relative_error, rwkv_package_logits, worst_error
from tests.project import largest_difference
from tests.training.test_finetune import LORA, STATE, TOKENS, Tuned, saved


def trained_state(model):
    empty = model.empty_state(1, model.emb.weight)
    return [layer._replace(wkv=block.att.time_state[None]) for layer, block in zip(empty, model.blocks, strict=True)]


@pytest.mark.parametrize("arch", ["v5.2", "v6", "v7"])
def test_a_state_file_in_the_rwkv_package(project, arch, capsys, refusal):
    project.use_model(arch, vocab_size=256)
    checkpoint = str(project.fit(STATE, "--model.lr_init=0.3", "--model.adam_eps=1e-8").last_checkpoint)
    assert f"infctx export {Path(checkpoint).relative_to(project.folder)} --format state" in capsys.readouterr().out
    main(["export", checkpoint, "state.pth", "fp32", "--format=state"])
    expected = Tuned(project.model(), saved(project), 0)(TOKENS)[0][0]
    assert relative_error(rwkv_package_logits("model.pth", TOKENS, "state.pth")[0], expected) < 1e-4
    torch.save({name: matrix.mT for name, matrix in torch.load("state.pth").items()}, "transposed.pth")
    assert relative_error(rwkv_package_logits("model.pth", TOKENS, "transposed.pth")[0], expected) > 0.05
    for model in (load_model("model.pth", state="state.pth"), load_model(checkpoint)):
        for state in (None, trained_state(model)):
            assert relative_error(model(TOKENS, state)[0][0], expected) < 1e-4
    if arch == "v7":
        assert "Add --format state" in refusal(main, ["export", checkpoint, "out.pth"])
    else:
        main(["export", checkpoint, "out.pth", "fp32"])
        assert relative_error(rwkv_package_logits("out.pth", TOKENS)[0], expected) < 1e-4

    def generated(*arguments):
        capsys.readouterr()
        main(["generate", *arguments, "--prompt=a", "--temperature=0", "--max_tokens=9", "--ignore_end"])
        return capsys.readouterr().out

    assert generated("model.pth") != generated("model.pth", "--state=state.pth") == generated(checkpoint)
    assert (
        largest_difference(
            saved(project.fit("--model.load_state=state.pth", "--model.lr_init=0")), torch.load("state.pth")
        )
        == 0
    )


@pytest.fixture
def adapter(project):
    project.fit(LORA, "--model.lora_modules_to_save=[head]", "--trainer.max_epochs=2")
    main(["export", str(project.last_checkpoint), "adapter", "fp32", "--format=adapter"])
    return saved(project)


def test_an_adapter_goes_to_peft_and_back(project, adapter):
    from peft import PeftModel

    expected = Tuned(project.model(), {name: tensor.double() for name, tensor in adapter.items()}, 2.0)(TOKENS)[0]
    theirs = PeftModel.from_pretrained(load_model("model.pth"), "adapter")
    assert relative_error(theirs(TOKENS)[0], expected) < 1e-4
    theirs.save_pretrained("theirs")
    for folder in ("adapter", "theirs"):
        assert (
            largest_difference(saved(project.fit(f"--model.load_adapter={folder}", "--model.lr_init=0")), adapter) == 0
        )
        assert relative_error(project.model(project.last_checkpoint)(TOKENS)[0], expected) < 1e-5


def test_only_an_exported_adapter_is_replaced(project, adapter, refusal):
    command = ["export", str(project.last_checkpoint), "adapter", "--format=adapter"]
    main(command)
    file = "adapter/adapter_model.safetensors"
    safetensors.torch.save_file(safetensors.torch.load(Path(file).read_bytes()), file)  # As peft would write it.
    assert "no earlier export" in refusal(main, command)


def test_an_adapter_is_merged_without_its_checkpoint(project, adapter, refusal):
    main(["export", "adapter", "merged.pth", "fp32", "--base=model.pth"])
    assert worst_error(torch.load("merged.pth"), project.model(project.last_checkpoint).state_dict()) == 0
    assert "with --base" in refusal(main, ["export", "adapter", "out.pth"])
    assert "the input" in refusal(main, ["export", "adapter", "model.pth", "--base=model.pth"])
    project.use_model("v7", n_embd=24)
    assert "made for another model" in refusal(main, ["export", "adapter", "out.pth", "--base=model.pth"])
    assert not Path("out.pth").exists()


def test_adapters_that_do_not_fit(project, adapter, refusal):
    def refused(folder, *overrides):
        message = refusal(project.fit, f"--model.load_adapter={folder}", *overrides)
        assert not project.run_folder.exists()
        return message

    assert "'adaptr' does not exist" in refused("adaptr")
    assert "model.lora_r is 4, but the adapter 'adapter' has 2" in refused("adapter", "--model.lora_r=4")
    assert "is an adapter, not a model" in refused("adapter", "--model.load_model=adapter")
    file = Path(shutil.copytree("adapter", "odd"), "adapter_model.safetensors")
    tensors = safetensors.torch.load(file.read_bytes())
    for name in ("blocks.0.att.magic", "blocks.7.att.key.lora_A.weight"):
        safetensors.torch.save_file(tensors | {name: torch.zeros(2)}, file)
        assert f"no place in this model: {name!r}" in refused("odd")
    file.write_bytes(b"half a file")
    assert "damaged" in refused("odd")
    config = Path(shutil.copytree("adapter", "dora"), "adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_dora": True}))
    assert "is DoRA" in refused("dora")
    project.use_model("v7", n_embd=24)
    assert "made for another model" in refused("adapter")
    project.use_model("v7", seed=1)
    assert "trained on another model" in refused("adapter")


def test_a_checkpoint_without_its_base_checks_that(project, refusal):
    checkpoint = str(project.fit(LORA).last_checkpoint)
    assert all("lora_" in name for name in torch.load(checkpoint)["state_dict"])
    expected, resume = project.model(checkpoint).state_dict(), [f"--ckpt_path={checkpoint}", "--trainer.max_epochs=2"]
    assert "model.lora_alpha 4.0, and this run has 8" in refusal(project.fit, *resume, LORA, "--model.lora_alpha=8")
    assert "is of an adapter or state tuning, and this run is not" in refusal(project.fit, *resume)
    assert "--format state needs" in refusal(main, ["export", checkpoint, "--format=state"])
    Path("model.pth").rename("moved.pth")
    assert "--base" in refusal(main, ["export", checkpoint, "out.pth"])
    project.use_model("v7", seed=1)
    assert "is another model by now" in refusal(main, ["export", checkpoint, "out.pth"])
    assert "model.load_model is another model" in refusal(project.fit, *resume, LORA)
    assert not Path("out.pth").exists()
    main(["export", checkpoint, "out.pth", "fp32", "--base=moved.pth"])
    assert worst_error(torch.load("out.pth"), expected) == 0
    project.model(project.fit(*resume, LORA, "--model.load_model=moved.pth").last_checkpoint)


def test_what_a_run_starts_from_is_never_at_risk(project, adapter, refusal):
    checkpoint = str(project.fit("--model.load_adapter=adapter").last_checkpoint)
    assert "what the run started from" in refusal(main, ["export", checkpoint, "adapter", "--format=adapter"])
    assert "infctx export" in refusal(project.fit, LORA, f"--model.load_model={checkpoint}")
    main(["resize", "model.pth", "larger.pth", "--add_tokens=3"])
    assert "another model" in refusal(main, ["export", checkpoint, "out.pth", "--base=larger.pth"])
