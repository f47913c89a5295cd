"""preview, prepare and fit on the kinds of data that need more than the pipeline: packed, streamed, mixed, public."""

import json
import re
import struct
from pathlib import Path

import pytest
import yaml
from datasets import Dataset, DatasetDict, load_from_disk

from infctx.cli import main
from tests.models import worst_error


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def chats(count):
    turns = [("user", "Hi {}"), ("assistant", "Hello {}"), ("user", "Bye"), ("assistant", "{} times bye")]
    return [{"messages": [{"role": role, "content": text.format(n)} for role, text in turns]} for n in range(count)]


@pytest.fixture
def project(project):
    project.use_model("v7", vocab_size=256)
    write_rows("chats.jsonl", chats(9))
    project.config["data"] = {"data_path": "built", "source": "json", "source_data_dir": "chats.jsonl"}
    return project


@pytest.mark.slow
def test_packed_documents_train_as_they_do_unpacked(project):
    project.config["trainer"] |= {"precision": 64, "target_batch_size": 100}
    expected = project.fit().update()
    packing = ["--data.packing_enable=true", "--data.packing_chunksize=256"]
    assert worst_error(project.fit(*packing).update(), expected) < 1e-10
    assert len(load_from_disk("built")["train"]) < 4
    assert worst_error(project.fit(*packing, "--data.packing_reset_state=false").update(), expected) > 0.01


def test_sorted_rows_are_trained_in_their_order(project):
    write_rows("chats.jsonl", [{"text": "x" * length} for length in (5, 30, 10, 20, 7)])
    project.fit("--data.sort_by_length=true", "--data.sort_asc=false", "--trainer.target_batch_size=1")
    assert project.logged("train/data_ctxlen") == [30, 20, 10, 5]


def test_preview_needs_no_data_path_and_prints_no_escapes(project, capsys):
    del project.config["data"]["data_path"]
    main(["preview", *project.arguments()[:2]])
    assert "Hello 0" in capsys.readouterr().out
    entry = {"name": "a\x1b[2Jb", "source": "JSON", "source_data_dir": "chats.jsonl", "tokenizer": "bytes"}
    Path("pack.yaml").write_text(yaml.safe_dump({"datapack": {"mixing_mode": "concat"}, "dataset": [entry]}))
    main(["preview", "-c", "pack.yaml"])
    assert r"entry 0 (a\x1b[2Jb), row 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("row", "fact"),
    [
        ({"text": "Hi", "id": 7}, "left unread: id"),
        ({"prompt": "Sky?", "chosen": " Blue.", "rejected": " Red."}, "the chosen answer, and not the rejected one"),
    ],
)
def test_preview_says_what_it_leaves_out(project, capsys, row, fact):
    write_rows("chats.jsonl", [row])
    main(["preview", *project.arguments()[:2]])
    assert fact in capsys.readouterr().err


@pytest.mark.slow
def test_preview_builds_nothing_and_reads_little(project, capsys):
    Path("chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in chats(50_000)) + "{broken")
    main(["preview", *project.arguments()[:2], "--rows=2"])
    plain = capsys.readouterr().out
    assert "Hello 1" in plain
    assert "Hello 2" not in plain
    assert "\x1b" not in plain
    main(["preview", *project.arguments()[:2], "--color=always"])
    assert "\x1b[" in capsys.readouterr().out
    assert not Path("built").exists()


@pytest.mark.parametrize("text", ["#", "---", "~", "007", "null"])
def test_text_that_looks_like_yaml_stays_text(project, text):
    delimiter = text[0] if text[0] in "#~" else ";"
    Path("rows.csv").write_text(f'"{text}"{delimiter}other\n' + f"abc{delimiter}no\n" * 3)
    project.config["data"] |= {"source": "csv", "source_data_dir": "rows.csv", "custom_text_key": text}
    project.config["data"] |= {"source_dataset_params": {"delimiter": delimiter}, "multi_column_separator": None}
    main(["prepare", *project.arguments()[:2]])
    assert project.fit().logged("train/data_ctxlen") == [3]


@pytest.mark.parametrize("kind", ["parquet", "saved", "repository", "binidx"])
def test_other_sources_train(project, kind):
    rows, data = Dataset.from_dict({"text": ["abc"] * 3}), project.config["data"]
    if kind == "parquet":
        rows.to_parquet("rows.parquet")
        data |= {"source": "parquet", "source_data_dir": "rows.parquet"}
    elif kind == "binidx":
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 3, 4)
        Path("ids.idx").write_bytes(header + struct.pack("<3i3q4q", 4, 4, 4, 0, 8, 16, 0, 1, 2, 3))
        Path("ids.bin").write_bytes(struct.pack("<12H", *b"abc\0" * 3))
        data |= {"source": "ids", "source_data_dir": None, "tokenizer": "binidx"}
    else:
        DatasetDict(train=rows).save_to_disk("set") if kind == "saved" else rows.to_json("set/train.jsonl")
        data |= {"source": "set", "source_data_dir": None, "cache_dir": "cache"}
    assert project.fit().logged("train/tok")[-1] == 9
    assert load_from_disk("built")["train"]["input_ids"][0] == [*b"abc", 0]


def test_preview_of_saved_data(project, capsys):
    main(["prepare", *project.arguments()[:2]])
    assert re.search(r"trained.*masked", capsys.readouterr().out, re.DOTALL)
    main(["preview", "--data.data_path=built"])
    assert "Hello 0" in capsys.readouterr().out


class TestStreaming:
    @pytest.fixture(autouse=True)
    def _stream(self, project):
        write_rows("rows.jsonl", [{"text": "x" * length} for length in range(1, 12)])
        write_rows("held-out.jsonl", [{"text": "abc"}, {"text": "defgh"}])
        project.config["data"] = {"source": "json", "source_data_dir": "rows.jsonl", "streaming": True}
        project.config["data"] |= {"validation_data_dir": "held-out.jsonl", "streaming_shuffle_rows": 4}
        project.config["trainer"] |= {"target_batch_size": 1, "max_steps": 15}

    def test_each_row_once_a_pass_and_nothing_saved(self, project, capsys):
        lengths = project.fit().logged("train/data_ctxlen")
        assert sorted(lengths[:11]) == list(range(1, 12)) != lengths[:11]
        assert len(lengths) == 15
        assert project.logged("validation/data_ctxlen") == [4]
        assert "pass 2 over it begins" in capsys.readouterr().err
        assert not Path("built").exists()

    def test_it_trains_as_the_prepared_rows_do(self, project):
        settings = [
            "--data.dataloader_shuffle_training=false",
            "--trainer.max_steps=3",
            "--trainer.target_batch_size=3",
        ]
        expected = project.fit(*settings, "--data.streaming=false", "--data.data_path=built").update()
        assert worst_error(project.fit(*settings).update(), expected) == 0

    def test_it_resumes_where_it_stopped(self, project, capsys, refusal):
        expected, lengths = project.fit().update(), project.logged("train/data_ctxlen")
        checkpoint = project.fit("--trainer.max_steps=6").last_checkpoint
        assert project.fit(f"--ckpt_path={checkpoint}").logged("train/data_ctxlen") == lengths[6:]
        assert worst_error(project.update(), expected) == 0
        assert "changed" not in capsys.readouterr().err
        write_rows("rows.jsonl", [{"text": "y" * length} for length in range(1, 12)])
        assert "data has changed" in refusal(project.fit, f"--ckpt_path={checkpoint}")

    @pytest.mark.slow
    def test_two_ranks_share_it(self, project):
        settings = ["--trainer.precision=64", "--trainer.target_batch_size=4", "--trainer.max_steps=3"]
        expected = project.fit(*settings).update()
        project.script("lightning_trainer.py", "fit", *project.arguments(*settings, "--trainer.devices=2"))
        assert worst_error(project.update(), expected) < 1e-10

    @pytest.mark.parametrize(
        ("override", "message"),
        [
            ("--trainer.max_steps=-1", "needs trainer.max_steps"),
            ("--data.packing_enable=true", "packing_enable needs all rows"),
            ("--data.dataset_length=0.5", "dataset_length is a fraction"),
            ("--data.min_token_size=99", "Nothing is left.*min_token_size"),
        ],
    )
    def test_what_it_cannot_do(self, project, refusal, override, message):
        assert re.search(message, refusal(project.fit, override))


def test_a_datapack_under_prepare_preview_and_fit(project, capsys):
    write_rows("rows.jsonl", [{"text": "x" * length} for length in range(1, 6)])
    entries = [{"source_data_dir": "chats.jsonl"}, {"source_data_dir": "rows.jsonl", "dataset_weight": 2}]
    default = {"data_path": "parts", "source": "json", "tokenizer": "bytes"}
    pack = {"datapack": {"data_path": "mixed", "mixing_mode": "shuffle"}, "default": default, "dataset": entries}
    Path("pack.yml").write_text(yaml.safe_dump(pack))
    main(["preview", "-c", "pack.yml"])
    assert re.search("Hello 0.*entry 1, row 3", capsys.readouterr().out, re.DOTALL)
    project.config["data"] = {"datapack_config_path": "pack.yml"}
    assert project.fit().logged("substep")[-1] == 8 + 2 * 4
    main(["prepare", "-c", "pack.yml"])
    assert len(load_from_disk("mixed")["test"]) == 2
    write_rows("rows.jsonl", [{"text": "changed"}] * 3)
    main(["prepare", "-c", "pack.yml", "--data.skip_datapath_setup=true"])
    main(["preview", *project.arguments()[:2], "--data.skip_datapath_setup=true", "--rows=99"])
    assert "hanged" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "settings", "shown"),
    [
        ("tinyshakespeare.txt", {"source": "text", "text_rechunk_size": 256}, "First Citizen"),
        ("gsm8k-test.jsonl", {"multi_column_keys": ["question", "answer"], "multi_column_train_mask": [0, 1]}, "ducks"),
        ("sharegpt-identity.json", {}, "Assistant:"),
        ("alpaca-zh.json", {}, "Output:"),
    ],
)
def test_public_data_previews_prepares_and_trains(project, assets, capsys, name, settings, shown):
    project.config["data"] |= {"source_data_dir": str(assets / "data" / name), **settings}
    project.config["model"] |= {"ctx_len": 512, "lr_init": 1e-2, "adam_eps": 1e-8}
    for command in ("preview", "prepare"):
        main([command, *project.arguments()[:2]])
    assert shown in capsys.readouterr().out
    losses = project.fit("--trainer.max_steps=6").logged("train/loss")
    assert losses[-1] < losses[0] - 0.3
