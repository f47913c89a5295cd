"""A config from flags, files and dictionaries."""

import inspect
from pathlib import Path

import pytest
from lightning.pytorch import Trainer

from infctx.config.load import load_config
from infctx.config.overrides import SECTIONS
from infctx.config.run import RunOptions
from infctx.config.schema import keys_of
from infctx.config.trainer import TrainerOptions
from infctx.errors import UserError

SAVER = "lightning.pytorch.callbacks.ModelCheckpoint"


def test_flags_files_and_dictionaries_agree(tmp_path):
    (file := tmp_path / "run.yml").write_text("run_name: 007\nmodel: {lr_init: 6e-4}\ndata: {data_path: built}")
    config = load_config(file, {"trainer.max_steps": 3})
    flags = ["--run_name", "007", "--model.lr_init=6e-4", "--data={data_path: built}", "--trainer.max_steps", "3"]
    content = {"inherit": str(file), "trainer": {"max_steps": 3}, "data": {"data_path": Path("built")}}
    assert load_config(flags) == load_config(content) == load_config(config) == load_config(config.as_dict()) == config
    assert (config.run_name, config.model.lr_init, config.overridden) == ("007", 6e-4, {"trainer.max_steps"})


@pytest.mark.parametrize("text", ["#", "007", "Q: ", "[a]", "true", "### Input:\n"])
def test_text_stays_as_typed(text):
    assert load_config([f"--data.custom_text_key={text}"]).data.custom_text_key == text
    assert load_config({"data.source_dataset_params": {"a": text}}).data.source_dataset_params == {"a": text}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([".init_args.mode=max"], ["Timer", {"class_path": SAVER, "init_args": {"mode": "max"}}]),
        (["+=Own", ".init_args.a=b"], ["Timer", {"class_path": "Own", "init_args": {"a": "b"}}]),
        ([".interval=epoch"], {"class_path": "Timer", "init_args": {"interval": "epoch"}}),
        (["=null"], None),
    ],
)
def test_flags_for_callbacks(flags, expected):
    arguments = ["--trainer={callbacks: Timer}", *(f"--trainer.callbacks{flag}" for flag in flags)]
    assert load_config(arguments).trainer.callbacks == expected


@pytest.mark.parametrize(
    ("flags", "section", "key", "expected"),
    [
        (["--model.ctx_len=010"], "model", "ctx_len", 10),
        (["--model.lr_final", "-.5"], "model", "lr_final", -0.5),
        (["--model.lr_init=1_0e-5"], "model", "lr_init", 1e-4),
        (["--data.tokenizer=NULL"], "data", "tokenizer", None),
        (["--data.multi_column_prefix=['~', a, b]"], "data", "multi_column_prefix", ["~", "a", "b"]),
        (["--data.chat_separator", "--- next"], "data", "chat_separator", "--- next"),
    ],
)
def test_spellings_that_lightning_cli_took(flags, section, key, expected):
    assert getattr(getattr(load_config(flags), section), key) == expected


@pytest.mark.parametrize(
    ("flag", "added"),
    [
        (".init_args={name: b}", {"name": "b"}),
        (".init_args.tags+=b", {"tags": ["a", "b"]}),
        (".tags+=[b, c]", {"tags": ["a", "b", "c"]}),
        ("=[{class_path: Own, init_args: {name: b}}]", {"name": "b"}),
    ],
)
def test_a_class_keeps_its_earlier_arguments(flag, added):
    first = "--trainer.logger=[{class_path: Own, init_args: {tags: [a]}}]"
    logger = load_config([first, f"--trainer.logger{flag}"]).trainer.logger
    assert logger == [{"class_path": "Own", "init_args": {"tags": ["a"]} | added}]


def test_a_dashed_key_in_a_file_and_a_section_in_a_file_without_a_suffix(tmp_path):
    (run := tmp_path / "run.yml").write_text("auto-resume-ckpt-dir: auto")
    (data := tmp_path / "data").write_text("source: json")
    config = load_config(["-c", str(run), "--data", str(data)])
    assert (config.auto_resume_ckpt_dir, config.data.source) == ("auto", "json")


@pytest.mark.parametrize(
    "flag",
    [
        "--data.data_path_storage_options=hunter2",
        "--data={data_path_storage_options: {secret: hunter2}",
        "--data.autoTokenizer={kwarg: {token: hunter2}}",
        "--trainer.logger.init_args={api_key: hunter2",
    ],
)
def test_a_wrong_value_that_may_be_secret_is_not_shown(flag):
    with pytest.raises(UserError, match="mapping") as raised:
        load_config([flag])
    assert "hunter2" not in str(raised.value)


def test_a_value_that_does_not_suit_its_yaml_tag_is_a_user_error():
    with pytest.raises(UserError, match="Expected bool"):
        load_config(["--model.grad_cp=!!bool maybe"])


def test_every_argument_of_lightnings_trainer_is_a_key():
    assert inspect.signature(Trainer).parameters.keys() <= keys_of(TrainerOptions).keys()


@pytest.mark.parametrize("section", [RunOptions, *SECTIONS.values()])
def test_every_group_of_keys_can_check_itself(section, monkeypatch):
    checked = []
    for group in section.__bases__:
        monkeypatch.setattr(group, "__post_init__", lambda _, group=group: checked.append(group), raising=False)
    section()
    assert checked == list(section.__bases__)
