import re
import shlex
import shutil
from pathlib import Path

import pytest

from docs.write_options import ROOT, contents
from infctx.cli import main


def test_the_example_and_the_manual_follow_the_docstrings():
    for path, text in contents().items():
        assert path.read_text(encoding="utf-8") == text, "Run `make docs`."


def test_the_help_explains_the_keys(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    for start in ("How many tokens of a sample", "The folder that holds", "Samples per optimizer step"):
        assert start in text


def test_the_readme_commands_at_toy_size(project, capsys):
    block = re.search(r"```sh\nsource .venv/bin/activate\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    Path("model.pth").unlink()
    Path("my-texts").mkdir()
    Path("my-texts/story.txt").write_text("Once upon a time there was a very small model. " * 200)
    for line in block.replace("--n_layer 6 --n_embd 512", "--n_layer 1 --n_embd 64").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "cp":
            shutil.copy(ROOT / arguments[0], arguments[1])
        else:
            main(arguments[1:] if program == "python" else arguments)
    assert "Wrote trained.pth (bf16).\nOnce upon a time" in capsys.readouterr().out


def test_every_commented_default_in_the_example_is_valid(project):
    text = re.sub(r"(?m)^  # (\w+: \S+)$", r"  \1", (ROOT / "config-example.yaml").read_text())
    assert "\n  adam_eps: 1e-08\n" in text
    Path("example.yml").write_text(text)
    main(["fit", "-c", "example.yml", "--data.data_path=data", "--data.source=null", "--data.source_data_dir=null"])
    assert Path("checkpoints/last.ckpt").exists()
