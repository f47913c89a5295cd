"""Layering configs, and the limits on every config that is read."""

import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from infctx.cli import main
from infctx.config.load import read_config
from infctx.errors import UserError

ALIAS_BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(**files):
    for name, text in files.items():
        path = Path(name.replace("__", "/") + ".yml")
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)


def test_later_wins_and_entries_start_at_the_file_that_names_them():
    write(
        common__root="model: {ctx_len: 1, lr_init: 1, beta1: 0.1, load_model: m.pth}",
        common__first="inherit: root.yml\nmodel: {ctx_len: 2, lr_init: 2, beta2: 0.2}",
        second="model: {ctx_len: 3, lr_init: 3}",
        own__top="inherit: [../common/first.yml, ../second.yml]\nmodel.ctx_len: 4",
    )
    expected = {"model": {"ctx_len": 4, "lr_init": 3, "beta1": 0.1, "beta2": 0.2, "load_model": "m.pth"}}
    assert read_config("own/top.yml") == expected
    Path("link.yml").symlink_to("own/top.yml")
    assert read_config("link.yml") == expected


def test_a_shared_base_undoes_neither_side_of_a_diamond():
    write(
        base="model: {ctx_len: 1, lr_init: 1, ctx_len_cutoffs: [1]}",
        left="inherit: base.yml\nmodel: {ctx_len: 2, ctx_len_cutoffs+: [2]}",
        right="inherit: ./base.yml\nmodel: {lr_init: 3, ctx_len_cutoffs+: 3}",
        top="inherit: [left.yml, right.yml]",
        base_last="inherit: [left.yml, base.yml]",
    )
    assert read_config("top.yml")["model"] == {"ctx_len": 2, "lr_init": 3, "ctx_len_cutoffs": [1, 2, 3]}
    assert read_config("base_last.yml") == read_config("base.yml")


@pytest.mark.parametrize(
    ("over", "expected"),
    [
        ("{init_args: {name: b}}", {"class_path": "x.Wandb", "init_args": {"name": "b", "tags": [1], "id": 1}}),
        ("{class_path: Wandb, init_args: {tags: [2], id: }}", {"init_args": {"name": "a", "tags": [2], "id": None}}),
        ("{class_path: x.Other, init_args: {b: 1}}", {"class_path": "x.Other", "init_args": {"b": 1}}),
        ("{class_path: x.Other}", {"class_path": "x.Other"}),
        ("false", False),
        ("null", None),
    ],
)
def test_arguments_are_inherited_only_by_the_same_class(over, expected):
    write(
        base="trainer: {logger: {class_path: x.Wandb, init_args: {name: a, tags: [1], id: 1}}}",
        top=f"inherit: base.yml\ntrainer: {{logger: {over}}}",
    )
    expected = {"class_path": "Wandb"} | expected if isinstance(expected, dict) else expected
    assert read_config("top.yml")["trainer"]["logger"] == expected


def test_empty_sections_placeholders_and_aliases():
    write(
        base="model: {lr_init: , ctx_len: 5}\ndata: {conversation_sender_mask: &m {a: true}, "
        "conversation_input_key_mask: *m}\ntrainer: {max_steps: 3}",
        top="inherit: base.yml\ntrainer:\nmodel: {lr_init: 1}\ndata: {conversation_sender_mask: {b: false}}",
    )
    assert read_config("top.yml") == {
        "trainer": {"max_steps": 3},
        "model": {"lr_init": 1, "ctx_len": 5},
        "data": {"conversation_sender_mask": {"a": True, "b": False}, "conversation_input_key_mask": {"a": True}},
    }


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"top": "inherit: top.yml"}, "circle: top.yml -> top.yml"),
        ({"top": "inherit: a.yml", "a": "inherit: b.yml", "b": "inherit: ./a.yml"}, "a.yml -> b.yml -> ./a.yml"),
        ({"top": "inherit: gone.yml"}, "Cannot read the config 'gone.yml'.*top.yml inherits"),
        ({"top": "inherit: a.yml", "a": "model: {ctx_length: 1}"}, "Did you mean 'ctx_len'.*in a.yml"),
        ({"top": "inherit: {a: b}"}, "takes the path"),
        ({"top": "inherit: [a.yml, 3]"}, "has 3"),
        ({"top": "inherits: a.yml"}, "Did you mean 'inherit'"),
        ({"top": "model: {inherit: a.yml}"}, "top level"),
        ({"top": "optimizer: {class_path: torch.optim.SGD}"}, r"model\.optimizer.*model\.lr_"),
        ({"top": "lr_scheduler: StepLR"}, r"model\.optimizer.*model\.lr_"),
        (
            {"top": "inherit: a.yml\ntrainer: {callbacks: {init_args: {}}}", "a": "trainer: {callbacks: [Timer]}"},
            "In top.yml: .*is a list",
        ),
        ({"top": "inherit: 0.yml"} | {f"{n}": f"inherit: {n + 1}.yml" for n in range(20)}, "more than 16 levels"),
        ({"top": f"inherit: {['a.yml'] * 65}"}, "more than 64 files"),
        (
            {"top": f"inherit: {[f'{n}.yml' for n in range(64)]}"} | {f"{n}": "{}" for n in range(64)},
            "made of more than 64 files",
        ),
        ({"top": "#" * 2**21}, "larger than 1,048,576 bytes"),
        ({"top": "a: " + "[" * 5000}, "nested more than 32"),
        ({"top": "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40))}, "nested more than"),
        ({"top": ALIAS_BOMB}, "more than 50,000 keys and values"),
        ({"top": MERGE_BOMB}, "more than 50,000 keys and values"),
        ({"top": f"a: &a {'x' * 9000}\nb: [{'*a, ' * 200}]"}, "characters"),
        ({"top": f"a: [{'1,' * 500_000}]"}, "more than 50,000 keys and values"),
        ({"top": "a: &a [*a]"}, "never ends"),
        ({"top": "inherit: a.yml", "a": ALIAS_BOMB}, "^'a.yml' has more than 50,000"),
        ({"top": f"inherit: a.yml\nb: {'x' * 600_000}", "a": f"a: {'x' * 600_000}"}, "^'a.yml' has .*other files"),
    ],
)
@pytest.mark.parametrize("command", ["fit", "prepare"])
def test_a_quick_and_short_refusal(refusal, command, files, message):
    write(**files)
    start = time.process_time()
    assert re.search(message, refusal(main, [command, "-c", "top.yml"]), re.DOTALL)
    assert time.process_time() - start < 5


def test_what_is_just_within_the_limits():
    write(**{f"{n}": f"inherit: {n + 1}.yml" for n in range(16)}, **{"16": "a: " + "[" * 31 + "]" * 31})
    assert "a" in read_config("0.yml")
    write(**{"16": "a: " + "[" * 32 + "]" * 32})
    with pytest.raises(UserError, match="nested"):
        read_config("0.yml")


def test_flags(refusal):
    assert "--data.source is nested" in refusal(main, ["fit", "--data.source=" + "[" * 2000])
    assert "model.optimizer" in refusal(main, ["fit", "--optimizer.lr=1"])
    assert "give -c" in refusal(main, ["fit", "--inherit=a.yml"])


def test_the_limits_hold_for_a_datapack_and_for_a_file_in_a_flag(refusal):
    write(bomb=ALIAS_BOMB)
    for flag in ("--data.datapack_config_path=bomb.yml", "--data=bomb.yml"):
        assert "more than 50,000" in refusal(main, ["preview", flag])


def test_a_config_error_needs_no_torch():
    write(top="inherit: a.yml", a="run_name: ../up")
    code = "import sys, atexit, infctx.cli; atexit.register(lambda: print('torch' in sys.modules)); infctx.cli.main()"
    result = subprocess.run([sys.executable, "-c", code, "fit", "-c", "top.yml"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "False\n")
    assert "run_name is '../up'" in result.stderr


def test_prepare_preview_and_datapacks_inherit(capsys):
    for name in ("one", "two"):
        Path(f"{name}.jsonl").write_text("".join(f'{{"text": "row {n} of {name}"}}\n' for n in range(4)))
    write(
        base="data: {source: json, source_data_dir: one.jsonl, tokenizer: bytes, data_path: built}",
        top="inherit: base.yml\ndata: {source_data_dir: two.jsonl}",
        pack_base="datapack: {mixing_mode: concat, data_path: mixed}\n"
        "default: {source: json, tokenizer: bytes, data_path: parts}\ndataset: [{source_data_dir: one.jsonl}]",
        pack="inherit: pack_base.yml\ndefault: {test_split: 2}\ndataset+: [{source_data_dir: two.jsonl}]",
    )
    main(["preview", "-c", "top.yml"])
    assert "of two" in capsys.readouterr().out
    main(["prepare", "-c", "top.yml"])
    assert "3 rows to train on" in capsys.readouterr().out
    for arguments in (["-c", "pack.yml"], ["--data.datapack_config_path=pack.yml"]):
        main(["prepare", *arguments])
        assert "4 rows to train on and 4 to validate on" in capsys.readouterr().out
