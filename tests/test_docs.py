import io
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from docs.write_options import FLAG_HELP, ROOT, contents, defaults_of, sections
from infctx.cli import main
from infctx.config.overrides import SECTIONS
from infctx.config.trainer import CHECKPOINT_HELP, LightningOptions

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "recipes/README.md",
    ROOT / "docker/README.md",
    *sorted((ROOT / "docs").glob("*.md")),
]


def test_the_example_and_the_manual_follow_the_docstrings():
    for path, text in contents().items():
        assert path.read_text(encoding="utf-8") == text, "Run `make docs`."


@pytest.fixture
def fit_help(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help"])
    return capsys.readouterr().out


def test_the_help_has_the_same_explanations(fit_help):
    unwrapped = "".join(fit_help.split())
    texts = {key.name: key.text for groups in sections().values() for group in groups for key in group.keys}
    assert [name for name, text in (texts | FLAG_HELP).items() if "".join(text.split()) not in unwrapped] == []


def test_every_key_of_ours_is_explained(fit_help):
    explained = {f"--{name}" for name in known_keys()} | FLAG_HELP.keys()
    offered = set(re.findall(r"(?m)^  (?:-\w[^,]*, )?(--[\w.-]+)", fit_help)) - {f"--{name}" for name in SECTIONS}
    lightnings = {f"--trainer.{name}" for name in defaults_of(LightningOptions)}
    assert {flag for flag in offered - explained - lightnings if not flag.endswith("help")} == set()
    assert explained - offered == {"--inherit"}


def test_the_stated_defaults_are_the_parsers(project, capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--print_config"])
    config = yaml.safe_load(capsys.readouterr().out) | {"inherit": []}
    for section, groups in sections().items():
        stated = {key.name: key.default for group in groups if group.depth < 2 for key in group.keys}
        assert stated == {name: config.get(section, config)[name] for name in stated}


def known_keys():
    prefixes = {0: "", 1: "{}.", 3: "{}.callbacks.init_args."}
    return {
        prefixes[group.depth].format(section) + key.name
        for section, groups in sections().items()
        for group in groups
        for key in group.keys
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_code_blocks_are_closed(page):
    assert len(re.findall(r"(?m)^ *```", page.read_text())) % 2 == 0


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_the_source_files_that_a_page_names_exist(page):
    names = set(re.findall(r"`((?:\w+/)+\w+\.(?:py|h|cpp|md|txt))`", (ROOT / page).read_text()))
    missing = {name for name in names if not (ROOT / name).exists() and not (ROOT / "infctx" / name).exists()}
    assert len(names) > 10
    assert missing <= {"weights/export/npz.py"}  # The example of a new format.


def test_the_table_of_other_trainers_names_real_keys():
    tables = (ROOT / "docs/migrating.md").read_text().partition("\n## Option names of other trainers")[2]
    ours = " ".join(re.findall(r"(?m)^\|([^|]*)\|", tables))
    names = set(re.findall(r"`([a-z][\w.]*)[`:]", ours))
    assert len(names) > 40
    assert names - known_keys() - CHECKPOINT_HELP.keys() == set()


@pytest.mark.slow
def test_the_example_of_saving_validating_and_logging(project):
    import wandb

    example = re.search(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/options.md").read_text())[1]
    Path("example.yml").write_text(example.replace("500", "2"))
    project.fit("-c", "example.yml", "--trainer.max_epochs=8")
    wandb.finish()
    assert sorted(project.saved_steps("runs/first/checkpoints").values()) == [4, 6, 8, 8]
    assert list(Path("runs/first").rglob("events.out.*"))
    assert list(Path("runs/first/wandb").glob("offline-run-*"))


def test_the_example_callback(project, capsys):
    Path("my_callbacks.py").write_text(re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/runs.md").read_text())[1])
    project.fit("--trainer.callbacks+=my_callbacks.Notify", "--trainer.max_steps=1")
    assert re.search(r"Step 1 of 1: gradient norm \d", capsys.readouterr().out)


def run_commands(page, toy_sizes):
    """Every command of the page's shell blocks but those that install or test."""
    for name in ("recipes", "config-example.yaml"):
        Path(name).symlink_to(ROOT / name)
    text = "".join(re.findall(r"(?s)```sh\n(.*?)```", (ROOT / page).read_text())).replace("\\\n", "")
    for real, toy in toy_sizes.items():
        assert real in text
        text = text.replace(real, toy)
    for program, *arguments in (shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines()):
        if program == "cp":
            shutil.copy(*arguments)
        elif program not in ("make", "source", "llama-cli"):
            main(arguments[1:] if program == "python" else arguments)


def write_story(directory):
    Path(directory).mkdir()
    Path(directory, "story.txt").write_text("Once upon a time there was a very small model. " * 100)


def test_the_readme_commands_at_toy_size(project, capsys, monkeypatch):
    project.use_model("v7", n_layer=1, n_embd=64, head_size=64, vocab_size=256)
    write_story("my-texts")
    chat = re.search(r'`({"messages".*})`', (ROOT / "README.md").read_text())[1]
    Path("my-chats.jsonl").write_text("".join(chat.replace("Hi", f"Hi {n}") + "\n" for n in range(9)))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi\n")))
    sizes = {"--n_layer 6 --n_embd 512": "--n_layer 1 --n_embd 64", "--chat": "--chat --max_tokens 5"}
    sizes |= {"--vocab_size world": "--vocab_size 256", "max_epochs=10": "max_epochs=1"}
    run_commands("README.md", sizes | {"--prompt": "--max_tokens 5 --prompt"})
    assert re.search(
        r"(?s)Finished at step 2.*Wrote tuned.pth.*Bits per byte.*tuned.gguf.*best checkpoint.*Once upon",
        capsys.readouterr().out,
    )
    assert Path("infctx-plot.png").exists()


@pytest.mark.slow
def test_the_long_context_commands_at_toy_size(project):
    project.use_model("v7", vocab_size=256)
    write_story("my-long-texts")
    write_story("held-out")
    sizes = {"128k.yaml": "128k.yaml --data.text_rechunk_size=512 --model.ctx_len=128 --model.seq_len_warmup_min=64"}
    sizes |= {"131072": "512", "4k 16k 64k 128k": "512 --trials 1"}
    run_commands("docs/long-context.md", sizes | {"1048576": "1024", "128k 512k 1024k": "512", " --devices 8": ""})
    assert {path.name for path in Path().glob("*.png")} == {"loss.png", "passkey.png"}


def test_every_commented_default_in_the_example_is_valid(project):
    text = re.sub(r'(?m)^( *)# (\w+: (\S+|".*"))$', r"\1\2", (ROOT / "config-example.yaml").read_text())
    assert "\n  beta1: 0.9\n" in text
    example = yaml.safe_load(text)
    assert len(known_keys()) == sum(
        map(len, (example, *(example[name] for name in SECTIONS), example["trainer"]["callbacks"]["init_args"]))
    ) - len(SECTIONS)
    Path("example.yml").write_text(text)
    main(["fit", "-c", "example.yml", "--data.data_path=data", "--data.source=null", "--data.source_data_dir=null"])
    assert Path("checkpoints/last.ckpt").exists()
