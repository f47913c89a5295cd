"""Every recipe runs as the commands in its comment say, with only sizes and hardware changed."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from infctx.cli import main
from infctx.config.load import load_config, read_config
from infctx.data.prepare import prepare_data
from infctx.weights.adapters import read_adapter
from infctx.weights.load import load_model, load_spec
from infctx.weights.read import read_checkpoint
from infctx.weights.write import save_model
from tests.models import random_model
from tests.project import ROOT
from tests.ranks import Job, lightning_ranks

FOLDERS = {"infctx/recipes": "v7", "RWKV-v5": "v5.2"}
# What the plan must say, by the recipe's name.
PLANS = {
    "base": r" 0 frozen",
    "pretrain": r" 0 frozen.*Learning rate: +0.0006",
    "chat": r" 0 frozen.*datapath/chat",
    "lora": r"frozen: LoRA of rank 16",
    "lora-nf4": r"in nf4\): LoRA of rank 16",
    "state-tuning": r"frozen: the initial state",
    "dpo": r"dpo with beta 0.1.*accuracy",
    "context-128k": r"longest 128.*exact gradient over whole samples.*rising to 128",
    "multi-node": r"2 x cpu, deepspeed",
}
RECIPES = sorted(
    path.relative_to(ROOT)
    for folder in FOLDERS
    for path in (ROOT / folder).rglob("*")
    if path.suffix in (".yaml", ".yml")
)
TOY_MODEL = ["--n_layer=2", "--n_embd=64", "--vocab_size=bytes"]
TOY_RUN = ["--trainer.accelerator=cpu", "--trainer.devices=1", "--trainer.target_batch_size=4", "--model.ctx_len=64"]


@pytest.fixture
def workplace(project):
    """The files that the recipes ask their user for."""
    for folder in ("recipes", "RWKV-v5"):
        Path(folder).symlink_to(ROOT / folder)
    for name, arch in (("model.pth", "v7"), ("rwkv5.pth", "v5.2")):
        save_model(random_model(arch, vocab_size=256), Path(name), torch.bfloat16)
    for folder in ("my-texts", "my-long-texts"):
        Path(folder).mkdir()
        Path(folder, "sums.txt").write_text("".join(f"{n} and {n} make {2 * n}.\n" for n in range(90)))
    chats = [
        [{"role": "user", "content": f"Double {n}."}, {"role": "assistant", "content": f"It is {2 * n}."}]
        for n in range(9)
    ]
    Path("my-chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    pairs = [{"prompt": chat[:1], "chosen": chat[1]["content"], "rejected": "No."} for chat in chats]
    Path("my-pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


def commands(recipe):
    """The indented lines of its comment, without the variables that name a user's machines."""
    for line in re.findall(r"(?m)^#   (\S.*)", recipe.read_text()):
        yield [word for word in shlex.split(line) if not re.match(r"[A-Z_]+=", word)]


def run(program, *arguments):
    if program == "infctx":
        main(list(arguments))
    else:
        with mock.patch.object(sys, "argv", list(arguments)), mock.patch.object(sys, "path", sys.path.copy()):
            runpy.run_path(arguments[0], run_name="__main__")


def run_at_toy_size(command, config):
    """Returns what other processes printed."""
    action = " ".join(command[:3])
    data = ["--data.text_rechunk_size=128"] * (config["data"]["source"] == "text")
    if " fit" in action:
        sizes = [*TOY_RUN, *data, *["--model.seq_len_warmup_min=16"] * ("seq_len_warmup_min" in config["model"])]
        if nodes := config["trainer"].get("num_nodes"):
            return Job(Path.cwd(), [*command[command.index("fit") :], *sizes], lightning_ranks(1, nodes)).wait().output
        run(*command, *sizes)
    elif "init" in action:
        run(*command, *TOY_MODEL)
    elif re.search("prepare|preload|preview", action):
        run(*command, *data)
    else:
        run(*command, *["--max_tokens=3"] * ("generate" in action))
    return ""


def check_export(path, start):
    if path.is_dir():
        assert all(tensor.any() for tensor in read_adapter(path).tensors.values())
        return
    is_state = all(name.endswith("time_state") for name in torch.load(path))
    tuned = load_model(start, state=path) if is_state else load_model(path)
    logits, before = (model(torch.tensor([[49, 32, 97]]), None)[0] for model in (tuned, load_model(start)))
    assert logits.isfinite().all()
    assert not torch.equal(logits, before)


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(
            path,
            id=str(path),
            marks=[pytest.mark.slow] * (path.stem not in ("lora", "dpo", "pretrain") or path.parts[0] != "infctx"),
        )
        for path in RECIPES
    ],
)
def test_a_recipe(workplace, recipe, capsys):
    assert recipe.stem in PLANS, "Add this recipe to PLANS."
    arch = FOLDERS[recipe.parent.as_posix()]
    if recipe.parts[0] == "infctx":
        main(["new", recipe.stem])
        assert read_config(recipe.name) == read_config(ROOT / recipe)
        recipe = Path(recipe.name)
    config, steps = read_config(str(recipe)), list(commands(recipe))
    assert any("fit" in command and str(recipe) in command for command in steps), "Its comment must train with it."
    output = "".join(run_at_toy_size(command, config) for command in steps) + "".join(capsys.readouterr())
    assert re.search(PLANS[recipe.stem], output, re.DOTALL)
    assert not re.search("no effect|SKIPPED|RISE", output)
    assert read_checkpoint(Path("runs", config["run_name"], "checkpoints"))["global_step"] >= 4
    start = config["model"]["load_model"]
    assert load_spec(start).arch == arch
    exports = [Path(command[3]) for command in steps if "export" in command[1]]
    assert exports, "Its comment must export the result."
    for path in exports:
        check_export(path, start)


def test_every_recipe_is_listed_and_has_a_run_directory_of_its_own():
    listed = re.findall(r"\]\((\S+\.ya?ml)\)", (ROOT / "recipes/README.md").read_text())
    assert sorted((ROOT / "recipes" / link).resolve().relative_to(ROOT.resolve()) for link in listed) == RECIPES
    assert len({read_config(str(ROOT / recipe))["run_name"] for recipe in RECIPES}) == len(RECIPES)


def test_the_long_context_recipe_cuts_each_book_by_itself(workplace):
    for letter, length in zip("abc", (200_000, 50_000, 140_000), strict=True):
        Path("my-long-texts", f"{letter}.txt").write_text(letter * length)
    data = prepare_data(load_config("recipes/context-128k.yaml", {"data.tokenizer": "bytes"}).data, None)
    assert [len(row.tokens) for row in data.train] == [131072, 68929, 50001, 131072, 8929]


def test_the_paths_in_a_clone_lead_to_the_packaged_recipes():
    names = [path.name for path in (ROOT / "recipes").glob("*.yaml")]
    assert len(names) >= 8
    for name in names:
        assert read_config(ROOT / "recipes" / name) == read_config(ROOT / "infctx/recipes" / name)


def test_a_config_on_top_of_a_recipe(workplace):
    Path("mine.yml").write_text(re.search(r"(?s)```yaml\n(.*?)```", (ROOT / "recipes/README.md").read_text())[1])
    Path("model.pth").rename("my-model.pth")
    Path("my-chats.jsonl").rename("tickets.jsonl")
    main(["fit", "-c", "mine.yml", *TOY_RUN, "--trainer.max_steps=1"])
    assert Path("runs/support-bot/checkpoints/last.ckpt").exists()


@pytest.mark.slow
def test_the_long_context_recipe_at_its_full_length(workplace, capsys):
    Path("my-long-texts/sums.txt").write_text(("One and one make two. " * 12000)[: 2 * 131072 + 100])
    main(["fit", "-c", "recipes/context-128k.yaml", "--trainer.accelerator=cpu", "--trainer.target_batch_size=1"])
    assert "cut to 4,096 tokens at first, rising to 131,072" in capsys.readouterr().out
    record = read_checkpoint(Path("runs/context-128k/checkpoints"))["infctx"]
    assert (record["samples"], record["cut_tokens"], record["skipped_steps"]) == (2, 131072 - 4096, 0)
