import json
from pathlib import Path

import pytest

from infctx.cli import main, new
from infctx.config.load import load_config, read_config
from infctx.data.prepare import prepare_data

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.pth").touch()
    Path("rows.jsonl").write_text("".join(json.dumps({"text": f"Row {n}. " * 9}) + "\n" for n in range(9)))


def prepared(config, **keys):
    return prepare_data(load_config(config, {"data.tokenizer": "bytes"} | keys).data, None)


@pytest.mark.parametrize("name", new.recipe_names())
def test_the_config_is_whole_and_short(name, capsys):
    main(["new"])
    assert f"  {name} " in capsys.readouterr().out
    main(["new", name])
    text = Path(f"{name}.yaml").read_text()
    assert read_config(f"{name}.yaml") == read_config(new.RECIPES / f"{name}.yaml")
    assert "inherit" not in text
    assert "recipes/" not in text
    assert "monitor: step # Keep the two latest." in text
    assert text.count("\n") < 60
    assert f"infctx fit -c {name}.yaml" in capsys.readouterr().out
    assert new.Recipe.read(name).summary.endswith("."), "The first line must be a whole sentence."


@pytest.mark.parametrize(
    "name",
    ["null", "1e-5", "007", "a: b #c", "[x]", 'it\'s "so"\\1', "好 \U0001f600", "a\nrun_dir: b", "a\u2028b", " x "],
)
def test_any_file_name_stays_text(name):
    Path(name).touch()
    main(["new", "state-tuning", "--model", name, "--data", name])
    config = load_config("state-tuning.yaml")
    assert Path(config.model.load_model).samefile(name)
    assert Path(config.data.source_data_dir).samefile(name)
    assert read_config("state-tuning.yaml").keys() == read_config(new.RECIPES / "state-tuning.yaml").keys()


def test_the_commands_name_the_users_model(capsys):
    main(["new", "pretrain", "--model", "my model.pth"])
    output = capsys.readouterr().out
    assert "--skip-if-exists 'my model.pth'\n" in output
    assert "Its data, my-texts, is not there yet" in output


def test_the_paths_hold_in_another_directory(monkeypatch, capsys):
    main(["new", "lora", "my/run", "--model=model.pth", "--data=rows.jsonl"])
    assert "cd my/run\n" in capsys.readouterr().out
    monkeypatch.chdir("my/run")
    assert Path(load_config("lora.yaml").model.load_model).samefile("../../model.pth")
    assert len(prepared("lora.yaml").train) == 8


def test_a_recipes_sample_length_holds_for_any_kind_of_data():
    main(["new", "pretrain", "--data=rows.jsonl"])
    assert len(prepared("pretrain.yaml", **{"data.text_rechunk_size": 100}).train[0].tokens) == 100


def test_a_prepared_dataset_is_used_as_it_is(caplog):
    main(["new", "chat", "--data=rows.jsonl"])
    built = prepared("chat.yaml")
    main(["new", "context-128k", "--data=datapath/chat"])
    assert read_config("context-128k.yaml")["data"] == {"data_path": "datapath/chat"}
    assert prepared("context-128k.yaml").fingerprint == built.fingerprint


def test_a_model_and_a_dataset_on_the_hub():
    main(["new", "lora", "run", "--model=hf://me/models/a.pth", "--data.source=me/rows"])
    config = load_config("run/lora.yaml")
    assert config.model.load_model == "hf://me/models/a.pth"
    assert (config.data.source, config.data.source_data_dir) == ("me/rows", None)


@pytest.mark.parametrize(
    ("arguments", "message", "remedy"),
    [
        (["chat"], "'chat.yaml' exists", "--force"),
        (["lora", "--data=."], "several kinds: json, text. Choose one, as in --data.source=json", "--data.source=json"),
        (["lora", "--data.source=json"], "Name them with --data", "--data=rows.jsonl"),
        (["lora", "--model=modle.pth"], "Did you mean 'model.pth'?", "--model=model.pth"),
        (["lora", "--data=rows.json"], "Did you mean 'rows.jsonl'?", "--data=rows.jsonl"),
        (["lora", "--data="], "cannot be empty", "--data=rows.jsonl"),
        (["--model=model.pth"], "Name a recipe", "lora"),
        (["qlora"], "Did you mean 'lora'?", None),
        (["lora", "notes.txt"], "Cannot write 'notes.txt/lora.yaml'", None),
    ],
)
def test_a_mistake_writes_nothing(arguments, message, remedy, capsys):
    Path("chat.yaml").write_text("mine")
    Path("notes.txt").touch()
    with pytest.raises(SystemExit, match="2"):
        main(["new", *arguments])
    assert message in " ".join(capsys.readouterr().err.split())
    assert {path.name: path.read_text() for path in Path().glob("*.yaml")} == {"chat.yaml": "mine"}
    if remedy:
        main(["new", *arguments, remedy])
        assert "Wrote" in capsys.readouterr().out
