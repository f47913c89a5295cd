"""A config from flags, files and dictionaries."""

import inspect
from pathlib import Path

import pytest
from lightning.pytorch import Trainer

from infctx.config.load import load_config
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


def test_a_wrong_value_that_may_be_secret_is_not_shown():
    with pytest.raises(UserError, match=r"^data\.data_path_storage_options must be a mapping of names to values\.$"):
        load_config(["--data.data_path_storage_options=secret"])


def test_every_argument_of_lightnings_trainer_is_a_key():
    assert inspect.signature(Trainer).parameters.keys() <= keys_of(TrainerOptions).keys()
